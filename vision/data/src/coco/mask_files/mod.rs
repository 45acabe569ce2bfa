//! A folder of photos beside a folder of masks, whose values are ids, classes or just "object".

mod file;
mod image;
mod interpretation;
mod legend;
mod meaning;
mod pairing;
mod pieces;
mod pixel_value;
mod smoothing;

use std::collections::BTreeSet;
use std::path::Path;

use rayon::prelude::*;

use super::folder::{children, name_of};
use super::json::Image;
use super::layout::Voc;
use super::listing::{ListedAnnotation, ListedPhoto, Listing, ONLY_CLASS};
use super::scalar::{Id, Number};
use super::{CheckOptions, Problem};
use crate::Result;
use file::MaskFile;
use interpretation::{Interpretation, LabelledAnnotation};
use legend::{Class, Legend};
use pairing::{MaskPath, Paired};
use pixel_value::PixelValue;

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
        let mut folders = if voc.is_some() { Vec::new() } else { children(masks)? };
        folders.retain(|path| path.is_dir());
        folders.push(masks.into());
        let mut problems = Vec::new();
        let paired = pairing::pair(photos, &folders, voc, &mut problems)?;
        let read = |mask: &MaskPath| Ok((mask.folder, MaskFile::read(mask, is_literal)?));
        let read_all = |one: &Paired| one.masks.iter().map(read).collect::<Vec<Result<_>>>();
        let files: Vec<_> = paired.par_iter().map(read_all).inspect(|_| progress(paired.len())).collect();

        let mut by_folder = vec![Vec::new(); folders.len()];
        files.iter().flatten().flatten().for_each(|(folder, file)| by_folder[*folder].push(file));
        let mut readings = Vec::new();
        for ((rank, folder), files) in (0..).zip(&folders).zip(&by_folder) {
            let name = if folder == masks { ONLY_CLASS.into() } else { name_of(folder) };
            let class = Class { rank: PixelValue::Number(rank), name };
            readings.push(match voc {
                Some(voc) => Interpretation::of_voc(voc, masks, files, as_classes, &mut problems)?,
                None if is_literal => Some(Interpretation::of_values(class)),
                None if folder != masks => Some(Interpretation::of_one_class(class, files, as_classes, &mut problems)),
                None if as_classes => Some(Interpretation::of_classes(Legend::near(masks)?.unwrap_or_default())),
                None => Interpretation::unless_classes(class, masks, files, &mut problems),
            });
        }

        let list = |(one, files): (Paired, _)| list(one.photo, files, &readings);
        let (listed, by_photo): (Vec<_>, Vec<_>) = paired.into_par_iter().zip(files).map(list).unzip();
        problems.extend(by_photo.into_iter().flatten());
        let classes = listed.iter().flat_map(|(_, objects)| objects).map(|(class, _)| class);
        let classes: Vec<_> = BTreeSet::from_iter(classes).into_iter().cloned().collect();
        let place = |(class, annotation)| ListedAnnotation {
            place: 0,
            category: classes.partition_point(|other| *other < class) as u32,
            annotation,
        };
        let listed = listed.into_iter();
        let photos = listed
            .map(|(image, all)| ListedPhoto { image, annotations: all.into_iter().map(place).collect() })
            .collect();
        let categories = (0..).map(Id::Number).zip(classes.into_iter().map(|class| class.name)).collect();
        Ok(Self { photos, categories, problems })
    }
}

/// Turns a photo's masks into annotations, and their size into its stated size.
fn list(
    photo: String,
    files: Vec<Result<(usize, MaskFile)>>,
    readings: &[Option<Interpretation>],
) -> ((Image, Vec<LabelledAnnotation>), Vec<Problem>) {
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
        let found = match &readings[folder] {
            _ if [width, height] != [wide, high] => {
                Err(format!("it is {width}x{height}, but another mask of its photo is {wide}x{high}"))
            }
            Some(interpretation) => interpretation.annotations(&file, &mut problems),
            None => continue,
        };
        match found {
            Ok(found) => annotations.extend(found),
            Err(cause) => problems.push(Problem::refusal(file.path.display(), cause)),
        }
    }
    let [width, height] = [0, 1].map(|axis| size.map(|size| Number(size[axis] as f64)));
    ((Image { id: Id::Number(0), file_name: photo, width, height }, annotations), problems)
}
