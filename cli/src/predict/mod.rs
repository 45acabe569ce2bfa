pub mod classes;
mod folder;
mod labels;
mod ledger;
mod photos;
pub mod tiles;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use clap::Args;
use classes::ClassNames;
use ebbtide::{
    Error, Result,
    vision::{
        MaskRcnn, OpenedMaskRcnn,
        data::{Detection, Photo},
    },
};
use folder::{Drawings, PredictionFolder};
use labels::LabelChoice;
use serde::Serialize;
use tiles::{ShrinkWatch, TileChoice};

use crate::{
    choices::{DeviceChoice, Precision, detection_count, image_size},
    figures::{print_json, rounded},
    memory,
    output::{say, tell},
    progress::Progress,
};

struct InputPhoto {
    path: PathBuf,
    /// Its path from the folder that was given, as an annotation file would name it.
    name: String,
}

/// Finds the objects in photos, and writes overlays, masks and COCO results
///
/// DIR gets overlays/NAME.png, masks/NAME.png, results.json in COCO's results format, and photos.json, which gives each
/// photo's id and files. All are in the photo's own pixels, upright as its EXIF data says. --write adds labelme and YOLO
/// files to correct and train on, and a CSV.
///
/// A photo that cannot be read does not stop the rest: it is reported at the end, and the exit status is 1.
#[derive(Args)]
pub struct Predict {
    /// JPEG, PNG, TIFF, BMP or WebP files, or folders to search for them
    #[arg(required = true)]
    photos: Vec<PathBuf>,
    /// A model from `ebbtide train`, a Mask R-CNN state dict of torchvision's (safetensors or .pth), or `coco` for
    /// torchvision's published model
    #[arg(long, value_name = "FILE|coco")]
    weights: PathBuf,
    /// The folder for the results. One that holds earlier predictions is refused
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Remove the earlier predictions in DIR, with their pictures and labels, once a photo has succeeded. It refuses
    /// to remove labels that have been edited
    #[arg(long)]
    overwrite: bool,
    /// Keep the objects that score above this. A low one suits scoring the results
    #[arg(long, value_name = "SCORE", default_value_t = 0.05, value_parser = score)]
    min_score: f32,
    /// The most objects in a photo, or in each tile [default: what suits the model's training data, and more where
    /// there are more]
    #[arg(long, value_name = "N", value_parser = detection_count())]
    max_detections: Option<usize>,
    #[command(flatten)]
    drawings: Drawings,
    #[command(flatten)]
    labels: LabelChoice,
    #[command(flatten)]
    classes: ClassNames,
    /// See each photo whole, with its shorter side resized to this [default: the model's own tiles or size, or 800]
    #[arg(long, value_parser = image_size())]
    size: Option<usize>,
    #[command(flatten)]
    tiles: TileChoice,
    /// Where to run
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The precision of the activations [default: bf16 on a GPU, or f16 without it; f32 on the CPU or
    /// without tensor cores]
    #[arg(long)]
    dtype: Option<Precision>,
    /// End with the result as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    /// Those that were predicted in.
    photos: usize,
    detections: usize,
    drawn: usize,
    /// In the formats of `--write`.
    written: usize,
    failed: Vec<Failure>,
    seconds: f64,
    device: String,
    results: Option<String>,
}

#[derive(Serialize)]
struct Failure {
    file: String,
    error: String,
}

impl Predict {
    pub fn run(&self) -> Result<()> {
        if self.device == DeviceChoice::Dry {
            return Err(Error::invalid("the dry device computes nothing, so it cannot predict"));
        }
        let photos = photos::list(&self.photos)?;
        PredictionFolder::check(&self.out, self.overwrite, &photos, &self.labels)?;
        let device = self.device.open()?;
        let dtype = self.dtype.unwrap_or(Precision::usual_on(&device));
        let mut opened = MaskRcnn::open(&self.weights, &device, |options| {
            let options = self.size.map_or(options, |size| options.size(size));
            options.dtype(dtype.into()).min_score(self.min_score)
        })
        .map_err(memory::advise_on_detecting)?;
        self.tiles.apply(&mut opened.model, self.size)?;
        opened.model.set_most_detections(self.max_detections.unwrap_or(opened.most_detections));
        let classes = self.classes.of(&opened, &self.weights)?;
        let mut folder =
            PredictionFolder::create(&self.out, self.overwrite, &photos, classes, self.drawings, &self.labels)?;

        let (mut report, started) = (Report { device: device.name(), ..Report::default() }, Instant::now());
        let (progress, mut shrinking) = (Progress::new("photo", photos.len()), ShrinkWatch::default());
        for (listed, input @ InputPhoto { path, .. }) in photos.iter().enumerate() {
            match self.detect(&opened, path) {
                Ok((photo, detections)) => {
                    shrinking.watch(&opened.model, &photo, &progress);
                    let [drawn, written] = folder.add((listed, input), photo, &detections)?;
                    report.drawn += drawn;
                    report.written += written;
                    report.detections += detections.len();
                    report.photos += 1;
                }
                // The next photo would fare no better.
                Err(error @ (Error::Driver(_) | Error::Unavailable(_))) => return Err(error),
                Err(error) => {
                    report.failed.push(Failure { file: path.display().to_string(), error: error.to_string() })
                }
            }
            progress.advance(format!("{} objects, {} photos failed", report.detections, report.failed.len()));
        }
        drop(progress);
        // With nothing to show, an earlier run's results stay.
        report.results =
            (report.photos > 0).then(|| folder.finish()).transpose()?.map(|path| path.display().to_string());
        report.seconds = rounded(started.elapsed().as_secs_f64(), 2);
        self.conclude(&report)
    }

    /// One photo at a time, so that no photo's result depends on its neighbours' sizes.
    fn detect(&self, opened: &OpenedMaskRcnn, path: &Path) -> Result<(Photo, Vec<Detection>)> {
        let photo = Photo::open_with(path, opened.contrast)?;
        let found = match self.max_detections {
            Some(_) => opened.model.detect_photo(&photo),
            None => opened.model.detect_crowded_photo(&photo),
        };
        match found {
            Err(error @ Error::OutOfMemory(_)) => Err(Error::file(path, memory::advise_on_detecting(error))),
            found => Ok((photo, found?)),
        }
    }

    fn conclude(&self, report: &Report) -> Result<()> {
        report.failed.iter().for_each(|failure| tell!("error: {}", failure.error));
        let (Report { photos, detections, drawn, seconds, device, .. }, score) = (report, self.drawings.draw_score);
        if self.json {
            print_json(report);
        } else if *photos > 0 {
            say!("{photos} photos in {seconds:.1} s on {device}: {detections} objects, {drawn} of them above {score}");
            if *drawn == 0 && *detections > 0 {
                say!("none was drawn: a lower --draw-score shows the less certain ones");
            }
            say!("wrote {}", self.out.display());
            if let roots @ [_, ..] = &self.labels.roots()[..] {
                say!("{} model-labelled objects are in its {}", report.written, roots.join(", "));
            }
        }
        match report.failed.len() {
            0 => Ok(()),
            failed => Err(Error::invalid(format!("{failed} of {} photos failed", failed + photos))),
        }
    }
}

pub fn score(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|score| (0.0..=1.0).contains(score)).ok_or("not a number from 0 to 1")
}

/// Those of detections, which come best first, that score above this.
fn above(score: f32, detections: &[Detection]) -> &[Detection] {
    &detections[..detections.partition_point(|detection| detection.score > score)]
}
