//! Where `predict` leaves its results.

use std::{
    collections::HashSet,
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
        predictions::{INDEX, MASKS, OVERLAYS, VERSION_KEY},
    },
};
use ebbtide_device::AtomicFile;
use serde_json::{Value, json};

use super::{
    InputPhoto, above,
    labels::{LabelChoice, LabelWriter, ledger_in, sets_in},
    ledger::LEDGER,
    score,
};
use crate::{folder_lock, output::tell};

const RESULTS: &str = "results.json";
/// Of the folder as a whole.
const VERSION: u64 = 1;
/// In the index of a run that has not finished: the pictures that it may have written.
const PLANNED_KEY: &str = "planned";
const MAX_IDS: usize = u16::MAX as usize;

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

impl Drawings {
    /// A photo's overlay and masks, as paths within the folder.
    fn files(self, stem: &str) -> [Option<String>; 2] {
        let masks = match self.masks {
            Masks::Ids => Some(format!("{MASKS}/{stem}.png")),
            Masks::Each => Some(format!("{MASKS}/{stem}")),
            Masks::None => None,
        };
        [(!self.no_overlays).then(|| format!("{OVERLAYS}/{stem}.png")), masks]
    }
}

pub struct PredictionFolder {
    path: PathBuf,
    classes: Vec<String>,
    drawings: Drawings,
    /// The files' name and the pictures of each photo that is to come.
    planned: Vec<(String, [Option<String>; 2])>,
    results: ResultsWriter,
    labels: LabelWriter,
    photos: Vec<Value>,
    _lock: File,
}

impl PredictionFolder {
    /// The folders of overlays, masks and copied photos, if `path` holds predictions.
    pub fn pictures_in(path: &Path) -> Vec<PathBuf> {
        read_version(&path.join(INDEX))
            .map_or(Vec::new(), |_| [vec![path.join(OVERLAYS), path.join(MASKS)], sets_in(path)].concat())
    }

    /// Whether predictions of these photos can go there, and lose nothing that was not given up.
    pub fn check(path: &Path, overwrites: bool, photos: &[InputPhoto], labels: &LabelChoice) -> Result<()> {
        let first_of = |names: &[&str]| names.iter().map(|name| path.join(name)).find(|path| path.exists());
        let foreign = |taken| (taken, "this is not from `ebbtide predict`".to_owned());
        let refusal = match read_version(&path.join(INDEX)) {
            None => first_of(&[OVERLAYS, MASKS, RESULTS, INDEX, LEDGER]).or(first_of(&labels.roots())).map(foreign),
            Some(version) if version > VERSION => {
                Some((path.join(INDEX), format!("its format version is {version}, and this ebbtide writes {VERSION}")))
            }
            Some(_) if !overwrites => first_of(&[OVERLAYS, MASKS, RESULTS, LEDGER])
                .map(|_| (path.into(), "it holds earlier predictions, which --overwrite removes".into())),
            Some(_) => {
                let folders: Vec<_> = Self::pictures_in(path).iter().flat_map(|folder| folder.canonicalize()).collect();
                let is_picture = |real: PathBuf| folders.iter().any(|folder| real.starts_with(folder));
                let doomed = photos.iter().find(|photo| photo.path.canonicalize().is_ok_and(is_picture));
                doomed.map(|photo| (photo.path.clone(), "--overwrite would remove this photo".into())).or_else(|| {
                    Some((
                        ledger_in(path).first_edited()?,
                        "it has been edited, and --overwrite would lose that".into(),
                    ))
                })
            }
        };
        let refusal = refusal.or_else(|| labels.first_in_the_way(path, &stems(photos)).map(foreign));
        refusal.map_or(Ok(()), |(path, cause)| Err(Error::file(path, format!("{cause}: choose another --out"))))
    }

    /// Earlier predictions stay until the first photo is added.
    pub fn create(
        path: &Path,
        overwrites: bool,
        photos: &[InputPhoto],
        classes: Vec<String>,
        drawings: Drawings,
        labels: &LabelChoice,
    ) -> Result<Self> {
        make_folder(path)?;
        let _lock = folder_lock::take(path, "another ebbtide is writing here")?;
        // Another may have come and gone while the model was read.
        Self::check(path, overwrites, photos, labels)?;
        let results = ResultsWriter::create(path.join(RESULTS), &classes)?;
        let labels = LabelWriter::new(path, labels, &classes)?;
        let planned = stems(photos).into_iter().map(|stem| (stem.clone(), drawings.files(&stem))).collect();
        Ok(Self { path: path.into(), classes, drawings, planned, results, labels, photos: vec![], _lock })
    }

    /// Takes a photo's place in the list and its detections best first, and gives the numbers that are drawn and
    /// that are written as labels.
    pub fn add(
        &mut self,
        (listed, input): (usize, &InputPhoto),
        photo: Photo,
        detections: &[Detection],
    ) -> Result<[usize; 2]> {
        if self.photos.is_empty() {
            self.clear()?;
            self.labels.start()?;
        }
        let (id, size, (stem, [overlay, mask])) = (self.photos.len() as u64 + 1, photo.size(), &self.planned[listed]);
        let Drawings { draw_score, masks, .. } = self.drawings;
        let (name, drawn) = (&input.name, above(draw_score, detections));
        // Tiles can find so many, and that must not cost the run its results.
        let has_too_many = masks == Masks::Ids && drawn.len() > MAX_IDS;
        if has_too_many {
            tell!("warning: {name} has over {MAX_IDS} objects, too many for a PNG of ids: its masks are in {RESULTS}");
        }
        let mask = mask.as_deref().filter(|_| !has_too_many);
        let written = self.labels.add(input, stem, &photo, detections)?;

        let place = |file: &str| {
            let path = self.path.join(file);
            make_folder(path.parent().expect("it is within a folder")).map(|()| path)
        };
        let draw = |file: &str| Overlay::new(photo).detections(drawn, &self.classes).save(place(file)?);
        let write_masks = |file: &str| match masks {
            Masks::Each => save_each_mask(drawn, &place(file)?),
            _ => Ok(save_instance_ids(size, drawn, place(file)?)?),
        };
        thread::scope(|scope| {
            let writers = [
                scope.spawn(|| overlay.as_deref().map_or(Ok(()), draw)),
                scope.spawn(|| mask.map_or(Ok(()), write_masks)),
            ];
            self.results.add(id, name, detections)?;
            writers.into_iter().try_for_each(|writer| writer.join().expect("writing does not panic"))
        })?;

        let [width, height] = size;
        self.photos.push(json!({
            "id": id, "file_name": name, "width": width, "height": height, "overlay": overlay, "masks": mask,
        }));
        Ok([drawn.len(), written])
    }

    /// Gives the path of the results.
    pub fn finish(self) -> Result<PathBuf> {
        self.write_index(None)?;
        self.labels.finish()?;
        self.results.finish()?;
        Ok(self.path.join(RESULTS))
    }

    /// The results go first, so that they never lie beside another run's pictures. The index goes last, so that it
    /// names every picture of `predict`'s wherever this run is cut short.
    fn clear(&self) -> Result<()> {
        let results = self.path.join(RESULTS);
        if results.exists() {
            fs::remove_file(&results).map_err(|cause| Error::file(&results, cause))?;
        }
        ledger_in(&self.path).remove_all()?;
        let planned: Vec<_> = self.planned.iter().flat_map(|(_, files)| files).flatten().map(String::as_str).collect();
        let earlier = read_index(&self.path.join(INDEX)).unwrap_or_default();
        let pictures = pictures_named_in(&earlier).chain(planned.iter().copied()).map(|file| self.path.join(file));
        let pictures: HashSet<_> = pictures.collect();
        for folder in [OVERLAYS, MASKS].map(|name| self.path.join(name)).iter().filter(|folder| folder.exists()) {
            if !remove_pictures(folder, &pictures).map_err(|cause| Error::file(folder, cause))? {
                tell!("warning: {} has files that {INDEX} does not name, and they stay", folder.display());
            }
        }
        self.write_index(Some(&planned))
    }

    /// A COCO file without annotations, so that COCO's tools can load the results against it.
    fn write_index(&self, planned: Option<&[&str]>) -> Result<()> {
        let category = |(name, id): (&String, usize)| json!({"id": id, "name": name});
        let mut index = json!({
            "info": {"description": "ebbtide predict", VERSION_KEY: VERSION},
            "images": self.photos,
            "categories": Value::from_iter(self.classes.iter().zip(1..).map(category)),
            "annotations": [],
        });
        if let Some(planned) = planned {
            index["info"][PLANNED_KEY] = json!(planned);
        }
        let path = self.path.join(INDEX);
        AtomicFile::write(&path, format!("{index}\n").as_bytes()).map_err(|cause| Error::file(&path, cause))
    }
}

fn stems(photos: &[InputPhoto]) -> Vec<String> {
    let mut names = FileNames::default();
    photos.iter().map(|photo| names.stem(&photo.name)).collect()
}

fn read_index(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn read_version(index: &Path) -> Option<u64> {
    read_index(index)?["info"][VERSION_KEY].as_u64()
}

fn pictures_named_in(index: &Value) -> impl Iterator<Item = &str> {
    let [photos, planned] =
        [&index["images"], &index["info"][PLANNED_KEY]].map(|list| list.as_array().into_iter().flatten());
    photos.flat_map(|photo| [&photo["overlay"], &photo["masks"]]).chain(planned).filter_map(Value::as_str)
}

pub fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|cause| Error::file(path, format!("cannot make this folder: {cause}")))
}

/// Removes those of `pictures` that are in the folder, and tells whether that was all it held. A picture that is a
/// folder stands for the numbered masks in it.
fn remove_pictures(folder: &Path, pictures: &HashSet<PathBuf>) -> io::Result<bool> {
    let is_numbered = |path: &Path| {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".png"));
        stem.is_some_and(|stem| stem.parse::<u32>().is_ok())
    };
    let mut is_empty = true;
    for entry in fs::read_dir(folder)? {
        let (is_folder, path) = entry.and_then(|entry| Ok((entry.file_type()?.is_dir(), entry.path())))?;
        if is_folder {
            is_empty &= pictures.contains(&path) && remove_pictures(&path, pictures)?;
        } else if pictures.contains(&path) || (pictures.contains(folder) && is_numbered(&path)) {
            fs::remove_file(path)?;
        } else {
            is_empty = false;
        }
    }
    // This fails if anything is left in it, or if it is a link.
    fs::remove_dir(folder).ok();
    Ok(is_empty)
}

fn save_each_mask(detections: &[Detection], folder: &Path) -> Result<()> {
    make_folder(folder)?;
    let paths = (1_usize..).map(|number| folder.join(format!("{number}.png")));
    detections.iter().zip(paths).try_for_each(|(detection, path)| save_mask(&detection.mask(), path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_photo_with_more_objects_than_ids_keeps_its_results() {
        let (out, input) = (tempfile::tempdir().unwrap(), InputPhoto { path: "a.png".into(), name: "a.png".into() });
        let drawings = Drawings { draw_score: 0.5, masks: Masks::Ids, no_overlays: true };
        let (photos, classes) = (std::slice::from_ref(&input), vec!["cell".into()]);
        for (count, has_ids) in [(MAX_IDS, true), (MAX_IDS + 1, false)] {
            let found = vec![Detection::new([0.0, 0.0, 1.0, 1.0], 1, 0.9, vec![1.0], [1, 1]); count];
            let mut folder =
                PredictionFolder::create(out.path(), true, photos, classes.clone(), drawings, &LabelChoice::default())
                    .unwrap();
            folder.add((0, &input), Photo::new("a", 1, 1, vec![0; 3]).unwrap(), &found).unwrap();
            assert_eq!(read_index(&folder.finish().unwrap()).unwrap().as_array().unwrap().len(), count);
            assert_eq!(read_index(&out.path().join(INDEX)).unwrap()["images"][0]["masks"].is_string(), has_ids);
            assert_eq!(out.path().join("masks/a.png").exists(), has_ids);
        }
    }
}
