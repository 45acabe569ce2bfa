//! Photos in memory, and reading them from files.

mod contrast;
mod file;
mod header;
mod jpeg;
mod pixels;
mod size;
mod tiff;

use std::fmt;
use std::sync::Arc;

use crate::{Error, Result, bilinear};
pub use contrast::Contrast;
pub(crate) use contrast::{bounds, level};
pub(crate) use file::{MAX_FILE_BYTES, PNG_START, PhotoFile};
pub(crate) use header::{Header, Pages};
pub(crate) use jpeg::JPEG_START;
pub(crate) use pixels::Pixels;
pub(crate) use size::check_size;

/// An 8-bit RGB image with a name for error messages. Clones share the pixels.
#[derive(Clone, PartialEq, Eq)]
pub struct Photo {
    name: Arc<str>,
    size: [usize; 2],
    rgb: Arc<Vec<u8>>,
}

impl Photo {
    /// Takes `rgb` as rows from the top, three bytes a pixel.
    pub fn new(name: impl Into<String>, width: usize, height: usize, rgb: Vec<u8>) -> Result<Self> {
        let name = name.into();
        check_size([width, height]).map_err(|cause| Error::Photo { name: name.clone(), cause })?;
        if rgb.len() != width * height * 3 {
            let cause = format!("{width}x{height} RGB pixels take {} bytes, not {}", width * height * 3, rgb.len());
            return Err(Error::Photo { name, cause });
        }
        Ok(Self { name: name.into(), size: [width, height], rgb: Arc::new(rgb) })
    }

    /// The name given to [`Photo::new`], or the path given to [`Photo::open`].
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The width in pixels.
    pub fn width(&self) -> usize {
        self.size[0]
    }

    /// The height in pixels.
    pub fn height(&self) -> usize {
        self.size[1]
    }

    /// `[width, height]`.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The pixels: rows from the top, three bytes a pixel.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    pub(crate) fn into_rgb(self) -> Vec<u8> {
        Arc::unwrap_or_clone(self.rgb)
    }

    /// Mirrors left and right.
    pub fn flip(mut self) -> Self {
        for row in Arc::make_mut(&mut self.rgb).chunks_exact_mut(self.size[0] * 3) {
            row.as_chunks_mut::<3>().0.reverse();
        }
        self
    }

    /// Resamples bilinearly, with half-pixel centres and no antialiasing. Panics on a size that no photo may have.
    #[track_caller]
    pub fn resize(&self, size: [usize; 2]) -> Self {
        if let Err(cause) = check_size(size) {
            panic!("Photo::resize: {cause}");
        }
        let (stride, mut rgb) = (self.width() * 3, vec![0; size[0] * size[1] * 3]);
        let source = |y: usize| &self.rgb()[y * stride..][..stride];
        bilinear::resample(source, self.size, rgb.chunks_exact_mut(size[0] * 3), size);
        Self { name: self.name.clone(), size, rgb: Arc::new(rgb) }
    }
}

impl fmt::Debug for Photo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Photo").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}
