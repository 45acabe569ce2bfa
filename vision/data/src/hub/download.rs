//! One download: the request, and a file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use tempfile::NamedTempFile;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Settings;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_BYTES: u64 = 64 << 30;
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The file's commit and its body.
pub(super) fn request(url: &str, settings: &Settings) -> Result<(String, Body), String> {
    let (mut commit, body) = follow(Agent::get, url, settings)?;
    if commit.is_none() {
        // Hugging Face's own client asks for the commit with HEAD, so some mirrors give it only there.
        commit = follow(Agent::head, url, settings)?.0;
    }
    let commit =
        commit.ok_or_else(|| format!("{} answered without a commit: is it a Hugging Face Hub?", origin(url)))?;
    Ok((commit, body))
}

/// Redirects are followed here because the commit may be on a redirect alone.
fn follow(
    method: fn(&Agent, String) -> RequestBuilder<WithoutBody>,
    url: &str,
    settings: &Settings,
) -> Result<(Option<String>, Body), String> {
    let (agent, file) = (agent(settings), url.rsplit('/').next().unwrap_or(url));
    let (mut at, mut commit) = (url.to_owned(), None);
    for _ in 0..=MAX_REDIRECTS {
        let mut request = method(&agent, at.clone());
        // The token is for the Hub, not for the storage that it points to.
        if let Some(token) = settings.token.as_ref().filter(|_| origin(&at) == origin(url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|cause| format!("cannot download from {} ({cause})", origin(&at)))?;
        let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        // It becomes a folder's name.
        let is_commit = |text: &&str| text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        commit = commit.or(header("x-repo-commit").filter(is_commit).map(str::to_owned));
        let answer = format!("{} answered {}", origin(&at), response.status());
        at = match (response.status().as_u16(), header("location")) {
            (200, _) => return Ok((commit, response.into_body())),
            (300..=399, Some(to)) if to.starts_with('/') => format!("{}{to}", origin(&at)),
            (300..=399, Some(to)) => to.to_owned(),
            (401 | 403, _) => return Err(format!("{answer}: check the name, or set HF_TOKEN for a private model")),
            (404, _) => return Err(format!("{answer}: there is no such model, or it has no {file}")),
            _ => return Err(answer),
        };
    }
    Err(format!("{} redirected more than {MAX_REDIRECTS} times", origin(url)))
}

fn agent(settings: &Settings) -> Agent {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but spares every user a build of AWS-LC")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(settings.proxy.clone())
        .user_agent(concat!("ebbtide/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(settings.patience))
        .timeout_per_read(Some(settings.patience))
        .build()
        .new_agent()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Checks what came against the kind of file that `name` says, where it knows that kind.
pub(super) fn save(body: Body, name: &str, to: &mut NamedTempFile) -> Result<(), String> {
    if let Some(length) = body.content_length().filter(|&length| length > MAX_BYTES) {
        return Err(format!("{length} bytes are past the limit of {} GiB", MAX_BYTES >> 30));
    }
    let mut body = body.into_with_config().limit(MAX_BYTES).reader();
    let length = io::copy(&mut body, to).map_err(|cause| format!("the download broke off ({cause})"))?;
    if name.ends_with(".safetensors") && stated_length(to.as_file_mut()) != Some(length) {
        return Err(format!("the {length} bytes that came are not a whole safetensors file"));
    }
    if name.ends_with(".json") && !is_json(to.as_file_mut()) {
        return Err(format!("the {length} bytes that came are not a whole JSON file"));
    }
    Ok(())
}

fn is_json(file: &mut File) -> bool {
    file.rewind().is_ok() && serde_json::from_reader::<_, serde::de::IgnoredAny>(io::BufReader::new(file)).is_ok()
}

/// The length that a safetensors file's header gives it. A login page or half a file must not stay in the cache.
fn stated_length(file: &mut File) -> Option<u64> {
    let mut prefix = [0; 8];
    file.rewind().and_then(|()| file.read_exact(&mut prefix)).ok()?;
    let header_length = Some(u64::from_le_bytes(prefix)).filter(|&length| length <= MAX_HEADER_BYTES)?;
    let header: Map<String, Value> = serde_json::from_reader(io::BufReader::new(file.take(header_length))).ok()?;
    let ends = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64());
    ends.max()?.checked_add(8 + header_length)
}

/// Lets `write` fill a file beside `path`, and renames it into place if that succeeds.
pub(super) fn write_atomically(path: &Path, write: impl FnOnce(&mut NamedTempFile) -> Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    // Created by hand for the usual permissions: a cache may be shared between users.
    let mut file =
        tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).map_err(Error::io(folder))?;
    write(&mut file)?;
    file.as_file().sync_all().map_err(Error::io(path))?;
    file.persist(path).map(drop).map_err(|failure| Error::io(path)(failure.error))
}
