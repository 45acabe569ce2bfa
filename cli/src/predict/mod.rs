mod folder;
mod photos;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use clap::Args;
use ebbtide::{
    Error, Result,
    prelude::*,
    vision::{
        Image, MaskRcnn, OpenedMaskRcnn,
        data::{Detection, MAX_DETECTIONS, Photo},
    },
};
use folder::{Drawings, PredictionFolder};
use serde::Serialize;

use crate::{
    choices::{DeviceChoice, Precision, detection_count, image_size},
    figures::{print_json, rounded},
    memory,
    output::{say, tell},
    progress::Progress,
};

/// A photo that fills the cap with scores above this has more objects than the cap.
const CONFIDENT: f32 = 0.5;

struct InputPhoto {
    path: PathBuf,
    /// Its path from the folder that was given, as an annotation file would name it.
    name: String,
}

/// Finds the objects in photos, and writes overlays, masks and COCO results
///
/// DIR gets overlays/NAME.png, masks/NAME.png, results.json in COCO's results format, and photos.json, which gives each
/// photo's id and files. All are in the photo's own pixels, upright as its EXIF data says.
///
/// A photo that cannot be read does not stop the rest: it is reported at the end, and the exit status is 1.
#[derive(Args)]
pub struct Predict {
    /// JPEG, PNG, TIFF, BMP or WebP files, or folders to search for them
    #[arg(required = true)]
    photos: Vec<PathBuf>,
    /// A model from `ebbtide train`, or a Mask R-CNN state dict of torchvision's (safetensors or .pth)
    #[arg(long, value_name = "FILE")]
    weights: PathBuf,
    /// The folder for the results. One that holds earlier predictions is refused
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Remove the earlier predictions in DIR, with their overlays and masks, once a photo has succeeded
    #[arg(long)]
    overwrite: bool,
    /// Keep the objects that score above this. A low one suits scoring the results
    #[arg(long, value_name = "SCORE", default_value_t = 0.05, value_parser = folder::score)]
    min_score: f32,
    /// The most objects in a photo [default: what suits the model's training data, and more where a photo has more]
    #[arg(long, value_name = "N", value_parser = detection_count())]
    max_detections: Option<usize>,
    #[command(flatten)]
    drawings: Drawings,
    /// The model's classes in the order of its labels [default: its own names]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    classes: Option<Vec<String>>,
    /// Resize each photo's shorter side to this for the model [default: the model's own, or 800]
    #[arg(long, value_parser = image_size())]
    size: Option<usize>,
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
        PredictionFolder::check(&self.out, self.overwrite, &photos)?;
        let device = self.device.open()?;
        let dtype = self.dtype.unwrap_or(Precision::usual_on(&device));
        let mut opened = MaskRcnn::open(&self.weights, &device, |options| {
            let options = self.size.map_or(options, |size| options.size(size));
            options.dtype(dtype.into()).min_score(self.min_score)
        })
        .map_err(memory::advise_on_detecting)?;
        let mut folder =
            PredictionFolder::create(&self.out, self.overwrite, &photos, self.classes(&opened)?, self.drawings)?;

        let (mut report, started) = (Report { device: device.name(), ..Report::default() }, Instant::now());
        let progress = Progress::new("photo", photos.len());
        for (listed, InputPhoto { path, .. }) in photos.iter().enumerate() {
            match self.detect(&mut opened, &device, path) {
                Ok((photo, detections)) => {
                    report.drawn += folder.add(listed, photo, &detections)?;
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
    fn detect(&self, opened: &mut OpenedMaskRcnn, device: &Device, path: &Path) -> Result<(Photo, Vec<Detection>)> {
        let photo = Photo::open_with(path, opened.contrast)?;
        let images = [Image::from_photo(&photo, device)];
        let mut most = self.max_detections.unwrap_or(opened.most_detections);
        loop {
            opened.model.set_most_detections(most);
            let found = match opened.model.detect(&images) {
                Ok(mut found) => found.remove(0),
                Err(error @ Error::OutOfMemory(_)) => {
                    return Err(Error::file(path, memory::advise_on_detecting(error)));
                }
                Err(error) => return Err(error),
            };
            let is_cut_off = found.get(most - 1).is_some_and(|last| last.score > CONFIDENT);
            if !is_cut_off || self.max_detections.is_some() || most == MAX_DETECTIONS {
                return Ok((photo, found));
            }
            most = MAX_DETECTIONS.min(2 * most);
        }
    }

    fn classes(&self, opened: &OpenedMaskRcnn) -> Result<Vec<String>> {
        let own = opened.classes.len();
        match &self.classes {
            Some(names) if names.len() == own => Ok(names.clone()),
            Some(names) => {
                Err(Error::file(&self.weights, format!("it predicts {own} classes, and --classes has {}", names.len())))
            }
            None => {
                if !opened.has_class_names {
                    tell!("{} does not name its {own} classes: --classes names them", self.weights.display());
                }
                Ok(opened.classes.clone())
            }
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
        }
        match report.failed.len() {
            0 => Ok(()),
            failed => Err(Error::invalid(format!("{failed} of {} photos failed", failed + photos))),
        }
    }
}
