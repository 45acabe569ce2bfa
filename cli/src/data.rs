//! The arguments that name labelled photos, and the check that the commands run on them.

use std::{
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use clap::{Args, ValueEnum};
use ebbtide::{
    Result,
    vision::data::{CheckOptions, Checked, CocoDataset, Contrast, Dataset, Layout, Problem, Source},
};

use crate::{output::note, progress::Progress};

const WARNINGS_SHOWN: usize = 10;
const REFUSALS_SHOWN: usize = 100;
const PHOTOS_DECODED_UNASKED: usize = 10_000;
const WORTH_A_BAR: Duration = Duration::from_secs(1);
const MAX_HELD_OUT: usize = 5000;

#[derive(Args, Clone)]
pub struct DataArgs {
    /// A file or a folder of labels: COCO, YOLO, labelme, CVAT, VIA, Pascal VOC, or masks as images
    pub data: PathBuf,
    /// The folder of the photos [default: the usual places near DATA]
    #[arg(long, value_name = "DIR")]
    pub images: Option<PathBuf>,
    /// The validation set, if DATA does not hold it
    #[arg(long, value_name = "DATA")]
    pub valid: Option<PathBuf>,
    /// Take regions marked iscrowd for single objects, as CVAT's painted masks are
    #[arg(long)]
    pub crowds_as_objects: bool,
    /// Take each value or colour of a mask file for a class, and each connected piece of it for an object
    #[arg(long)]
    pub masks_as_classes: bool,
    /// For a run that the first release began.
    #[arg(skip)]
    pub literal_labels: bool,
    /// Which photos the check decodes. Of the others it reads the header and the end
    #[arg(long, default_value = "auto")]
    decode: Decode,
}

#[derive(Clone, Copy, ValueEnum)]
enum Decode {
    /// All, in a set of up to 10,000
    Auto,
    All,
    None,
}

/// The sets that the arguments name, each checked.
pub struct CheckedSets {
    pub train: Checked,
    pub valid: Option<Checked>,
}

impl DataArgs {
    pub fn layout(&self) -> Result<Layout> {
        let mut layout = Layout::find(&self.data, self.images.as_deref())?;
        if let Some(valid) = &self.valid {
            let found = Layout::find(valid, self.images.as_deref())?;
            layout.valid = Some(found.valid.unwrap_or(found.train));
        }
        Ok(layout)
    }

    pub fn options(&self) -> CheckOptions {
        let decoded = match self.decode {
            Decode::Auto => PHOTOS_DECODED_UNASKED,
            Decode::All => usize::MAX,
            Decode::None => 0,
        };
        let options = CheckOptions::default().decode_up_to(decoded).crowds_as_objects(self.crowds_as_objects);
        options.masks_as_classes(self.masks_as_classes).literal_labels(self.literal_labels)
    }

    /// Checks one set: under the given classes and contrast, or else its own.
    pub fn check_one(&self, source: &Source, classes: Option<&[String]>, contrast: Option<Contrast>) -> Checked {
        let mut options = self.options();
        if let Some(contrast) = contrast {
            options = options.contrast(contrast);
        }
        if let Some(classes) = classes {
            options = options.classes(classes);
        }
        source.check(&options, progress_by_photo("check"))
    }

    /// The validation set takes the training set's classes and contrast, and loses the photos that are in both.
    pub fn check(&self, layout: &Layout, contrast: Option<Contrast>) -> CheckedSets {
        let train = self.check_one(&layout.train, None, contrast);
        let classes = Some(train.usable().classes()).filter(|classes| !classes.is_empty());
        let mut valid = layout.valid.as_ref().map(|set| self.check_one(set, classes, Some(train.usable().contrast())));
        if let Some(valid) = valid.as_mut().filter(|_| !self.literal_labels) {
            valid.leave_out_photos_of(train.usable());
        }
        CheckedSets { train, valid }
    }
}

/// Whether a validation set has anything left to score.
pub fn has_objects(dataset: &CocoDataset) -> bool {
    dataset.counts().iter().any(|class| class.objects > 0)
}

/// Takes a fifth of the photos out, to validate on, and drops those of them that the rest holds too.
pub fn hold_out(dataset: &mut CocoDataset, seed: u64) -> CocoDataset {
    let mut valid = dataset.hold_out((dataset.len() / 5).clamp(1, MAX_HELD_OUT), seed);
    tell("warning", &Vec::from_iter(valid.leave_out_photos_of(dataset)), WARNINGS_SHOWN);
    valid
}

/// Tells of the problems on standard error, and gives the data set unless it is refused.
pub fn accept(checked: Checked) -> Result<CocoDataset> {
    let (refusals, warnings) = checked.problems().iter().partition::<Vec<_>, _>(|problem| problem.refused);
    tell("warning", &warnings, WARNINGS_SHOWN);
    if refusals.len() > 1 {
        tell("refused", &refusals, REFUSALS_SHOWN);
    }
    checked.into_dataset()
}

fn tell(kind: &str, problems: &[&Problem], most: usize) {
    problems.iter().take(most).for_each(|problem| note!("{kind}: {problem}"));
    if problems.len() > most {
        note!("{kind}: and {} more, which `ebbtide check` lists", problems.len() - most);
    }
}

/// For library calls that report each photo with their number. Quick work shows nothing.
pub fn progress_by_photo(what: &'static str) -> impl Fn(usize) + Sync {
    let (started, state) = (Instant::now(), Mutex::new((None, 0)));
    move |total| {
        let (progress, unshown) = &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
        *unshown += 1;
        if started.elapsed() >= WORTH_A_BAR {
            let progress = progress.get_or_insert_with(|| Progress::new(what, total));
            (0..std::mem::take(unshown)).for_each(|_| progress.advance(String::new()));
        }
    }
}
