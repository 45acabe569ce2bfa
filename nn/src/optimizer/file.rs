//! A model and its optimiser's state in one file, so that a crash cannot leave them at different steps.

use std::{collections::HashSet, fmt::Display, path::Path};

use ebbtide_autograd::{Param, off_the_tape};
use ebbtide_device::{Category, Error, Result};
use serde_json::json;

use super::{
    format::{Buffer, Format},
    states::{State, States},
};
use crate::{Module, Visitor, Weights, module::Members, weights::save_module};

const KIND_KEY: &str = "optimizer";
const VERSION_KEY: &str = "optimizer_format_version";
const VERSION: u32 = 1;

impl States {
    pub(super) fn save(
        &self,
        format: Format,
        model: &dyn Module,
        path: &Path,
        metadata: &[(&str, &str)],
    ) -> Result<()> {
        let mut tensors = Vec::new();
        let mut own =
            vec![(KIND_KEY.to_owned(), format.kind.to_owned()), (VERSION_KEY.to_owned(), VERSION.to_string())];
        for (name, param) in distinct_parameters(model) {
            let Some(state) = self.by_weight.get(&param.id()) else { continue };
            own.push((key("steps", &name), state.steps(param.tensor().device()).to_string()));
            own.extend(format.is_compact().then(|| (key("order", &name), order_of(&param))));
            for (buffer, tensor) in format.buffers.iter().zip(&state.buffers) {
                tensors.push((key(buffer.name(), &name), tensor.clone()));
            }
        }
        for (index, rng) in Members::of(model).rngs.into_iter().enumerate() {
            own.push((key("generator", index), json!(rng.lock().state()).to_string()));
        }
        let own = own.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        save_module(model, tensors, path, &own.chain(metadata.iter().copied()).collect::<Vec<_>>())
    }

    pub(super) fn load(format: Format, model: &dyn Module, file: &Weights) -> Result<Self> {
        let refuse = |cause: String| Error::file(&file.path, cause);
        let (Some(kind), Some(version)) = (file.metadata(KIND_KEY), file.metadata(VERSION_KEY)) else {
            return Err(refuse("it holds no optimiser state".into()));
        };
        if !version.parse().is_ok_and(|version: u32| version <= VERSION) {
            let cause = format!("its optimiser format version is {version}, and this ebbtide reads up to {VERSION}");
            return Err(refuse(format!("{cause}: upgrade it")));
        }
        if kind != format.kind {
            return Err(refuse(format!("it holds the state of {kind}, not of {}", format.kind)));
        }
        let (mut contents, mut found) = (Contents(model.parameters()), Vec::new());
        for (name, param) in distinct_parameters(model) {
            let Some(steps) = file.metadata(&key("steps", &name)) else { continue };
            let count = steps.parse().ok().filter(|&count: &u64| count < u64::MAX);
            let count = count.ok_or_else(|| refuse(format!("{name} has taken {steps:?} steps, which is no count")))?;
            if let Some(saved) = file.metadata(&key("order", &name)).filter(|saved| *saved != order_of(&param)) {
                let own = order_of(&param);
                return Err(refuse(format!("its state is for {name} with the axes {saved} in memory, not {own}")));
            }
            let stand_in = |buffer: &Buffer| Param::state(off_the_tape(|| buffer.stand_in_for(param.tensor())));
            let buffers: Vec<_> = format.buffers.iter().map(stand_in).collect();
            buffers.iter().try_for_each(|buffer| buffer.tensor().check())?;
            contents
                .0
                .extend(format.buffers.iter().map(|buffer| key(buffer.name(), &name)).zip(buffers.iter().cloned()));
            found.push((param, buffers, count));
        }
        let mut rng_states = Vec::new();
        for (index, rng) in Members::of(model).rngs.into_iter().enumerate() {
            let Some(text) = file.metadata(&key("generator", index)) else { continue };
            let damaged = |_| refuse(format!("generator {index} is at {text:?}, which is no seed and count"));
            rng_states.push((rng, serde_json::from_str(text).map_err(damaged)?));
        }
        // Off the tape, so that no recipe refers to a buffer that steps will overwrite.
        off_the_tape(|| file.load_into(&contents))?;
        rng_states.into_iter().for_each(|(rng, state)| rng.lock().set_state(state));
        let mut states = Self::default();
        for (param, buffers, steps) in found {
            let buffers = buffers.iter().map(|buffer| buffer.tensor().reported_as(Category::OptimizerState));
            states.by_weight.insert(param.id(), State::new(&param, buffers.collect(), steps));
        }
        Ok(states)
    }
}

fn key(what: &str, whose: impl Display) -> String {
    format!("optimizer.{what}.{whose}")
}

/// Its axes from the outermost in memory to the innermost, but for those of one element. Blocks follow that order.
fn order_of(param: &Param) -> String {
    let layout = param.tensor().layout();
    json!(Vec::from_iter(layout.order().iter().filter(|&&axis| layout.shape[axis] > 1))).to_string()
}

/// A tied weight has one state, under its first name.
fn distinct_parameters(model: &dyn Module) -> impl Iterator<Item = (String, Param)> {
    let mut seen = HashSet::new();
    model.parameters().into_iter().filter(move |(_, param)| seen.insert(param.id()))
}

/// The tensors of a file.
struct Contents(Vec<(String, Param)>);

impl Module for Contents {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.iter().for_each(|(name, param)| visitor.child(name, param));
    }

    fn set_training(&mut self, _: bool) {}
}
