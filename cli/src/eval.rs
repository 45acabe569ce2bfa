use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use ebbtide::{
    Error, Result,
    vision::{
        MaskRcnn, MaskRcnnOptions, OpenedMaskRcnn,
        data::{CocoDataset, Dataset, Layout, Scores, score_results},
    },
};

use crate::{
    choices::{DeviceChoice, Precision, image_size, within},
    data::{DataArgs, accept, hold_out, progress_by_photo},
    eval_report::Report,
    figures::print_json,
    output::{show, tell},
    progress::Progress,
};

/// Scores a model, or a file of results, with COCO's 12 figures for boxes and for masks
///
/// If DATA holds a training and a validation set, it scores the validation set. A detection inside a crowd region is
/// neither right nor wrong.
#[derive(Args)]
#[command(group(ArgGroup::new("scored").required(true).args(["weights", "results"])))]
#[command(after_help = "Examples:\n  ebbtide eval export/ --weights model.safetensors\n  \
    ebbtide eval annotations.json --results results.json")]
pub struct Eval {
    #[command(flatten)]
    data: DataArgs,
    /// A model that `train` wrote, or a state dict of torchvision's Mask R-CNN
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Detections in COCO's results format, with boxes, masks or both. No photo is read
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["classes", "held_out", "device", "dtype", "size", "crowds_as_objects"])]
    results: Option<PathBuf>,
    /// The most detections in a photo: from the model in all, and from a results file of each class
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = within(1, 4096))]
    max_detections: usize,
    /// Score only the photos that `train --seed SEED` held out of data without a validation set
    #[arg(long, value_name = "SEED")]
    held_out: Option<u64>,
    /// The model's classes in the order of its labels [default: its own names, or else the training set's]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    classes: Option<Vec<String>>,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The precision of the activations. f32 runs without TF32, so that devices agree on the score [default: f32]
    #[arg(long)]
    dtype: Option<Precision>,
    /// Resize each photo's shorter side to this [default: the model's own size, or 800 for a state dict]
    #[arg(long, value_parser = image_size())]
    size: Option<usize>,
    /// Give the result as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub fn run(&self) -> Result<()> {
        let layout = self.data.layout()?;
        let scores = match (&self.weights, &self.results) {
            (Some(weights), _) => self.score_model(&layout, weights)?,
            (None, Some(results)) => self.score_file(&layout, results)?,
            (None, None) => unreachable!("clap requires one of them"),
        };
        let report = Report::new(&scores, self.max_detections);
        if self.json {
            print_json(&report);
        } else {
            show(&report.text());
        }
        Ok(())
    }

    fn score_file(&self, layout: &Layout, results: &Path) -> Result<Scores> {
        let annotations = layout.valid.as_ref().unwrap_or(&layout.train).path();
        if annotations.is_dir() {
            return Err(Error::file(annotations, "--results needs a COCO annotation file; masks can score --weights"));
        }
        let scored = score_results(annotations, results, self.max_detections, progress_by_photo("score"))?;
        scored.problems.iter().for_each(|problem| tell!("warning: {problem}"));
        Ok(scored.scores)
    }

    fn score_model(&self, layout: &Layout, weights: &Path) -> Result<Scores> {
        if self.device == DeviceChoice::Dry {
            return Err(Error::invalid("the dry device computes nothing, so it cannot score"));
        }
        let device = self.device.open()?;
        device.set_tf32(false);
        let opened = MaskRcnn::open(weights, &device, |options| self.adjust(options))?;
        let dataset = self.dataset(layout, &self.classes(&opened, layout, weights)?)?;
        let progress = Progress::new("score", dataset.len());
        opened.model.score(&dataset, || progress.advance(String::new()))
    }

    fn adjust(&self, options: MaskRcnnOptions) -> MaskRcnnOptions {
        let options = options.dtype(self.dtype.unwrap_or(Precision::F32).into()).most_detections(self.max_detections);
        self.size.map_or(options, |size| options.size(size))
    }

    fn classes(&self, opened: &OpenedMaskRcnn, layout: &Layout, weights: &Path) -> Result<Vec<String>> {
        let (names, origin) = match &self.classes {
            Some(names) => (names.clone(), "--classes".into()),
            None if opened.has_class_names => return Ok(opened.classes.clone()),
            None => {
                let origin = layout.train.path().display().to_string();
                tell!("{} does not name its classes: they are taken to be those of {origin}", weights.display());
                (
                    self.data
                        .check_one(&layout.train, None, Some(Default::default()))
                        .into_dataset()?
                        .classes()
                        .to_vec(),
                    origin,
                )
            }
        };
        let (own, named) = (opened.classes.len(), names.len());
        if own != named {
            let cause = format!("it predicts {own} classes, and {origin} has {named}; name them all with --classes");
            return Err(Error::file(weights, cause));
        }
        Ok(names)
    }

    fn dataset(&self, layout: &Layout, classes: &[String]) -> Result<CocoDataset> {
        if layout.valid.is_some() && self.held_out.is_some() {
            return Err(Error::file(&self.data.data, "it has a validation set, so nothing was held out of it"));
        }
        let source = layout.valid.as_ref().unwrap_or(&layout.train);
        let mut dataset = accept(self.data.check_one(source, Some(classes), Some(Default::default())))?;
        if let Some(seed) = self.held_out {
            dataset = hold_out(&mut dataset, seed);
            if dataset.is_empty() {
                return Err(Error::file(source.path(), "it has too few photos to hold any out"));
            }
        }
        tell!("scoring {} photos of {}", dataset.len(), source.path().display());
        Ok(dataset)
    }
}
