use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ebbtide_vision_data::{CocoDataset, Contrast, Dataset, Photo, Result};
use tiff::encoder::{TiffEncoder, colortype};
use weezl::BitOrder;
use weezl::encode::Encoder;

use crate::coco::clean;
use crate::{assert_refused, folder_with};

/// Neither side is a whole number of tiles, and rows of packed samples end within a byte.
const SIZE: [usize; 2] = [21, 19];
const TILE: usize = 16;
const SIGNED: u16 = 2;
const FLOAT: u16 = 3;

/// A file in layouts that the encoders at hand do not write.
#[derive(Clone, Debug)]
struct Tiff {
    size: [usize; 2],
    bits: usize,
    format: u16,
    photometric: u16,
    samples: usize,
    big_endian: bool,
    planar: bool,
    tiled: bool,
    lzw: bool,
    tags: Vec<(u16, Vec<u32>)>,
    no_data: Option<&'static str>,
}

impl Tiff {
    fn grey(bits: usize, format: u16) -> Self {
        let ([big_endian, planar, tiled, lzw], tags) = ([false; 4], Vec::new());
        Self {
            size: SIZE,
            bits,
            format,
            photometric: 1,
            samples: 1,
            big_endian,
            planar,
            tiled,
            lzw,
            tags,
            no_data: None,
        }
    }

    fn bytes(&self, number: u64, length: usize) -> Vec<u8> {
        let bytes = number.to_le_bytes().into_iter().take(length);
        if self.big_endian { bytes.rev().collect() } else { bytes.collect() }
    }

    fn row(&self, values: impl Iterator<Item = f64>) -> Vec<u8> {
        let numbers = values.map(|value| match (self.format, self.bits) {
            (FLOAT, 32) => (value as f32).to_bits().into(),
            (FLOAT, _) => value.to_bits(),
            _ => value as i64 as u64,
        });
        if self.bits.is_multiple_of(8) {
            return numbers.flat_map(|number| self.bytes(number, self.bits / 8)).collect();
        }
        let bits: Vec<_> = numbers.flat_map(|number| (0..self.bits).rev().map(move |at| number >> at & 1)).collect();
        bits.chunks(8).map(|byte| byte.iter().zip((0..8).rev()).map(|(&bit, at)| (bit as u8) << at).sum()).collect()
    }

    /// Asks `value(x, y, sample)`.
    fn save(&self, path: &Path, value: impl Fn(usize, usize, usize) -> f64) {
        let ([width, height], samples) = (self.size, self.samples);
        let [wide, high] = if self.tiled { [TILE; 2] } else { [width, 7] };
        let planes = if self.planar {
            Vec::from_iter((0..samples).map(|at| at..at + 1))
        } else {
            Vec::from_iter([0..samples; 1])
        };
        let (mut file, mut offsets, mut lengths) = (vec![0; 8], Vec::new(), Vec::new());
        for plane in planes {
            for (left, top) in (0..height).step_by(high).flat_map(|y| (0..width).step_by(wide).map(move |x| (x, y))) {
                offsets.push(file.len() as u32);
                for y in (top..top + high).filter(|&y| self.tiled || y < height) {
                    let places = (left..left + wide).flat_map(|x| plane.clone().map(move |sample| (x, sample)));
                    file.extend(self.row(places.map(|(x, sample)| value(x, y, sample))));
                }
                if self.lzw {
                    let plain = file.split_off(*offsets.last().unwrap() as usize);
                    file.extend(Encoder::with_tiff_size_switch(BitOrder::Msb, 8).encode(&plain).unwrap());
                }
                lengths.push(file.len() as u32 - offsets.last().unwrap());
            }
        }
        let mut tags = BTreeMap::from_iter(self.tags.clone());
        let single = [(256, width), (257, height), (262, self.photometric.into()), (277, samples)];
        tags.extend(single.map(|(tag, value)| (tag, vec![value as u32])));
        tags.extend([(258, vec![self.bits as u32; samples]), (339, vec![self.format.into(); samples])]);
        tags.extend([(259, vec![if self.lzw { 5 } else { 1 }]), (284, vec![1 + u32::from(self.planar)])]);
        match self.tiled {
            true => tags.extend([(322, vec![wide as u32]), (323, vec![high as u32]), (324, offsets), (325, lengths)]),
            false => tags.extend([(278, vec![high as u32]), (273, offsets), (279, lengths)]),
        }
        tags.extend(self.no_data.map(|text| (42113, text.bytes().chain([0]).map(u32::from).collect())));
        let mut directory = self.bytes(tags.len() as u64, 2);
        for (tag, values) in tags {
            let (kind, length) = if tag == 42113 { (2, 1) } else { (3, 2) };
            let mut field: Vec<_> = values.iter().flat_map(|&value| self.bytes(value.into(), length)).collect();
            if field.len() > 4 {
                let place = self.bytes(file.len() as u64, 4);
                file.extend(std::mem::replace(&mut field, place));
            }
            field.resize(4, 0);
            directory.extend(
                [self.bytes(tag.into(), 2), self.bytes(kind, 2), self.bytes(values.len() as u64, 4), field].concat(),
            );
        }
        let order = if self.big_endian { b"MM" } else { b"II" };
        let head = [order.to_vec(), self.bytes(42, 2), self.bytes(file.len() as u64, 4)].concat();
        fs::write(path, [&head, &file[8..], &directory, &[0; 4]].concat()).unwrap();
    }

    fn open(&self, contrast: Contrast, value: impl Fn(usize, usize, usize) -> f64) -> Result<Photo> {
        let folder = tempfile::tempdir().unwrap();
        self.save(&folder.path().join("a.tif"), value);
        Photo::open_with(folder.path().join("a.tif"), contrast)
    }
}

fn level(x: usize, y: usize, band: usize) -> u8 {
    (x * 11 + y * 3 + band * 80) as u8
}

fn picture(colour: impl Fn(usize, usize) -> [u8; 3]) -> Vec<u8> {
    (0..SIZE[0] * SIZE[1]).flat_map(|at| colour(at % SIZE[0], at / SIZE[0])).collect()
}

#[test]
fn every_depth_and_layout_gives_the_same_picture() {
    let depths = [(8, 1, 0.0, 1.0), (12, 1, 100.0, 15.0), (16, 1, 0.0, 1.0), (32, 1, 70_000.0, 9.0)];
    let signed = [(8, SIGNED, -128.0, 1.0), (16, SIGNED, -1024.0, 16.0), (32, SIGNED, -9.0, 2.0)];
    for (bits, format, black, step) in
        [&depths[..], &signed, &[(32, FLOAT, -0.5, 0.25), (64, FLOAT, 10.0, 4.0)]].concat()
    {
        let contrast = Contrast::Window { black: black as f32, white: (black + 255.0 * step) as f32 };
        // Grey, grey with alpha, two and three bands, RGB, and RGB with infrared.
        for (photometric, samples, extra) in
            [(1, 1, &[][..]), (1, 2, &[2]), (1, 2, &[0]), (1, 3, &[0, 0]), (2, 3, &[]), (2, 4, &[0])]
        {
            for layout in 0..16 {
                let [big_endian, planar, tiled, lzw] = [1, 2, 4, 8].map(|bit| layout & bit != 0);
                let tags = Vec::from_iter((!extra.is_empty()).then(|| (338, extra.to_vec())));
                let tiff =
                    Tiff { photometric, samples, big_endian, planar, tiled, lzw, tags, ..Tiff::grey(bits, format) };
                let photo = tiff.open(contrast, |x, y, band| black + f64::from(level(x, y, band)) * step);
                let expected = picture(|x, y| match (samples, extra) {
                    (2, [0]) => [level(x, y, 0), level(x, y, 1), 0],
                    (1 | 2, _) => [level(x, y, 0); 3],
                    _ => [0, 1, 2].map(|band| level(x, y, band)),
                });
                assert!(photo.unwrap().rgb() == expected, "{tiff:?}");
            }
        }
    }
}

#[test]
fn compressed_tiles_of_one_value_are_read_to_their_end() {
    for width in 17..=32 {
        let tiff = Tiff { size: [width, 32], tiled: true, lzw: true, ..Tiff::grey(8, 1) };
        assert!(tiff.open(Contrast::PerPhoto, |_, _, _| 7.0).unwrap().rgb().iter().all(|&level| level == 7));
    }
}

#[test]
fn a_palette_gives_its_colours() {
    for (bits, scale, big_endian) in [(8, 257, false), (8, 256, true), (8, 1, false), (4, 257, true)] {
        let colours = 1 << bits;
        let map = (0..3 * colours).map(|at| u32::from(level(at % colours, 0, at / colours)) * scale).collect();
        let tiff = Tiff { photometric: 3, big_endian, tags: vec![(320, map)], ..Tiff::grey(bits, 1) };
        let photo = tiff.open(Contrast::PerPhoto, |x, y, _| (x * y % colours) as f64).unwrap();
        assert!(photo.rgb() == picture(|x, y| [0, 1, 2].map(|band| level(x * y % colours, 0, band))), "{bits} {scale}");
    }
}

#[test]
fn a_deep_palette_keeps_its_contrast() {
    let map = (0..3 << 12).map(|at| 300 + at % (1 << 12)).collect();
    let tiff = Tiff { photometric: 3, tags: vec![(320, map)], ..Tiff::grey(12, 1) };
    let photo = tiff.open(Contrast::PerPhoto, |x, _, _| (x % 6) as f64).unwrap();
    assert!(photo.rgb() == picture(|x, _| [(x % 6 * 51) as u8; 3]));
}

/// Grey pages of 16 bits, each with its own band of the picture.
fn save_pages(path: &Path, sizes: &[[usize; 2]]) {
    let mut encoder = TiffEncoder::new(fs::File::create(path).unwrap()).unwrap();
    for (band, &[width, height]) in sizes.iter().enumerate() {
        let values = Vec::from_iter((0..width * height).map(|at| u16::from(level(at % width, at / width, band)) * 257));
        encoder.write_image::<colortype::Gray16>(width as u32, height as u32, &values).unwrap();
    }
}

#[test]
fn two_or_three_grey_pages_are_channels_and_other_stacks_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, window) = (folder.path().join("a.tif"), Contrast::Window { black: 0.0, white: 65_535.0 });
    let open = |sizes: &[[usize; 2]], contrast| {
        save_pages(&path, sizes);
        Photo::open_with(&path, contrast)
    };
    let first_page = picture(|x, y| [level(x, y, 0); 3]);
    assert!(open(&[SIZE; 3], window).unwrap().rgb() == picture(|x, y| [0, 1, 2].map(|band| level(x, y, band))));
    assert!(open(&[SIZE, [10, 9], [5, 4]], window).unwrap().rgb() == first_page);
    assert!(open(&[SIZE; 2], window).unwrap().rgb() == picture(|x, y| [level(x, y, 0), level(x, y, 1), 0]));
    assert_refused(open(&[SIZE; 5], window), "a stack of 5 pages");
    // A model without a rule of its own was trained on first pages.
    for count in [2, 3, 5] {
        assert!(open(&vec![SIZE; count], Contrast::FullRange).unwrap().rgb() == first_page);
    }
    save_pages(&path, &[SIZE; 3]);
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    assert_refused(Photo::open_with(&path, window), "its later pages are cut off");
}

#[test]
fn the_check_names_the_pages_that_would_go_unread() {
    let folder = folder_with(&clean(), 2);
    let (path, [width, height]) = (folder.path().join("0.png"), crate::SIZE);
    save_pages(&path, &[crate::SIZE; 4]);
    assert_refused(CocoDataset::open(folder.path()), "0.png: it is a stack of 4 pages");
    let mut encoder = TiffEncoder::new(fs::File::create(&path).unwrap()).unwrap();
    for level in [7, 8, 9] {
        encoder.write_image::<colortype::RGB8>(width as u32, height as u32, &vec![level; width * height * 3]).unwrap();
    }
    let dataset = CocoDataset::open(folder.path()).unwrap();
    assert!(matches!(dataset.problems(), [problem] if problem.cause == "it has 3 pages"));
    assert_eq!(dataset.get(0).unwrap().photo.rgb()[..3], [7; 3]);
}

#[test]
fn shallow_and_inverted_greys_span_black_to_white() {
    for (bits, photometric) in [(1, 0), (1, 1), (4, 1), (8, 0), (16, 0)] {
        let tiff = Tiff { photometric, ..Tiff::grey(bits, 1) };
        let photo = tiff.open(Contrast::FullRange, |x, _, _| (x % 2 * ((1 << bits) - 1)) as f64).unwrap();
        assert!(
            photo.rgb() == picture(|x, _| [if x % 2 == usize::from(photometric) { 255 } else { 0 }; 3]),
            "{tiff:?}"
        );
    }
}

#[test]
fn pixels_that_were_not_measured_are_black_and_leave_the_contrast_alone() {
    for (no_data, gap) in [
        (None, f64::NAN),
        (None, f64::INFINITY),
        (None, f32::MIN.into()),
        (Some("-777"), -777.0),
        (Some("-9999"), -9999.0),
        (None, -9999.0),
        (None, -32_768.0),
    ] {
        let tiff = Tiff { no_data, ..Tiff::grey(32, FLOAT) };
        let photo = tiff.open(Contrast::PerPhoto, |x, y, _| if y < 9 { gap } else { 500.0 + (x % 6) as f64 }).unwrap();
        assert!(photo.rgb() == picture(|x, y| [if y < 9 { 0 } else { (x % 6 * 51) as u8 }; 3]), "{gap}");
    }
}

#[test]
fn bands_that_are_not_one_picture_are_refused() {
    let open = |tiff: Tiff| tiff.open(Contrast::PerPhoto, |_, _, _| 0.0);
    assert_refused(open(Tiff { samples: 5, ..Tiff::grey(16, 1) }), "it has 5 bands");
    assert_refused(open(Tiff::grey(24, 1)), "samples of 24 bits");
    assert_refused(open(Tiff { photometric: 3, ..Tiff::grey(8, 1) }), "its palette of 0 colours");
}
