//! YOLO segmentation: a text file for each photo, in a folder `labels` that mirrors `images`.

mod description;
mod lines;
mod pairing;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::figure::Figure;
use super::shapes::Drawing;
use crate::labels::json::Image;
use crate::labels::listing::{ListedPhoto, Listing, Shown};
use crate::labels::locate::Locator;
use crate::labels::{Problem, Source};
use crate::{Result, file};
pub(in crate::labels) use description::{Description, Names};
use pairing::Pair;
pub(in crate::labels) use pairing::{NAME_FILES, is_label_file, mirror};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::labels) struct Yolo {
    pub(in crate::labels) parts: Vec<Part>,
    pub(in crate::labels) names: Option<Names>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::labels) enum Part {
    /// A folder of photos that `is_shared` holds those of other splits too, so only the labelled ones count.
    Folder { photos: PathBuf, labels: PathBuf, is_shared: bool },
    /// A file with a photo on each line. The folder `labels` is in one of the `roots`.
    List { file: PathBuf, roots: Vec<PathBuf> },
}

/// After each photo's labels it calls `progress` with the number of photos.
pub(in crate::labels) fn list(source: &Source, yolo: &Yolo, progress: impl Fn(usize) + Sync) -> Result<Listing> {
    let (locator, mut pairs, mut problems) = (Locator::new(&source.photo_folders), Vec::new(), Vec::new());
    for part in &yolo.parts {
        pairs.extend(part.pairs(&locator, &mut problems)?);
    }
    let (path, total, bare) = (source.path(), pairs.len(), pairs.iter().filter(|pair| pair.labels.is_none()).count());
    if bare == total && total > 0 {
        let cause = "no photo has a .txt file of labels, beside it or in a folder `labels` in place of `images`";
        problems.push(Problem::refusal(path.display(), cause));
    } else if bare * 2 > total {
        let cause = format!("{bare} of its {total} photos have no .txt file of labels");
        problems.push(Problem::warning(path.display(), cause, "they are taken to show no object"));
    }
    if yolo.names.is_none() {
        let cause = "no YAML file or classes.txt names its classes";
        problems.push(Problem::warning(path.display(), cause, "they are called by their numbers"));
    }
    let read = |pair: Pair| drawing(pair, yolo.names.as_ref());
    let read: Vec<_> = pairs.into_par_iter().map(read).inspect(|_| progress(total)).collect();
    let mut drawings = Vec::with_capacity(total);
    for one in read {
        match one {
            Ok(drawing) => drawings.push(drawing),
            Err(error) => problems.push(error.into()),
        }
    }
    problems.extend(drop_scores(&mut drawings, path));
    Ok(Listing::from_drawings(path, drawings, problems))
}

fn drawing(Pair { name, photo, labels }: Pair, names: Option<&Names>) -> Result<Drawing> {
    let shapes = labels.as_deref().map(file::read_text).transpose()?.map(|text| lines::shapes(&text, names));
    let file = labels.map(|path| path.display().to_string()).unwrap_or_default();
    // YOLO reads photos through OpenCV, which follows EXIF.
    let photo = ListedPhoto { path: photo, shown: Shown::Upright, ..Image::named(name, [None; 2]).into() };
    Ok(Drawing { photo, file, shapes: shapes.unwrap_or_default() })
}

/// Predictions and tracks have one more number on every line. If only some lines have, they are damaged.
fn drop_scores(drawings: &mut [Drawing], path: &Path) -> Option<Problem> {
    let figures = drawings.iter_mut().flat_map(|drawing| &mut drawing.shapes).map(|shape| &mut shape.figure);
    let polygons = figures.filter(|figure| matches!(figure, Figure::Fractions(_)));
    let (odd, even): (Vec<_>, Vec<_>) =
        polygons.partition(|figure| matches!(figure, Figure::Fractions(numbers) if numbers.len() % 2 == 1));
    let are_scored = odd.len() > 1 && even.is_empty();
    for figure in odd {
        match figure {
            Figure::Fractions(numbers) if are_scored => _ = numbers.pop(),
            _ => *figure = Figure::Faulty("it has an odd number of coordinates, which is not x, y pairs".into()),
        }
    }
    let cause = "every polygon has an odd number of values";
    are_scored.then(|| Problem::warning(path.display(), cause, "the last is taken for a score, and dropped"))
}
