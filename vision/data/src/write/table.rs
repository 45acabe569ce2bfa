//! Detections as CSV.

use std::io;
use std::path::{Path, PathBuf};

use csv::{QuoteStyle, Writer, WriterBuilder};
use ebbtide_device::AtomicFile;

use crate::draw::class_name;
use crate::{Detection, Error, Result};

const COLUMNS: [&str; 9] = ["photo", "object", "class", "score", "x1", "y1", "x2", "y2", "area"];

/// Writes a row for each object: its photo, its number there from 1, its class, score and box, and its mask's pixels.
/// The file appears at [`TableWriter::finish`].
pub struct TableWriter {
    path: PathBuf,
    rows: Writer<AtomicFile>,
    classes: Vec<String>,
}

impl TableWriter {
    /// Label `n` is named `classes[n - 1]`.
    pub fn create(path: impl AsRef<Path>, classes: &[String]) -> Result<Self> {
        let path = path.as_ref();
        let create = || {
            // Some spreadsheets would split a bare name at a semicolon, and run what follows.
            let mut rows =
                WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(AtomicFile::create(path)?);
            rows.write_record(COLUMNS)?;
            Ok(rows)
        };
        Ok(Self { path: path.into(), rows: create().map_err(Error::io(path))?, classes: classes.to_vec() })
    }

    /// Adds one photo's objects.
    pub fn add(&mut self, photo_name: &str, detections: &[Detection]) -> Result<()> {
        for (detection, number) in detections.iter().zip(1_usize..) {
            let [x1, y1, x2, y2] = detection.bbox.map(|edge| format!("{edge:.2}"));
            let (photo, class) = (as_text(photo_name), as_text(&class_name(&self.classes, detection.label)));
            let (score, area) = (format!("{:.4}", detection.score), detection.mask().area().to_string());
            let written = self.rows.write_record([photo, number.to_string(), class, score, x1, y1, x2, y2, area]);
            written.map_err(io::Error::from).map_err(Error::io(&self.path))?;
        }
        Ok(())
    }

    /// Puts the file in its place.
    pub fn finish(self) -> Result<()> {
        let file = self.rows.into_inner().map_err(|error| error.into_error());
        file.and_then(AtomicFile::commit_without_sync).map_err(Error::io(self.path))
    }
}

/// Puts an apostrophe before a cell that starts like a formula: a spreadsheet would run it, quoted or not.
pub fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{cell}", if is_formula { "'" } else { "" })
}
