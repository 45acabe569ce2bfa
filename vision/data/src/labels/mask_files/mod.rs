//! Masks as image files, whose values are ids, classes or just "object".

mod file;
mod image;
mod interpretation;
mod legend;
mod meaning;
mod naming;
mod pairing;
mod per_object;
mod pieces;
mod pixel_value;
mod smoothing;

use std::path::Path;

use rayon::prelude::*;

use super::folder::name_of;
use super::json::Image;
use super::layout::Voc;
use super::listing::{ClassedPhoto, Listing, ONLY_CLASS};
use super::scalar::{Id, Number};
use super::{CheckOptions, Problem};
use crate::Result;
use file::MaskFile;
use interpretation::Interpretation;
use legend::{Class, Legend};
pub(super) use naming::suffix_among_photos;
use pairing::{MaskPath, Paired};
pub(super) use per_object::{only_photo, own_folders};
use pixel_value::PixelValue;

/// The masks of a photo, each with the index of its folder.
type Files = Vec<Result<(usize, MaskFile)>>;

impl Listing {
    /// Each folder inside `masks` is a class, except in Pascal VOC's layout. After each photo's masks it calls
    /// `progress` with the number of photos.
    pub(super) fn from_masks(
        photos: &Path,
        masks: &Path,
        voc: Option<&Voc>,
        options: &CheckOptions,
        progress: impl Fn(usize) + Sync,
    ) -> Result<Self> {
        let (as_classes, is_literal) = (options.masks_as_classes, options.literal_labels);
        let mut folders = if voc.is_some() { Vec::new() } else { pairing::class_folders(photos, masks)? };
        folders.push(masks.into());
        let mut problems = Vec::new();
        let paired = pairing::pair(photos, &folders, voc, &mut problems)?;
        let files = read(&paired, is_literal, progress);

        let mut by_folder = vec![Vec::new(); folders.len()];
        let shared = files.iter().flatten().flatten().filter(|(_, file)| file.object_class.is_none());
        shared.for_each(|(folder, file)| by_folder[*folder].push(file));
        let mut readings = Vec::new();
        for ((rank, folder), files) in (0..).zip(&folders).zip(&by_folder) {
            let name = if folder == masks { ONLY_CLASS.into() } else { name_of(folder) };
            let class = Class { rank: PixelValue::Number(rank), name };
            readings.push(match voc {
                Some(voc) => Interpretation::of_voc(voc, masks, files, as_classes, &mut problems)?,
                None if is_literal => Some(Interpretation::of_values(class)),
                None if folder != masks => Some(Interpretation::of_one_class(class, files, as_classes, &mut problems)),
                None if as_classes => Some(Interpretation::of_classes(Legend::near(masks)?.unwrap_or_default())),
                None if photos == masks && files.iter().all(|file| naming::has_ids_suffix(&file.path)) => {
                    Some(Interpretation::of_one_class(class, files, false, &mut problems))
                }
                None => Interpretation::unless_classes(class, masks, files, &mut problems),
            });
        }
        Ok(Self::from_files(paired, files, &readings, problems))
    }

    /// Each folder inside `root` holds a photo and its masks.
    pub(super) fn from_own_folders(root: &Path, progress: impl Fn(usize) + Sync) -> Result<Self> {
        let mut problems = Vec::new();
        let paired = per_object::in_own_folders(root, &mut problems)?;
        let files = read(&paired, false, progress);
        Ok(Self::from_files(paired, files, &[], problems))
    }

    fn from_files(
        paired: Vec<Paired>,
        files: Vec<Files>,
        readings: &[Option<Interpretation>],
        mut problems: Vec<Problem>,
    ) -> Self {
        let list = |(one, files): (Paired, _)| list(one.photo, files, readings);
        let (listed, by_photo): (Vec<_>, Vec<_>) = paired.into_par_iter().zip(files).map(list).unzip();
        problems.extend(by_photo.into_iter().flatten());
        Self::from_classes(listed, |at, class| (Id::Number(at as i128), class.name), problems)
    }
}

fn read(paired: &[Paired], is_literal: bool, progress: impl Fn(usize) + Sync) -> Vec<Files> {
    let read = |mask: &MaskPath| Ok((mask.folder, MaskFile::read(mask, is_literal)?));
    paired.par_iter().map(|one| one.masks.iter().map(read).collect()).inspect(|_| progress(paired.len())).collect()
}

/// Turns a photo's masks into annotations, and their size into its stated size.
fn list(photo: String, files: Files, readings: &[Option<Interpretation>]) -> (ClassedPhoto<Class>, Vec<Problem>) {
    let (mut size, mut annotations, mut problems) = (None, Vec::new(), Vec::new());
    for file in files {
        let (folder, file) = match file {
            Ok(file) => file,
            Err(error) => {
                problems.push(error.into());
                continue;
            }
        };
        if file.was_smoothed {
            let action = "they are cut at half the objects' brightness";
            problems.push(Problem::warning(file.path.display(), "its edges are smoothed", action));
        }
        let ([width, height], [wide, high]) = (file.pieces.size, *size.get_or_insert(file.pieces.size));
        let own = file.object_class.clone().map(|name| Class { rank: PixelValue::Number(0), name });
        let own = own.map(Interpretation::of_values);
        let found = match own.as_ref().or_else(|| readings[folder].as_ref()) {
            _ if [width, height] != [wide, high] => {
                Err(format!("it is {width}x{height}, but another mask of its photo is {wide}x{high}"))
            }
            Some(interpretation) => interpretation.annotations(&file, &mut problems),
            None => continue,
        };
        match found {
            Ok(found) => annotations.extend(found.into_iter().map(|(class, mut annotation)| {
                if own.is_some() {
                    annotation.id = Some(Id::Text(name_of(&file.path).into()));
                }
                (class, annotation.into())
            })),
            Err(cause) => problems.push(Problem::refusal(file.path.display(), cause)),
        }
    }
    let sides = [0, 1].map(|axis| size.map(|size| Number(size[axis] as f64)));
    ((Image::named(photo, sides).into(), annotations), problems)
}
