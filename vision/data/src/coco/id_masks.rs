//! A folder of photos beside a folder of PNG files, in which each value but 0 marks one object.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::Path;

use png::{ColorType, Transformations};

use super::Problem;
use super::entry::MAX_OBJECTS;
use super::json::{Annotation, Image};
use super::layout::{children, has_extension, name_of};
use super::listing::{Listed, Listing, ONLY_CLASS, Placed};
use super::outline::{Counts, Outline, Runs};
use super::scalar::{Id, Number};
use crate::photo::{self, check_size};
use crate::{Result, file};

const PHOTO_EXTENSIONS: [&str; 7] = ["jpg", "jpeg", "png", "tif", "tiff", "bmp", "webp"];
const MASK_SUFFIXES: [&str; 8] = ["", "_mask", "_masks", "-mask", "_label", "_labels", "_instances", "_seg"];
const MAX_RUNS: usize = 1 << 25;
/// The colour of index 255 in Pascal VOC's palette, which marks the borders that belong to no object.
const VOID: [u8; 3] = [224, 224, 192];

impl Listing {
    /// Pairs files by their stems. Each folder inside `masks` is a class.
    pub(super) fn from_id_masks(photos: &Path, masks: &Path) -> Result<Self> {
        let stem = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let (mut listed, mut problems) = (BTreeMap::<String, Listed>::new(), Vec::new());
        for path in children(photos)?.iter().filter(|path| has_extension(path, &PHOTO_EXTENSIONS)) {
            let image = Image { id: Id::Number(0), file_name: name_of(path), width: None, height: None };
            if let Some(other) = listed.insert(stem(path), Listed { image, annotations: vec![], id_masks: vec![] }) {
                let cause = format!("it would have the same masks as {}", other.image.file_name);
                problems.push(Problem::refusal(path.display(), cause));
            }
        }
        let class_folders = children(masks)?.into_iter().filter(|path| path.is_dir());
        let classes = class_folders.map(|folder| (name_of(&folder), folder)).chain([(ONLY_CLASS.into(), masks.into())]);
        let mut categories = Vec::new();
        for (category, (class, folder)) in (0..).zip(classes) {
            categories.push((Id::Number(category.into()), class));
            for path in children(&folder)?.into_iter().filter(|path| has_extension(path, &PHOTO_EXTENSIONS)) {
                let own = stem(&path);
                let mut stems = MASK_SUFFIXES.iter().filter_map(|suffix| own.strip_suffix(suffix));
                match stems.find(|stem| listed.contains_key(*stem)).and_then(|stem| listed.get_mut(stem)) {
                    Some(photo) => photo.id_masks.push((category, path)),
                    None => {
                        let cause = format!("its photo is missing from {}", photos.display());
                        problems.push(Problem::refusal(path.display(), cause));
                    }
                }
            }
        }
        let (photos, unlabelled) = listed.into_values().partition::<Vec<_>, _>(|photo| !photo.id_masks.is_empty());
        let left_out = |photo: Listed| Problem::warning(photo.image.file_name, "it has no mask file", "left out");
        problems.extend(unlabelled.into_iter().map(left_out));
        Ok(Self { photos, categories, problems })
    }
}

impl Listed {
    /// Turns the PNG files into annotations, and their size into the photo's stated size.
    pub(super) fn read_id_masks(&mut self, problems: &mut Vec<Problem>) {
        for (category, path) in std::mem::take(&mut self.id_masks) {
            if let Err(cause) = self.read_id_mask(category, &path, problems) {
                problems.push(Problem::refusal(path.display(), cause));
            }
        }
    }

    fn read_id_mask(&mut self, category: u32, path: &Path, problems: &mut Vec<Problem>) -> Result<(), String> {
        let ids = IdImage::read(path)?;
        let [width, height] = ids.size;
        if let Some([wide, high]) = self.image.stated_size().filter(|&other| other != ids.size) {
            return Err(format!("it is {width}x{height}, but another mask of its photo is {wide}x{high}"));
        }
        let size = [height, width].map(|side| Number(side as f64));
        [self.image.height, self.image.width] = size.map(Some);
        let objects = ids.runs()?;
        if objects.len() == 1 && objects.keys().all(|id| [0xFF, 0xFFFF, 0xFF_FFFF].contains(id)) {
            problems.push(Problem::warning(path.display(), "it is black and white", "all the white is one object"));
        }
        // Smoothing leaves many values, each in specks along the edges.
        let is_specks =
            |counts: &&Vec<u32>| counts.iter().skip(1).step_by(2).sum::<u32>() < counts.len() as u32 * 3 / 4;
        if objects.len() >= 16 && objects.values().filter(is_specks).count() > objects.len() * 3 / 4 {
            let count = objects.len();
            return Err(format!("its {count} values lie in specks; ids must not be smoothed or pass through JPEG"));
        }
        self.annotations.extend(objects.into_iter().map(|(id, counts)| {
            let segmentation = Some(Outline::Runs(Runs { size, counts: Counts::Plain(counts) }));
            let annotation = Annotation { id: Some(Id::Number(id.into())), segmentation, ..Annotation::default() };
            Placed { place: 0, category, annotation }
        }));
        Ok(())
    }
}

/// A PNG's own values: palette indices are not turned into colours, nor 16 bits into 8.
struct IdImage {
    size: [usize; 2],
    bytes: Vec<u8>,
    row_bytes: usize,
    pixel_bits: usize,
    alpha_bits: usize,
    void: Option<u64>,
}

impl IdImage {
    fn read(path: &Path) -> Result<Self, String> {
        let unreadable = |cause: png::DecodingError| format!("not a readable PNG ({cause})");
        let (file, _) = file::open(path, photo::MAX_FILE_BYTES).map_err(|cause| cause.to_string())?;
        let mut decoder = png::Decoder::new(BufReader::new(file));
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
        let palette = reader.info().palette.as_deref().filter(|_| frame.color_type == ColorType::Indexed);
        Ok(Self {
            size,
            bytes,
            row_bytes: frame.line_size,
            pixel_bits: frame.color_type.samples() * frame.bit_depth as usize,
            alpha_bits: if has_alpha { frame.bit_depth as usize } else { 0 },
            void: palette.and_then(|palette| (palette.get(255 * 3..) == Some(&VOID)).then_some(255)),
        })
    }

    fn id(&self, x: usize, y: usize) -> u64 {
        let (bits, first_bit) = (self.pixel_bits, x * self.pixel_bits);
        let bytes = &self.bytes[y * self.row_bytes + first_bit / 8..][..bits.div_ceil(8)];
        let value = match bits {
            ..8 => u64::from(bytes[0] << (first_bit % 8) >> (8 - bits)),
            _ => bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)),
        };
        let transparent = self.alpha_bits > 0 && value.trailing_zeros() as usize >= self.alpha_bits;
        if transparent || Some(value) == self.void { 0 } else { value >> self.alpha_bits }
    }

    /// Each id's run lengths, in one pass down the columns.
    fn runs(&self) -> Result<BTreeMap<u64, Vec<u32>>, String> {
        let [width, height] = self.size;
        let pixels = (0..width).flat_map(|x| (0..height).map(move |y| self.id(x, y)));
        let mut objects = BTreeMap::<u64, (u32, Vec<u32>)>::new();
        let (mut current, mut start, mut runs) = (0, 0, 0);
        for (at, id) in (0..).zip(pixels.chain([0])) {
            if id == current {
                continue;
            }
            if current != 0 {
                let (end, counts) = objects.entry(current).or_default();
                counts.extend([start - *end, at - start]);
                (*end, runs) = (at, runs + 1);
                if objects.len() > MAX_OBJECTS || runs > MAX_RUNS {
                    return Err(format!("it is past the limit of {MAX_OBJECTS} objects and {MAX_RUNS} runs of pixels"));
                }
            }
            (current, start) = (id, at);
        }
        let close = |(end, counts): (u32, Vec<u32>)| [&counts[..], &[(width * height) as u32 - end]].concat();
        Ok(objects.into_iter().map(|(id, object)| (id, close(object))).collect())
    }
}
