//! Seeded inputs, and their way to and from a device.

use ebbtide_autograd::Tensor;
use ebbtide_device::{Device, kernels::random_bits};
use ebbtide_vision::ops::boxes::{Objects, Proposals};

use crate::reference::Quad;

pub struct Dice {
    seed: u64,
    rolls: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed, rolls: 0 }
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        self.rolls += 1;
        low + (high - low) * (random_bits(self.seed, self.rolls) >> 40) as f32 / (1 << 24) as f32
    }

    /// Boxes of many sizes within a square of this side.
    pub fn boxes(&mut self, count: usize, side: f32) -> Vec<Quad> {
        let mut span = || {
            let length = 2.0 + self.between(0.0, 0.9).powi(2) * side;
            let start = self.between(0.0, side - length);
            [start, start + length]
        };
        (0..count).map(|_| [span(), span()]).map(|[[x1, x2], [y1, y2]]| [x1, y1, x2, y2]).collect()
    }
}

/// The grids of five levels, with strides from 4 to 64.
pub fn grids(padded: [usize; 2]) -> [[usize; 2]; 5] {
    [4, 8, 16, 32, 64].map(|stride| padded.map(|side| side.div_ceil(stride)))
}

pub const ANCHOR_SIZES: [f32; 5] = [32.0, 64.0, 128.0, 256.0, 512.0];

pub fn quads(boxes: &[Quad], device: &Device) -> Tensor {
    Tensor::from_slice(boxes.as_flattened(), [boxes.len(), 4], device)
}

/// Pads with a plausible box, which would show in the results if an op took it for real.
pub fn proposals(images: &[Vec<Quad>], slots: usize, device: &Device) -> Proposals {
    let padded = |boxes: &Vec<Quad>| [&boxes[..], &vec![[8.0, 8.0, 40.0, 40.0]; slots - boxes.len()]].concat();
    let counts: Vec<_> = images.iter().map(|boxes| boxes.len() as i32).collect();
    Proposals {
        boxes: quads(&images.iter().flat_map(padded).collect::<Vec<_>>(), device).reshape([images.len(), slots, 4]),
        counts: Tensor::from_slice(&counts, [images.len()], device),
    }
}

pub fn class_of(image: usize, object: usize) -> i32 {
    1 + (image * 7 + object * 3) as i32 % 80
}

pub fn objects(images: &[Vec<Quad>], device: &Device) -> Objects {
    let slots = images.iter().map(Vec::len).max().unwrap_or(0) + 1;
    let Proposals { boxes, counts } = proposals(images, slots, device);
    let labels: Vec<_> = (0..images.len() * slots).map(|slot| class_of(slot / slots, slot % slots)).collect();
    Objects { boxes, labels: Tensor::from_slice(&labels, [images.len(), slots], device), counts }
}

/// The values of one image.
pub fn floats(batch: &Tensor, image: usize) -> Vec<f32> {
    batch.clone().narrow(0, image, 1).to_vec().unwrap()
}

pub fn integers(batch: &Tensor, image: usize) -> Vec<i32> {
    batch.clone().narrow(0, image, 1).to_vec().unwrap()
}

pub fn padded<T: Clone>(values: impl IntoIterator<Item = T>, padding: T, length: usize) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    assert!(values.len() <= length);
    values.resize(length, padding);
    values
}

#[track_caller]
pub fn assert_near(actual: &[f32], expected: &[Quad], tolerance: f32) {
    assert_eq!(actual.len(), expected.len() * 4);
    for (index, (actual, expected)) in actual.chunks(4).zip(expected).enumerate() {
        let near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
        assert!(near, "box {index} is {actual:?}, not {expected:?}");
    }
}
