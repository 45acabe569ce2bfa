//! The values of one mask file.

use std::io::Cursor;
use std::path::Path;

use image::metadata::Orientation;
use png::{ColorType, Transformations};

use super::pixel_value::{BLACK, Colour, PLOTTED_ZERO, PixelValue, VOID};
use crate::photo::{self, PhotoFile, check_size};
use crate::{Contrast, Error, Result, file};

/// Stands for the palette's index 0 where that is not the background.
const FIRST_INDEX: u64 = 256;

/// A file's own values: palette indices are not turned into colours, nor 16 bits into 8.
pub(super) struct MaskImage {
    pub(super) size: [usize; 2],
    pub(super) is_jpeg: bool,
    is_literal: bool,
    bytes: Vec<u8>,
    row_bytes: usize,
    sample_bits: usize,
    pixel_bits: usize,
    alpha_bits: usize,
    kind: Kind,
}

enum Kind {
    Grey,
    Rgb,
    /// The value of each index, and the colours if they tell the indices in use apart.
    Indexed(Vec<u64>, Vec<Colour>),
}

impl MaskImage {
    /// In a literal reading no colour of a PNG file is taken for the background, except the void of a palette.
    pub(super) fn read(path: &Path, is_literal: bool) -> Result<Self> {
        let bytes = file::read(path, photo::MAX_FILE_BYTES)?;
        if bytes.starts_with(photo::PNG_START) {
            return Self::of_png(&bytes, is_literal).map_err(|cause| Error::Annotations { path: path.into(), cause });
        }
        let is_jpeg = bytes.starts_with(photo::JPEG_START);
        let mut file = PhotoFile::of(path, bytes)?;
        let (size, is_deep) = (file.header.stored_size, file.header.is_deep);
        let (bytes, sample_bits, samples, kind) = match file.numbers()? {
            Some(numbers) => {
                let width = numbers.iter().fold(0, |all, number| all | number).max(1).ilog2() as usize / 8 + 1;
                let width = width.max(1 + usize::from(is_deep));
                let bytes = numbers.iter().flat_map(|number| number.to_be_bytes().into_iter().skip(4 - width));
                (bytes.collect(), 8 * width, 1, Kind::Grey)
            }
            None if is_deep => {
                let cause = "it has colours of more than 8 bits; save its ids as one band".into();
                return Err(Error::Annotations { path: path.into(), cause });
            }
            None => (file.decode(Orientation::NoTransforms, Contrast::default())?.into_rgb(), 8, 3, Kind::Rgb),
        };
        let pixel_bits = sample_bits * samples;
        let row_bytes = size[0] * pixel_bits / 8;
        Ok(Self { size, is_jpeg, is_literal, bytes, row_bytes, sample_bits, pixel_bits, alpha_bits: 0, kind })
    }

    fn of_png(file: &[u8], is_literal: bool) -> Result<Self, String> {
        let unreadable = |cause: png::DecodingError| format!("not a readable PNG ({cause})");
        let mut decoder = png::Decoder::new(Cursor::new(file));
        decoder.set_transformations(Transformations::IDENTITY);
        let size = <[u32; 2]>::from(decoder.read_header_info().map_err(unreadable)?.size()).map(|side| side as usize);
        check_size(size)?;
        let mut reader = decoder.read_info().map_err(unreadable)?;
        let mut bytes = vec![0; reader.output_buffer_size().unwrap_or_default()];
        let frame = reader.next_frame(&mut bytes).map_err(unreadable)?;
        if [frame.width, frame.height].map(|side| side as usize) != size {
            return Err("it is an animation".into());
        }
        let has_alpha = matches!(frame.color_type, ColorType::GrayscaleAlpha | ColorType::Rgba);
        let sample_bits = frame.bit_depth as usize;
        let mut image = Self {
            size,
            is_jpeg: false,
            is_literal,
            bytes,
            row_bytes: frame.line_size,
            sample_bits,
            pixel_bits: frame.color_type.samples() * sample_bits,
            alpha_bits: if has_alpha { sample_bits } else { 0 },
            kind: if frame.color_type.samples() < 3 { Kind::Grey } else { Kind::Rgb },
        };
        if frame.color_type == ColorType::Indexed {
            let [palette, alphas] = [&reader.info().palette, &reader.info().trns].map(|chunk| chunk.as_deref());
            image.kind = image.indexed(palette.unwrap_or_default().as_chunks().0, alphas.unwrap_or_default());
        }
        Ok(image)
    }

    /// Index 0 is the background, unless an image editor has put the black or the transparent entry elsewhere.
    fn indexed(&self, palette: &[Colour], alphas: &[u8]) -> Kind {
        let mut is_used = [false; 256];
        (0..self.size[1]).for_each(|y| (0..self.size[0]).for_each(|x| is_used[self.stored(x, y) as usize] = true));
        let used: Vec<_> = (0..256).filter(|&index| is_used[index]).collect();
        let mut colours: Vec<_> = used.iter().map(|&index| palette.get(index)).collect();
        colours.sort();
        let are_distinct = colours.windows(2).all(|pair| pair[0] != pair[1]);
        let is_clear = |index: usize| !self.is_literal && alphas.get(index) == Some(&0);
        let is_black = |index: usize| !self.is_literal && are_distinct && palette.get(index) == Some(&BLACK);
        let first_such = |test: &dyn Fn(usize) -> bool| [0].iter().chain(&used).copied().find(|&index| test(index));
        let background = first_such(&is_clear).or(first_such(&is_black)).unwrap_or(0);
        let value = |index: usize| match index {
            _ if index == background || is_clear(index) => 0,
            255 if palette.get(index) == Some(&VOID) => 0,
            0 if is_black(0) => 0,
            0 => FIRST_INDEX,
            _ => index as u64,
        };
        Kind::Indexed((0..256).map(value).collect(), if are_distinct { palette.to_vec() } else { Vec::new() })
    }

    fn stored(&self, x: usize, y: usize) -> u64 {
        let (bits, first_bit) = (self.pixel_bits, x * self.pixel_bits);
        let bytes = &self.bytes[y * self.row_bytes + first_bit / 8..][..bits.div_ceil(8)];
        match bits {
            ..8 => u64::from(bytes[0] << (first_bit % 8) >> (8 - bits)),
            _ => bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)),
        }
    }

    /// 0 is the background.
    pub(super) fn value(&self, x: usize, y: usize) -> u64 {
        let stored = self.stored(x, y);
        let value = stored >> self.alpha_bits;
        let [.., red, green, blue] = value.to_be_bytes();
        match &self.kind {
            Kind::Indexed(values, _) => values[stored as usize],
            _ if self.alpha_bits > 0 && stored.trailing_zeros() as usize >= self.alpha_bits => 0,
            _ if self.is_literal => value,
            Kind::Rgb if self.sample_bits == 8 && matches!([red, green, blue], VOID | PLOTTED_ZERO) => 0,
            _ => value,
        }
    }

    /// How a value looks. An index without a colour of its own looks black.
    pub(super) fn colour(&self, value: u64) -> Colour {
        let greatest = (1 << self.sample_bits) - 1;
        let level = |sample: usize| ((value >> (sample * self.sample_bits) & greatest) * 255 / greatest) as u8;
        match &self.kind {
            Kind::Grey => [level(0); 3],
            Kind::Rgb => [2, 1, 0].map(level),
            Kind::Indexed(_, palette) => {
                palette.get((value % FIRST_INDEX) as usize).copied().filter(|_| value != 0).unwrap_or(BLACK)
            }
        }
    }

    pub(super) fn pixel_value(&self, value: u64) -> PixelValue {
        let colour = self.colour(value);
        match self.kind {
            Kind::Indexed(..) if colour == BLACK => PixelValue::Number(value),
            Kind::Indexed(..) => PixelValue::Indexed(value % FIRST_INDEX, colour),
            Kind::Grey => PixelValue::Number(value),
            Kind::Rgb if self.sample_bits == 8 => PixelValue::Colour(colour),
            Kind::Rgb if value >> 16 == value & 0xFFFF_FFFF => PixelValue::Number(value >> 32),
            Kind::Rgb => PixelValue::Colour(colour),
        }
    }
}
