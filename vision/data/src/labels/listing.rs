//! Labels grouped by photo, before any photo is opened.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::entry::Entry;
use super::json::{Annotation, Category, File, Image};
use super::object::Object;
use super::scalar::{Id, Number};
use super::{CocoDataset, Problem};
use crate::Result;

/// The class of labels that name none.
pub(super) const ONLY_CLASS: &str = "object";

pub(super) struct Listing {
    pub(super) photos: Vec<ListedPhoto>,
    /// In the order of their ids.
    pub(super) categories: Vec<(Id, String)>,
    pub(super) problems: Vec<Problem>,
}

pub(super) struct ListedPhoto {
    pub(super) image: Image,
    /// Its file, if the format's reader has found it. Otherwise it is looked for by its name.
    pub(super) path: Option<PathBuf>,
    pub(super) shown: Shown,
    pub(super) annotations: Vec<ListedAnnotation>,
}

/// A photo and its objects, each with its class.
pub(super) type ClassedPhoto<C> = (ListedPhoto, Vec<(C, ListedAnnotation)>);

/// How the labelling tool shows a photo that has an EXIF orientation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shown {
    Unknown,
    Upright,
    AsStored,
}

impl From<Image> for ListedPhoto {
    fn from(image: Image) -> Self {
        Self { image, path: None, shown: Shown::Unknown, annotations: Vec::new() }
    }
}

pub(super) struct ListedAnnotation {
    /// In the file, counted from 1.
    pub(super) place: usize,
    /// The index of its category.
    pub(super) category: u32,
    pub(super) annotation: Annotation,
}

/// For [`Listing::from_classes`], which gives it its category. Its id names it.
impl From<Annotation> for ListedAnnotation {
    fn from(annotation: Annotation) -> Self {
        Self { place: 0, category: 0, annotation }
    }
}

impl ListedAnnotation {
    /// How messages name it.
    pub(super) fn title(&self) -> String {
        self.annotation.id.as_ref().map_or_else(|| format!("number {}", self.place), Id::to_string)
    }
}

impl Listing {
    /// For the formats in which each object names its class. `category` is told each class and its place among them.
    pub(super) fn from_classes<C: Clone + Ord>(
        photos: Vec<ClassedPhoto<C>>,
        category: impl Fn(usize, C) -> (Id, String),
        problems: Vec<Problem>,
    ) -> Self {
        let mut classes = BTreeSet::new();
        classes.extend(photos.iter().flat_map(|(_, objects)| objects).map(|(class, _)| class));
        let classes: Vec<_> = classes.into_iter().cloned().collect();
        let place = |(class, object)| ListedAnnotation {
            category: classes.partition_point(|other| *other < class) as u32,
            ..object
        };
        let list = |(photo, objects): (_, Vec<_>)| ListedPhoto {
            annotations: objects.into_iter().map(place).collect(),
            ..photo
        };
        let photos = photos.into_iter().map(list).collect();
        let categories = classes.into_iter().enumerate().map(|(at, class)| category(at, class)).collect();
        Self { photos, categories, problems }
    }

    pub(super) fn from_coco(path: &Path) -> Result<Self> {
        let File { images, annotations, categories } = File::read(path)?;
        let (file, mut problems) = (path.display(), Vec::new());
        let mut categories = sorted_categories(categories, |cause| problems.push(Problem::refusal(&file, cause)));
        let classless =
            !annotations.is_empty() && annotations.iter().all(|one| one.category_id.is_none() && one.fault.is_none());
        let one_class = classless && categories.len() <= 1;
        if one_class {
            problems.push(Problem::warning(&file, "no annotation has a category_id", "all are of one class"));
            categories.resize(1, (Id::Number(1), ONLY_CLASS.into()));
        }
        let mut indices = HashMap::new();
        for (index, Image { id, file_name, .. }) in images.iter().enumerate() {
            if let Some(other) = indices.insert(id.clone(), index) {
                let cause = format!("the photos {} and {file_name} share the id {id}", images[other].file_name);
                problems.push(Problem::refusal(&file, cause));
            }
        }
        let mut photos: Vec<_> = images.into_iter().map(ListedPhoto::from).collect();
        for (place, annotation) in (1..).zip(annotations) {
            let photo = match &annotation.fault {
                Some(fault) => Err(fault.to_string()),
                None => look_up(&annotation.image_id, "image_id", "images", |id| indices.get(id).copied()),
            };
            let category = match one_class {
                true => Ok(0),
                false => look_up(&annotation.category_id, "category_id", "categories", |id| find(&categories, id)),
            };
            let placed = ListedAnnotation { place, category: *category.as_ref().unwrap_or(&0) as u32, annotation };
            match (photo, category) {
                (Ok(photo), Ok(_)) => photos[photo].annotations.push(placed),
                (Ok(photo), Err(cause)) => {
                    problems.push(Problem::refusal(&photos[photo].image.file_name, cause).of(placed.title()));
                }
                (Err(cause), _) => problems.push(Problem::refusal(&file, cause).of(placed.title())),
            }
        }
        Ok(Self { photos, categories, problems })
    }
}

/// The labels of a set that has no crowds, as its check left them.
impl From<CocoDataset> for Listing {
    fn from(CocoDataset { entries, classes, problems, .. }: CocoDataset) -> Self {
        let object = |(place, Object { class, outline, area, .. })| {
            let annotation =
                Annotation { segmentation: Some(outline), area: Some(Number(area)), ..Annotation::default() };
            ListedAnnotation { place, category: class - 1, annotation }
        };
        let photo = |(id, Entry { name, size, objects, .. })| {
            let image = Image { id: Id::Number(id), ..Image::named(name, size.map(|side| Some(Number(side as f64)))) };
            ListedPhoto { annotations: (1..).zip(objects).map(object).collect(), ..image.into() }
        };
        let categories = (1..).map(Id::Number).zip(classes).collect();
        Self { photos: (1..).zip(entries).map(photo).collect(), categories, problems }
    }
}

pub(super) fn find(categories: &[(Id, String)], id: &Id) -> Option<usize> {
    categories.binary_search_by(|(other, _)| other.cmp(id)).ok()
}

fn look_up(id: &Option<Id>, key: &str, list: &str, find: impl Fn(&Id) -> Option<usize>) -> Result<usize, String> {
    let id = id.as_ref().ok_or_else(|| format!("it has no {key}"))?;
    find(id).ok_or_else(|| format!("its {key} {id} is not among the {list}"))
}

fn sorted_categories(categories: Vec<Category>, mut refuse: impl FnMut(String)) -> Vec<(Id, String)> {
    let mut names = BTreeMap::new();
    for Category { id, name } in categories {
        let name = Some(name.to_string()).filter(|name| !name.is_empty()).unwrap_or_else(|| format!("category {id}"));
        if let Some(other) = names.insert(id.clone(), name.clone()).filter(|other| *other != name) {
            refuse(format!("the categories {other:?} and {name:?} share the id {id}"));
        }
    }
    names.into_iter().collect()
}
