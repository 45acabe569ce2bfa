//! Scores a COCO results file against an annotation file. Both are taken as they are written, as pycocotools takes
//! them: no box is mended and no photo is opened.

use std::collections::HashMap;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;

use super::entry::MaskBudget;
use super::json::{self, StatedBox, numbers};
use super::layout::Format;
use super::listing::{ListedPhoto, Listing, find};
use super::outline::Outline;
use super::scalar::{Id, Number, Scalar};
use super::spelling::Spellings;
use super::{CheckOptions, Problem, Source};
use crate::score::{PhotoMatches, Region, Shape, Tally};
use crate::{COCO_DETECTIONS, Error, Mask, Result, Scores};

/// What [`score_results`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScoredResults {
    /// The figures. Those for masks are NaN unless both files have masks.
    pub scores: Scores,
    /// The cap that they were counted under.
    pub most_detections: usize,
    /// What was left out.
    pub problems: Vec<Problem>,
}

#[derive(Deserialize)]
#[serde(expecting = "a result with an image_id, a category_id, a score, and a bbox or a segmentation")]
struct ResultEntry {
    image_id: Id,
    category_id: Id,
    score: Number,
    bbox: Option<StatedBox>,
    segmentation: Option<Outline>,
    file_name: Option<String>,
    category_name: Option<Scalar>,
}

/// A result's place in its file, counted from 1, and the index of its class.
struct Numbered<'a>(usize, usize, &'a ResultEntry);

/// Scores every photo of the annotation file, counting its best `most_detections` results of each class; COCO's cap is
/// 100, and `None` is that, or twice the most objects in a photo if those are more. Results that have a `file_name` or a
/// `category_name` are matched by those, and others by their ids. After each photo it calls `progress` with their
/// number.
pub fn score_results(
    annotations: impl AsRef<Path>,
    results: impl AsRef<Path>,
    most_detections: impl Into<Option<usize>>,
    progress: impl Fn(usize) + Sync,
) -> Result<ScoredResults> {
    let annotations = annotations.as_ref();
    score(Listing::from_coco(annotations)?, annotations, true, results.as_ref(), most_detections.into(), progress)
}

impl Source {
    /// [`score_results`] for a set in any format. Unless that is COCO's, the set is checked first, and each result needs
    /// a `file_name` and a `category_name`, since ids would mean nothing.
    pub fn score_results(
        &self,
        results: impl AsRef<Path>,
        most_detections: impl Into<Option<usize>>,
        options: &CheckOptions,
        progress: impl Fn(usize) + Sync,
    ) -> Result<ScoredResults> {
        if self.format == Format::Coco {
            return score_results(self.path(), results, most_detections, progress);
        }
        let listing = self.check(options, |_| ()).into_dataset()?.into();
        score(listing, self.path(), false, results.as_ref(), most_detections.into(), progress)
    }
}

fn score(
    Listing { mut photos, categories, mut problems }: Listing,
    annotations: &Path,
    has_ids: bool,
    results: &Path,
    most_detections: Option<usize>,
    progress: impl Fn(usize) + Sync,
) -> Result<ScoredResults> {
    let refuse = |path: &Path, cause: String| Error::Annotations { path: path.into(), cause };
    if let Some(refusal) = problems.iter().find(|problem| problem.refused) {
        let annotation = refusal.annotation.as_ref().map_or_else(String::new, |id| format!("annotation {id}: "));
        return Err(refuse(annotations, annotation + &refusal.cause));
    }
    // Equal scores rank in the order of their photos' ids.
    photos.sort_by(|a, b| a.image.id.cmp(&b.image.id));
    let found: Vec<ResultEntry> =
        json::parse(results, &json::text(results, &json::read_bytes(results)?)?, "a list of COCO results", true)?;
    if !has_ids && let Some(at) = found.iter().position(|one| one.file_name.is_none() || one.category_name.is_none()) {
        let cause = format!("result {} needs a file_name and a category_name, as only COCO's files have ids", at + 1);
        return Err(refuse(results, cause));
    }
    let classes = Classes::new(&categories, found.iter().any(|one| one.category_name.is_some()));
    let groups = group_by_photo(&found, &photos, &classes).map_err(|cause| refuse(results, cause))?;
    let unknown = found.len() - groups.iter().map(Vec::len).sum::<usize>();
    if unknown > 0 {
        let cause = format!("{unknown} results are of categories that {} does not list", annotations.display());
        problems.push(Problem::warning(results.display(), cause, "left out"));
    }
    let mut objects = photos.iter().flat_map(|photo| &photo.annotations);
    let with_masks = objects.any(|placed| outline(&placed.annotation.segmentation).is_some())
        && (found.is_empty() || found.iter().any(|one| outline(&one.segmentation).is_some()));
    let count = |photo: &ListedPhoto| photo.annotations.iter().filter(|placed| !placed.annotation.is_crowd()).count();
    let max_objects = photos.iter().map(count).max().unwrap_or(0);
    // A model's own limit is for one tile, and so none for a photo's results.
    let most_detections =
        most_detections.unwrap_or(if max_objects > COCO_DETECTIONS { 2 * max_objects } else { COCO_DETECTIONS });

    let match_class = |(photo, own): (&ListedPhoto, Vec<Numbered>)| {
        let size = image_size(photo, &own);
        let regions = regions(photo, size, &classes, with_masks && !own.is_empty());
        let regions = regions.map_err(|cause| refuse(annotations, cause))?;
        let shape = |&Numbered(place, _, one): &Numbered| {
            one.shape(size, with_masks).map_err(|cause| refuse(results, format!("result {place}: {cause}")))
        };
        progress(photos.len());
        PhotoMatches::new(&regions, &own, |&Numbered(_, class, one)| (class, one.score.0), shape, most_detections)
    };
    let judgements: Vec<_> = photos.par_iter().zip(groups).map(match_class).collect();
    let mut tally = Tally::new(&classes.names);
    for (rank, matches) in judgements.into_iter().enumerate() {
        tally.add(rank, matches?);
    }
    Ok(ScoredResults { scores: tally.finish(with_masks), most_detections, problems })
}

/// The classes of a scoring: the categories, of which those with one name are one class if results go by names.
struct Classes<'a> {
    categories: &'a [(Id, String)],
    names: Vec<String>,
    by_name: HashMap<&'a str, usize>,
    by_category: Vec<usize>,
}

impl<'a> Classes<'a> {
    fn new(categories: &'a [(Id, String)], merged: bool) -> Self {
        let (mut names, mut by_name) = (Vec::new(), HashMap::new());
        let mut class = |name: &'a String| {
            if !merged || !by_name.contains_key(name.as_str()) {
                by_name.insert(name.as_str(), names.len());
                names.push(name.clone());
            }
            by_name[name.as_str()]
        };
        let by_category = categories.iter().map(|(_, name)| class(name)).collect();
        Self { categories, names, by_name, by_category }
    }

    fn of(&self, found: &ResultEntry) -> Option<usize> {
        match &found.category_name {
            Some(name) => self.by_name.get(name.to_string().as_str()).copied(),
            None => find(self.categories, &found.category_id).map(|category| self.by_category[category]),
        }
    }
}

fn last_part(name: &str) -> &str {
    name.rsplit(['/', '\\']).next().unwrap_or_default()
}

fn group_by_photo<'a>(
    found: &'a [ResultEntry],
    photos: &[ListedPhoto],
    classes: &Classes,
) -> Result<Vec<Vec<Numbered<'a>>>, String> {
    // A name that two photos share picks neither.
    let mut by_name = HashMap::<&str, Option<usize>>::new();
    for (index, ListedPhoto { image, .. }) in photos.iter().enumerate() {
        for name in [&image.file_name, last_part(&image.file_name)] {
            by_name.entry(name).and_modify(|other| *other = other.filter(|&at| at == index)).or_insert(Some(index));
        }
    }
    let by_name: Spellings<_> = by_name.into_iter().collect();
    let mut groups: Vec<Vec<Numbered>> = photos.iter().map(|_| Vec::new()).collect();
    for (place, one) in (1..).zip(found) {
        let by_id = photos.binary_search_by(|photo| photo.image.id.cmp(&one.image_id)).ok();
        let index = match one.file_name.as_deref() {
            None => by_id.ok_or_else(|| format!("its image_id {} is not among the annotated images", one.image_id)),
            Some(name) => {
                let endings = name.match_indices(['/', '\\']).map(|(at, _)| &name[at + 1..]);
                let named = [name].into_iter().chain(endings).find_map(|ending| *by_name.get(ending)?);
                let same = by_id.filter(|&index| photos[index].image.file_name == name);
                same.or(named).ok_or_else(|| format!("its file_name {name:?} is not that of one annotated image"))
            }
        };
        let index = index.map_err(|cause| format!("result {place}: {cause}"))?;
        groups[index].extend(classes.of(one).map(|class| Numbered(place, class, one)));
    }
    Ok(groups)
}

fn outline(segmentation: &Option<Outline>) -> Option<&Outline> {
    segmentation.as_ref().filter(|outline| !outline.is_empty())
}

/// As stated, or else that of any run lengths, or else one that holds every polygon.
fn image_size(photo: &ListedPhoto, found: &[Numbered]) -> [usize; 2] {
    photo.image.stated_size().unwrap_or_else(|| {
        let labelled = photo.annotations.iter().map(|placed| &placed.annotation.segmentation);
        let mut size = [1, 1];
        for outline in labelled.chain(found.iter().map(|one| &one.2.segmentation)).flatten() {
            if let Outline::Runs(runs) = outline {
                return [runs.size[1].0 as usize, runs.size[0].0 as usize];
            }
            let [_, _, right, bottom] = outline.extent().unwrap_or_default().map(|edge| edge.ceil() as usize);
            size = [size[0].max(right), size[1].max(bottom)];
        }
        size
    })
}

fn stated_box(bbox: &Option<StatedBox>) -> Result<Option<[f64; 4]>, String> {
    match numbers(bbox)[..] {
        [] => Ok(None),
        ref numbers if numbers.iter().any(|number| number.is_nan()) => Ok(None),
        [x, y, width, height] => Ok(Some([x, y, width, height])),
        ref other => Err(format!("its bbox has {} numbers, not x, y, width and height", other.len())),
    }
}

/// The stated box and area, or else the mask's.
fn shape(bbox: Option<[f64; 4]>, area: Option<f64>, mask: Option<Mask>) -> Result<Shape, String> {
    let bbox = bbox.or(mask.as_ref().map(|mask| mask.window().map(|value| value as f64)));
    let bbox = bbox.ok_or("it has neither a bbox nor a segmentation")?;
    let area = area.or(mask.as_ref().map(|mask| mask.area() as f64)).unwrap_or(bbox[2] * bbox[3]);
    Ok(Shape::new(bbox, mask, [area; 2]))
}

fn regions(photo: &ListedPhoto, size: [usize; 2], classes: &Classes, with_masks: bool) -> Result<Vec<Region>, String> {
    let of_photo = |cause: String| format!("image {}: {cause}", photo.image.id);
    let (mut budget, mut regions) = (MaskBudget::new(photo.annotations.len()).map_err(of_photo)?, Vec::new());
    for placed in &photo.annotations {
        let (annotation, class) = (&placed.annotation, classes.by_category[placed.category as usize]);
        let mut read = || {
            let (bbox, area) = (stated_box(&annotation.bbox)?, annotation.area.map(|area| area.0));
            let needed = outline(&annotation.segmentation).filter(|_| with_masks || bbox.is_none() || area.is_none());
            let mask = needed.map(|outline| outline.mask(size)).transpose()?;
            mask.iter().try_for_each(|mask| budget.spend(mask.window()))?;
            shape(bbox, area, mask)
        };
        let shape = read().map_err(|cause| format!("annotation {}: {cause}", placed.title()))?;
        regions.push(Region { shape, class, crowd: annotation.is_crowd() });
    }
    Ok(regions)
}

impl ResultEntry {
    fn shape(&self, image_size: [usize; 2], with_masks: bool) -> Result<Shape, String> {
        let (bbox, outline) = (stated_box(&self.bbox)?, outline(&self.segmentation));
        if with_masks && outline.is_none() {
            return Err("it has no segmentation, but other results have".into());
        }
        let mask = outline.map(|outline| outline.mask(image_size)).transpose()?;
        // Where there is a box, pycocotools takes its area for the mask's too.
        shape(bbox, bbox.map(|[_, _, width, height]| width * height), mask)
    }
}
