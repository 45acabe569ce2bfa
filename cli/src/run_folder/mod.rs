//! Where a training run leaves its results. `docs/train.md` describes the files.

mod events;
mod excerpt;
mod history;
mod journal;
mod plots;
mod table;

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use ebbtide::{
    Error, Result,
    vision::data::{Detection, Photo, draw::Overlay},
};
use ebbtide_device::AtomicFile;
pub use history::{History, Record, Score, Skip, Step, unix_time};
pub use journal::Journal;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::folder_lock;

/// Of the folder as a whole: the settings, the log and the position in the saved state.
const VERSION: u32 = 2;
const MAX_SETTINGS_BYTES: u64 = 16 << 20;
const MIN_SCORE_DRAWN: f32 = 0.5;

const SETTINGS: &str = "settings.json";
const SPLIT: &str = "split.json";
const LOG: &str = "log.jsonl";
const EVENTS: &str = "events.out.tfevents.ebbtide";
const STATE: &str = "state.safetensors";
const MODEL: &str = "model.safetensors";
const BEST: &str = "best.safetensors";
const UNCONFIRMED: &str = "unconfirmed.safetensors";
const LOSS_CURVES: &str = "losses.svg";
const AP_CURVES: &str = "ap.svg";
const CLASS_BARS: &str = "ap_by_class.svg";
const CLASS_TABLE: &str = "ap_by_class.csv";
const SAMPLES: &str = "samples";
const RESULTS: [&str; 9] = [MODEL, BEST, UNCONFIRMED, STATE, LOSS_CURVES, AP_CURVES, CLASS_BARS, CLASS_TABLE, SAMPLES];

pub struct RunFolder {
    path: PathBuf,
    /// Keeps other runs out until this process ends, however it ends.
    _lock: Option<File>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    run_format_version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Deserialize)]
struct Anything {}

impl RunFolder {
    /// For a new run. It finds out before any training that the folder can be written, and that nothing would be lost.
    pub fn create(path: &Path) -> Result<Self> {
        let writable = fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path));
        writable.map_err(|cause| Error::file(path, format!("cannot write the run here: {cause}")))?;
        let folder = Self::lock(path)?;
        if folder.read_settings::<Anything>().is_err() {
            if let Some(name) =
                RESULTS.into_iter().chain([SETTINGS, SPLIT, LOG, EVENTS]).find(|name| folder.holds(name))
            {
                return Err(Error::file(path.join(name), "a run would overwrite this: choose another --out"));
            }
        } else if Self::has_begun(path) {
            return Err(Error::file(path, "a run is already here: choose another --out, or add --resume to go on"));
        }
        Ok(folder)
    }

    /// Whether a run is there with something to lose. One that failed before its first step has nothing.
    pub fn has_begun(path: &Path) -> bool {
        let folder = Self::to_read(path);
        let has_logged = fs::metadata(path.join(LOG)).is_ok_and(|log| log.len() > 0);
        folder.holds(SETTINGS) && (has_logged || RESULTS.iter().any(|name| folder.holds(name)))
    }

    /// For a run that goes on.
    pub fn reopen(path: &Path) -> Result<Self> {
        if !path.join(SETTINGS).exists() {
            return Err(Error::file(path, format!("there is no run to resume: it has no {SETTINGS}")));
        }
        let folder = Self::lock(path)?;
        folder.read_settings::<Anything>()?;
        if !folder.holds(STATE) && (folder.holds(MODEL) || folder.holds(BEST)) {
            let cause = "it is gone, so the run cannot resume. To go on from its model in a new run, use --weights";
            return Err(Error::file(folder.state_path(), cause));
        }
        folder.remove_unfinished_files();
        Ok(folder)
    }

    /// For a rank that writes nothing, while rank 0 holds the lock.
    pub fn to_read(path: &Path) -> Self {
        Self { path: path.into(), _lock: None }
    }

    pub fn state_path(&self) -> PathBuf {
        self.path.join(STATE)
    }

    pub fn model_path(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    pub fn best_path(&self) -> PathBuf {
        self.path.join(BEST)
    }

    pub fn unconfirmed_path(&self) -> PathBuf {
        self.path.join(UNCONFIRMED)
    }

    /// The folder of drawn samples, if `path` holds a run.
    pub fn pictures_in(path: &Path) -> Option<PathBuf> {
        Self::to_read(path).read_settings::<Anything>().ok().map(|_| path.join(SAMPLES))
    }

    pub fn read_settings<T: DeserializeOwned>(&self) -> Result<T> {
        let (path, mut text) = (self.path.join(SETTINGS), Vec::new());
        let read = File::open(&path).and_then(|file| file.take(MAX_SETTINGS_BYTES).read_to_end(&mut text));
        read.map_err(|cause| Error::file(&path, cause))?;
        let damaged = |cause| Error::file(&path, format!("these are not the settings of a run: {cause}"));
        let version = serde_json::from_slice::<Versioned<Anything>>(&text).map_err(damaged)?.run_format_version;
        if version > VERSION {
            let cause = format!("its format version is {version}, and this ebbtide reads up to {VERSION}: upgrade it");
            return Err(Error::file(&path, cause));
        }
        serde_json::from_slice(&text).map_err(damaged)
    }

    pub fn write_settings(&self, settings: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(&Versioned { run_format_version: VERSION, contents: settings });
        self.write(SETTINGS, &(text.expect("settings are plain data") + "\n"))
    }

    pub fn read_split<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let path = self.path.join(SPLIT);
        let read = || {
            let text = fs::read(&path).map_err(|cause| Error::file(&path, cause))?;
            serde_json::from_slice(&text).map_err(|cause| Error::file(&path, format!("it is damaged: {cause}")))
        };
        self.holds(SPLIT).then(read).transpose()
    }

    pub fn write_split(&self, split: &impl Serialize) -> Result<()> {
        self.write(SPLIT, &(serde_json::to_string(split).expect("a split is plain data") + "\n"))
    }

    /// The log and the events, without what came after `step`.
    pub fn journal(&self, step: usize) -> Result<Journal> {
        Journal::open(self.path.join(LOG), self.path.join(EVENTS), step)
    }

    pub fn draw_losses(&self, history: &History) -> Result<()> {
        self.write(LOSS_CURVES, &plots::losses(&history.steps().collect::<Vec<_>>()))
    }

    /// Curves of all the scores, and the last by class.
    pub fn draw_scores(&self, scores: &[&Score], classes: &[String]) -> Result<()> {
        let Some(last) = scores.last() else { return Ok(()) };
        self.write(AP_CURVES, &plots::scores(scores))?;
        self.write(CLASS_BARS, &plots::by_class(last, classes))?;
        self.write(CLASS_TABLE, &table::by_class(last, classes))
    }

    /// The file is named by a number, so no name in the data has a say in where it goes. With `longest`, it
    /// draws no more than that many pixels each way.
    pub fn draw_sample(
        &self,
        number: usize,
        mut photo: Photo,
        mut found: Vec<Detection>,
        longest: Option<usize>,
        names: &[String],
    ) -> Result<()> {
        let folder = self.path.join(SAMPLES);
        fs::create_dir_all(&folder).map_err(|cause| Error::file(&folder, cause))?;
        found.retain(|detection| detection.score >= MIN_SCORE_DRAWN);
        if let Some(longest) = longest {
            (photo, found) = excerpt::excerpt(&photo, &found, longest)?;
        }
        Overlay::new(photo).detections(&found, names).save(folder.join(format!("{number}.png")))
    }

    fn lock(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), _lock: Some(folder_lock::take(path, "another ebbtide is training here")?) })
    }

    fn holds(&self, name: &str) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    /// A kill leaves the temporary file of a write behind, which can be as large as the state.
    fn remove_unfinished_files(&self) {
        let is_random = |rest: &str| rest.len() == 6 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let folders = [self.path.clone(), self.path.join(SAMPLES)];
        for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            if entry.file_name().to_str().and_then(|name| name.strip_prefix(".tmp")).is_some_and(is_random) {
                fs::remove_file(entry.path()).ok();
            }
        }
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        AtomicFile::write(&path, text.as_bytes()).map_err(|cause| Error::file(&path, cause))
    }
}
