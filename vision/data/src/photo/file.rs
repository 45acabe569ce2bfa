//! Photos on disk.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader};

use super::tiff::Tiff;
use super::{Contrast, Photo, Pixels, check_size};
use crate::{Error, Result, file};

pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;
pub(crate) const JPEG_START: &[u8] = &[0xFF, 0xD8];
const JPEG_END: &[u8] = &[0xFF, 0xD9];
const START_OF_SCAN: u8 = 0xDA;
const PNG_START: &[u8] = b"\x89PNG";
const PNG_END: &[u8] = b"IEND\xAE\x42\x60\x82";

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) stored_size: [usize; 2],
    pub(crate) orientation: Orientation,
    /// Whether a [`Contrast`] applies to it.
    pub(crate) is_deep: bool,
    pub(crate) pages: Pages,
}

/// The pages of a TIFF file that are like its first.
#[derive(Clone, Copy)]
pub(crate) enum Pages {
    /// Or three grey ones, which are the bands of one picture.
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
                Err(format!("it is a stack of {count} pages; save one of them, or three as its channels"))
            }
            _ => Ok(()),
        }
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

    pub(crate) fn upright_size(&self) -> [usize; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let [width, height] = self.stored_size;
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
            _ => [width, height],
        }
    }

    fn of(decoder: &mut impl ImageDecoder) -> Self {
        // Viewers show a photo with damaged EXIF data as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let stored_size = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
        let colour = decoder.color_type();
        let is_deep = colour.bytes_per_pixel() > colour.channel_count();
        Self { stored_size, orientation, is_deep, pages: Pages::One }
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
        if end.ends_with(JPEG_END) { Self::of_jpeg(reader) } else { Ok(None) }
    }

    /// The decoder would read the whole file and build its Huffman tables, which dwarfs the rest of a large check.
    fn of_jpeg(mut reader: BufReader<File>) -> io::Result<Option<Self>> {
        let (mut start, mut marker, mut body) = ([0; 2], [0; 4], Vec::new());
        let (mut stored_size, mut orientation) = (None, None);
        reader.read_exact(&mut start)?;
        if start != JPEG_START {
            return Ok(None);
        }
        loop {
            reader.read_exact(&mut marker)?;
            let [0xFF, kind @ 0xC0..=0xFE, high, low] = marker else { return Ok(None) };
            body.resize(usize::from(u16::from_be_bytes([high, low])).saturating_sub(2), 0);
            reader.read_exact(&mut body)?;
            match (kind, &body[..]) {
                // A baseline, extended or progressive frame of 8 bits.
                (0xC0..=0xC2, &[8, a, b, c, d, ..]) => stored_size = Some([[c, d], [a, b]].map(u16::from_be_bytes)),
                (0xE1, [b'E', b'x', b'i', b'f', 0, 0, exif @ ..]) => orientation = Orientation::from_exif_chunk(exif),
                (START_OF_SCAN, _) => {
                    let orientation = orientation.unwrap_or(Orientation::NoTransforms);
                    let stored_size = stored_size.map(|size| size.map(usize::from));
                    let header = |stored_size| Self { stored_size, orientation, is_deep: false, pages: Pages::One };
                    return Ok(stored_size.map(header));
                }
                _ => {}
            }
        }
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
        let name = path.display().to_string();
        let refuse = |cause: String| Error::Photo { name: name.clone(), cause };
        let bytes = file::read(path, MAX_FILE_BYTES)?;
        if is_cut_short_jpeg(&bytes) || is_cut_short_png(&bytes) {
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

/// The decoder fills what is missing from a JPEG with grey and says nothing, so look for the end marker.
fn is_cut_short_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(JPEG_START) else { return false };
    // Step over the headers, where a thumbnail has an end marker of its own.
    while let &[0xFF, 0xC0..=0xFE, high, low, ..] = rest
        && rest[1] != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == JPEG_END)
}
