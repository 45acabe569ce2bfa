//! What `predict` writes for other tools: labelme and YOLO sets with their photos, and a table.

use std::{
    collections::HashSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use clap::{Args, ValueEnum};
use ebbtide::{
    Error, Result,
    vision::data::{
        Detection, Photo,
        predictions::{LABELME, YOLO},
        write::{self, PhotoCopy, TableWriter},
    },
};
use ebbtide_device::AtomicFile;

use super::{InputPhoto, above, folder::make_folder, ledger::Ledger, score};

const YOLO_DATA: &str = "yolo/data.yaml";
const YOLO_IMAGES: &str = "yolo/images/train";
const YOLO_LABELS: &str = "yolo/labels/train";
const TABLE: &str = "objects.csv";

#[derive(Args, Clone, Default)]
pub struct LabelChoice {
    /// Also write the objects in these formats
    #[arg(long, value_name = "FORMAT,...", value_delimiter = ',')]
    write: Vec<Format>,
    /// Put only the objects that score above this in the formats of --write
    #[arg(long, value_name = "SCORE", default_value_t = 0.5, value_parser = score, requires = "write")]
    write_score: f32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// labelme/NAME.json beside a copy of each photo, to correct and train on
    Labelme,
    /// A YOLO segmentation set in yolo/, with a copy of each photo, to correct and train on
    Yolo,
    /// objects.csv, with each object's photo, class, score, box and area
    Csv,
}

impl Format {
    fn root(self) -> &'static str {
        match self {
            Self::Labelme => LABELME,
            Self::Yolo => YOLO,
            Self::Csv => TABLE,
        }
    }
}

/// What earlier runs have written in these formats.
pub fn ledger_in(folder: &Path) -> Ledger {
    Ledger::read(folder, &[LABELME, YOLO, TABLE])
}

/// The folders into which they have copied photos.
pub fn sets_in(folder: &Path) -> Vec<PathBuf> {
    let ledger = ledger_in(folder);
    [LABELME, YOLO].iter().filter(|set| ledger.names(Path::new(set))).map(|set| folder.join(set)).collect()
}

impl LabelChoice {
    /// The names that it takes at the top of the folder.
    pub fn roots(&self) -> Vec<&'static str> {
        self.write.iter().map(|format| format.root()).collect()
    }

    /// A file that is not from `predict`, and would be replaced or be taken for one of these photos or their labels.
    pub fn first_in_the_way(&self, folder: &Path, stems: &[String]) -> Option<PathBuf> {
        let is_chosen = |path: &&str| self.roots().iter().any(|root| Path::new(path).starts_with(root));
        let stems: HashSet<_> = stems.iter().map(|stem| stem.to_lowercase()).collect();
        let of_photos = [LABELME, YOLO_IMAGES, YOLO_LABELS].into_iter().filter(is_chosen).flat_map(|set| {
            let entries = fs::read_dir(folder.join(set)).into_iter().flatten().flatten();
            entries.map(move |entry| Path::new(set).join(entry.file_name()))
        });
        let has_a_stem =
            |file: &PathBuf| stems.contains(&file.file_stem().unwrap_or_default().to_string_lossy().to_lowercase());
        let own = [YOLO_DATA, TABLE].into_iter().filter(is_chosen).map(PathBuf::from);
        let ledger = ledger_in(folder);
        let foreign = own.chain(of_photos.filter(has_a_stem)).filter(|file| !ledger.names(file));
        foreign.map(|file| folder.join(file)).find(|path| path.exists())
    }
}

pub struct LabelWriter {
    folder: PathBuf,
    choice: LabelChoice,
    classes: Vec<String>,
    table: Option<TableWriter>,
}

impl LabelWriter {
    /// Nothing appears in the folder before [`start`](Self::start).
    pub fn new(folder: &Path, choice: &LabelChoice, classes: &[String]) -> Result<Self> {
        let table = choice.write.contains(&Format::Csv).then(|| TableWriter::create(folder.join(TABLE), classes));
        Ok(Self { folder: folder.into(), choice: choice.clone(), classes: classes.to_vec(), table: table.transpose()? })
    }

    pub fn start(&self) -> Result<()> {
        if self.choice.write.contains(&Format::Yolo) {
            self.save_text(YOLO_DATA, &write::yolo_data(&YOLO_IMAGES[YOLO.len() + 1..], &self.classes))?;
        }
        Ok(())
    }

    /// Takes the detections best first, and gives the number that are written. Labels go before their photo, since a
    /// photo that a crash left without them would pass for background.
    pub fn add(&mut self, input: &InputPhoto, stem: &str, photo: &Photo, detections: &[Detection]) -> Result<usize> {
        let objects = above(self.choice.write_score, detections);
        if self.choice.write.contains(&Format::Labelme) {
            let copy = PhotoCopy::new(photo, &input.path)?;
            let name = format!("{stem}.{}", copy.extension());
            let text = write::labelme(&name, photo.size(), objects, &self.classes);
            self.save_text(&format!("{LABELME}/{stem}.json"), &text)?;
            copy.save(self.place(&format!("{LABELME}/{name}"), None)?)?;
        }
        if self.choice.write.contains(&Format::Yolo) {
            let copy = PhotoCopy::new(photo, &input.path)?;
            self.save_text(&format!("{YOLO_LABELS}/{stem}.txt"), &write::yolo_labels(objects))?;
            copy.save(self.place(&format!("{YOLO_IMAGES}/{stem}.{}", copy.extension()), None)?)?;
        }
        self.table.as_mut().map_or(Ok(()), |table| table.add(&input.name, objects))?;
        Ok(if self.choice.write.is_empty() { 0 } else { objects.len() })
    }

    pub fn finish(self) -> Result<()> {
        let Some(table) = self.table else { return Ok(()) };
        Ledger::note(&self.folder, TABLE, None)?;
        table.finish()?;
        let path = self.folder.join(TABLE);
        Ledger::note(&self.folder, TABLE, Some(&fs::read(&path).map_err(|cause| Error::file(&path, cause))?))
    }

    fn save_text(&self, file: &str, text: &str) -> Result<()> {
        let path = self.place(file, Some(text.as_bytes()))?;
        let save = |mut file: AtomicFile| file.write_all(text.as_bytes()).and_then(|()| file.commit_without_sync());
        AtomicFile::create(&path).and_then(save).map_err(|cause| Error::file(&path, cause))
    }

    fn place(&self, file: &str, contents: Option<&[u8]>) -> Result<PathBuf> {
        Ledger::note(&self.folder, file, contents)?;
        let path = self.folder.join(file);
        make_folder(path.parent().expect("it is within a folder")).map(|()| path)
    }
}
