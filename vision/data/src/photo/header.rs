//! What a photo's file tells before it is decoded.

use image::ImageDecoder;
use image::metadata::Orientation;

use super::Contrast;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) stored_size: [usize; 2],
    pub(crate) orientation: Orientation,
    /// Whether a [`Contrast`] applies to it.
    pub(crate) is_deep: bool,
    pub(crate) pages: Pages,
}

impl Header {
    pub(crate) fn upright_size(&self) -> [usize; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let [width, height] = self.stored_size;
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
            _ => [width, height],
        }
    }

    pub(super) fn of(decoder: &mut impl ImageDecoder) -> Self {
        // Viewers show a photo with damaged EXIF data as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let stored_size = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
        let colour = decoder.color_type();
        let is_deep = colour.bytes_per_pixel() > colour.channel_count();
        Self { stored_size, orientation, is_deep, pages: Pages::One }
    }
}

/// The pages of a TIFF file that are like its first.
#[derive(Clone, Copy)]
pub(crate) enum Pages {
    /// Or two or three grey ones, which are the bands of one picture.
    One,
    /// In colour, so that each is whole.
    Pictures(usize),
    /// Grey channels, slices or times.
    Stack(usize),
}

impl Pages {
    /// Says why the file is refused under this contrast, if it is.
    pub(crate) fn check(self, contrast: Option<Contrast>) -> Result<(), String> {
        match self {
            Self::Stack(count) if contrast != Some(Contrast::FullRange) => {
                Err(format!("it is a stack of {count} pages; save one of them, or up to three as its channels"))
            }
            _ => Ok(()),
        }
    }
}
