//! Trains Mask R-CNN and prints its average precision.
//!
//!     cargo run --release --example mask_rcnn            # on generated shapes, from scratch
//!     cargo run --release --example mask_rcnn -- DATA    # on DATA/train and DATA/valid, in COCO format

use std::{env, path::Path, sync::Arc};

use ebbtide::{
    prelude::*,
    vision::{
        Batch, Depth, IMAGENET_RESNET50, MaskRcnn, MaskRcnnOptions,
        data::{CocoDataset, Dataset, Loader, LoaderOptions, Shapes},
    },
};
use indicatif::{ProgressBar, ProgressStyle};

fn main() -> ebbtide::Result<()> {
    let device = Device::best()?;
    let on_gpu = device.kind() == DeviceKind::Cuda;
    let (batch_size, size, steps, lr) = if on_gpu { (36, 800, 150, 4e-4) } else { (2, 96, 200, 1e-3) };
    let note = if on_gpu { "" } else { " (no GPU, so the model and the images are small)" };
    println!("Mask R-CNN on {}{note}: {steps} steps of {batch_size} images at {size} px", device.name());

    let folder = env::args_os().nth(1);
    let (train, valid): (Arc<dyn Dataset>, Box<dyn Dataset>) = match folder.as_ref().map(Path::new) {
        Some(folder) => {
            let train = CocoDataset::open(folder.join("train"))?;
            let valid = CocoDataset::open_like(folder.join("valid"), &train)?;
            (Arc::new(train), Box::new(valid))
        }
        None => (Arc::new(Shapes::new(10_000, size, 0)), Box::new(Shapes::new(24, size, 1))),
    };

    let mut options = MaskRcnnOptions::new(train.classes().len()).size(size);
    options = if on_gpu {
        options.dtype(if device.has_bf16() { DType::BF16 } else { DType::F32 }).checkpointed(true)
    } else {
        options.backbone(Depth::ResNet18).channels(32).rois_per_image(64)
    };
    let pretrained = on_gpu && folder.is_some();
    let mut init = Init::new(&device, 0);
    let mut model = MaskRcnn::new(if pretrained { options } else { options.frozen_parts(0) }, &mut init);
    if pretrained {
        model.load_backbone(IMAGENET_RESNET50)?;
    }

    let mut optimizer = AdamW::new(lr).weight_decay(0.05);
    let schedule = Schedule::cosine(lr, steps).warm_up(steps / 10);
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} {wide_msg}").expect("the template is valid");
    let bar = ProgressBar::new(steps as u64).with_style(style);
    for (step, samples) in Loader::new(train, LoaderOptions::new(batch_size))?.take(steps).enumerate() {
        let losses = model.losses(&Batch::from_samples(samples?, &device), init.generator())?;
        optimizer.set_lr(schedule.at(step));
        optimizer.step(&mut model, losses.total().backward()?)?;

        let mut status = format!("peak {}", device.memory_stats().peak_reserved);
        for (name, loss) in losses.named() {
            status += &format!("  {name} {:.3}", loss.item::<f32>()?);
        }
        bar.set_message(status);
        bar.inc(1);
    }
    bar.finish();

    let scores = model.score(&*valid, || ())?;
    println!("box AP {:.3}, mask AP {:.3}, mask AP50 {:.3}", scores.box_ap, scores.mask_ap, scores.mask_ap50);
    println!("{}", device.memory_summary());
    Ok(())
}
