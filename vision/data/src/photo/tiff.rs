//! TIFF files as cameras, microscopes and GIS tools write them: grey, RGB, up to three bands or a palette, of any depth.
//!
//! The `tiff` crate undoes the compression. It refuses palettes, packed depths such as 12 bits and some inverted
//! greys, so the copy in memory is retagged as plain bands, and what the values mean is worked out here.

use std::error::Error;
use std::io::Cursor;

use image::RgbImage;
use image::metadata::Orientation;
use tiff::TiffError;
use tiff::decoder::{ChunkType, Decoder, DecodingResult, Limits};
use tiff::tags::{CompressionMethod, PhotometricInterpretation as Photometric, PlanarConfiguration, SampleFormat, Tag};

use super::pixels::{DeepPixels, Pixels};
use super::{Header, Pages, check_size};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const STARTS: [&[u8]; 4] = [b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"];
const MAX_CHUNK_BYTES: usize = 4 << 30;

/// The bits of `NewSubfileType` that mark a preview or a mask of transparency.
const AUXILIARY: u32 = 0b101;

/// How a page of a file is stored.
pub(super) struct Tiff {
    pub(super) header: Header,
    /// Where its tags are in the file.
    directory: u64,
    /// The pages that hold its second and third band, if any do.
    channels: Vec<Tiff>,
    photometric: Photometric,
    format: SampleFormat,
    bits: usize,
    /// In a pixel, with alpha and the like.
    samples: usize,
    /// The leading samples that are the picture: 1 to 3.
    bands: usize,
    is_planar: bool,
    /// Of a strip or a tile.
    chunk_size: [usize; 2],
    palette: Vec<[u16; 3]>,
    no_data: Option<f32>,
}

impl Tiff {
    /// Gives nothing for other formats, and for colour spaces such as CMYK, which the `image` crate converts.
    pub(super) fn read(bytes: &[u8]) -> Result<Option<Self>> {
        if !STARTS.iter().any(|start| bytes.starts_with(start)) {
            return Ok(None);
        }
        let mut decoder = Decoder::new(Cursor::new(bytes))?;
        let Some(mut first) = Self::of_page(&mut decoder)? else { return Ok(None) };
        let (is_grey, mut others) = (first.bands == 1 && first.palette.is_empty(), Vec::new());
        while decoder.more_images() {
            match decoder.next_image() {
                Ok(()) => {}
                // ImageJ lists the other channels at the very end of a file.
                Err(TiffError::IoError(_)) if is_grey => return Err("its later pages are cut off".into()),
                Err(_) => break,
            }
            if decoder.get_tag_u32(Tag::NewSubfileType).unwrap_or(0) & AUXILIARY == 0 {
                let page = Self::of_page(&mut decoder).ok().flatten();
                others.extend(page.filter(|page| page.kind() == first.kind()));
            }
        }
        match others.len() + 1 {
            1 => {}
            2 | 3 if is_grey => first.channels = others,
            count if is_grey => first.header.pages = Pages::Stack(count),
            count => first.header.pages = Pages::Pictures(count),
        }
        Ok(Some(first))
    }

    fn of_page(decoder: &mut Decoder<Cursor<&[u8]>>) -> Result<Option<Self>> {
        let directory = decoder.ifd_pointer().ok_or("it has no page")?.0;
        let mut list = |tag| decoder.find_tag_unsigned_vec::<u16>(tag).map(Option::unwrap_or_default);
        let mut first = |tag| list(tag).map(|values| values.first().copied().unwrap_or(1));
        let Some(
            photometric @ (Photometric::WhiteIsZero
            | Photometric::BlackIsZero
            | Photometric::RGB
            | Photometric::RGBPalette),
        ) = Photometric::from_u16(first(Tag::PhotometricInterpretation)?)
        else {
            return Ok(None);
        };
        let (bits, samples) = (usize::from(first(Tag::BitsPerSample)?), usize::from(first(Tag::SamplesPerPixel)?));
        let format = SampleFormat::from_u16_exhaustive(first(Tag::SampleFormat)?);
        let is_jpeg = first(Tag::Compression)? == CompressionMethod::ModernJPEG.to_u16();
        let is_readable = match format {
            _ if is_jpeg => bits == 8,
            SampleFormat::Uint => matches!(bits, 1..=16 | 32 | 64),
            _ => matches!(bits, 8 | 16 | 32 | 64),
        };
        if !is_readable {
            return Err(format!("its samples of {bits} bits are not supported").into());
        }
        let is_planar = first(Tag::PlanarConfiguration)? == PlanarConfiguration::Planar.to_u16();
        let orientation = first(Tag::Orientation).ok().and_then(|code| Orientation::from_exif(code.try_into().ok()?));
        let alphas = list(Tag::ExtraSamples)?.iter().filter(|&&kind| kind != 0).count();
        let bands = match (photometric, samples - alphas) {
            (Photometric::RGB, _) if samples >= 3 => 3,
            (Photometric::WhiteIsZero | Photometric::BlackIsZero, bands @ 1..=3) => bands,
            (Photometric::RGBPalette, _) => 1,
            (_, bands) => return Err(format!("it has {bands} bands; save up to three of them").into()),
        };
        let has_palette = photometric == Photometric::RGBPalette;
        let palette = if has_palette { palette(&list(Tag::ColorMap)?, bits)? } else { Vec::new() };
        let no_data = decoder.get_tag_ascii_string(Tag::GdalNodata).ok().and_then(|text| text.trim().parse().ok());
        let [stored_size, mut chunk_size] = [decoder.dimensions()?, decoder.chunk_dimensions()]
            .map(|size| <[u32; 2]>::from(size).map(|side| side as usize));
        if decoder.get_chunk_type() == ChunkType::Strip {
            chunk_size[1] = chunk_size[1].min(stored_size[1]);
        }
        let is_deep = bits > 8 || (!has_palette && format != SampleFormat::Uint);
        let orientation = orientation.unwrap_or(Orientation::NoTransforms);
        let (header, channels) = (Header { stored_size, orientation, is_deep, pages: Pages::One }, Vec::new());
        Ok(Some(Self {
            header,
            directory,
            channels,
            photometric,
            format,
            bits,
            samples,
            bands,
            is_planar,
            chunk_size,
            palette,
            no_data,
        }))
    }

    /// Pages that differ in this, such as a thumbnail or a slide's label, are not parts of one picture.
    fn kind(&self) -> impl PartialEq {
        (self.header.stored_size, self.photometric, self.format, self.bits, self.bands)
    }

    pub(super) fn decode(&self, mut bytes: Vec<u8>, with_channels: bool) -> Result<Pixels> {
        let channels = if with_channels { &self.channels[..] } else { &[] };
        let bands = if self.palette.is_empty() { self.bands + channels.len() } else { 3 };
        let mut for_each_value = |visit: &mut dyn FnMut(usize, usize, f32)| {
            [self].into_iter().chain(channels).enumerate().try_for_each(|(channel, page)| {
                page.for_each_value(&mut bytes, |pixel, band, value| match self.palette.get(value as usize) {
                    Some(colour) => (0..3).for_each(|band| visit(pixel, band, colour[band].into())),
                    None => visit(pixel, channel + band, value as f32),
                })
            })
        };
        let (size, greatest) = (self.header.stored_size.map(|side| side as u32), (self.bits as f32).exp2() - 1.0);
        let is_inverted = self.photometric == Photometric::WhiteIsZero;
        let mirror = match self.format {
            SampleFormat::Uint => greatest,
            SampleFormat::Int => -1.0,
            _ => 1.0,
        };
        let brightness = |value: f32| if is_inverted { mirror - value } else { value };
        if self.header.is_deep {
            let mut values = vec![0.0; size[0] as usize * size[1] as usize * bands];
            for_each_value(&mut |pixel, band, value| values[pixel * bands + band] = brightness(value))?;
            let full_scale = match (self.format, self.bits, self.photometric) {
                (SampleFormat::Uint, 16, _) => Some(greatest),
                (SampleFormat::IEEEFP, 32, Photometric::RGB) => Some(1.0),
                _ => None,
            };
            let no_data = self.no_data.map(brightness);
            return Ok(Pixels::Deep(DeepPixels { size, bands, values, full_scale, no_data }));
        }
        let mut image = RgbImage::new(size[0], size[1]);
        let pixels = image.as_chunks_mut::<3>().0;
        let level = |value| match self.palette.is_empty() {
            true => (brightness(value) * (255.0 / greatest) + 0.5) as u8,
            false => (value / 256.0) as u8,
        };
        for_each_value(&mut |pixel, band, value| match bands {
            1 => pixels[pixel] = [level(value); 3],
            _ => pixels[pixel][band] = level(value),
        })?;
        Ok(Pixels::Bytes(image))
    }

    /// The values of a mask of one band. Those below 0 become 0, as does the mark for no data.
    pub(super) fn numbers(&self, bytes: &mut [u8]) -> Result<Option<Vec<u32>>> {
        if !matches!(self.header.pages, Pages::One) || !self.channels.is_empty() {
            return Err("it is a stack of pages, and a mask is one; save each slice and its photo apart".into());
        }
        match self.bands {
            1 => {}
            2 => return Err("it has 2 bands, and a mask has one band or colours; save the ids alone".into()),
            _ => return Ok(None),
        }
        let (mut numbers, mut stray) = (vec![0; self.header.stored_size.iter().product()], None);
        self.for_each_value(bytes, |pixel, _, value| {
            if value > 0.0 && Some(value as f32) != self.no_data {
                numbers[pixel] = value as u32;
                stray = stray.or((f64::from(value as u32) != value).then_some(value));
            }
        })?;
        match stray {
            Some(value) => Err(format!("its value {value} is not an id: a whole number of up to 32 bits").into()),
            None => Ok(Some(numbers)),
        }
    }

    /// Tells `visit` the pixel, the band and the value. It goes by chunks, since the crate's reader of whole images
    /// overruns the planes of a tiled file.
    fn for_each_value(&self, bytes: &mut [u8], mut visit: impl FnMut(usize, usize, f64)) -> Result<()> {
        check_size(self.chunk_size)?;
        let ([width, height], [chunk_width, chunk_height]) = (self.header.stored_size, self.chunk_size);
        let (across, down) = (width.div_ceil(chunk_width), height.div_ceil(chunk_height));
        // A tile is read with its padding: reading only a part of each row can lose the end of an LZW stream.
        let units = if self.is_packed() { self.bits } else { 1 };
        let mut tags = vec![
            (Tag::PhotometricInterpretation, Photometric::BlackIsZero.to_u16().into()),
            (Tag::ImageWidth, (across * chunk_width * units) as u32),
            (Tag::TileWidth, (chunk_width * units) as u32),
        ];
        tags.extend(self.is_packed().then_some((Tag::BitsPerSample, 1)));
        retag(bytes, self.directory, &tags).ok_or("its directory is cut short")?;
        let mut limits = Limits::default();
        (limits.decoding_buffer_size, limits.intermediate_buffer_size) = (MAX_CHUNK_BYTES, MAX_CHUNK_BYTES);
        let mut decoder = Decoder::new(Cursor::new(bytes))?.with_limits(limits);

        let (planes, stride, bands) = if self.is_planar { (self.bands, 1, 1) } else { (1, self.samples, self.bands) };
        for index in 0..planes * down * across {
            let chunk = decoder.read_chunk(index as u32)?;
            let (plane, left, top) =
                (index / across / down, index % across * chunk_width, index / across % down * chunk_height);
            for y in top..height.min(top + chunk_height) {
                let row = self.row(&chunk, y - top, chunk_width * stride);
                for (pixel, values) in (y * width + left..(y + 1) * width).zip(row.chunks_exact(stride)) {
                    (0..bands).for_each(|band| visit(pixel, plane + band, values[band]));
                }
            }
        }
        Ok(())
    }

    fn is_packed(&self) -> bool {
        !self.bits.is_multiple_of(8)
    }

    /// Row `y` of a chunk whose rows hold `count` samples.
    fn row(&self, chunk: &DecodingResult, y: usize, count: usize) -> Vec<f64> {
        macro_rules! floats {
            ($values:ident) => {
                $values[y * count..][..count].iter().map(|&value| value as f64).collect()
            };
        }
        match chunk {
            DecodingResult::U8(bytes) if self.is_packed() => {
                let row = &bytes[y * (count * self.bits).div_ceil(8)..];
                let push = |value: u16, at: usize| value << 1 | u16::from(row[at / 8] >> (7 - at % 8) & 1);
                (0..count).map(|at| (at * self.bits..(at + 1) * self.bits).fold(0, push).into()).collect()
            }
            DecodingResult::U8(values) => floats!(values),
            DecodingResult::U16(values) => floats!(values),
            DecodingResult::U32(values) => floats!(values),
            DecodingResult::U64(values) => floats!(values),
            DecodingResult::I8(values) => floats!(values),
            DecodingResult::I16(values) => floats!(values),
            DecodingResult::I32(values) => floats!(values),
            DecodingResult::I64(values) => floats!(values),
            DecodingResult::F16(values) => values[y * count..][..count].iter().map(|value| value.to_f64()).collect(),
            DecodingResult::F32(values) => floats!(values),
            DecodingResult::F64(values) => values[y * count..][..count].to_vec(),
        }
    }
}

/// A colour map holds all the reds, then the greens, then the blues.
fn palette(map: &[u16], bits: usize) -> Result<Vec<[u16; 3]>> {
    let colours = map.len() / 3;
    if bits > 16 || colours < 1 << bits {
        return Err(format!("its palette of {colours} colours is too short for {bits} bits").into());
    }
    // Its entries should have 16 bits, but some programs write 8.
    let shift = if map.iter().all(|&entry| entry < 256) { 8 } else { 0 };
    Ok((0..colours).map(|at| [0, 1, 2].map(|band| map[band * colours + at] << shift)).collect())
}

/// Makes a directory the file's first, and gives a single value to each of these tags that it has.
fn retag(bytes: &mut [u8], directory: u64, tags: &[(Tag, u32)]) -> Option<()> {
    const LONG: u64 = 4;
    let is_little_endian = bytes.starts_with(b"II");
    let shift = |at: usize, length: usize| 8 * if is_little_endian { at } else { length - 1 - at };
    let get = |field: &[u8]| (0..field.len()).map(|at| u64::from(field[at]) << shift(at, field.len())).sum::<u64>();
    let set = |field: &mut [u8], value: u64| {
        (0..field.len()).for_each(|at| field[at] = (value >> shift(at, field.len())) as u8);
    };
    // BigTIFF has wider offsets and counts.
    let (word, count_bytes) = if get(bytes.get(2..4)?) == 43 { (8, 8) } else { (4, 2) };
    set(bytes.get_mut(word..2 * word)?, directory);
    let (count, entries) = bytes.get_mut(directory as usize..)?.split_at_mut_checked(count_bytes)?;
    for entry in entries.chunks_exact_mut(4 + 2 * word).take(get(count) as usize) {
        if let Some(&(_, value)) = tags.iter().find(|(tag, _)| u64::from(tag.to_u16()) == get(&entry[..2])) {
            set(&mut entry[2..4], LONG);
            set(&mut entry[4..4 + word], 1);
            set(&mut entry[4 + word..8 + word], value.into());
        }
    }
    Some(())
}
