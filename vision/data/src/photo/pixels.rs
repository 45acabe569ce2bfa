//! A decoded photo, at the depth of its file.

use image::{DynamicImage, RgbImage};

use super::contrast::{Contrast, bounds, level};

/// About this many pixels of a photo stand for all of them.
const SAMPLED_PIXELS: usize = 1 << 16;

pub(crate) enum Pixels {
    Bytes(RgbImage),
    Deep(DeepPixels),
}

pub(crate) struct DeepPixels {
    pub(super) size: [u32; 2],
    /// 1 to 3. Two are red and green.
    pub(super) bands: usize,
    /// Rows from the top, with a pixel's bands together.
    pub(super) values: Vec<f32>,
    /// The value that viewers show as white, if there is one.
    pub(super) full_scale: Option<f32>,
    /// The value that marks a pixel as not measured.
    pub(super) no_data: Option<f32>,
}

impl From<DynamicImage> for Pixels {
    fn from(image: DynamicImage) -> Self {
        let (size, colour) = ([image.width(), image.height()], image.color());
        let (bands, values) = match (colour.bytes_per_pixel() == colour.channel_count(), colour.has_color()) {
            (true, _) => return Self::Bytes(image.into_rgb8()),
            (false, true) => (3, image.into_rgb16().into_raw()),
            (false, false) => (1, image.into_luma16().into_raw()),
        };
        let values = values.into_iter().map(f32::from).collect();
        Self::Deep(DeepPixels { size, bands, values, full_scale: Some(u16::MAX.into()), no_data: None })
    }
}

impl Pixels {
    pub(crate) fn into_rgb(self, contrast: Contrast) -> RgbImage {
        match self {
            Self::Bytes(image) => image,
            Self::Deep(deep) => deep.to_rgb(contrast),
        }
    }
}

impl DeepPixels {
    /// The measured values of pixels from all over the photo.
    pub(crate) fn sample(&self) -> Vec<f32> {
        let pixels = self.values.len() / self.bands;
        let step = pixels.div_ceil(SAMPLED_PIXELS);
        // A plain stride that divides the width would meet the same few columns in every row.
        let places = (0..pixels / step).map(|at| at * step + at % 251 % step);
        let values = places.flat_map(|at| &self.values[at * self.bands..][..self.bands]);
        values.copied().filter(|&value| self.is_measured(value)).collect()
    }

    /// Rasters without a stated mark often fill their gaps with the greatest or the least float.
    fn is_measured(&self, value: f32) -> bool {
        value.abs() < 1e38 && Some(value) != self.no_data
    }

    fn to_rgb(&self, contrast: Contrast) -> RgbImage {
        match (contrast, self.full_scale) {
            // `min` makes NaN white, as the `image` crate does.
            (Contrast::FullRange, Some(white)) => self.map(|value| level(value.min(white), [0.0, white])),
            (Contrast::Window { black, white }, _) => self.stretch([black, white]),
            _ => self.stretch(bounds(self.sample()).unwrap_or_default()),
        }
    }

    fn stretch(&self, window: [f32; 2]) -> RgbImage {
        self.map(|value| if self.is_measured(value) { level(value, window) } else { 0 })
    }

    fn map(&self, level: impl Fn(f32) -> u8) -> RgbImage {
        let mut image = RgbImage::new(self.size[0], self.size[1]);
        for (pixel, values) in image.as_chunks_mut::<3>().0.iter_mut().zip(self.values.chunks_exact(self.bands)) {
            match values {
                &[grey] => *pixel = [level(grey); 3],
                _ => pixel.iter_mut().zip(values).for_each(|(band, &value)| *band = level(value)),
            }
        }
        image
    }
}
