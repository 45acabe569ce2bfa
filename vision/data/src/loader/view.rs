//! A rectangle of a sample, resampled into a frame. Zooming, cropping and padding are all this.

use crate::{Mask, Photo, Result, Sample, Target, bilinear};

/// ImageNet's mean colour, which a detector normalises to zero, like its own padding.
const PADDING: [u8; 3] = [124, 116, 104];

/// The rectangle of the size `part` at `from` becomes one of the size `size` at `to`, in a new image of `frame`.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub from: [usize; 2],
    pub part: [usize; 2],
    pub to: [usize; 2],
    pub size: [usize; 2],
    pub frame: [usize; 2],
}

impl View {
    /// All that fits the frame of a photo that is zoomed. `place` is from 0 to 1: how far along the spare width and
    /// height the smaller of the two lies.
    pub fn new(photo: [usize; 2], zoom: f32, frame: [usize; 2], place: [f32; 2]) -> Self {
        let (fitting, zoomed) = (times(frame, zoom.recip()), times(photo, zoom));
        let part = [0, 1].map(|axis| photo[axis].min(fitting[axis]));
        let size = [0, 1].map(|axis| frame[axis].min(zoomed[axis]));
        Self { from: corner(photo, part, place), part, to: corner(frame, size, place), size, frame }
    }

    /// An object that is cut gets the box of what is left, and one that is cut away is dropped.
    pub fn sample(&self, Sample { photo, target }: &Sample) -> Result<Sample> {
        let mut kept = Target::default();
        let objects = target.boxes.iter().zip(&target.labels).zip(&target.masks);
        // A crop of a large photo misses nearly all of its objects.
        for ((&bbox, &label), whole) in objects.filter(|(_, mask)| !self.misses(mask)) {
            let mask = self.mask(whole);
            let bbox = if self.cuts(whole) { mask.bbox() } else { self.bbox(bbox) };
            if bbox[0] < bbox[2] && bbox[1] < bbox[3] {
                kept.push(bbox, label, mask);
            }
        }
        Ok(Sample { photo: self.photo(photo)?, target: kept })
    }

    fn photo(&self, photo: &Photo) -> Result<Photo> {
        let Self { from, part, to, size, frame } = *self;
        let mut rgb = PADDING.repeat(frame[0] * frame[1]);
        let source = |y: usize| &photo.rgb()[((from[1] + y) * photo.width() + from[0]) * 3..][..part[0] * 3];
        let rows = rgb.chunks_exact_mut(frame[0] * 3).skip(to[1]).map(|row| &mut row[to[0] * 3..][..size[0] * 3]);
        bilinear::resample(source, part, rows, size);
        Photo::new(photo.name(), frame[0], frame[1], rgb)
    }

    fn misses(&self, mask: &Mask) -> bool {
        let (window, Self { from, part, .. }) = (mask.window(), *self);
        let lies_beside =
            |axis: usize| window[axis] + window[axis + 2] <= from[axis] || window[axis] >= from[axis] + part[axis];
        window[2] > 0 && (0..2).any(lies_beside)
    }

    fn cuts(&self, mask: &Mask) -> bool {
        let (window, Self { from, part, .. }) = (mask.window(), *self);
        let sticks_out =
            |axis: usize| window[axis] < from[axis] || window[axis] + window[axis + 2] > from[axis] + part[axis];
        window[2] > 0 && (0..2).any(sticks_out)
    }

    /// Each pixel takes the one under its centre, so that the mask stays on its object at any zoom.
    fn mask(&self, mask: &Mask) -> Mask {
        let picked = [0, 1].map(|axis| {
            let [from, part, to, size] = [self.from, self.part, self.to, self.size].map(|pair| pair[axis]);
            let (low, length) = (mask.window()[axis], mask.window()[axis + 2]);
            let [first, end] = [low, low + length].map(|edge| (edge.clamp(from, from + part) - from) * size);
            let source = |at: usize| from + (2 * at + 1) * part / (2 * size);
            (to + first / part, Vec::from_iter((first / part..end.div_ceil(part)).map(source)))
        });
        mask.resample(self.frame, picked)
    }

    fn bbox(&self, bbox: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|edge| {
            let [from, part, to, size] = [self.from, self.part, self.to, self.size].map(|pair| pair[edge % 2] as f32);
            (bbox[edge] - from).clamp(0.0, part) * (size / part) + to
        })
    }
}

pub(super) fn times(size: [usize; 2], scale: f32) -> [usize; 2] {
    size.map(|side| ((side as f32 * scale).round() as usize).max(1))
}

fn corner(outer: [usize; 2], inner: [usize; 2], place: [f32; 2]) -> [usize; 2] {
    [0, 1].map(|axis| ((outer[axis] - inner[axis]) as f32 * place[axis]).round() as usize)
}
