//! Reads a set of labelled photos, and finds all that is wrong with it in one pass.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use rayon::prelude::*;

use super::classes::{CROWD_ADVICE, label};
use super::entry::Entry;
use super::layout::Format;
use super::listing::Listing;
use super::locate::Locator;
use super::tools::{cvat, labelme, via, yolo};
use super::{CheckOptions, CocoDataset, Problem, Source, contrast, repeats};
use crate::{Error, Result};

/// What a check found.
#[derive(Debug)]
pub struct Checked {
    path: PathBuf,
    dataset: CocoDataset,
}

impl Checked {
    /// Every problem: first those of the file as a whole, then by photo.
    pub fn problems(&self) -> &[Problem] {
        &self.dataset.problems
    }

    /// Whether a problem keeps the data from being used.
    pub fn is_refused(&self) -> bool {
        self.problems().iter().any(|problem| problem.refused)
    }

    /// The photos that can be used, with the objects that can. Unless the data is refused, that is all of them.
    pub fn usable(&self) -> &CocoDataset {
        &self.dataset
    }

    /// Does [`CocoDataset::leave_out_photos_of`] to the photos that can be used.
    pub fn leave_out_photos_of(&mut self, train: &CocoDataset) {
        self.dataset.leave_out_photos_of(train);
    }

    /// The data set, or an error that tells of the first refusal.
    pub fn into_dataset(self) -> Result<CocoDataset> {
        let mut refusals = self.problems().iter().filter(|problem| problem.refused);
        let Some(first) = refusals.next() else { return Ok(self.dataset) };
        let is_own = first.annotation.is_none() && first.file == self.path.display().to_string();
        let first = if is_own { first.cause.clone() } else { first.to_string() };
        let cause = match refusals.count() {
            0 => first,
            more => format!("{first} (and {more} more)"),
        };
        Err(Error::Annotations { path: self.path, cause })
    }
}

impl Source {
    /// Checks every annotation and every photo, in parallel. After each step it calls `progress` with the number of
    /// steps: one for each photo, and another if its labels are in files of its own.
    pub fn check(&self, options: &CheckOptions, progress: impl Fn(usize) + Sync) -> Checked {
        let is_one_file = matches!(self.format, Format::Coco | Format::Cvat(_) | Format::Via);
        let progress = |photos: usize| progress(if is_one_file { photos } else { 2 * photos });
        let listing = match &self.format {
            Format::Coco => Listing::from_coco(&self.labels),
            Format::Masks(voc) => {
                let voc = voc.as_ref().filter(|_| !options.literal_labels);
                Listing::from_masks(&self.photo_folders[0], &self.labels, voc, options, progress)
            }
            Format::FolderPerPhoto => Listing::from_own_folders(&self.labels, progress),
            Format::Yolo(sets) => yolo::list(self, sets, progress),
            Format::Labelme { has_given_photos } => labelme::list(self, *has_given_photos, progress),
            Format::Cvat(split) => cvat::list(&self.labels, *split),
            Format::Via => via::list(self),
        };
        let dataset = match listing {
            Ok(listing) => self.read(listing, options, progress),
            Err(error) => CocoDataset { problems: vec![error.into()], ..CocoDataset::default() },
        };
        Checked { path: self.labels.clone(), dataset }
    }

    fn read(&self, listing: Listing, options: &CheckOptions, progress: impl Fn(usize) + Sync) -> CocoDataset {
        let Listing { photos, categories, mut problems } = listing;
        problems.splice(..0, self.warnings.iter().cloned());
        let (total, has_annotations) = (photos.len(), photos.iter().any(|photo| !photo.annotations.is_empty()));
        let locator = Locator::new(&self.photo_folders);
        let read = |listed| Entry::read(listed, &locator, total <= options.decode_up_to, options.contrast);
        let (mut entries, mut by_photo): (Vec<_>, Vec<_>) =
            photos.into_par_iter().map(read).inspect(|_| progress(total)).unzip();
        if options.crowds_as_objects {
            entries.iter_mut().flat_map(|entry| &mut entry.objects).for_each(|object| object.crowd = false);
        }
        let is_refused = problems.iter().chain(by_photo.iter().flatten()).any(|problem| problem.refused);
        let file = self.labels.display().to_string();
        let mut objects = entries.iter().flat_map(|entry| &entry.objects).peekable();
        let only_crowds =
            format!("every object is a crowd region (iscrowd is 1), and those are not trained on; {CROWD_ADVICE}");
        let lack = match (objects.peek().is_some(), objects.any(|object| !object.crowd)) {
            (_, true) => None,
            (true, false) => Some(only_crowds.as_str()),
            (false, _) if is_refused => None,
            (false, _) if has_annotations => Some("no annotation has a mask; export polygons or masks, not boxes"),
            (false, _) => Some("it has no annotations"),
        };
        problems.extend(lack.map(|cause| Problem::refusal(&file, cause)));
        let classes = label(&mut entries, &categories, options, &file, &mut problems);
        if !options.literal_labels {
            entries.par_iter_mut().zip(&mut by_photo).for_each(|(entry, problems)| repeats::leave_out(entry, problems));
        }
        entries.retain(|entry| !entry.path.as_os_str().is_empty());
        check_distinct(&entries, &mut problems);
        problems.extend(by_photo.into_iter().flatten());
        let contrast = contrast::settle(&entries, options.contrast, &mut problems);
        CocoDataset { entries, classes, contrast, problems }
    }
}

/// Dropping the folders from two names can lead both to one file, which would give one of them the wrong labels.
fn check_distinct(entries: &[Entry], problems: &mut Vec<Problem>) {
    let (mut names, mut repeated) = (HashMap::new(), HashSet::new());
    for Entry { name, path, .. } in entries {
        match names.insert(path.as_os_str(), name) {
            Some(other) if other != name => {
                problems.push(Problem::refusal(name, format!("it and {other} both lead to {}", path.display())));
            }
            Some(_) if repeated.insert(name) => {
                problems.push(Problem::warning(name, "it is listed more than once", "each listing is a photo"));
            }
            _ => {}
        }
    }
}
