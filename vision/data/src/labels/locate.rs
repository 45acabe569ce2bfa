//! Finds the file that a photo's name means.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use super::folder::{PHOTO_EXTENSIONS, children, is_photo, name_of, only, or_current};
use super::spelling::Spellings;

const MAX_FOLDERS: usize = 8;

pub(super) struct Locator<'a> {
    folders: &'a [PathBuf],
    /// Each folder is listed once, and only when a name is not in it as spelled.
    listings: Mutex<HashMap<PathBuf, Spellings<PathBuf>>>,
}

impl<'a> Locator<'a> {
    pub(super) fn new(folders: &'a [PathBuf]) -> Self {
        Self { folders, listings: Mutex::default() }
    }

    /// Gives the file, or says where it is missing from.
    pub(super) fn locate(&self, file_name: &str) -> Result<PathBuf, String> {
        let exact = |folder: &Path, name: &str| Some(folder.join(name));
        let found = self.search(file_name, exact);
        let found = found.or_else(|| self.search(file_name, |folder, name| self.respell(folder, name)));
        // CVAT names the frames of a video without an extension.
        let extended = |folder: &Path, name: &str| {
            let paths = PHOTO_EXTENSIONS.iter().filter_map(|end| self.respell(folder, &format!("{name}.{end}")));
            only(paths.filter(|path| path.is_file()))
        };
        let is_bare = !is_photo(Path::new(file_name));
        found.or_else(|| is_bare.then(|| self.search(file_name, extended))?).ok_or_else(|| {
            let shown = |folder: &PathBuf| or_current(folder).display().to_string();
            format!("the photo is missing from {}", Vec::from_iter(self.folders.iter().map(shown)).join(" and "))
        })
    }

    /// Tools leave the paths of their own machine or server in a name, so its leading folders are dropped one by one.
    fn search(&self, file_name: &str, join: impl Fn(&Path, &str) -> Option<PathBuf>) -> Option<PathBuf> {
        let whole =
            |name: &str| self.folders.iter().filter_map(|folder| join(folder, name)).find(|path| path.is_file());
        let by_ending = |name: &str| {
            let starts: Vec<_> = name.rmatch_indices(['/', '=']).take(MAX_FOLDERS).map(|(at, _)| at + 1).collect();
            whole(name).or_else(|| starts.iter().rev().find_map(|&start| whole(&name[start..])))
        };
        let as_url = |url: &str| {
            let decoded = percent_decode_str(url.trim()).decode_utf8_lossy().replace('\\', "/");
            by_ending(&decoded).or_else(|| {
                // Label Studio puts eight hex digits before the name of an upload.
                let (prefix, rest) = decoded.rsplit('/').next()?.split_at_checked(8)?;
                let own = rest.strip_prefix('-').or(rest.strip_prefix("__"))?;
                prefix.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| whole(own))?
            })
        };
        let written = file_name.replace('\\', "/");
        by_ending(&written).or_else(|| as_url(&written)).or_else(|| as_url(written.split_once(['?', '#'])?.0))
    }

    /// The path of a name in a folder, in whichever case and Unicode form it has there.
    pub(super) fn respell(&self, folder: &Path, name: &str) -> Option<PathBuf> {
        Path::new(name).components().try_fold(folder.to_owned(), |path, part| match part {
            Component::Normal(part) if !path.join(part).exists() => {
                let mut listings = self.listings.lock();
                let listing = listings.entry(path.clone()).or_insert_with(|| {
                    let names = children(or_current(&path)).unwrap_or_default().into_iter().map(|own| name_of(&own));
                    names.map(|name| (name.clone(), path.join(name))).collect()
                });
                listing.get(part.to_str()?).cloned()
            }
            _ => Some(path.join(part)),
        })
    }
}
