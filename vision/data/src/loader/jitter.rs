//! Scale jitter: a zoom within a frame that keeps its size, so that a batch takes the same memory with it as without.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::{Mask, Photo, Result, Sample, Target};

/// ImageNet's mean colour, which a detector normalises to zero, like its own padding.
const PADDING: [u8; 3] = [124, 116, 104];

#[derive(Clone, Copy)]
pub(super) struct Jitter {
    scale: f32,
    /// From 0 to 1: how far along the spare width and height the smaller of the photo and the frame lies.
    place: [f32; 2],
}

impl Jitter {
    pub fn draw([least, most]: [f32; 2], random: &mut ChaCha8Rng) -> Self {
        Self { scale: random.random_range(least..=most), place: [random.random(), random.random()] }
    }

    /// The sample, zoomed, in a frame of `[width, height]`.
    pub fn apply(self, sample: Sample, frame: [usize; 2]) -> Result<Sample> {
        let times = |size: [usize; 2], scale: f32| size.map(|side| ((side as f32 * scale).round() as usize).max(1));
        let corner = |outer: [usize; 2], inner: [usize; 2]| {
            [0, 1].map(|axis| ((outer[axis] - inner[axis]) as f32 * self.place[axis]).round() as usize)
        };
        if self.scale > 1.0 {
            // Cropping first resamples only what stays in view.
            let size = sample.photo.size();
            let part = times(size, self.scale.recip());
            Ok(Move { from: corner(size, part), to: [0; 2], part, frame: part }.sample(&sample)?.resize(frame))
        } else {
            let part = times(frame, self.scale);
            Move { from: [0; 2], to: corner(frame, part), part, frame }.sample(&sample.resize(part))
        }
    }
}

/// Copies a rectangle of the size `part` into a new image of the size `frame`.
struct Move {
    from: [usize; 2],
    to: [usize; 2],
    part: [usize; 2],
    frame: [usize; 2],
}

impl Move {
    /// An object that is cut gets the box of what is left, and one that is cut away is dropped.
    fn sample(&self, Sample { photo, target }: &Sample) -> Result<Sample> {
        let mut kept = Target::default();
        for ((bbox, &label), mask) in target.boxes.iter().zip(&target.labels).zip(&target.masks) {
            let (mask, area) = (self.mask(mask), mask.area());
            let bbox = if mask.area() == area { self.bbox(*bbox) } else { mask.bbox() };
            if bbox[0] < bbox[2] && bbox[1] < bbox[3] {
                kept.push(bbox, label, mask);
            }
        }
        Ok(Sample { photo: self.photo(photo)?, target: kept })
    }

    fn photo(&self, photo: &Photo) -> Result<Photo> {
        let Self { from, to, part, frame } = *self;
        let mut rgb = PADDING.repeat(frame[0] * frame[1]);
        for y in 0..part[1] {
            let row = &photo.rgb()[((from[1] + y) * photo.width() + from[0]) * 3..][..part[0] * 3];
            rgb[((to[1] + y) * frame[0] + to[0]) * 3..][..row.len()].copy_from_slice(row);
        }
        Photo::new(photo.name(), frame[0], frame[1], rgb)
    }

    fn mask(&self, mask: &Mask) -> Mask {
        let Self { from, to, frame, .. } = *self;
        let [left, top, right, bottom] = self.bbox(mask.bbox()).map(|edge| edge as usize);
        let inside = |x, y| mask.get(x - to[0] + from[0], y - to[1] + from[1]);
        Mask::from_fn(frame, [left, top, right - left, bottom - top], inside)
    }

    fn bbox(&self, bbox: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|edge| {
            let [from, to, part] = [self.from, self.to, self.part].map(|pair| pair[edge % 2] as f32);
            (bbox[edge] - from).clamp(0.0, part) + to
        })
    }
}
