//! Fine-tunes an ImageNet ResNet-18 on a folder of images with one sub-folder a class, and holds every fifth one out.
//!
//! `cargo run --release --example classifier -- FOLDER`

use std::path::{Path, PathBuf};

use ebbtide::vision::data::{Photo, hub};
use ebbtide::vision::{Depth, ResNet};
use ebbtide::{Error, Result, nn::Weights, prelude::*};

const EPOCHS: usize = 3;
const BATCH: usize = 16;
const SIDE: usize = 224;
const EXTENSIONS: [&str; 8] = ["jpg", "jpeg", "jfif", "png", "bmp", "tif", "tiff", "webp"];

/// The paths in a folder that are not hidden and pass `keep`, sorted.
fn list(folder: &Path, keep: fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.map_err(|cause| Error::file(folder, cause))?;
    let shown = entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths: Vec<_> = shown.map(|entry| entry.path()).filter(|path| keep(path)).collect();
    paths.sort();
    Ok(paths)
}

/// A zip file from a Mac unpacks with a folder of metadata beside the real ones.
fn is_class(path: &Path) -> bool {
    path.is_dir() && !path.ends_with("__MACOSX")
}

fn is_image(path: &Path) -> bool {
    path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known)))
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
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or(Error::invalid("usage: classifier FOLDER"))?);
    let (classes, mut training, mut held_out) = (list(&folder, is_class)?, Vec::new(), Vec::new());
    for (label, class) in (0..).zip(&classes) {
        let images = list(class, is_image)?;
        if images.is_empty() {
            return Err(Error::file(class, "a class needs JPEG, PNG, TIFF, BMP or WebP images directly in its folder"));
        }
        for (index, path) in images.into_iter().enumerate() {
            if index % 5 == 4 { &mut held_out } else { &mut training }.push((path, label));
        }
    }
    if classes.len() < 2 || held_out.is_empty() {
        return Err(Error::file(
            folder,
            "it needs a sub-folder of five or more images for each of two or more classes",
        ));
    }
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
    Ok(())
}
