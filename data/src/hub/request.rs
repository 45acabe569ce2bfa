//! One request, through its redirects.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder, Timeout};

use super::settings::Settings;

const MAX_REDIRECTS: usize = 10;

pub(super) struct Failure {
    pub cause: String,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Another try would fail alike.
    Permanent,
    /// The server is busy, or the connection broke. The server may have said how long to wait.
    Transient(Option<Duration>),
    /// There is no way to the server.
    Unreachable,
    Unauthorized,
    NotFound,
}

impl Kind {
    pub fn because(self, cause: impl Into<String>) -> Failure {
        Failure { cause: cause.into(), kind: self }
    }
}

/// What the Hub says of a file.
pub(super) struct Version {
    pub commit: String,
    /// Only large files have one.
    pub sha256: Option<String>,
}

impl Version {
    /// The storage that the Hub points to has tags of its own, so only an answer with a commit counts.
    fn of(response: &Response<Body>) -> Option<Self> {
        let is_hex = |text: &str, digits| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        // It becomes a folder's name.
        let commit = header(response, "x-repo-commit").filter(|commit| is_hex(commit, 40))?.to_owned();
        let tag = header(response, "x-linked-etag").or(header(response, "etag")).map(|tag| tag.trim_matches('"'));
        Some(Self { commit, sha256: tag.filter(|tag| is_hex(tag, 64)).map(str::to_ascii_lowercase) })
    }
}

pub(super) struct Request<'a> {
    pub url: &'a str,
    pub token: Option<String>,
    pub settings: &'a Settings,
}

impl Request<'_> {
    /// The answer to a request for the file's bytes from `start` on.
    pub fn get(&self, start: u64) -> Result<Response<Body>, Failure> {
        Ok(self.follow(Agent::get, start)?.1)
    }

    /// The same from the Hub, with the file's version.
    pub fn get_from_hub(&self, start: u64) -> Result<(Version, Response<Body>), Failure> {
        let file = self.url.rsplit('/').next().unwrap_or(self.url);
        let advise = |Failure { cause, kind }| match kind {
            Kind::Unauthorized => kind
                .because(format!("{cause}: check the name. For a private model, run `hf auth login` or set HF_TOKEN")),
            Kind::NotFound => kind.because(format!("{cause}: there is no such model, or it has no {file}")),
            _ => kind.because(cause),
        };
        let (mut version, response) = self.follow(Agent::get, start).map_err(advise)?;
        if version.is_none() {
            // Hugging Face's own client asks for the commit with HEAD, so some mirrors give it only there.
            version = self.follow(Agent::head, 0).map_err(advise)?.0;
        }
        let no_hub = || format!("{} answered without a commit: is it a Hugging Face Hub?", origin(self.url));
        Ok((version.ok_or_else(|| Kind::Permanent.because(no_hub()))?, response))
    }

    /// Redirects are followed here because the commit may be on a redirect alone.
    fn follow(
        &self,
        method: fn(&Agent, String) -> RequestBuilder<WithoutBody>,
        start: u64,
    ) -> Result<(Option<Version>, Response<Body>), Failure> {
        let (url, agent) = (self.url, agent(self.settings));
        let (mut at, mut version) = (url.to_owned(), None);
        for _ in 0..=MAX_REDIRECTS {
            let mut request = method(&agent, at.clone());
            // The token is for the Hub, not for the storage that it points to.
            if let Some(token) = self.token.as_ref().filter(|_| origin(&at) == origin(url)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let response = request
                .call()
                .map_err(|error| kind_of(&error).because(format!("cannot download from {} ({error})", origin(&at))))?;
            version = version.or_else(|| Version::of(&response));
            let answer = format!("{} answered {}", origin(&at), response.status());
            at = match (response.status().as_u16(), header(&response, "location")) {
                (200, _) => return Ok((version, response)),
                (206 | 416, _) if start > 0 => return Ok((version, response)),
                (300..=399, Some(to)) if to.starts_with('/') => format!("{}{to}", origin(&at)),
                (300..=399, Some(to)) => to.to_owned(),
                (401 | 403, _) => return Err(Kind::Unauthorized.because(answer)),
                (404, _) => return Err(Kind::NotFound.because(answer)),
                (408 | 429 | 500 | 502..=504, _) => return Err(Kind::Transient(asked_wait(&response)).because(answer)),
                _ => return Err(Kind::Permanent.because(answer)),
            };
        }
        Err(Kind::Permanent.because(format!("{} redirected more than {MAX_REDIRECTS} times", origin(url))))
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn kind_of(error: &ureq::Error) -> Kind {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::Timeout(Timeout::Resolve | Timeout::Connect) => Kind::Unreachable,
        ureq::Error::Timeout(_) => Kind::Transient(None),
        ureq::Error::Io(cause) => match cause.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => Kind::Transient(None),
            _ => Kind::Unreachable,
        },
        ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => Kind::Unreachable,
        _ => Kind::Permanent,
    }
}

/// The Hub words it as `ratelimit: "api";r=0;t=55`, for no requests left in the next 55 seconds.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let limit = |key| header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(key));
    let seconds = limit("t=").filter(|_| limit("r=") == Some("0")).or(header(response, "retry-after"))?;
    seconds.parse().ok().map(Duration::from_secs)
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
        .timeout_connect(Some(settings.timeout))
        .timeout_per_read(Some(settings.timeout))
        .build()
        .new_agent()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}
