//! A model on the Hub: its name, and which of its files to download.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use ebbtide_device::{Error, Result};
use serde::Deserialize;

use super::cache::ModelCache;
use super::download::{self, Download, Source};
use super::request::{Failure, Kind};
use super::settings::Settings;
use super::verify::read_json;

pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
const WEIGHT_EXTENSIONS: [&str; 6] = ["safetensors", "pth", "pt", "bin", "ckpt", "json"];
// As for opening an index.
pub(super) const MAX_SHARDS: usize = 1000;
const MAX_INDEX_BYTES: u64 = 100_000_000;

pub(super) fn refusal(name: &Path, cause: impl Into<String>) -> Error {
    Error::Hub { name: name.display().to_string(), cause: cause.into() }
}

pub(super) struct Model<'a> {
    name: &'a Path,
    cache: ModelCache,
    settings: &'a Settings,
}

impl<'a> Model<'a> {
    pub fn named(name: &'a Path, settings: &'a Settings) -> Result<Self> {
        let Some((owner, model)) = model_name(name) else {
            return Err(refusal(name, "no such file, and not a Hugging Face name such as timm/resnet50.a1_in1k"));
        };
        let root = settings.cache.as_ref().ok_or_else(|| refusal(name, "there is no home folder; set HF_HOME"))?;
        Ok(Self { name, cache: ModelCache::new(root, owner, model), settings })
    }

    pub fn fetch_file(&self, file: &str) -> Result<PathBuf> {
        self.cache.find(file).map_or_else(|| self.keep(self.download(file, "main")), Ok)
    }

    /// Its one weight file, or the index of its shards once they are all there.
    pub fn fetch_weights(&self) -> Result<PathBuf> {
        let found = match self.cache.find(WEIGHTS).or_else(|| self.cache.find(INDEX)) {
            Some(cached) => cached,
            None => self.keep(self.download(WEIGHTS, "main").or_else(|failure| match failure.kind {
                Kind::NotFound => self.download(INDEX, "main").map_err(|next| match next.kind {
                    Kind::NotFound => Kind::NotFound.because(format!("{}, and no {INDEX}", failure.cause)),
                    _ => next,
                }),
                _ => Err(failure),
            }))?,
        };
        if found.ends_with(INDEX) {
            self.fetch_shards(&found)?;
        }
        Ok(found)
    }

    fn download(&self, file: &str, revision: &str) -> Result<Download, Failure> {
        if self.settings.offline {
            let cause =
                format!("{file} is not in the cache {}, and HF_HUB_OFFLINE is set", self.cache.folder.display());
            return Err(Kind::Permanent.because(cause));
        }
        let url = format!("{}/{}/resolve/{revision}/{file}", self.settings.endpoint, self.name.display());
        download::download(&url, file, Source::Hub(&self.cache), self.settings)
    }

    fn keep(&self, download: Result<Download, Failure>) -> Result<PathBuf> {
        let download = download.map_err(|failure| refusal(self.name, failure.cause))?;
        self.cache.insert(download.file, &download.commit)
    }

    /// Those that the cache lacks, from the index's own commit: the main branch may have moved on since.
    fn fetch_shards(&self, index: &Path) -> Result<()> {
        let shards = shards_of(index).map_err(|cause| refusal(self.name, format!("its {INDEX} {cause}")))?;
        let commit = index.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        for shard in shards.iter().filter(|shard| !index.with_file_name(shard).is_file()) {
            self.keep(self.download(shard, &commit).and_then(|download| match download.commit == commit {
                true => Ok(download),
                false => Err(Kind::Permanent.because(format!("{shard} came from another commit than its index"))),
            }))?;
        }
        Ok(())
    }
}

fn shards_of(index: &Path) -> Result<BTreeSet<String>, String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let file = File::open(index).map_err(|cause| format!("cannot be read: {cause}"))?;
    let index: Index = read_json(&file, MAX_INDEX_BYTES)
        .map_err(|cause| format!("is no index of up to {MAX_INDEX_BYTES} bytes: {cause}"))?;
    let shards = BTreeSet::from_iter(index.weight_map.into_values());
    if let Some(name) = shards.iter().find(|name| !is_plain_name(name) || !name.ends_with(".safetensors")) {
        return Err(format!("names the shard {name:?}, which is no plain name of a safetensors file"));
    }
    if !(1..=MAX_SHARDS).contains(&shards.len()) {
        return Err(format!("names {} shards, and an index has 1 to {MAX_SHARDS}", shards.len()));
    }
    Ok(shards)
}

/// Whether it is safe as one part of a path and of a URL.
pub(super) fn is_plain_name(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !part.starts_with(['.', '-'])
        && !part.contains("--")
}

/// Splits `owner/model`. A mistyped path to a weight file is no name, so it is never sent to a server.
fn model_name(path: &Path) -> Option<(&str, &str)> {
    let is_file_name = path.extension().is_some_and(|own| WEIGHT_EXTENSIONS.iter().any(|known| own == *known));
    path.to_str()?
        .split_once('/')
        .filter(|(owner, model)| is_plain_name(owner) && is_plain_name(model) && !is_file_name)
}
