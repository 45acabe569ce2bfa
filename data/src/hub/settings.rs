//! What the environment says, mostly in Hugging Face's and PyTorch's own variables.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, fs};

use ebbtide_device::warn;

pub(super) const MIRROR: &str = "EBBTIDE_WEIGHTS_MIRROR";

pub(super) struct Settings {
    pub endpoint: String,
    pub cache: Option<PathBuf>,
    pub token: Option<String>,
    /// Where Hugging Face's own client saves one.
    pub token_file: Option<PathBuf>,
    /// Where `torch.hub` keeps its files.
    pub torch_cache: Option<PathBuf>,
    /// The address of a folder with copies of those files.
    pub mirror: Option<String>,
    pub offline: bool,
    /// How long the server may stay silent.
    pub timeout: Duration,
    pub proxy: Option<ureq::Proxy>,
    /// Waits between tries, for this cause.
    pub pause: fn(&str, Duration),
    /// Says how a download is going, at most so often.
    pub tell: fn(fmt::Arguments<'_>),
    pub tell_every: Duration,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self { proxy: ureq::Proxy::try_from_env(), ..Self::read(|name| std::env::var_os(name)) }
    }

    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let text = |name| Some(variable(name)?.to_str()?.trim().to_owned()).filter(|value| !value.is_empty());
        let folder = |name| {
            let path = PathBuf::from(variable(name).filter(|value| !value.is_empty())?);
            Some(if let Ok(rest) = path.strip_prefix("~") { std::env::home_dir()?.join(rest) } else { path })
        };
        let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = || folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let is_on = |name| text(name).is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()));
        let token_file = folder("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
        let torch_home = folder("TORCH_HOME").or_else(|| Some(caches()?.join("torch")));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: folder("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub"))),
            token: text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")),
            token_file: token_file.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            torch_cache: torch_home.map(|home| home.join("hub").join("checkpoints")),
            mirror: text(MIRROR).map(|mirror| mirror.trim_end_matches('/').into()),
            offline: is_on("HF_HUB_OFFLINE"),
            timeout: Duration::from_secs(seconds.unwrap_or(60).into()),
            proxy: None,
            pause,
            tell: warn,
            tell_every: Duration::from_secs(5),
        }
    }

    pub fn saved_token(&self) -> Option<String> {
        let text = fs::read_to_string(self.token_file.as_ref()?).ok()?;
        Some(text.trim().to_owned()).filter(|token| !token.is_empty())
    }
}

fn pause(cause: &str, length: Duration) {
    warn(format_args!("{cause}. Trying again in {} s", length.as_secs()));
    std::thread::sleep(length);
}
