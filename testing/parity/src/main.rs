//! The driver of `scripts/compare_torchvision.py`. The two take turns, and pass safetensors files through one folder.

mod box_ops;
mod llama;
mod published;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use ebbtide_autograd::no_grad;
use ebbtide_device::{Device, Result};
use ebbtide_nn::{Init, Module};
use ebbtide_parity::{Arrays, mobilenet, scene, sketch};
use ebbtide_vision::{
    Backbone, Depth, MaskRcnn, MaskRcnnOptions, ResNet, Variant,
    data::{Detection, Mask},
};

/// ebbtide's side of scripts/compare_torchvision.py, which runs it.
#[derive(Parser)]
struct Driver {
    turn: Turn,
    folder: PathBuf,
    /// Run on the first GPU.
    #[arg(long)]
    cuda: bool,
    /// The model's image size.
    #[arg(long, default_value_t = 128)]
    size: usize,
    /// Build the detector on MobileNetV3, not ResNet-50.
    #[arg(long)]
    mobilenet: bool,
    /// Build the second variant.
    #[arg(long)]
    v2: bool,
    /// Build it as its fixture has it.
    #[arg(long, requires = "v2")]
    narrow: bool,
    /// ImageNet weights for the backbone.
    #[arg(long)]
    backbone: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Turn {
    /// Write the models and the batch.
    Prepare,
    /// Read torchvision's samples and the inputs of the box ops, and write our results.
    Compute,
    /// Shrink torchvision's gradients, for the fixture.
    Sketch,
    /// The only turn of scripts/compare_published.py.
    Published,
    /// The only turn of scripts/compare_llama.py.
    Llama,
}

const RESNETS: [(&str, Depth); 3] =
    [("resnet18", Depth::ResNet18), ("resnet34", Depth::ResNet34), ("resnet50", Depth::ResNet50)];

fn main() -> Result<()> {
    let driver = Driver::parse();
    let device = if driver.cuda { ebbtide_cuda::device(0)? } else { ebbtide_cpu::device()? };
    device.set_tf32(false);
    match driver.turn {
        Turn::Prepare => driver.prepare(&device),
        Turn::Compute => driver.compute(&device),
        Turn::Sketch => driver.sketch(),
        Turn::Published => published::run(&driver.folder, &device),
        Turn::Llama => llama::run(&driver.folder, &device),
    }
}

impl Driver {
    fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name).with_extension("safetensors")
    }

    fn options(&self) -> MaskRcnnOptions {
        let options = if self.narrow { scene::narrow_v2() } else { MaskRcnnOptions::new(scene::CLASSES) };
        let options = options.variant(if self.v2 { Variant::V2 } else { Variant::V1 }).size(self.size);
        if self.mobilenet { options.backbone(Backbone::MobileNetV3) } else { options }
    }

    fn prepare(&self, device: &Device) -> Result<()> {
        let mut init = Init::new(device, 0);
        MaskRcnn::new(self.options(), &mut init).save(self.file("initial"))?;
        let mut model = scene::model(self.options(), device)?;
        if let Some(backbone) = &self.backbone {
            model.load_backbone(backbone)?;
            // Trained maps are about this much larger than random ones, and would saturate every score.
            scene::scale_weights(&model, scene::LATERALS, 1.0 / 16.0)?;
        } else if self.mobilenet {
            // A random MobileNet's maps are about this much larger than a random ResNet's.
            scene::scale_weights(&model, scene::LATERALS, 1.0 / 8.0)?;
        }
        model.save(self.file("model"))?;
        for (name, depth) in RESNETS {
            let resnet = ResNet::new(depth, &mut init).with_classifier(1000, &mut init);
            scene::vary_constants(&resnet, &mut init)?;
            resnet.save(self.file(name))?;
        }

        let (batch, mut arrays) = (scene::batch(self.size, device), Arrays::default());
        let (classifier, images) = mobilenet::model_and_images(device)?;
        classifier.save(self.file("mobilenet"))?;
        arrays.insert_tensor("mobilenet.images", &images)?;
        for (index, (image, target)) in batch.images.iter().zip(&batch.targets).enumerate() {
            let labels: Vec<_> = target.labels.iter().map(|&label| label as i32).collect();
            let ([width, height], objects) = (image.size(), labels.len());
            let masks: Vec<_> = target.masks.iter().flat_map(|mask| pixels(mask, [0, 0, width, height])).collect();
            arrays.insert_tensor(format!("{index}.pixels"), image.pixels())?;
            arrays.insert(format!("{index}.boxes"), target.boxes.as_flattened(), &[objects, 4]);
            arrays.insert(format!("{index}.labels"), &labels, &[objects]);
            arrays.insert(format!("{index}.masks"), &masks, &[objects, height, width]);
        }
        arrays.write(&self.file("batch"))
    }

    fn compute(&self, device: &Device) -> Result<()> {
        let (given, mut results) = (Arrays::read(&self.file("given"))?, Arrays::default());
        let (batch, mut init) = (scene::batch(self.size, device), Init::new(device, 0));
        let model = MaskRcnn::new(self.options(), &mut init);
        model.load(self.file("model"))?;

        let losses = model.losses_on_samples(&batch, &scene::samples(&given))?;
        losses.named().try_for_each(|(name, loss)| results.insert_tensor(format!("loss.{name}"), loss))?;
        let gradients = losses.total().backward()?;
        for (name, param) in model.parameters() {
            if let Some(gradient) = gradients.get(&param) {
                results.insert_tensor(format!("gradient.{name}"), gradient)?;
            }
        }
        for (image, detections) in model.detect(&batch.images)?.iter().enumerate() {
            insert_detections(&format!("detections.{image}"), detections, &mut results);
        }
        for (name, depth) in RESNETS {
            let mut resnet = ResNet::new(depth, &mut init).with_classifier(1000, &mut init);
            resnet.load(self.file(name))?;
            for (mode, training) in [("eval", false), ("train", true)] {
                resnet.set_training(training);
                let logits = no_grad(|| resnet.forward(given.tensor::<f32>("resnet.images", device)));
                results.insert_tensor(format!("{name}.{mode}"), &logits)?;
            }
        }
        let (classifier, images) = mobilenet::model_and_images(device)?;
        for (name, values) in mobilenet::results(classifier, &images)? {
            results.insert(name, &values, &[values.len()]);
        }
        box_ops::run(&given, device, &mut results)?;
        results.write(&self.file("results"))
    }

    fn sketch(&self) -> Result<()> {
        let (gradients, mut sketches) = (Arrays::read(&self.file("gradients"))?, Arrays::default());
        for name in gradients.names() {
            let sums = sketch(&gradients.get(name));
            sketches.insert(name, &sums, &[sums.len()]);
        }
        sketches.write(&self.file("sketches"))
    }
}

fn insert_detections(prefix: &str, detections: &[Detection], results: &mut Arrays) {
    for (index, detection) in detections.iter().enumerate() {
        let (mask, name) = (detection.mask(), |field| format!("{prefix}.{index}.{field}"));
        let (window @ [left, top, width, height], side) = (mask.window(), detection.probabilities().len().isqrt());
        results.insert(name("box"), &detection.bbox, &[4]);
        results.insert(name("label"), &[detection.label as i32], &[]);
        results.insert(name("score"), &[detection.score], &[]);
        results.insert(name("probabilities"), detection.probabilities(), &[side, side]);
        results.insert(name("corner"), &[left as i32, top as i32], &[2]);
        results.insert(name("pixels"), &pixels(&mask, window), &[height, width]);
    }
    results.insert(format!("{prefix}.count"), &[detections.len() as i32], &[]);
}

fn pixels(mask: &Mask, [left, top, width, height]: [usize; 4]) -> Vec<u8> {
    (top..top + height).flat_map(|y| (left..left + width).map(move |x| u8::from(mask.get(x, y)))).collect()
}
