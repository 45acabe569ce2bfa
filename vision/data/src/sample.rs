//! A photo with its true objects.

use crate::photo::check_size;
use crate::{Error, Mask, Photo, Result};

/// How far a box may stick out of its image, in pixels. Labelling tools round.
pub(crate) const BOX_SLACK: f32 = 1.0;

/// The true objects of one photo: entry `i` of each list describes object `i`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// `[x1, y1, x2, y2]` in pixels.
    pub boxes: Vec<[f32; 4]>,
    /// Classes, counted from 1: 0 is the background.
    pub labels: Vec<u32>,
    /// Masks, in an image of the photo's size.
    pub masks: Vec<Mask>,
}

impl Target {
    /// Gathers the three lists. [`Target::check`] says whether they fit a photo.
    pub fn new(boxes: Vec<[f32; 4]>, labels: Vec<u32>, masks: Vec<Mask>) -> Self {
        Self { boxes, labels, masks }
    }

    pub(crate) fn push(&mut self, bbox: [f32; 4], label: u32, mask: Mask) {
        self.boxes.push(bbox);
        self.labels.push(label);
        self.masks.push(mask);
    }

    /// Names the first object that cannot be trained on in an image of `[width, height]`.
    pub fn check(&self, image_name: &str, image_size: [usize; 2], classes_with_background: usize) -> Result<()> {
        let refuse = |cause: String| Err(Error::Target { image: image_name.into(), cause });
        let (boxes, labels, masks) = (self.boxes.len(), self.labels.len(), self.masks.len());
        if boxes != labels || boxes != masks {
            return refuse(format!("{boxes} boxes, {labels} labels and {masks} masks: each object needs one of each"));
        }
        let [width, height] = image_size;
        for (object, ((&bbox, &label), mask)) in self.boxes.iter().zip(&self.labels).zip(&self.masks).enumerate() {
            let fault = if !bbox.iter().all(|edge| edge.is_finite()) {
                format!("its box {bbox:?} is not finite")
            } else if bbox[2] <= bbox[0] || bbox[3] <= bbox[1] {
                format!("its box {bbox:?} is empty or inverted; boxes read x1, y1, x2, y2")
            } else if !lies_within(bbox, image_size) {
                format!("its box {bbox:?} reaches outside the {width}x{height} image")
            } else if label == 0 || label as usize >= classes_with_background {
                let last = classes_with_background.saturating_sub(1);
                format!("its label {label} is not within 1 to {last}; 0 is the background")
            } else if mask.image_size() != image_size {
                let [mask_width, mask_height] = mask.image_size();
                format!("its mask is for a {mask_width}x{mask_height} image, not {width}x{height}")
            } else {
                continue;
            };
            return refuse(format!("object {object}: {fault}"));
        }
        Ok(())
    }
}

pub(crate) fn lies_within([x1, y1, x2, y2]: [f32; 4], [width, height]: [usize; 2]) -> bool {
    x1.min(y1) >= -BOX_SLACK && x2 <= width as f32 + BOX_SLACK && y2 <= height as f32 + BOX_SLACK
}

/// A photo and its true objects.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The photo.
    pub photo: Photo,
    /// Its objects, in its own pixels.
    pub target: Target,
}

impl Sample {
    /// A photo with its objects.
    pub fn new(photo: Photo, target: Target) -> Self {
        Self { photo, target }
    }

    /// Mirrors left and right in the photo, the boxes and the masks.
    pub fn flip(self) -> Self {
        let Self { photo, mut target } = self;
        let width = photo.width() as f32;
        for [x1, _, x2, _] in &mut target.boxes {
            (*x1, *x2) = (width - *x2, width - *x1);
        }
        target.masks = target.masks.iter().map(Mask::flip).collect();
        Self { photo: photo.flip(), target }
    }

    /// Mirrors top and bottom in the photo, the boxes and the masks.
    pub fn flip_vertically(self) -> Self {
        let Self { photo, mut target } = self;
        let size @ [width, height] = photo.size();
        for [_, y1, _, y2] in &mut target.boxes {
            (*y1, *y2) = (height as f32 - *y2, height as f32 - *y1);
        }
        for mask in &mut target.masks {
            let [left, top, columns, rows] = mask.window();
            *mask = Mask::from_fn(size, [left, height - top - rows, columns, rows], |x, y| mask.get(x, height - 1 - y));
        }
        let rgb = Vec::from_iter(photo.rgb().rchunks_exact(width * 3)).concat();
        Self { photo: repainted(&photo, size, rgb), target }
    }

    /// Turns the photo, the boxes and the masks a quarter anticlockwise, so that width and height change places.
    pub fn turn(self) -> Self {
        /// The rows that are read side by side, so that whole cache lines are written.
        const BAND: usize = 32;
        let Self { photo, mut target } = self;
        let [width, height] = photo.size();
        for bbox in &mut target.boxes {
            *bbox = [bbox[1], width as f32 - bbox[2], bbox[3], width as f32 - bbox[0]];
        }
        for mask in &mut target.masks {
            let [left, top, columns, rows] = mask.window();
            let window = [top, width - left - columns, rows, columns];
            *mask = Mask::from_fn([height, width], window, |x, y| mask.get(width - 1 - y, x));
        }
        let mut turned = vec![[0; 3]; width * height];
        for (band, first) in photo.rgb().as_chunks::<3>().0.chunks(BAND * width).zip((0..).step_by(BAND)) {
            for (x, row) in turned.rchunks_exact_mut(height).enumerate() {
                row[first..].iter_mut().zip(band.chunks_exact(width)).for_each(|(pixel, old)| *pixel = old[x]);
            }
        }
        Self { photo: repainted(&photo, [height, width], turned.into_flattened()), target }
    }

    /// Brings the photo, the boxes and the masks to `[width, height]`.
    #[track_caller]
    pub fn resize(self, size: [usize; 2]) -> Self {
        let Self { photo, mut target } = self;
        let scale = [0, 1].map(|axis| size[axis] as f32 / photo.size()[axis] as f32);
        if let Err(cause) = check_size(size) {
            panic!("Sample::resize: {cause}");
        }
        let photo = photo.resize(size);
        for bbox in &mut target.boxes {
            *bbox = [0, 1, 2, 3].map(|edge| bbox[edge] * scale[edge % 2]);
        }
        target.masks = target.masks.iter().map(|mask| mask.resize(size)).collect();
        Self { photo, target }
    }
}

fn repainted(photo: &Photo, [width, height]: [usize; 2], rgb: Vec<u8>) -> Photo {
    Photo::new(photo.name(), width, height, rgb).expect("the size is one that a photo may have")
}
