use std::path::Path;

use clap::Args;
use ebbtide::{CudaLibrary, CudaSetup, Error, Result, prelude::*};
use serde_json::{Value, json};

use crate::figures::{gib, print_json};
use crate::output::say;

/// Shows the card, the driver and NVIDIA's libraries, and how to install what is missing
///
/// The libraries are looked for in LD_LIBRARY_PATH, in ~/.local/share/ebbtide and in the system's folders, and then
/// where pip and conda put them: in the active environment, with each python3 on PATH, and in the user's site. At the
/// end a few small layers run on the device that the other commands would choose.
///
/// The exit status is 1 if that fails, or if the driver does not start. A machine without a card passes: it runs
/// on the CPU.
#[derive(Args)]
pub struct Doctor {
    /// End with the result as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(&self) -> Result<()> {
        let setup = CudaSetup::find();
        let trial = Device::best().and_then(|device| try_out(&device).map(|()| device.name()));
        if self.json {
            print_json(&as_json(&setup, &trial));
        } else {
            print(&setup);
            match &trial {
                Ok(_) if setup.cards.is_empty() => say!("\nebbtide runs on the CPU here, since it sees no card"),
                Ok(device) => say!("\nebbtide is ready to run on {device}"),
                Err(_) => {}
            }
        }
        trial.map(drop)
    }
}

/// A convolution, a matrix product and kernels of ebbtide's own, forward and backward: on a card, all three libraries.
fn try_out(device: &Device) -> Result<()> {
    let init = &mut Init::new(device, 0);
    let (conv, linear) = (Conv2d::new(8, 8, 3, init).without_bias(), Linear::new(8, 8, init).without_bias());
    for weight in [&conv.weight, &linear.weight] {
        weight.set(init.constant(weight.tensor().shape(), 1.0))?;
    }
    let sum = linear.forward(conv.forward(init.constant([1, 8, 3, 3], 1.0)).relu().flatten(1)).sum_all();
    let value = sum.item::<f32>()?;
    let slopes = sum.backward()?.get(&conv.weight).expect("the weight is trainable").to_vec::<f32>()?;
    let is_near = |value: f32, expected: f32| (value / expected - 1.0).abs() < 1e-2;
    if is_near(value, 72.0 * 8.0 * 8.0) && slopes.iter().all(|&slope| is_near(slope, 8.0)) {
        Ok(())
    } else {
        Err(Error::Driver(format!("{} computes wrong results", device.name())))
    }
}

fn print(setup: &CudaSetup) {
    let line = |what: &str, text: String| say!("{what:9} {text}");
    line("ebbtide", env!("CARGO_PKG_VERSION").into());
    line("driver", setup.driver.as_ref().map_or_else(Error::to_string, |cuda| format!("supports CUDA {cuda}")));
    for (number, card) in setup.cards.iter().enumerate() {
        line(&format!("card {number}"), format!("{}, sm_{}, {}", card.name, card.arch, card.memory));
    }
    if setup.cards.is_empty() {
        line("card", "none".into());
    }
    for library in &setup.libraries {
        let path = library.path.as_ref().map(text).unwrap_or_default();
        line(library.name, library.version.as_ref().map_or_else(String::clone, |number| format!("{number}  {path}")));
    }
    let nccl = match (&setup.nccl.version, &setup.nccl.path) {
        (Ok(number), path) => format!("{number}  {}", path.as_ref().map(text).unwrap_or_default()),
        (Err(fault), _) => format!("{fault}. It is optional: only training on several cards needs it"),
    };
    line(setup.nccl.name, nccl);
    if let (Some(pip), Some(conda)) = (&setup.pip_command, &setup.conda_command) {
        say!("\nlooked in LD_LIBRARY_PATH, the system's folders, and those of pip and conda");
        setup.folders.iter().for_each(|folder| say!("  {}", folder.display()));
        let need = if setup.cards.is_empty() { ", which only a card needs" } else { "" };
        say!("\nto install what is missing{need}, run one of\n  {pip}\n  {conda}");
    }
}

fn as_json(setup: &CudaSetup, trial: &Result<String>) -> Value {
    let error = |outcome: &Result<String>| outcome.as_ref().err().map(Error::to_string);
    let cards = setup.cards.iter().map(|it| json!({"name": it.name, "arch": it.arch, "memory_gib": gib(it.memory)}));
    let library = |it: &CudaLibrary| {
        let path = it.path.as_ref().map(text);
        json!({"name": it.name, "version": it.version.as_ref().ok(), "path": path, "error": it.version.as_ref().err()})
    };
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "device": trial.as_ref().ok(),
        "error": error(trial),
        "driver": {"cuda": setup.driver.as_ref().ok(), "error": error(&setup.driver)},
        "cards": Value::from_iter(cards),
        "libraries": Value::from_iter(setup.libraries.iter().map(library)),
        "optional_libraries": [library(&setup.nccl)],
        "folders": Value::from_iter(setup.folders.iter().map(text)),
        "pip_command": setup.pip_command,
        "conda_command": setup.conda_command,
    })
}

fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}
