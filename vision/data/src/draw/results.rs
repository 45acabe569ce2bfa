//! COCO's results format.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use ebbtide_device::AtomicFile;
use serde_json::json;

use super::class_name;
use crate::{Detection, Error, Result};

/// Writes detections as a COCO results file, one at a time. The file appears at [`ResultsWriter::finish`].
///
/// An entry's `category_id` is its label. Beside COCO's keys it has `file_name` and `category_name`, by which it can be
/// matched to an annotation file that has other ids.
pub struct ResultsWriter {
    path: PathBuf,
    file: BufWriter<AtomicFile>,
    classes: Vec<String>,
    is_empty: bool,
}

impl ResultsWriter {
    /// Label `n` is named `classes[n - 1]`.
    pub fn create(path: impl AsRef<Path>, classes: &[String]) -> Result<Self> {
        let path = path.as_ref();
        let mut file = BufWriter::new(AtomicFile::create(path).map_err(Error::io(path))?);
        file.write_all(b"[").map_err(Error::io(path))?;
        Ok(Self { path: path.into(), file, classes: classes.to_vec(), is_empty: true })
    }

    /// Adds one photo's detections, with their masks as compressed run lengths.
    pub fn add(&mut self, image_id: u64, file_name: &str, detections: &[Detection]) -> Result<()> {
        for detection in detections {
            let ([x1, y1, x2, y2], [width, height]) = (detection.bbox.map(f64::from), detection.image_size());
            let entry = json!({
                "image_id": image_id,
                "file_name": file_name,
                "category_id": detection.label,
                "category_name": class_name(&self.classes, detection.label),
                "score": detection.score,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "segmentation": {"size": [height, width], "counts": detection.mask().to_compressed_rle()},
            });
            let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
            write!(self.file, "{comma}\n{entry}").map_err(Error::io(&self.path))?;
        }
        Ok(())
    }

    /// Ends the list, and puts the file in its place.
    pub fn finish(mut self) -> Result<()> {
        let finish = || -> io::Result<()> {
            self.file.write_all(b"\n]\n")?;
            self.file.into_inner()?.commit_without_sync()
        };
        finish().map_err(Error::io(self.path))
    }
}
