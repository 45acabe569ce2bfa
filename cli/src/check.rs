use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::Args;
use ebbtide::{
    Error, Result,
    vision::data::{
        Checked, ClassCount, CocoDataset, Contrast, Dataset, Problem, Source,
        draw::{FileNames, Overlay},
    },
};
use serde::Serialize;

use crate::{
    choices::within,
    data::{CheckedSets, DataArgs, has_objects},
    data_table::table,
    figures::print_json,
    output::show,
    progress::Progress,
};

/// Lists every problem in a data set, and counts its objects by class
///
/// A quirk that leaves the meaning clear is a warning. What would train on wrong or missing labels is refused, and the
/// exit status is then 1. `train` runs the same check.
#[derive(Args)]
#[command(after_help = "Examples:\n  ebbtide check export/ --draw drawn/\n  ebbtide check data.yaml\n  \
    ebbtide check result.json --images photos/")]
pub struct Check {
    #[command(flatten)]
    data: DataArgs,
    /// Draw the labels over the photos, as DIR/NAME.labels.png
    #[arg(long, value_name = "DIR")]
    draw: Option<PathBuf>,
    /// The most photos of a set to draw, evenly spread over it
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = within(1, 100_000_000), requires = "draw")]
    draw_most: usize,
    /// Give the result as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    trainable: bool,
    #[serde(flatten)]
    train: Summary,
    contrast: Contrast,
    validation: Option<Summary>,
    /// The validation set may have lost all its photos to the training set.
    #[serde(skip)]
    can_validate: bool,
    problems: Vec<InSet>,
    drawn: usize,
}

#[derive(Default, Serialize)]
struct Summary {
    labels: String,
    images: usize,
    objects: usize,
    crowds: usize,
    classes: Vec<String>,
    mask_pixels: u64,
    by_class: Vec<ClassCount>,
}

#[derive(Serialize)]
struct InSet {
    set: &'static str,
    #[serde(flatten)]
    problem: Problem,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let mut report = Report::default();
        match self.data.layout() {
            Ok(layout) => {
                let CheckedSets { train, valid } = self.data.check(&layout, None);
                report.train = self.add("train", &layout.train, &train, valid.is_some(), &mut report)?;
                report.contrast = train.usable().contrast();
                if let Some((source, valid)) = layout.valid.zip(valid) {
                    report.can_validate = has_objects(valid.usable());
                    report.validation = Some(self.add("valid", &source, &valid, true, &mut report)?);
                }
            }
            Err(error) => report.problems.push(InSet { set: "train", problem: error.into() }),
        }
        let refusals = report.problems.iter().filter(|one| one.problem.refused).count();
        report.trainable = refusals == 0;
        if self.json {
            print_json(&report);
        } else {
            show(&report.text(self.draw.as_deref()));
        }
        match refusals {
            0 => Ok(()),
            1 => Err(Error::file(&self.data.data, "1 problem keeps it from being trained on")),
            _ => Err(Error::file(&self.data.data, format!("{refusals} problems keep it from being trained on"))),
        }
    }

    fn add(
        &self,
        set: &'static str,
        source: &Source,
        checked: &Checked,
        one_of_two: bool,
        report: &mut Report,
    ) -> Result<Summary> {
        report.problems.extend(checked.problems().iter().map(|problem| InSet { set, problem: problem.clone() }));
        if let Some(folder) = &self.draw {
            let folder = if one_of_two { folder.join(set) } else { folder.clone() };
            report.drawn += draw(checked.usable(), self.draw_most, &folder, |problem| {
                report.problems.push(InSet { set, problem });
            })?;
        }
        Ok(Summary::new(source, checked.usable()))
    }
}

/// Gives the number of files written. A photo that the check did not decode may turn out to be damaged.
fn draw(dataset: &CocoDataset, most: usize, folder: &Path, mut damaged: impl FnMut(Problem)) -> Result<usize> {
    let (count, classes) = (dataset.len().min(most), dataset.classes());
    fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))?;
    let (progress, mut names, mut drawn) = (Progress::new("draw", count), FileNames::default(), 0);
    for index in (0..count).map(|at| at * dataset.len() / count) {
        match dataset.get(index) {
            Ok(sample) => {
                let path = folder.join(names.stem(sample.photo.name()) + ".labels.png");
                let overlay = Overlay::new(sample.photo).crowds(&dataset.truth(index)?.crowds, classes);
                overlay.objects(&sample.target, classes).save(path)?;
                drawn += 1;
            }
            Err(error) => damaged(error.into()),
        }
        progress.advance(String::new());
    }
    Ok(drawn)
}

impl Summary {
    fn new(source: &Source, dataset: &CocoDataset) -> Self {
        let by_class = dataset.counts();
        Self {
            labels: source.path().display().to_string(),
            images: dataset.len(),
            objects: by_class.iter().map(|class| class.objects).sum(),
            crowds: by_class.iter().map(|class| class.crowds).sum(),
            classes: by_class.iter().filter(|class| class.objects > 0).map(|class| class.name.clone()).collect(),
            mask_pixels: by_class.iter().map(|class| class.mask_pixels).sum(),
            by_class,
        }
    }

    fn text(&self) -> String {
        let Self { labels, images, objects, by_class, .. } = self;
        if by_class.is_empty() {
            return String::new();
        }
        let row = |class: &ClassCount| {
            let mean = class.mask_pixels.checked_div(class.objects as u64).map_or("-".into(), |mean| mean.to_string());
            [class.name.clone(), class.objects.to_string(), class.images.to_string(), class.crowds.to_string(), mean]
        };
        let table = table(["class", "objects", "photos", "crowds", "mean pixels"], by_class.iter().map(row));
        format!("{labels}: photos {images}, objects {objects}\n{table}\n")
    }
}

impl Report {
    fn text(&self, drawn_in: Option<&Path>) -> String {
        let mut text: String = [&self.train].into_iter().chain(&self.validation).map(Summary::text).collect();
        if let Contrast::Window { black, white } = self.contrast {
            text += &format!("In photos of more than 8 bits, {black} is black and {white} is white.\n");
        }
        // The refusals come last, where a long list leaves them on the screen.
        for (kind, refused) in [("warning", false), ("refused", true)] {
            for InSet { set, problem } in self.problems.iter().filter(|one| one.problem.refused == refused) {
                let set = if self.validation.is_some() { format!("{set}: ") } else { String::new() };
                text += &format!("{kind}: {set}{problem}\n");
            }
        }
        if self.train.crowds > 0 {
            text += "Crowds are not trained on. If they are single objects, give --crowds-as-objects.\n";
        }
        if let Some(folder) = drawn_in {
            text += &format!("Photos drawn in {}: {}\n", folder.display(), self.drawn);
        }
        text + match (self.trainable, self.can_validate) {
            (true, true) => "Ready to train.\n",
            (true, false) => "Ready to train. There is no validation set, so a fifth of the photos will be held out.\n",
            (false, _) => "",
        }
    }
}
