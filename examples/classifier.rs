//! Fine-tunes an ImageNet ResNet-18 on a folder of images with one sub-folder a class, and holds every fifth one out.
//!
//! `cargo run --release --example classifier -- FOLDER OUT` writes `model.safetensors` into the new folder `OUT`.

use std::{env, ffi::OsStr, fs, path::Path, path::PathBuf};

use ebbtide::hub;
use ebbtide::vision::data::Photo;
use ebbtide::vision::{Depth, ResNet};
use ebbtide::{Error, Result, nn::Weights, nn::save_weights, prelude::*};
use walkdir::{DirEntry, WalkDir};

const EPOCHS: usize = 3;
const BATCH: usize = 16;
const SIDE: usize = 224;
const EXTENSIONS: [&str; 8] = ["jpg", "jpeg", "jfif", "png", "bmp", "tif", "tiff", "webp"];

/// What lies in a folder down to `depth`, sorted. It leaves out what is hidden, and the metadata in a Mac's zip file.
fn list(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let is_shown = |name: &OsStr| !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX";
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).follow_links(true).sort_by_file_name();
    let entries = walk.into_iter().filter_entry(|entry| is_shown(entry.file_name()));
    entries.map(|entry| entry.map(DirEntry::into_path).map_err(Error::invalid)).collect()
}

fn is_image(path: &Path) -> bool {
    path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

#[derive(Default)]
struct Images {
    classes: Vec<String>,
    training: Vec<(PathBuf, i32)>,
    held_out: Vec<(PathBuf, i32)>,
    /// The files that are in no class, or in no format that can be read.
    skipped: Vec<PathBuf>,
}

fn find_images(folder: &Path) -> Result<Images> {
    let (classes, skipped): (Vec<_>, _) = list(folder, 1)?.into_iter().partition(|path| path.is_dir());
    if classes.len() < 2 {
        return Err(Error::file(folder, "it needs a sub-folder for each of two or more classes"));
    }
    let mut found = Images { skipped, ..Images::default() };
    for (label, class) in (0..).zip(classes) {
        let files = list(&class, usize::MAX)?.into_iter().filter(|path| path.is_file());
        let (images, others): (Vec<_>, Vec<_>) = files.partition(|path| is_image(path));
        if images.len() < 5 {
            let cause = format!("a class needs five JPEG, PNG, TIFF, BMP or WebP images, and it has {}", images.len());
            return Err(Error::file(class, cause));
        }
        for (index, path) in images.into_iter().enumerate() {
            if index % 5 == 4 { &mut found.held_out } else { &mut found.training }.push((path, label));
        }
        found.classes.push(class.file_name().unwrap_or_default().display().to_string());
        found.skipped.extend(others);
    }
    Ok(found)
}

/// Makes a folder, or takes an empty one, so that nothing is overwritten.
fn claim(folder: &Path) -> Result<()> {
    let entries = fs::create_dir_all(folder).and_then(|()| folder.read_dir());
    match entries.map_err(|cause| Error::file(folder, cause))?.next() {
        None => Ok(()),
        Some(_) => Err(Error::file(folder, "it is not empty: choose another OUT")),
    }
}

fn loader(files: Vec<(PathBuf, i32)>) -> DataLoader<(Photo, i32)> {
    DataLoader::new(files.len(), BATCH, move |index| {
        let (path, label) = &files[index];
        Ok((Photo::open(path)?.resize([SIDE, SIDE]), *label))
    })
}

/// Images `[N, 3, SIDE, SIDE]`, normalised as ImageNet's were, and their labels `[N]`.
fn upload(batch: &[(Photo, i32)], device: &Device) -> (Tensor, Tensor) {
    let (pixels, labels): (Vec<_>, Vec<_>) = batch.iter().map(|(photo, label)| (photo.rgb(), *label)).unzip();
    let pixels = Tensor::from_slice(&pixels.concat(), [batch.len(), SIDE, SIDE, 3], device).cast(DType::F32) / 255.0;
    let [mean, std] =
        [[0.485f32, 0.456, 0.406], [0.229, 0.224, 0.225]].map(|rgb| Tensor::from_slice(&rgb, [3], device));
    (((pixels - mean) / std).permute([0, 3, 1, 2]), Tensor::from_slice(&labels, [batch.len()], device))
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args_os().skip(1).map(PathBuf::from));
    let [folder, out] = &arguments[..] else { return Err(Error::invalid("usage: classifier FOLDER OUT")) };
    let Images { classes, training, held_out, skipped } = find_images(folder)?;
    if let Some(first) = skipped.first() {
        println!("files skipped, as no image of a class: {}, such as {}", skipped.len(), first.display());
    }
    claim(out)?;
    let (device, trained, tested) = (Device::best()?, training.len(), held_out.len());
    println!("{} classes, {trained} images to train on and {tested} held out, on {}", classes.len(), device.name());
    let (training, held_out) = (loader(training).shuffle(0), loader(held_out));

    let mut init = Init::new(&device, 0);
    let backbone = ResNet::new(Depth::ResNet18, &mut init);
    Weights::open(hub::fetch("timm/resnet18.a1_in1k")?)?.load_part_into(&backbone)?;
    let mut net = backbone.with_classifier(classes.len(), &mut init);

    // The new head learns ten times as fast as the pretrained layers.
    let mut optimizer = AdamW::new(5e-4).group(ParamGroup::new(|name| name.starts_with("fc.")).lr_factor(10.0));
    let steps = trained.div_ceil(BATCH);
    let schedule = Schedule::cosine(optimizer.lr(), EPOCHS * steps).warm_up(steps / 2);
    for epoch in 0..EPOCHS {
        let (mut total_loss, mut right) = (0.0, 0);
        net.set_training(true);
        for (step, batch) in (epoch * steps..).zip(training.epoch(epoch as u64)?) {
            let (images, labels) = upload(&batch?, &device);
            let loss = net.forward(images).cross_entropy(labels);
            optimizer.set_lr(schedule.at(step));
            optimizer.step(&mut net, loss.clone().backward()?)?;
            total_loss += loss.item::<f32>()?;
        }
        net.set_training(false);
        for batch in held_out.epoch(0)? {
            let (images, labels) = upload(&batch?, &device);
            let logits = no_grad(|| net.forward(images));
            right += logits.argmax(1).eq(labels).sum_all().item::<i32>()?;
        }
        let (loss, accuracy) = (total_loss / steps as f32, 100.0 * right as f32 / tested as f32);
        println!("epoch {}: loss {loss:.3}, held-out accuracy {accuracy:.1}%", epoch + 1);
    }
    let path = out.join("model.safetensors");
    save_weights(&net, &path, &[("classes", &serde_json::json!(classes).to_string())])?;
    println!("wrote {}", path.display());
    Ok(())
}

#[cfg(test)]
#[path = "../tests/examples/classifier.rs"]
mod tests;
