//! Images on a device, and their true objects.

use ebbtide_autograd::{Generator, Tensor};
use ebbtide_device::{DType, Device, DeviceKind, Result};
use ebbtide_vision_data::{Mask, Photo, Sample, Target};

/// An RGB image on a device, at its own size.
#[derive(Clone, Debug)]
pub struct Image {
    name: String,
    pixels: Tensor,
}

impl Image {
    /// Takes `[3, H, W]`, as `u8` or as `f32` from 0 to 1. Errors about its objects give the name.
    #[track_caller]
    pub fn new(name: impl Into<String>, pixels: Tensor) -> Self {
        let fits = matches!(pixels.shape()[..], [3, _, _])
            && pixels.count() > 0
            && matches!(pixels.dtype(), DType::U8 | DType::F32);
        assert!(fits, "an image is u8 or f32 [3, H, W], got {pixels:?}");
        Self { name: name.into(), pixels }
    }

    /// Copies a photo to a device, at three bytes a pixel.
    pub fn from_photo(photo: &Photo, device: &Device) -> Self {
        let pixels = Tensor::from_slice(photo.rgb(), [photo.height(), photo.width(), 3], device);
        Self::new(photo.name(), pixels.permute([2, 0, 1]))
    }

    /// Copies it to the host, rounded to 8 bits. On the dry device it is black.
    pub(crate) fn to_photo(&self) -> Result<Photo> {
        let ([width, height], pixels) = (self.size(), self.pixels.clone().detach().permute([1, 2, 0]));
        let rgb = match pixels.dtype() {
            _ if pixels.device().kind() == DeviceKind::Dry => vec![0; pixels.count()],
            DType::U8 => pixels.to_vec()?,
            _ => pixels.to_vec::<f32>()?.into_iter().map(|value| (value * 255.0).round() as u8).collect(),
        };
        Photo::new(&self.name, width, height, rgb)
    }

    /// The name that errors give.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `[3, H, W]`.
    pub fn pixels(&self) -> &Tensor {
        &self.pixels
    }

    /// `[width, height]`.
    pub fn size(&self) -> [usize; 2] {
        let [_, height, width] = self.pixels.dims();
        [width, height]
    }
}

/// What a detector trains on in one step. The images may differ in size, and may have no objects.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The images.
    pub images: Vec<Image>,
    /// The objects of each, in its own pixels.
    pub targets: Vec<Target>,
}

impl Batch {
    /// Images, and one target for each.
    pub fn new(images: Vec<Image>, targets: Vec<Target>) -> Self {
        Self { images, targets }
    }

    /// Copies a loader's samples to a device.
    pub fn from_samples(samples: Vec<Sample>, device: &Device) -> Self {
        let upload = |sample: Sample| (Image::from_photo(&sample.photo, device), sample.target);
        let (images, targets) = samples.into_iter().map(upload).unzip();
        Self { images, targets }
    }

    /// A batch for measuring: distinct square `f32` images of noise, each with `objects` ellipses whose sides are 4% to
    /// 50% of the image's, labelled from 1 to `classes`.
    #[track_caller]
    pub fn random(
        images: usize,
        size: usize,
        objects: usize,
        classes: usize,
        generator: &mut Generator,
        device: &Device,
    ) -> Self {
        assert!(size > 0 && classes > 0, "Batch::random needs a size and a class");
        let draw = |index| {
            let image =
                Image::new(format!("image {index}"), Tensor::uniform([3, size, size], 0.0, 1.0, generator, device));
            let mut target = Target::default();
            for _ in 0..objects {
                let bbox = random_box(size as f32, generator);
                target.boxes.push(bbox);
                target.labels.push(1 + (generator.next_u64() % classes as u64) as u32);
                target.masks.push(ellipse(bbox, size));
            }
            (image, target)
        };
        let (images, targets) = (0..images).map(draw).unzip();
        Self { images, targets }
    }
}

fn random_box(size: f32, generator: &mut Generator) -> [f32; 4] {
    let mut unit = || (generator.next_u64() >> 40) as f32 / 16_777_216.0;
    let [width, height] = [(); 2].map(|()| size * (0.04 + 0.46 * unit()));
    let [left, top] = [width, height].map(|side| (size - side) * unit());
    [left, top, left + width, top + height]
}

fn ellipse([x1, y1, x2, y2]: [f32; 4], size: usize) -> Mask {
    let window = [x1, y1, x2 - x1 + 2.0, y2 - y1 + 2.0].map(|value| value as usize);
    let from_centre = |at: usize, low: f32, high: f32| ((2.0 * at as f32 + 1.0 - low - high) / (high - low)).powi(2);
    Mask::from_fn([size, size], window, |x, y| from_centre(x, x1, x2) + from_centre(y, y1, y2) <= 1.0)
}
