//! What a folder holds, and what its name says.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub(super) const PHOTO_EXTENSIONS: [&str; 7] = ["jpg", "jpeg", "png", "tif", "tiff", "bmp", "webp"];
/// Also ends a walk through links that lead in a circle.
const MAX_LEVELS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Split {
    Train,
    Valid,
    Test,
}

impl Split {
    const ALL: [Self; 3] = [Self::Train, Self::Valid, Self::Test];

    /// The split that has just this name.
    pub(super) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|split| split.names().iter().any(|own| own.eq_ignore_ascii_case(name)))
    }

    pub(super) fn names(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Valid => &["valid", "val", "validation"],
            Self::Test => &["test", "testing"],
        }
    }

    /// Whether it is a word of the name, as in `train2017`, `my_val` or `myVal`.
    pub(super) fn is_in(self, path: &Path) -> bool {
        let is_own = |word: &str| self.names().contains(&word.strip_suffix("set").unwrap_or(word));
        let letters = Vec::from_iter(name_of(path).chars());
        let words = letters.chunk_by(|one, next| !(one.is_lowercase() && next.is_uppercase()));
        words.map(String::from_iter).any(|word| word.to_lowercase().split(|c: char| !c.is_alphabetic()).any(is_own))
    }

    /// The only split that a name has.
    pub(super) fn of(path: &Path) -> Option<Self> {
        only(Self::ALL.into_iter().filter(|split| split.is_in(path)))
    }

    /// The paths that may be this split's: the one with just its name, or else all that have it as a word.
    pub(super) fn among(self, paths: &[PathBuf]) -> Vec<&PathBuf> {
        let worded = || paths.iter().filter(|path| Self::of(path) == Some(self)).collect();
        named(paths, self.names()).map_or_else(worded, |exact| vec![exact])
    }
}

pub(super) fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}

pub(super) fn named<'a>(paths: &'a [PathBuf], names: &[&str]) -> Option<&'a PathBuf> {
    names.iter().find_map(|name| paths.iter().find(|path| name_of(path).eq_ignore_ascii_case(name)))
}

pub(super) fn mentions(path: &Path, words: &[&str]) -> bool {
    let name = name_of(path).to_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// Whether such a file is in the folder, or within so many levels below it.
pub(super) fn holds(folder: &Path, levels: usize, wanted: fn(&Path) -> bool) -> bool {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| !is_hidden(path)).any(|path| wanted(&path) || (levels > 0 && holds(&path, levels - 1, wanted)))
}

/// In order, and without hidden files such as the `._` twins that macOS leaves.
pub(super) fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths = list().map_err(Error::io(folder))?;
    paths.retain(|path| !is_hidden(path));
    paths.sort();
    Ok(paths)
}

/// The folders among a folder's children, and then the files.
pub(super) fn folders_and_files(folder: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    Ok(children(folder)?.into_iter().partition(|path| path.is_dir()))
}

/// Such files in a folder and in all below it, in order.
pub(super) fn files_in(folder: &Path, wanted: fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    fn walk(folder: &Path, levels: usize, wanted: fn(&Path) -> bool, found: &mut Vec<PathBuf>) -> Result<()> {
        for path in children(folder)? {
            if wanted(&path) {
                found.push(path);
            } else if levels > 0 && path.is_dir() && !leads_back(&path, folder) {
                walk(&path, levels - 1, wanted, found)?;
            }
        }
        Ok(())
    }
    let mut found = Vec::new();
    walk(folder, MAX_LEVELS, wanted, &mut found).map(|()| found)
}

fn leads_back(inner: &Path, outer: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().ok();
    inner.is_symlink() && real(outer).zip(real(inner)).is_some_and(|(outer, inner)| outer.starts_with(inner))
}

/// A path from a folder above it, with slashes on every system.
pub(super) fn relative(folder: &Path, path: &Path) -> String {
    Vec::from_iter(path.strip_prefix(folder).unwrap_or(path).iter().map(|part| part.to_string_lossy())).join("/")
}

pub(super) fn stem(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

fn is_hidden(path: &Path) -> bool {
    name_of(path).starts_with('.')
}

/// The folder of a bare file name is the empty path, which cannot be listed.
pub(super) fn or_current(folder: &Path) -> &Path {
    if folder == Path::new("") { Path::new(".") } else { folder }
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn is_photo(path: &Path) -> bool {
    has_extension(path, &PHOTO_EXTENSIONS)
}

pub(super) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}
