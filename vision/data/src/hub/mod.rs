//! Finds weights on disk, or downloads them from the Hugging Face Hub.

mod download;
mod file;
mod request;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Error, Result};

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

struct Settings {
    endpoint: String,
    cache: Option<PathBuf>,
    token: Option<String>,
    /// Where Hugging Face's own client saves one.
    token_file: Option<PathBuf>,
    offline: bool,
    /// How long the server may stay silent.
    patience: Duration,
    proxy: Option<ureq::Proxy>,
    /// Waits between tries, for this cause.
    pause: fn(&str, Duration),
}

impl Settings {
    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let text = |name| Some(variable(name)?.to_str()?.trim().to_owned()).filter(|value| !value.is_empty());
        let folder = |name| {
            let path = PathBuf::from(variable(name).filter(|value| !value.is_empty())?);
            Some(if let Ok(rest) = path.strip_prefix("~") { std::env::home_dir()?.join(rest) } else { path })
        };
        let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = || folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let is_on = |name| text(name).is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()));
        let token_file = folder("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: folder("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub"))),
            token: text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")),
            token_file: token_file.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: is_on("HF_HUB_OFFLINE"),
            patience: Duration::from_secs(seconds.unwrap_or(60).into()),
            proxy: None,
            pause: download::pause,
        }
    }

    fn saved_token(&self) -> Option<String> {
        let text = fs::read_to_string(self.token_file.as_ref()?).ok()?;
        Some(text.trim().to_owned()).filter(|token| !token.is_empty())
    }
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
    let cache = settings.cache.as_ref().ok_or_else(|| refuse("there is no home folder; set HF_HOME".into()))?;
    let folder = cache.join(format!("models--{owner}--{model}"));
    let snapshot = |commit: &str| folder.join("snapshots").join(commit).join(file);
    let reference = folder.join("refs").join("main");
    if let Ok(commit) = fs::read_to_string(&reference)
        && snapshot(commit.trim()).is_file()
    {
        return Ok(snapshot(commit.trim()));
    }
    if settings.offline {
        return Err(refuse(format!("not in the cache {}, and HF_HUB_OFFLINE is set", cache.display())));
    }
    let url = format!("{}/{owner}/{model}/resolve/main/{file}", settings.endpoint);
    let draft = download::download(&url, file, &folder, settings).map_err(refuse)?;
    let cached = snapshot(&draft.commit);
    file::put_in_place(draft.file, &cached)?;
    let pointer = file::draft_in(&folder).map_err(Error::io(&folder))?;
    fs::write(&pointer, &draft.commit).map_err(Error::io(&reference))?;
    file::put_in_place(pointer, &reference)?;
    Ok(cached)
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
