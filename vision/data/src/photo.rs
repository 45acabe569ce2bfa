//! Photos in memory, and reading them from files.

use std::fmt;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader};

use crate::bilinear::Tap;
use crate::{Error, Result, file};

const MAX_SIDE: usize = 65_535;
const MAX_PIXELS: usize = 1 << 28;
pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;
const HEADER_BYTES: usize = 16 << 10;
const JPEG_START: &[u8] = &[0xFF, 0xD8];
const JPEG_END: &[u8] = &[0xFF, 0xD9];
const PNG_START: &[u8] = b"\x89PNG";
const PNG_END: &[u8] = b"IEND\xAE\x42\x60\x82";

/// Says why an image of this size is refused, if it is.
pub(crate) fn check_size([width, height]: [usize; 2]) -> Result<(), String> {
    if width == 0 || height == 0 {
        Err(format!("an image of {width}x{height} has no pixels"))
    } else if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        Err(format!("{width}x{height} is past the limit of {MAX_SIDE} pixels a side and {MAX_PIXELS} in all"))
    } else {
        Ok(())
    }
}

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

    /// Decodes a JPEG, PNG, TIFF, BMP or WebP file and turns it upright as its EXIF data says.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = PhotoFile::open(path.as_ref())?;
        let orientation = file.orientation;
        file.decode(orientation)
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
        let columns: Vec<Tap> = (0..size[0]).map(|x| Tap::new(x, self.width(), size[0])).collect();
        let (source, stride) = (self.rgb(), self.width() * 3);
        let mut rgb = vec![0; size[0] * size[1] * 3];
        for (y, line) in rgb.chunks_exact_mut(size[0] * 3).enumerate() {
            let row = Tap::new(y, self.height(), size[1]);
            for (pixel, column) in line.as_chunks_mut::<3>().0.iter_mut().zip(&columns) {
                for (channel, value) in pixel.iter_mut().enumerate() {
                    *value = (row.blend(|y| column.blend(|x| source[y * stride + x * 3 + channel].into())) + 0.5) as u8;
                }
            }
        }
        Self { name: self.name.clone(), size, rgb: Arc::new(rgb) }
    }
}

impl fmt::Debug for Photo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Photo").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}

/// A photo whose header has been read, but not yet its pixels.
pub(crate) struct PhotoFile {
    name: String,
    decoder: Box<dyn ImageDecoder>,
    pub(crate) stored_size: [usize; 2],
    pub(crate) orientation: Orientation,
}

impl PhotoFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let bytes = file::read(path, MAX_FILE_BYTES)?;
        if is_cut_short_jpeg(&bytes) || is_cut_short_png(&bytes) {
            return Err(Error::Photo { name: path.display().to_string(), cause: "the file is cut short".into() });
        }
        Self::parse(path, bytes)
    }

    /// Reads little of a JPEG or PNG file that ends as it should. The result is not for decoding.
    pub(crate) fn header(path: &Path) -> Result<Self> {
        let start = file::open(path, MAX_FILE_BYTES).and_then(|(file, _)| start_of_whole_file(file));
        // A long header, another format or damage takes the long way.
        start.ok().flatten().and_then(|start| Self::parse(path, start).ok()).map_or_else(|| Self::open(path), Ok)
    }

    fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let name = path.display().to_string();
        let refuse = |cause: String| Error::Photo { name: name.clone(), cause };
        let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(Error::io(path))?;
        let mut decoder = reader
            .into_decoder()
            .map_err(|cause| refuse(format!("not a readable JPEG, PNG, TIFF, BMP or WebP photo ({cause})")))?;
        let stored_size = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
        check_size(stored_size).map_err(refuse)?;
        // Viewers show a photo with damaged EXIF data as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Ok(Self { name, decoder: Box::new(decoder), stored_size, orientation })
    }

    pub(crate) fn upright_size(&self) -> [usize; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let [width, height] = self.stored_size;
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
            _ => [width, height],
        }
    }

    pub(crate) fn decode(self, orientation: Orientation) -> Result<Photo> {
        let mut image = DynamicImage::from_decoder(self.decoder)
            .map_err(|cause| Error::Photo { name: self.name.clone(), cause: format!("cannot be decoded ({cause})") })?;
        image.apply_orientation(orientation);
        let image = image.into_rgb8();
        Photo::new(self.name, image.width() as usize, image.height() as usize, image.into_raw())
    }
}

fn start_of_whole_file(mut file: File) -> io::Result<Option<Vec<u8>>> {
    let (mut start, mut end) = (Vec::with_capacity(HEADER_BYTES), [0; PNG_END.len()]);
    (&mut file).take(HEADER_BYTES as u64).read_to_end(&mut start)?;
    file.seek(SeekFrom::End(-(end.len() as i64)))?;
    file.read_exact(&mut end)?;
    let is_whole_jpeg = start.starts_with(JPEG_START) && end.ends_with(JPEG_END);
    Ok((is_whole_jpeg || start.starts_with(PNG_START) && end == PNG_END).then_some(start))
}

fn is_cut_short_png(bytes: &[u8]) -> bool {
    bytes.starts_with(PNG_START) && !bytes.windows(PNG_END.len()).rev().any(|window| window == PNG_END)
}

/// The decoder fills what is missing from a JPEG with grey and says nothing, so look for the end marker.
fn is_cut_short_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    let Some(mut rest) = bytes.strip_prefix(JPEG_START) else { return false };
    // Step over the headers, where a thumbnail has an end marker of its own.
    while let &[0xFF, 0xC0..=0xFE, high, low, ..] = rest
        && rest[1] != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == JPEG_END)
}
