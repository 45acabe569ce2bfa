//! Which text file belongs to which photo.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::Part;
use crate::labels::Problem;
use crate::labels::folder::{files_in, has_extension, is_photo, name_of, relative, stem};
use crate::labels::kind::start;
use crate::labels::locate::Locator;
use crate::labels::spelling::Spellings;
use crate::{Result, file};

/// These list the classes, where no YAML file does.
pub(in crate::labels) const NAME_FILES: [&str; 3] = ["classes.txt", "class_names.txt", "obj.names"];

pub(super) struct Pair {
    pub(super) name: String,
    pub(super) photo: Option<PathBuf>,
    /// A photo without any shows no object.
    pub(super) labels: Option<PathBuf>,
}

/// Whether it starts as a file of labels does: with a whole number and then others.
pub(in crate::labels) fn is_label_file(path: &Path) -> bool {
    let starts_so = |(text, _): (String, bool)| {
        let first_line = text.trim_start().split(['\r', '\n']).next().unwrap_or_default();
        let numbers: Vec<_> =
            first_line.split_whitespace().take(5).map_while(|word| word.parse::<f64>().ok()).collect();
        numbers.len() == 5 && numbers[0].fract() == 0.0
    };
    has_extension(path, &["txt"]) && start(path).is_some_and(starts_so)
}

/// The path with `labels` in place of its last `images`.
pub(in crate::labels) fn mirror(path: &Path) -> Option<PathBuf> {
    let images = path.ancestors().find(|folder| name_of(folder).eq_ignore_ascii_case("images"))?;
    Some(images.with_file_name("labels").components().chain(path.strip_prefix(images).ok()?.components()).collect())
}

impl Part {
    pub(super) fn pairs(&self, locator: &Locator, problems: &mut Vec<Problem>) -> Result<Vec<Pair>> {
        match self {
            Self::Folder { photos, labels, is_shared } => {
                let mut pairs = in_folders(photos, labels, problems)?;
                pairs.retain(|pair| !is_shared || pair.labels.is_some());
                Ok(pairs)
            }
            Self::List { file, roots } => {
                let pair = |name: String| {
                    let photo = locator.locate(&name).ok();
                    Pair { labels: of_listed(&name, photo.as_deref(), file, roots, locator), name, photo }
                };
                Ok(file::read_lines(file)?.into_par_iter().filter(|line| !line.starts_with("# ")).map(pair).collect())
            }
        }
    }
}

fn in_folders(photos: &Path, labels: &Path, problems: &mut Vec<Problem>) -> Result<Vec<Pair>> {
    // A folder may hold both `images` and `labels`.
    let key = |name: &str| {
        let (folders, own) = name.rsplit_once('/').unwrap_or(("", name));
        let is_kept = |part: &&str| !["", "images", "labels"].iter().any(|word| part.eq_ignore_ascii_case(word));
        Vec::from_iter(folders.split('/').filter(is_kept).chain([stem(own)])).join("/")
    };
    let files = files_in(labels, |path| has_extension(path, &["txt"]))?;
    let places: Spellings<usize> = files.iter().map(|path| key(&relative(labels, path))).zip(0..).collect();
    let (mut owners, mut pairs) = (vec![None; files.len()], Vec::<Pair>::new());
    for photo in files_in(photos, is_photo)? {
        let name = relative(photos, &photo);
        let place = places.get(&key(&name)).copied();
        if let Some(other) = place.and_then(|place| owners[place].replace(pairs.len())) {
            let cause = format!("it would have the same labels as {}", pairs[other].name);
            problems.push(Problem::refusal(photo.display(), cause));
        }
        pairs.push(Pair { name, photo: Some(photo), labels: place.map(|place| files[place].clone()) });
    }
    let missing = format!("its photo is missing from {}", photos.display());
    let orphans = files.iter().zip(owners).filter(|(path, owner)| owner.is_none() && is_label_file(path));
    problems.extend(orphans.map(|(path, _)| Problem::warning(path.display(), missing.clone(), "left out")));
    Ok(pairs)
}

/// By where the photo is, or else by its name in the list, since the photos may be kept apart from the labels.
fn of_listed(name: &str, photo: Option<&Path>, list: &Path, roots: &[PathBuf], locator: &Locator) -> Option<PathBuf> {
    let exists = |path: &PathBuf| path.is_file();
    let by_place = photo.into_iter().flat_map(|photo| mirror(photo).into_iter().chain([photo.into()]));
    let by_place = by_place.map(|path| path.with_extension("txt")).filter(|path| path != list);
    let name = name.replace('\\', "/");
    let name = if is_photo(Path::new(&name)) { stem(&name) } else { &name };
    let subset = list.file_stem().unwrap_or_default().to_string_lossy();
    let names = match format!("/{name}").rsplit_once("/images/") {
        Some((before, own)) => {
            [format!("{}/labels/{own}.txt", before.rsplit('/').next().unwrap_or_default()), format!("labels/{own}.txt")]
        }
        None => [format!("labels/{subset}/{name}.txt"), format!("labels/{name}.txt")],
    };
    let by_name = names
        .iter()
        .flat_map(|name| roots.iter().filter_map(|root| locator.respell(root, name.trim_start_matches('/'))));
    let respelled = |path: PathBuf| locator.respell(Path::new(""), path.to_str()?);
    by_place
        .filter_map(|path| Some(path.clone()).filter(exists).or_else(|| respelled(path)))
        .chain(by_name)
        .find(exists)
}
