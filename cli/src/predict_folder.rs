//! Where `predict` leaves its results.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
};

use clap::{Args, ValueEnum};
use ebbtide::{
    Error, Result,
    vision::data::{
        Detection, Photo,
        draw::{FileNames, Overlay, ResultsWriter, save_instance_ids, save_mask},
    },
};
use serde_json::{Value, json};

use crate::whole_file;

const OVERLAYS: &str = "overlays";
const MASKS: &str = "masks";
const RESULTS: &str = "results.json";
const INDEX: &str = "photos.json";
/// Of the folder as a whole. Its key also tells a folder of predictions from one that only has the same names in it.
const VERSION: u64 = 1;
const VERSION_KEY: &str = "predict_format_version";

#[derive(Args, Clone, Copy)]
pub struct Drawings {
    /// Put only the objects that score above this in the overlays and the masks
    #[arg(long, value_name = "SCORE", default_value_t = 0.5, value_parser = score)]
    pub draw_score: f32,
    /// How to write the masks
    #[arg(long, default_value = "ids")]
    masks: Masks,
    /// Write no overlays
    #[arg(long)]
    no_overlays: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Masks {
    /// One PNG a photo, in which its nth result has the value n. Where objects overlap, the better one wins
    Ids,
    /// masks/NAME/n.png for a photo's nth result, in white on black
    Each,
    /// Only in results.json
    None,
}

pub fn score(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|score| (0.0..=1.0).contains(score)).ok_or("not a number from 0 to 1")
}

pub struct PredictionFolder {
    path: PathBuf,
    classes: Vec<String>,
    drawings: Drawings,
    names: FileNames,
    results: ResultsWriter,
    photos: Vec<Value>,
}

impl PredictionFolder {
    pub fn picture_folders(path: &Path) -> [PathBuf; 2] {
        [OVERLAYS, MASKS].map(|name| path.join(name))
    }

    pub fn create(path: &Path, classes: Vec<String>, drawings: Drawings) -> Result<Self> {
        let version = read_version(&path.join(INDEX));
        if let Some(version) = version.filter(|&version| version > VERSION) {
            let cause =
                format!("its format version is {version}, and this ebbtide writes {VERSION}: choose another --out");
            return Err(Error::file(path.join(INDEX), cause));
        }
        let holds_predictions = version.is_some();
        let taken = [OVERLAYS, MASKS, RESULTS, INDEX].into_iter().find(|name| path.join(name).exists());
        if let Some(name) = taken.filter(|_| !holds_predictions) {
            return Err(Error::file(path.join(name), "this is not from `ebbtide predict`: choose another --out"));
        }
        make_folder(path)?;
        let results = ResultsWriter::create(path.join(RESULTS), &classes)?;
        let folder =
            Self { path: path.into(), classes, drawings, names: FileNames::default(), results, photos: vec![] };
        if !holds_predictions {
            // A run that is cut short can then be repeated.
            folder.write_index()?;
        }
        Ok(folder)
    }

    /// Takes the detections best first, and gives the number that score enough to be drawn.
    pub fn add(&mut self, name: &str, photo: Photo, detections: &[Detection]) -> Result<usize> {
        let (id, stem, size) = (self.photos.len() as u64 + 1, self.names.stem(name), photo.size());
        let Drawings { draw_score, masks, no_overlays } = self.drawings;
        let drawn = &detections[..detections.partition_point(|detection| detection.score > draw_score)];
        let overlay = (!no_overlays).then(|| format!("{OVERLAYS}/{stem}.png"));
        let mask = match masks {
            Masks::Ids => Some(format!("{MASKS}/{stem}.png")),
            Masks::Each => Some(format!("{MASKS}/{stem}")),
            Masks::None => None,
        };

        let place = |file: &str| {
            let path = self.path.join(file);
            make_folder(path.parent().expect("it is within a folder")).map(|()| path)
        };
        let draw = |file: &str| Ok(Overlay::new(photo).detections(drawn, &self.classes).save(place(file)?)?);
        let write_masks = |file: &str| match masks {
            Masks::Each => save_each_mask(drawn, &place(file)?),
            _ => Ok(save_instance_ids(size, drawn, place(file)?)?),
        };
        thread::scope(|scope| {
            let writers = [
                scope.spawn(|| overlay.as_deref().map_or(Ok(()), draw)),
                scope.spawn(|| mask.as_deref().map_or(Ok(()), write_masks)),
            ];
            self.results.add(id, name, detections)?;
            writers.into_iter().try_for_each(|writer| writer.join().expect("writing does not panic"))
        })?;

        let [width, height] = size;
        self.photos.push(json!({
            "id": id, "file_name": name, "width": width, "height": height, "overlay": overlay, "masks": mask,
        }));
        Ok(drawn.len())
    }

    /// Gives the path of the results.
    pub fn finish(self) -> Result<PathBuf> {
        self.write_index()?;
        self.results.finish()?;
        Ok(self.path.join(RESULTS))
    }

    /// A COCO file without annotations, so that COCO's tools can load the results against it.
    fn write_index(&self) -> Result<()> {
        let category = |(name, id): (&String, usize)| json!({"id": id, "name": name});
        let index = json!({
            "info": {"description": "ebbtide predict", VERSION_KEY: VERSION},
            "images": self.photos,
            "categories": Value::from_iter(self.classes.iter().zip(1..).map(category)),
            "annotations": [],
        });
        whole_file::write(&self.path.join(INDEX), &format!("{index}\n"))
    }
}

fn read_version(index: &Path) -> Option<u64> {
    serde_json::from_slice::<Value>(&fs::read(index).ok()?).ok()?["info"][VERSION_KEY].as_u64()
}

fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|cause| Error::file(path, format!("cannot make this folder: {cause}")))
}

fn save_each_mask(detections: &[Detection], folder: &Path) -> Result<()> {
    make_folder(folder)?;
    let mut paths = (1_usize..).map(|number| folder.join(format!("{number}.png")));
    detections.iter().zip(&mut paths).try_for_each(|(detection, path)| save_mask(&detection.mask(), path))?;
    // An earlier run may have found more.
    paths.take_while(|path| path.exists()).try_for_each(|path| fs::remove_file(&path).map_err(|e| Error::file(path, e)))
}
