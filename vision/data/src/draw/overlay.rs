//! Masks, boxes and class names drawn over a photo.

use std::ops::Range;
use std::path::Path;

use png::{BitDepth, ColorType};

use super::class_name;
use super::png::save_rows;
use super::text::Text;
use crate::{Detection, Mask, Photo, Result, Target};

type Colour = [u8; 3];

const MASK_OPACITY: f32 = 0.4;
const CROWD_COLOUR: Colour = [190; 3];
const INK: Colour = [0; 3];

/// A photo to draw on, at its own size. It holds the pixels and one mask at a time, however many objects there are.
#[must_use]
pub struct Overlay {
    size: [usize; 2],
    rgb: Vec<u8>,
}

impl Overlay {
    /// Draws on the photo's own pixels, or on a copy if a clone shares them.
    pub fn new(photo: Photo) -> Self {
        Self { size: photo.size(), rgb: photo.into_rgb() }
    }

    /// Adds true objects, in a colour for each class. Label `n` is named `classes[n - 1]`.
    pub fn objects(self, objects: &Target, classes: &[String]) -> Self {
        self.target(objects, |label| (class_name(classes, label), colour(label)))
    }

    /// Adds crowd regions, in grey.
    pub fn crowds(self, crowds: &Target, classes: &[String]) -> Self {
        self.target(crowds, |label| (format!("crowd: {}", class_name(classes, label)), CROWD_COLOUR))
    }

    /// Adds detections with their scores. The first ends up on top.
    pub fn detections(mut self, detections: &[Detection], classes: &[String]) -> Self {
        for detection in detections.iter().rev() {
            self.mask(&detection.mask(), colour(detection.label));
        }
        for &Detection { bbox, label, score, .. } in detections.iter().rev() {
            self.captioned_box(bbox, &format!("{} {score:.2}", class_name(classes, label)), colour(label));
        }
        self
    }

    /// Writes a PNG file, which appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save_rows(path.as_ref(), self.size, ColorType::Rgb, BitDepth::Eight, |y, row| {
            row.copy_from_slice(&self.rgb[y * row.len()..][..row.len()]);
        })
    }

    fn target(mut self, target: &Target, style: impl Fn(u32) -> (String, Colour)) -> Self {
        for (mask, &label) in target.masks.iter().zip(&target.labels) {
            self.mask(mask, style(label).1);
        }
        for (&bbox, &label) in target.boxes.iter().zip(&target.labels) {
            let (caption, colour) = style(label);
            self.captioned_box(bbox, &caption, colour);
        }
        self
    }

    /// The width of an object's lines and the height of its letters. They grow with the photo, so that they can be read
    /// when all of it is on the screen, but not so far that they bury a small object and its neighbours.
    fn pen(&self, [x1, y1, x2, y2]: [f32; 4]) -> [usize; 2] {
        let (photo, object) = (self.size[0].max(self.size[1]), (x2 - x1).max(y2 - y1) as usize);
        [photo.div_ceil(1000).min(object / 24).max(1), (photo / 70).min(object / 3).max(12)]
    }

    /// A solid rim tells touching objects of one class apart.
    fn mask(&mut self, mask: &Mask, colour: Colour) {
        let ([_, top, _, height], [rim, _]) = (mask.window(), self.pen(mask.bbox()));
        for y in top..top + height {
            for x in mask.columns_in_row(y) {
                let around = [(x.wrapping_sub(rim), y), (x + rim, y), (x, y.wrapping_sub(rim)), (x, y + rim)];
                let inner = around.iter().all(|&(x, y)| mask.get(x, y));
                self.blend(x, y, colour, if inner { MASK_OPACITY } else { 1.0 });
            }
        }
    }

    fn captioned_box(&mut self, bbox: [f32; 4], caption: &str, colour: Colour) {
        let [left, top, right, bottom] =
            [0, 1, 2, 3].map(|edge| (bbox[edge].round() as usize).min(self.size[edge % 2]));
        let [line, height] = self.pen(bbox);
        for x in [left, right.saturating_sub(line)] {
            self.fill(x..x + line, top..bottom, colour);
        }
        for y in [top, bottom.saturating_sub(line)] {
            self.fill(left..right, y..y + line, colour);
        }
        let text = Text::new(caption, height);
        let width = text.width + 2 * line;
        let (left, top) = (left.min(self.size[0].saturating_sub(width)), top.checked_sub(height).unwrap_or(top));
        self.fill(left..left + width, top..top + height, colour);
        text.draw(|x, y, coverage| self.blend(left + line + x, top + y, INK, coverage));
    }

    fn fill(&mut self, columns: Range<usize>, rows: Range<usize>, colour: Colour) {
        rows.for_each(|y| columns.clone().for_each(|x| self.blend(x, y, colour, 1.0)));
    }

    #[inline]
    fn blend(&mut self, x: usize, y: usize, colour: Colour, opacity: f32) {
        if x < self.size[0] && y < self.size[1] {
            for (old, new) in self.rgb[(y * self.size[0] + x) * 3..][..3].iter_mut().zip(colour) {
                *old = (f32::from(*old) * (1.0 - opacity) + f32::from(new) * opacity + 0.5) as u8;
            }
        }
    }
}

/// A light colour, under which black text can be read. Steps of the golden angle keep neighbouring labels apart.
fn colour(label: u32) -> Colour {
    let hue = f64::from(label) * 0.381_966;
    [0.0, 1.0, 2.0].map(|channel| (170.0 + 110.0 * ((hue - channel / 3.0) * std::f64::consts::TAU).cos()) as u8)
}
