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
mod model;
mod progress;
mod published;
mod request;
mod settings;
#[cfg(test)]
mod tests;
mod verify;

use std::path::{Path, PathBuf};

use ebbtide_device::Result;
use model::{INDEX, Model, WEIGHTS, is_plain_name, refusal};
#[doc(hidden)]
pub use published::Published;
use settings::Settings;

/// The path of a weight file, given a file, a folder that holds `model.safetensors`, or a model's name on the Hub,
/// such as `timm/resnet50.a1_in1k`. For a model in shards it is the path of their `model.safetensors.index.json`, which
/// loads like a weight file.
///
/// A model's weights are downloaded once, into the cache that Hugging Face's own tools use, and later calls
/// make no request. It honours `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE` and
/// `HF_HUB_DOWNLOAD_TIMEOUT`, the proxy variables and the system's certificates.
///
/// It sends `HF_TOKEN`, or else the token that `hf auth login` saved, unless `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
/// After a busy server or a broken connection it waits, and goes on from where it was. Such a file is then held to
/// the Hub's SHA-256. It gives up after six tries that get no further.
pub fn fetch(name_or_path: impl AsRef<Path>) -> Result<PathBuf> {
    fetch_weights(name_or_path.as_ref(), &Settings::from_environment())
}

/// Like [`fetch`], for any file at the top of a model's folder or of its repository on the Hub, such as `config.json`.
pub fn fetch_file(name_or_folder: impl AsRef<Path>, file: &str) -> Result<PathBuf> {
    fetch_with(name_or_folder.as_ref(), file, &Settings::from_environment())
}

fn fetch_weights(path: &Path, settings: &Settings) -> Result<PathBuf> {
    if path.is_dir() {
        let found = [WEIGHTS, INDEX].map(|name| path.join(name)).into_iter().find(|file| file.is_file());
        return found.ok_or_else(|| refusal(path, format!("this folder holds no {WEIGHTS}, and no {INDEX}")));
    }
    if path.is_file() {
        return Ok(path.into());
    }
    Model::named(path, settings)?.fetch_weights()
}

fn fetch_with(path: &Path, file: &str, settings: &Settings) -> Result<PathBuf> {
    if !is_plain_name(file) {
        return Err(refusal(path, format!("{file:?} is no plain file name")));
    }
    if path.join(file).is_file() {
        return Ok(path.join(file));
    }
    if path.is_dir() {
        return Err(refusal(path, format!("this folder holds no {file}")));
    }
    if path.is_file() {
        return if file == WEIGHTS {
            Ok(path.into())
        } else {
            Err(refusal(path, format!("it is no folder that holds {file}")))
        };
    }
    Model::named(path, settings)?.fetch_file(file)
}
