//! Where `predict` leaves its results.

use std::{
    fs::{self, File},
    io,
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

use crate::{folder_lock, predict_photos::Listed, whole_file};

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
    _lock: File,
}

impl PredictionFolder {
    /// The folders of overlays and masks, if `path` holds predictions.
    pub fn pictures_in(path: &Path) -> Vec<PathBuf> {
        read_version(&path.join(INDEX)).map_or(Vec::new(), |_| vec![path.join(OVERLAYS), path.join(MASKS)])
    }

    /// Whether predictions of these photos can go there, and lose nothing that was not given up.
    pub fn check(path: &Path, overwrites: bool, photos: &[Listed]) -> Result<()> {
        let first_of = |names: &[&str]| names.iter().map(|name| path.join(name)).find(|path| path.exists());
        let refusal = match read_version(&path.join(INDEX)) {
            None => first_of(&[OVERLAYS, MASKS, RESULTS, INDEX])
                .map(|taken| (taken, "this is not from `ebbtide predict`".into())),
            Some(version) if version > VERSION => {
                Some((path.join(INDEX), format!("its format version is {version}, and this ebbtide writes {VERSION}")))
            }
            Some(_) if !overwrites => first_of(&[OVERLAYS, MASKS, RESULTS])
                .map(|_| (path.into(), "it holds earlier predictions, which --overwrite removes".into())),
            Some(_) => {
                let folders: Vec<_> = Self::pictures_in(path).iter().flat_map(|folder| folder.canonicalize()).collect();
                let is_picture = |real: PathBuf| folders.iter().any(|folder| real.starts_with(folder));
                let doomed = photos.iter().find(|photo| photo.path.canonicalize().is_ok_and(is_picture));
                doomed.map(|photo| (photo.path.clone(), "--overwrite would remove this photo".into()))
            }
        };
        refusal.map_or(Ok(()), |(path, cause)| Err(Error::file(path, format!("{cause}: choose another --out"))))
    }

    /// Earlier predictions stay until the first photo is added.
    pub fn create(path: &Path, overwrites: bool, classes: Vec<String>, drawings: Drawings) -> Result<Self> {
        make_folder(path)?;
        let _lock = folder_lock::take(path, "another ebbtide is writing here")?;
        // Another may have come and gone while the model was read.
        Self::check(path, overwrites, &[])?;
        let results = ResultsWriter::create(path.join(RESULTS), &classes)?;
        Ok(Self { path: path.into(), classes, drawings, names: FileNames::default(), results, photos: vec![], _lock })
    }

    /// Takes the detections best first, and gives the number that score enough to be drawn.
    pub fn add(&mut self, name: &str, photo: Photo, detections: &[Detection]) -> Result<usize> {
        if self.photos.is_empty() {
            self.clear()?;
        }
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

    /// The results go first, so that they never lie beside another run's pictures. The empty index marks the folder as
    /// one of predictions, should this run be cut short.
    fn clear(&self) -> Result<()> {
        let remove = |name: &str, remove: fn(&Path) -> io::Result<()>| {
            let path = self.path.join(name);
            if path.exists() { remove(&path).map_err(|cause| Error::file(&path, cause)) } else { Ok(()) }
        };
        remove(RESULTS, |path| fs::remove_file(path))?;
        self.write_index()?;
        [OVERLAYS, MASKS].into_iter().try_for_each(|name| remove(name, remove_pictures))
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

/// Leaves what `predict` cannot have written.
fn remove_pictures(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let (is_folder, path) = entry.and_then(|entry| Ok((entry.file_type()?.is_dir(), entry.path())))?;
        if is_folder {
            remove_pictures(&path)?;
        } else if path.extension().is_some_and(|extension| extension == "png") {
            fs::remove_file(path)?;
        }
    }
    // This fails if anything is left in it.
    fs::remove_dir(folder).ok();
    Ok(())
}

fn save_each_mask(detections: &[Detection], folder: &Path) -> Result<()> {
    make_folder(folder)?;
    let paths = (1_usize..).map(|number| folder.join(format!("{number}.png")));
    Ok(detections.iter().zip(paths).try_for_each(|(detection, path)| save_mask(&detection.mask(), path))?)
}
