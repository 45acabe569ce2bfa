//! Finds weights on disk, or downloads them from the Hugging Face Hub.
//!
//! ```no_run
//! # use ebbtide_data::hub;
//! let weights = hub::fetch("distilbert/distilgpt2")?;
//! let config = hub::fetch_file("distilbert/distilgpt2", "config.json")?;
//! # Ok::<(), ebbtide_device::Error>(())
//! ```

mod cache;
mod download;
mod request;
mod settings;
#[cfg(test)]
mod tests;
mod verify;

use std::path::{Path, PathBuf};

use cache::ModelCache;
use ebbtide_device::{Error, Result};
use settings::Settings;

const WEIGHTS: &str = "model.safetensors";
const WEIGHT_EXTENSIONS: [&str; 5] = ["safetensors", "pth", "pt", "bin", "ckpt"];

/// The path of a weight file, given a file, a folder that holds `model.safetensors`, or a model's name on the Hub,
/// such as `timm/resnet50.a1_in1k`.
///
/// A model's `model.safetensors` is downloaded once, into the cache that Hugging Face's own tools use, and later calls
/// make no request. It honours `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE` and
/// `HF_HUB_DOWNLOAD_TIMEOUT`, the proxy variables and the system's certificates.
///
/// It sends `HF_TOKEN`, or else the token that `hf auth login` saved, unless `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
/// After a busy server or a broken connection it waits, and goes on from where it was. It gives up after six tries
/// that get no further.
pub fn fetch(name_or_path: impl AsRef<Path>) -> Result<PathBuf> {
    fetch_file(name_or_path, WEIGHTS)
}

/// Like [`fetch`], for any file at the top of a model's folder or of its repository on the Hub, such as `config.json`.
pub fn fetch_file(name_or_folder: impl AsRef<Path>, file: &str) -> Result<PathBuf> {
    let settings = Settings { proxy: ureq::Proxy::try_from_env(), ..Settings::read(|name| std::env::var_os(name)) };
    fetch_with(name_or_folder.as_ref(), file, &settings)
}

fn fetch_with(path: &Path, file: &str, settings: &Settings) -> Result<PathBuf> {
    let refuse = |cause: String| Error::Hub { name: path.display().to_string(), cause };
    if !is_plain_name(file) {
        return Err(refuse(format!("{file:?} is no plain file name")));
    }
    if path.join(file).is_file() {
        return Ok(path.join(file));
    }
    if path.is_dir() {
        return Err(refuse(format!("this folder holds no {file}")));
    }
    if path.is_file() {
        return if file == WEIGHTS {
            Ok(path.into())
        } else {
            Err(refuse(format!("it is no folder that holds {file}")))
        };
    }
    let Some((owner, model)) = model_name(path) else {
        return Err(refuse("no such file, and not a Hugging Face name such as timm/resnet50.a1_in1k".into()));
    };
    let root = settings.cache.as_ref().ok_or_else(|| refuse("there is no home folder; set HF_HOME".into()))?;
    let cache = ModelCache::new(root, owner, model);
    if let Some(cached) = cache.find(file) {
        return Ok(cached);
    }
    if settings.offline {
        return Err(refuse(format!("not in the cache {}, and HF_HUB_OFFLINE is set", root.display())));
    }
    let url = format!("{}/{owner}/{model}/resolve/main/{file}", settings.endpoint);
    let download = download::download(&url, file, &cache, settings).map_err(refuse)?;
    cache.insert(download.file, &download.commit)
}

/// Whether it is safe as one part of a path and of a URL.
fn is_plain_name(part: &str) -> bool {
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
