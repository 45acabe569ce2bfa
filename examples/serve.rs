//! Six Mask R-CNNs, three on MobileNetV3 and three on ResNet-50, serve 800 px images in bf16 from a thread each.
//!
//!     cargo run --release --example serve [ROUNDS] [SIZE]

use std::{env, thread, time::Duration, time::Instant};

use ebbtide::{
    Error, Result,
    prelude::*,
    vision::{Backbone, Depth, Image, MaskRcnn, MaskRcnnOptions, data::Detection},
};

const DETECTIONS: usize = 100;

fn main() -> Result<()> {
    let number = |at, usual| env::args().nth(at).map_or(Ok(usual), |text| text.parse().map_err(Error::invalid));
    let device = Device::best()?;
    let (rounds, size) = if device.kind() == DeviceKind::Cuda { (100, 800) } else { (2, 128) };
    let (rounds, size) = (number(1, rounds)?, number(2, size)?);
    let note = if device.kind() == DeviceKind::Cuda { "" } else { " (no GPU, so the defaults are small)" };
    println!("{rounds} rounds at {size} px{note}");
    let backbones = [Backbone::MobileNetV3, Depth::ResNet50.into()].repeat(3);
    let servers = backbones.into_iter().zip(0..).map(|(backbone, seed)| Server::new(backbone, size, seed, &device));
    let servers = servers.collect::<Result<Vec<_>>>()?;
    println!("{}: the six models and their images hold {}", device.name(), device.memory_stats().allocated);

    let (start, mut outside) = (Instant::now(), None);
    thread::scope(|scope| {
        let threads: Vec<_> = servers.iter().map(|server| scope.spawn(|| server.serve(rounds))).collect();
        while !threads.iter().all(|thread| thread.is_finished()) {
            thread::sleep(Duration::from_millis(10));
            outside = outside.max(device.memory_outside_allocator());
        }
        threads.into_iter().try_for_each(|thread| thread.join().expect("no server panics"))
    })?;
    let (images, stats) = (rounds * servers.len(), device.memory_stats());
    println!("{images} images, {:.1} a second", images as f64 / start.elapsed().as_secs_f64());
    println!("each gave the {DETECTIONS} detections that its model gives alone");
    println!("the allocator's peak: {} allocated, {} reserved", stats.peak_allocated, stats.peak_reserved);
    if let Some(outside) = outside {
        println!("the whole process at its highest, by the driver: {}", Bytes(stats.peak_reserved.0 + outside.0));
    }
    Ok(())
}

struct Server {
    model: MaskRcnn,
    images: [Image; 1],
    /// What the model found while no other ran.
    alone: Vec<Vec<Detection>>,
}

impl Server {
    /// With no least score, even random weights fill the detections, so the mask head has all its work to do.
    fn new(backbone: Backbone, size: usize, seed: u64, device: &Device) -> Result<Self> {
        let dtype = if device.kind() == DeviceKind::Cuda { device.preferred_dtype() } else { DType::BF16 };
        let options = MaskRcnnOptions::new(90).backbone(backbone).size(size).dtype(dtype).min_score(0.0);
        let mut init = Init::new(device, seed);
        let model = MaskRcnn::new(options.most_detections(DETECTIONS), &mut init);
        model.freeze_as(dtype)?;
        let images = [Image::new("noise", Tensor::uniform([3, size, size], 0.0, 1.0, init.generator(), device))];
        let alone = model.detect(&images)?;
        match alone[0].len() {
            DETECTIONS => Ok(Self { model, images, alone }),
            count => Err(Error::invalid(format!("{backbone:?} found {count} objects, not {DETECTIONS}"))),
        }
    }

    fn serve(&self, rounds: usize) -> Result<()> {
        for round in 0..rounds {
            if self.model.detect(&self.images)? != self.alone {
                return Err(Error::invalid(format!(
                    "in round {round}, a model found other objects than it does alone"
                )));
            }
        }
        Ok(())
    }
}
