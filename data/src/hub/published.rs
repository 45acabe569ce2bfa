//! Files that PyTorch's projects publish at a fixed address, kept in the cache that `torch.hub` uses.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use ebbtide_device::{Error, Result, warn};

use super::download::{Source, download};
use super::model::refusal;
use super::settings::{MIRROR, Settings};
use super::verify::sha256;

/// A file whose bytes are known in advance.
#[derive(Clone, Copy, Debug)]
pub struct Published<'a> {
    /// Its address, which ends in its name.
    pub url: &'a str,
    /// In lower-case hexadecimal.
    pub sha256: &'a str,
}

impl Published<'_> {
    /// The file's path in the cache. It is downloaded unless the cache holds these very bytes.
    pub fn fetch(&self) -> Result<PathBuf> {
        self.fetch_with(&Settings::from_environment())
    }

    pub(super) fn fetch_with(&self, settings: &Settings) -> Result<PathBuf> {
        let name = self.url.rsplit('/').next().unwrap_or(self.url);
        let refuse = |cause: String| refusal(Path::new(name), cause);
        let folder = settings.torch_cache.as_ref();
        let folder = folder.ok_or_else(|| refuse("there is no home folder; set TORCH_HOME".into()))?;
        let path = folder.join(name);
        // Other programs and people fill this cache too, so its files are not taken on trust.
        let is_cached = path.is_file();
        if is_cached && File::open(&path).and_then(|file| sha256(&file)).map_err(Error::io(&path))? == self.sha256 {
            return Ok(path);
        }
        let state = if is_cached { "has another SHA-256 than the published file" } else { "is not there" };
        let (state, by_hand) =
            (format!("{} {state}", path.display()), format!("put {} into {}", self.url, folder.display()));
        if settings.offline {
            return Err(refuse(format!("{state}, and HF_HUB_OFFLINE is set. Unset it, or {by_hand}")));
        }
        if is_cached {
            warn(format_args!("{state}, so it will be replaced"));
        }
        fs::create_dir_all(folder).map_err(|cause| {
            refuse(format!("cannot make {} ({cause}). TORCH_HOME moves the cache", folder.display()))
        })?;
        let url = settings.mirror.as_ref().map_or_else(|| self.url.into(), |mirror| format!("{mirror}/{name}"));
        (settings.tell)(format_args!("downloading {name} into {}", folder.display()));
        let download = download(&url, name, Source::Published { path: &path, sha256: self.sha256 }, settings).map_err(
            |failure| refuse(format!("{}. Set {MIRROR} to a mirror that works, or {by_hand}", failure.cause)),
        )?;
        download.file.commit().map_err(Error::io(&path))?;
        Ok(path)
    }
}
