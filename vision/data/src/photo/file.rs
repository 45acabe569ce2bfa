//! Photos on disk.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader};

use super::jpeg::{self, JPEG_END};
use super::tiff::Tiff;
use super::{Contrast, Header, Photo, Pixels, check_size};
use crate::{Error, Result, file};

pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;
pub(crate) const PNG_START: &[u8] = b"\x89PNG";
const PNG_END: &[u8] = b"IEND\xAE\x42\x60\x82";

impl Photo {
    /// Decodes a JPEG, PNG, TIFF, BMP or WebP file and turns it upright as its EXIF data says. A photo of more than 8
    /// bits is taken under [`Contrast::FullRange`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, Contrast::default())
    }

    /// Opens a photo under the contrast of a data set, or of a model that was trained on it.
    pub fn open_with(path: impl AsRef<Path>, contrast: Contrast) -> Result<Self> {
        let file = PhotoFile::open(path.as_ref())?;
        let orientation = file.header.orientation;
        file.decode(orientation, contrast)
    }
}

impl Header {
    /// Reads little of a JPEG or PNG file that ends as it should. Any other takes the long way, which names its fault.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let quick = file::open(path, MAX_FILE_BYTES).and_then(|(file, _)| Self::of_whole_file(file)).ok().flatten();
        match quick.filter(|header| check_size(header.stored_size).is_ok()) {
            Some(header) => Ok(header),
            None => Ok(PhotoFile::open(path)?.header),
        }
    }

    fn of_whole_file(mut file: File) -> io::Result<Option<Self>> {
        let mut end = [0; PNG_END.len()];
        file.seek(SeekFrom::End(-(end.len() as i64)))?;
        file.read_exact(&mut end)?;
        file.rewind()?;
        let reader = BufReader::with_capacity(4096, file);
        if end == PNG_END {
            return Ok(image::codecs::png::PngDecoder::new(reader).ok().map(|mut decoder| Self::of(&mut decoder)));
        }
        if end.ends_with(JPEG_END) { jpeg::read_header(reader) } else { Ok(None) }
    }
}

/// A photo whose bytes have been read, but not yet decoded.
pub(crate) struct PhotoFile {
    name: String,
    decoder: Decoder,
    pub(crate) header: Header,
}

enum Decoder {
    Tiff(Tiff, Vec<u8>),
    Other(Box<dyn ImageDecoder>),
}

impl PhotoFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::of(path, file::read(path, MAX_FILE_BYTES)?)
    }

    /// The path only names it.
    pub(crate) fn of(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let name = path.display().to_string();
        let refuse = |cause: String| Error::Photo { name: name.clone(), cause };
        if jpeg::is_cut_short(&bytes) || is_cut_short_png(&bytes) {
            return Err(refuse("the file is cut short".into()));
        }
        let unreadable =
            |cause: &dyn Display| refuse(format!("not a readable JPEG, PNG, TIFF, BMP or WebP photo ({cause})"));
        let (header, decoder) = match Tiff::read(&bytes).map_err(|cause| unreadable(&cause))? {
            Some(tiff) => (tiff.header, Decoder::Tiff(tiff, bytes)),
            None => {
                let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(Error::io(path))?;
                let mut decoder = reader.into_decoder().map_err(|cause| unreadable(&cause))?;
                (Header::of(&mut decoder), Decoder::Other(Box::new(decoder)))
            }
        };
        check_size(header.stored_size).map_err(refuse)?;
        Ok(Self { name, decoder, header })
    }

    /// As they are stored. The contrast, if one is settled, tells which pages count.
    pub(crate) fn pixels(self, contrast: Option<Contrast>) -> Result<Pixels> {
        self.header.pages.check(contrast).map_err(|cause| Error::Photo { name: self.name.clone(), cause })?;
        let pixels = match self.decoder {
            Decoder::Tiff(tiff, bytes) => tiff.decode(bytes, contrast != Some(Contrast::FullRange)),
            Decoder::Other(decoder) => DynamicImage::from_decoder(decoder).map(Pixels::from).map_err(Box::from),
        };
        pixels.map_err(|cause| Error::Photo { name: self.name, cause: format!("cannot be decoded ({cause})") })
    }

    /// The numbers that a TIFF file of one band stores, whatever colours it shows them in. Nothing for other files.
    pub(crate) fn numbers(&mut self) -> Result<Option<Vec<u32>>> {
        let Decoder::Tiff(tiff, bytes) = &mut self.decoder else { return Ok(None) };
        tiff.numbers(bytes).map_err(|cause| Error::Photo { name: self.name.clone(), cause: cause.to_string() })
    }

    pub(crate) fn decode(self, orientation: Orientation, contrast: Contrast) -> Result<Photo> {
        let name = self.name.clone();
        let mut image = DynamicImage::from(self.pixels(Some(contrast))?.into_rgb(contrast));
        image.apply_orientation(orientation);
        Photo::new(name, image.width() as usize, image.height() as usize, image.into_bytes())
    }
}

fn is_cut_short_png(bytes: &[u8]) -> bool {
    bytes.starts_with(PNG_START) && !bytes.windows(PNG_END.len()).rev().any(|window| window == PNG_END)
}
