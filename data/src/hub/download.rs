//! One download, which waits out a busy server and resumes after a broken connection.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use ebbtide_device::AtomicFile;
use ureq::Body;

use super::cache::ModelCache;
use super::progress::Progress;
use super::request::{Failure, Kind, Request, Version, header};
use super::settings::Settings;
use super::verify::{sha256, verify};

const MAX_BYTES: u64 = 64 << 30;
/// In seconds, between tries that get no further.
const PAUSES: [u64; 5] = [1, 2, 4, 8, 16];
/// The Hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// Who has a file, which decides where it goes and what it is held to.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Hub(&'a ModelCache),
    /// Any server. It gets no token, and its word is not needed: the file must have this hash.
    Published {
        path: &'a Path,
        sha256: &'a str,
    },
}

impl<'a> Source<'a> {
    fn folder(self) -> &'a Path {
        match self {
            Self::Hub(cache) => &cache.folder,
            Self::Published { path, .. } => path.parent().unwrap_or(path),
        }
    }

    fn create(self, commit: &str, name: &str) -> io::Result<AtomicFile> {
        match self {
            Self::Hub(cache) => cache.create(commit, name),
            Self::Published { path, .. } => AtomicFile::create(path),
        }
    }
}

/// What has come of a file.
pub(super) struct Download {
    pub file: AtomicFile,
    /// Empty unless it is from the Hub.
    pub commit: String,
    length: u64,
}

/// Fills a new file in the cache with all of the file called `name`.
pub(super) fn download(url: &str, name: &str, source: Source<'_>, settings: &Settings) -> Result<Download, Failure> {
    let token = match source {
        Source::Hub(_) => settings.token.clone().or_else(|| settings.saved_token()),
        Source::Published { .. } => None,
    };
    let mut request = Request { url, token, settings };
    let (mut partial, mut furthest, mut pauses) = (None, 0, PAUSES.iter());
    loop {
        let Failure { cause, kind } = match try_once(&request, name, source, &mut partial) {
            Ok(()) => return Ok(partial.expect("an answer has begun a download")),
            Err(failure) => failure,
        };
        let asked = match kind {
            Kind::Transient(asked) => asked.unwrap_or_default(),
            // The network has worked, so it may come back.
            Kind::Unreachable if partial.is_some() => Duration::ZERO,
            // A saved token may have expired, and a public model needs none.
            Kind::Unauthorized if settings.token.is_none() && request.token.take().is_some() => continue,
            _ => return Err(kind.because(cause)),
        };
        if asked > LONGEST_PAUSE {
            return Err(kind.because(format!("{cause}, and asks to try again in {} s", asked.as_secs())));
        }
        if let Some(partial) = partial.as_ref().filter(|partial| partial.length > furthest) {
            (furthest, pauses) = (partial.length, PAUSES.iter());
        }
        let Some(&seconds) = pauses.next() else {
            return Err(kind.because(format!("{cause}, {} times in a row", PAUSES.len() + 1)));
        };
        (settings.pause)(&format!("{name}: {cause}"), asked.max(Duration::from_secs(seconds)));
    }
}

fn try_once(
    request: &Request<'_>,
    name: &str,
    source: Source<'_>,
    partial: &mut Option<Download>,
) -> Result<(), Failure> {
    let start = partial.as_ref().map_or(0, |partial| partial.length);
    let (Version { commit, sha256: expected }, response) = match source {
        Source::Hub(_) => request.get_from_hub(start)?,
        Source::Published { sha256, .. } => {
            (Version { commit: String::new(), sha256: Some(sha256.into()) }, request.get(start)?)
        }
    };
    let is_whole = response.status() == 200;
    let follows = |partial: &Download| {
        let start = format!("bytes {}-", partial.length);
        partial.commit == commit && header(&response, "content-range").is_some_and(|range| range.starts_with(&start))
    };
    let download = match partial {
        // A server may ignore the range, and send it all.
        _ if is_whole => {
            let file = source.create(&commit, name).map_err(|cause| cannot_write(source.folder(), cause))?;
            partial.insert(Download { file, commit, length: 0 })
        }
        Some(partial) if follows(partial) => partial,
        _ => {
            *partial = None;
            return Err(Kind::Transient(None).because("the rest of the file does not match its start"));
        }
    };
    let total = header(&response, "content-range").and_then(|range| range.rsplit_once('/')?.1.parse::<u64>().ok());
    download.append(response.into_body(), source.folder(), Progress::new(name, request.settings))?;
    // A server may answer with only a part of the rest.
    if let Some(total) = total.filter(|&total| total != download.length) {
        return Err(Kind::Transient(None).because(format!("{} of {total} bytes came", download.length)));
    }
    // Parts from several connections can have the right length and still not belong together.
    if let Some(expected) = expected.filter(|_| !is_whole || matches!(source, Source::Published { .. })) {
        let (found, length) = (sha256(download.file.as_file()), download.length);
        let found = found.map_err(|cause| cannot_write(source.folder(), cause))?;
        if found != expected && is_whole {
            let cause = format!("the {length} bytes that came have the SHA-256 {found}, not {expected}");
            return Err(Kind::Permanent.because(cause));
        } else if found != expected {
            *partial = None;
            return Err(Kind::Transient(None).because("its parts do not match the file's SHA-256"));
        }
    }
    verify(download.file.as_file(), name, download.length)
}

impl Download {
    fn append(&mut self, body: Body, folder: &Path, mut progress: Progress<'_>) -> Result<(), Failure> {
        let too_long = || Kind::Permanent.because(format!("the file is past the limit of {} GiB", MAX_BYTES >> 30));
        if body.content_length().is_some_and(|length| length > MAX_BYTES - self.length) {
            return Err(too_long());
        }
        let total = body.content_length().map(|length| self.length + length);
        self.file.as_file().seek(SeekFrom::End(0)).map_err(|cause| cannot_write(folder, cause))?;
        let (mut body, mut buffer) = (body.into_reader(), vec![0; 64 << 10]);
        // Not `io::copy`, whose error does not tell a broken connection from a full disk.
        while self.length <= MAX_BYTES {
            let count = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => count,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(Kind::Transient(None).because(format!("the download broke off ({cause})"))),
            };
            self.file.write_all(&buffer[..count]).map_err(|cause| cannot_write(folder, cause))?;
            self.length += count as u64;
            progress.reach(self.length, total);
        }
        Err(too_long())
    }
}

fn cannot_write(folder: &Path, cause: io::Error) -> Failure {
    Kind::Permanent.because(format!("cannot write to {} ({cause})", folder.display()))
}
