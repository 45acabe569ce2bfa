mod photos;
mod report;

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use clap::{ArgGroup, Args};
use ebbtide::{
    Error, Result,
    vision::{
        MaskRcnn, MaskRcnnOptions, OpenedMaskRcnn,
        data::{Dataset, Layout, detections_for},
    },
};
use photos::{PhotoChoice, Scored};
use report::Report;

use crate::{
    choices::{DeviceChoice, Precision, detection_count, image_size},
    data::{DataArgs, progress_by_photo},
    figures::print_json,
    memory,
    output::{show, tell},
    predict::tiles::{ShrinkWatch, TileChoice},
    progress::Progress,
};

/// Scores a model, or a file of results, with COCO's 12 figures for boxes and for masks
///
/// If DATA holds a training and a validation set, it scores the validation set. Of the data that the model was trained
/// on, it scores the photos that its run held out. A detection inside a crowd region is neither right nor wrong.
#[derive(Args)]
#[command(group(ArgGroup::new("scored").required(true).args(["weights", "results"])))]
#[command(after_help = "Examples:\n  ebbtide eval export/ --weights model.safetensors\n  \
    ebbtide eval annotations.json --results results.json")]
pub struct Eval {
    #[command(flatten)]
    data: DataArgs,
    /// A model that `train` wrote, a state dict of torchvision's Mask R-CNN, or `coco` for torchvision's published model
    #[arg(long, value_name = "FILE|coco")]
    weights: Option<PathBuf>,
    /// Detections in COCO's results format, with boxes, masks or both. Against a COCO file, no photo is read
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["classes", "all", "held_out", "device", "dtype", "size", "tiles"])]
    #[arg(conflicts_with = "crowds_as_objects")]
    results: Option<PathBuf>,
    /// The most detections: from the model in a photo or in each tile, and from a results file of each class in a photo
    /// [default: 100, or twice the most objects in one if that is over 100]
    #[arg(long, value_name = "N", value_parser = detection_count())]
    max_detections: Option<usize>,
    #[command(flatten)]
    photos: PhotoChoice,
    /// The model's classes in the order of its labels [default: its own names, or else the training set's]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    classes: Option<Vec<String>>,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The precision of the activations. f32 runs without TF32, so that devices agree on the score [default: f32]
    #[arg(long)]
    dtype: Option<Precision>,
    /// See each photo whole, with its shorter side resized to this [default: the model's own tiles or size, or 800]
    #[arg(long, value_parser = image_size())]
    size: Option<usize>,
    #[command(flatten)]
    tiles: TileChoice,
    /// Give the result as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub fn run(&self) -> Result<()> {
        let layout = self.data.layout()?;
        let report = match (&self.weights, &self.results) {
            (Some(weights), _) => self.score_model(&layout, weights).map_err(memory::advise_on_detecting)?,
            (None, Some(results)) => self.score_file(&layout, results)?,
            (None, None) => unreachable!("clap requires one of them"),
        };
        if self.json {
            print_json(&report);
        } else {
            show(&report.text());
        }
        Ok(())
    }

    fn score_file(&self, layout: &Layout, results: &Path) -> Result<Report> {
        let source = layout.valid.as_ref().unwrap_or(&layout.train);
        let scored =
            source.score_results(results, self.max_detections, &self.data.options(), progress_by_photo("score"))?;
        scored.problems.iter().for_each(|problem| tell!("warning: {problem}"));
        let photos = Scored::whole(layout);
        tell!("scored {}", photos.describe(scored.scores.images));
        Ok(Report::new(&scored.scores, photos, scored.most_detections, None))
    }

    fn score_model(&self, layout: &Layout, weights: &Path) -> Result<Report> {
        if self.device == DeviceChoice::Dry {
            return Err(Error::invalid("the dry device computes nothing, so it cannot score"));
        }
        let device = self.device.open()?;
        device.set_tf32(false);
        let mut opened = MaskRcnn::open(weights, &device, |options| self.adjust(options))?;
        self.tiles.apply(&mut opened.model, self.size)?;
        let classes = self.classes(&opened, layout, weights)?;
        let (dataset, photos) = self.photos.choose(&self.data, layout, (weights, &opened), &classes)?;
        let tiling = opened.model.tiling();
        let objects = tiling.map_or(Ok(dataset.max_objects()), |tiling| tiling.max_objects(&dataset))?;
        let most = self.max_detections.unwrap_or(detections_for(objects));
        let (mut model, progress) = (opened.model, Progress::new("score", dataset.len()));
        model.set_most_detections(most);
        let mut shrinking = ShrinkWatch::default();
        let scores = model.score_with(&dataset, |_, photo, _| {
            shrinking.watch(&model, &photo, &progress);
            progress.advance(String::new());
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(Report::new(&scores.expect("nothing stops it"), photos, most, tiling))
    }

    fn adjust(&self, options: MaskRcnnOptions) -> MaskRcnnOptions {
        let options = options.dtype(self.dtype.unwrap_or(Precision::F32).into());
        self.size.map_or(options, |size| options.size(size))
    }

    fn classes(&self, opened: &OpenedMaskRcnn, layout: &Layout, weights: &Path) -> Result<Vec<String>> {
        let (names, origin) = match &self.classes {
            Some(names) => (names.clone(), "--classes".into()),
            None if opened.has_class_names => return Ok(opened.classes.clone()),
            None => {
                let origin = layout.train.path().display().to_string();
                tell!("{} does not name its classes: they are taken to be those of {origin}", weights.display());
                let checked = self.data.check_one(&layout.train, None, Some(opened.contrast));
                (checked.into_dataset()?.classes().to_vec(), origin)
            }
        };
        let (own, named) = (opened.classes.len(), names.len());
        if own != named {
            let cause = format!("it predicts {own} classes, and {origin} has {named}; name them all with --classes");
            return Err(Error::file(weights, cause));
        }
        Ok(names)
    }
}
