//! Downloads from a mock of the Hub on the loopback interface.

mod published;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use tempfile::{TempDir, tempdir};

use super::model::MAX_SHARDS;
use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

thread_local! {
    /// The seconds that this test's downloads would have slept.
    static PAUSES: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

/// Gives its replies in turn, and keeps the requests, in lower case.
struct Mock {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    fn new(replies: Vec<Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = mock.requests.clone();
        thread::spawn(move || {
            let mut replies = replies.into_iter();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
                requests.lock().push(request);
                stream.write_all(&replies.next().unwrap_or_default()).ok();
            }
        });
        mock
    }

    fn fetch(&self, name: impl AsRef<Path>, home: &TempDir, more: &[(&str, &str)]) -> Result<PathBuf> {
        fetch_weights(name.as_ref(), &self.settings(home, more))
    }

    fn fetch_file(&self, name: impl AsRef<Path>, file: &str, home: &TempDir, more: &[(&str, &str)]) -> Result<PathBuf> {
        fetch_with(name.as_ref(), file, &self.settings(home, more))
    }

    fn settings(&self, home: &TempDir, more: &[(&str, &str)]) -> Settings {
        let own = [("HF_ENDPOINT", &*self.url), ("HF_HOME", home.path().to_str().unwrap())];
        settings(&[&own, more].concat())
    }
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    let read = Settings::read(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()));
    Settings { pause: |_, pause| PAUSES.with_borrow_mut(|pauses| pauses.push(pause.as_secs())), ..read }
}

fn reply(status: u16, headers: &[&str], body: &[u8]) -> Vec<u8> {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    [format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\n{headers}\r\n").as_bytes(), body].concat()
}

fn commit() -> String {
    format!("x-repo-commit: {COMMIT}")
}

fn weights() -> Vec<u8> {
    let header = br#"{"__metadata__":{"format":"pt"},"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}"#;
    [&(header.len() as u64).to_le_bytes()[..], header, &[1, 2, 3, 4]].concat()
}

/// An answer that promises all the weights, and ends after `length` bytes.
fn cut_after(length: usize) -> Vec<u8> {
    reply(200, &[&commit(), &format!("content-length: {}", weights().len())], &weights()[..length])
}

/// An answer that promises the weights from `range.start` on, and ends at `range.end`.
fn part(range: Range<usize>, commit: &str) -> Vec<u8> {
    let (start, all) = (range.start, weights().len());
    let place = format!("content-range: bytes {start}-{}/{all}", all - 1);
    reply(206, &[commit, &place, &format!("content-length: {}", all - start)], &weights()[range])
}

/// Checks that the weights come whole, and gives the byte that each request started from.
fn starts_of_a_download(replies: Vec<Vec<u8>>) -> Vec<usize> {
    let (hub, home) = (Mock::new(replies), tempdir().unwrap());
    assert_eq!(fs::read(hub.fetch("lab/net", &home, &[]).unwrap()).unwrap(), weights());
    assert_eq!(files_under(home.path()), 2);
    let start = |request: &String| request.split_once("range: bytes=")?.1.split('-').next()?.parse().ok();
    hub.requests.lock().iter().map(|request| start(request).unwrap_or(0)).collect()
}

fn files_under(folder: &Path) -> usize {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { files_under(&path) } else { 1 }).sum()
}

#[test]
fn downloads_once_into_the_shared_cache() {
    let (hub, home) = (Mock::new(vec![reply(200, &[&commit()], &weights())]), tempdir().unwrap());
    let offline = [("HF_HUB_OFFLINE", "True")];
    assert!(hub.fetch("lab/net.v1", &home, &offline).unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
    let file = hub.fetch("lab/net.v1", &home, &[]).unwrap();
    assert_eq!(file, home.path().join(format!("hub/models--lab--net.v1/snapshots/{COMMIT}/model.safetensors")));
    assert_eq!(fs::read(&file).unwrap(), weights());
    assert_eq!(hub.fetch("lab/net.v1", &home, &[]).unwrap(), file);
    assert_eq!(hub.fetch("lab/net.v1", &home, &offline).unwrap(), file);
    let [request] = &hub.requests.lock()[..] else { panic!("not one request") };
    assert!(request.starts_with("get /lab/net.v1/resolve/main/model.safetensors "));
    assert!(!request.contains("authorization"));
}

#[test]
fn other_files_lie_beside_the_weights() {
    let hub = Mock::new([&weights()[..], b"<html>", b"{}"].map(|body| reply(200, &[&commit()], body)).into());
    let home = tempdir().unwrap();
    let (weights, fetch) =
        (hub.fetch("lab/net", &home, &[]).unwrap(), |file| hub.fetch_file("lab/net", file, &home, &[]));
    assert!(fetch("../config.json").unwrap_err().to_string().contains("no plain file name"));
    assert!(fetch("config.json").unwrap_err().to_string().contains("not a whole JSON file"));
    assert_eq!(fetch("config.json").unwrap(), weights.with_file_name("config.json"));
    assert!(hub.requests.lock()[2].starts_with("get /lab/net/resolve/main/config.json "));
}

/// The answers for a model without `model.safetensors`, whose index names these shards.
fn index_of(shards: &[&str]) -> Vec<Vec<u8>> {
    let map = HashMap::<_, _>::from_iter(shards.iter().enumerate().map(|(at, shard)| (at.to_string(), shard)));
    let index = serde_json::json!({"weight_map": map}).to_string();
    vec![reply(404, &[], b""), reply(200, &[&commit()], index.as_bytes())]
}

#[test]
fn shards_come_from_the_commit_of_their_index_and_only_once() {
    let (shard, home) = (reply(200, &[&commit()], &weights()), tempdir().unwrap());
    let newer = reply(200, &[&format!("x-repo-commit: {}", "f".repeat(40))], &weights());
    let index = index_of(&["a.safetensors", "b.safetensors", "a.safetensors"]);
    let hub = Mock::new([index, vec![shard.clone(), reply(404, &[], b""), newer, shard]].concat());
    let offline = [("HF_HUB_OFFLINE", "1")];
    for (variables, cause) in [
        (&[][..], "has no b.safetensors"),
        (&offline, "b.safetensors is not in the cache"),
        (&[], "b.safetensors came from another commit"),
    ] {
        let error = hub.fetch("lab/net", &home, variables).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let index = hub.fetch("lab/net", &home, &[]).unwrap();
    assert!(index.ends_with(format!("{COMMIT}/{INDEX}")));
    for shard in ["a.safetensors", "b.safetensors"] {
        assert_eq!(fs::read(index.with_file_name(shard)).unwrap(), weights());
    }
    assert_eq!(hub.fetch("lab/net", &home, &offline).unwrap(), index);
    assert_eq!(hub.fetch(index.parent().unwrap(), &home, &[]).unwrap(), index);
    let requests = hub.requests.lock();
    assert_eq!(requests.len(), 6);
    assert!(requests[2].starts_with(&format!("get /lab/net/resolve/{COMMIT}/a.safetensors ")));
}

#[test]
fn an_index_may_start_with_a_byte_order_mark() {
    let index = concat!("\u{feff}", r#"{"weight_map": {"w": "a.safetensors"}}"#);
    let answers = [index.as_bytes(), &weights()].map(|body| reply(200, &[&commit()], body));
    let (hub, home) = (Mock::new([&[reply(404, &[], b"")], &answers[..]].concat()), tempdir().unwrap());
    assert!(hub.fetch("lab/net", &home, &[]).unwrap().with_file_name("a.safetensors").is_file());
}

#[test]
fn a_resumed_download_that_misses_its_hash_starts_again() {
    let hash = "00d8b29a0ff12cbfc949f95ea0848dd386221682f57b3380e5820e1b65b23d78";
    let (all, headers) = (weights().len(), format!("{}\r\nx-linked-etag: \"{hash}\"", commit()));
    let (start, rest) = (cut_after(all - 2), part(all - 2..all, &headers));
    assert_eq!(starts_of_a_download(vec![start.clone(), rest.clone()]), [0, all - 2]);
    let mut damaged = start.clone();
    *damaged.last_mut().unwrap() ^= 1;
    assert_eq!(starts_of_a_download(vec![damaged, rest.clone(), start, rest]), [0, all - 2, 0, all - 2]);
}

#[test]
fn no_shard_of_a_bad_index_is_asked_for() {
    let many = Vec::from_iter((0..=MAX_SHARDS).map(|number| format!("{number}.safetensors")));
    let names = ["../up.safetensors", "/top.safetensors", "a/b.safetensors", "a?b.safetensors", "config.json", ""];
    let bad_names = names.map(|name| (index_of(&["a.safetensors", name]), "no plain name"));
    for (replies, cause) in bad_names.into_iter().chain([
        (index_of(&[]), "names 0 shards"),
        (index_of(&Vec::from_iter(many.iter().map(String::as_str))), "names 1001 shards"),
        (vec![reply(404, &[], b""), reply(200, &[&commit()], b"{}")], "missing field `weight_map`"),
    ]) {
        let hub = Mock::new(replies);
        let error = hub.fetch("lab/net", &tempdir().unwrap(), &[]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(hub.requests.lock().len(), 2);
    }
}

#[test]
fn a_mirror_may_give_the_commit_only_to_a_head_request() {
    let (hub, home) = (Mock::new(vec![reply(200, &[], &weights()), reply(200, &[&commit()], b"")]), tempdir().unwrap());
    let file = hub.fetch("lab/net", &home, &[]).unwrap();
    assert!(file.parent().unwrap().ends_with(COMMIT));
    assert_eq!(fs::read(file).unwrap(), weights());
    assert!(hub.requests.lock()[1].starts_with("head /lab/net/resolve/main/model.safetensors "));
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let storage = Mock::new(vec![reply(200, &[], &weights())]);
    let elsewhere = format!("location: {}/blob", storage.url);
    let hub = Mock::new(vec![reply(307, &["location: /renamed"], b""), reply(302, &[&commit(), &elsewhere], b"")]);
    let home = tempdir().unwrap();
    assert_eq!(fs::read(hub.fetch("lab/net", &home, &[("HF_TOKEN", "made-up\n")]).unwrap()).unwrap(), weights());
    assert!(hub.requests.lock()[1].starts_with("get /renamed "));
    assert!(hub.requests.lock().iter().all(|request| request.contains("authorization: bearer made-up")));
    assert!(!storage.requests.lock()[0].contains("made-up"));
}

#[test]
fn a_failed_download_names_its_cause_and_leaves_no_file() {
    let (commit, weights) = (commit(), weights());
    let cut = &weights[..weights.len() - 1];
    for (replies, cause) in [
        (vec![reply(404, &[], b""); 2], "no such model"),
        (vec![reply(401, &[], b"")], "HF_TOKEN"),
        (vec![reply(503, &[], b""); 6], "503 Service Unavailable, 6 times in a row"),
        (vec![reply(429, &["retry-after: 86400"], b"")], "try again in 86400 s"),
        (vec![reply(200, &[], &weights), reply(200, &[], b"")], "without a commit"),
        (vec![reply(200, &["x-repo-commit: ../up"], b""); 2], "without a commit"),
        (vec![reply(200, &[&commit], b"<html>Please sign in</html>")], "not a whole safetensors"),
        (vec![reply(200, &[&commit], cut); 6], "not a whole safetensors"),
        (vec![reply(200, &[&commit, "content-length: 500"], cut); 6], "broke off"),
        (vec![reply(200, &[&commit, "content-length: 99000000000"], cut)], "past the limit"),
        (vec![reply(302, &["location: /again"], b""); 11], "redirected more than"),
        (vec![], "cannot download"),
    ] {
        let home = tempdir().unwrap();
        let error = Mock::new(replies).fetch("lab/net", &home, &[]).unwrap_err().to_string();
        assert!(error.starts_with("lab/net: ") && error.contains(cause), "{error}");
        assert_eq!(files_under(home.path()), 0, "{error}");
    }
}

#[test]
fn a_busy_server_is_waited_for_as_long_as_it_asks() {
    let replies = vec![
        reply(503, &[r#"ratelimit: "api";r=9;t=200"#], b""),
        Vec::new(),
        reply(429, &["retry-after: 30"], b""),
        reply(429, &[r#"ratelimit: "api";r=0;t=55"#], b""),
        reply(502, &[], b""),
        reply(200, &[&commit()], &weights()),
    ];
    assert_eq!(starts_of_a_download(replies), [0; 6]);
    assert_eq!(PAUSES.take(), [1, 2, 30, 55, 16]);
}

#[test]
fn a_download_resumes_for_as_long_as_it_gets_further() {
    let pieces = (1..8).map(|piece| part(10 * piece..10 * piece + 10, &commit()));
    let end = [reply(503, &[], b""), part(80..weights().len(), &commit())];
    let replies = [cut_after(10)].into_iter().chain(pieces).chain(end).collect();
    assert_eq!(starts_of_a_download(replies), [0, 10, 20, 30, 40, 50, 60, 70, 80, 80]);
    assert_eq!(PAUSES.take(), [1, 1, 1, 1, 1, 1, 1, 1, 2]);

    let last = weights().len() - 1;
    let without_a_length = reply(200, &[&commit()], &weights()[..last]);
    assert_eq!(starts_of_a_download(vec![without_a_length, part(last..last + 1, &commit())]), [0, last]);
}

#[test]
fn a_file_of_any_kind_is_whole_only_at_its_stated_length() {
    let piece = |range: &str, bytes| reply(206, &[&commit(), &format!("content-range: bytes {range}/6")], bytes);
    let replies = vec![reply(200, &[&commit(), "content-length: 6"], b"ab"), piece("2-3", b"cd"), piece("4-5", b"ef")];
    let (hub, home) = (Mock::new(replies), tempdir().unwrap());
    assert_eq!(fs::read(hub.fetch_file("lab/net", "merges.txt", &home, &[]).unwrap()).unwrap(), b"abcdef");
}

#[test]
fn a_rest_that_does_not_follow_is_never_appended() {
    let (whole, end) = (reply(200, &[&commit()], &weights()), weights().len());
    assert_eq!(starts_of_a_download(vec![cut_after(10), whole.clone()]), [0, 10]);
    let newer = format!("x-repo-commit: {}", "f".repeat(40));
    for rest in [part(10..end, &newer), part(5..end, &commit()), reply(416, &[&commit()], b"")] {
        assert_eq!(starts_of_a_download(vec![cut_after(10), rest, whole.clone()]), [0, 10, 0]);
    }
}

#[test]
fn a_lasting_failure_is_not_waited_for() {
    let home = tempdir().unwrap();
    Mock::new(vec![reply(404, &[], b""); 2]).fetch("lab/net", &home, &[]).unwrap_err();
    // The port stays ours, and nothing listens on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let closed = Mock { url: format!("http://{}", client.local_addr().unwrap()), requests: Arc::default() };
    assert!(closed.fetch("lab/net", &home, &[]).unwrap_err().to_string().contains("cannot download"));
    assert_eq!(PAUSES.take(), [0; 0]);
}

#[test]
fn the_saved_token_is_sent_unless_another_is_given_or_it_is_refused() {
    let tokens = |statuses: &[u16], variables: &[(&str, &str)]| {
        let hub = Mock::new(statuses.iter().map(|&status| reply(status, &[&commit()], &weights())).collect());
        let home = tempdir().unwrap();
        fs::write(home.path().join("token"), "made-up-saved\n").unwrap();
        hub.fetch("lab/net", &home, variables).unwrap();
        let token = |request: &String| Some(request.split_once("bearer ")?.1.lines().next()?.to_owned());
        Vec::from_iter(hub.requests.lock().iter().map(|request| token(request).unwrap_or_default()))
    };
    let elsewhere = tempfile::NamedTempFile::new().unwrap();
    fs::write(&elsewhere, "made-up-elsewhere").unwrap();
    assert_eq!(tokens(&[200], &[]), ["made-up-saved"]);
    assert_eq!(tokens(&[200], &[("HF_TOKEN", "made-up")]), ["made-up"]);
    assert_eq!(tokens(&[200], &[("HF_TOKEN_PATH", elsewhere.path().to_str().unwrap())]), ["made-up-elsewhere"]);
    assert_eq!(tokens(&[200], &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), [""]);
    assert_eq!(tokens(&[401, 200], &[]), ["made-up-saved", ""]);
}

#[test]
fn a_silent_server_times_out() {
    let (silent, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempdir().unwrap());
    let hub = Mock { url: format!("http://{}", silent.local_addr().unwrap()), requests: Arc::default() };
    let error = hub.fetch("lab/net", &home, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).unwrap_err().to_string();
    assert!(error.contains("timeout"), "{error}");
}

#[test]
fn paths_make_no_request() {
    let (hub, home) = (Mock::new(vec![]), tempdir().unwrap());
    assert!(hub.fetch(home.path(), &home, &[]).unwrap_err().to_string().contains("holds no model.safetensors"));
    let file = home.path().join(WEIGHTS);
    fs::write(&file, weights()).unwrap();
    assert_eq!(hub.fetch(&file, &home, &[]).unwrap(), file);
    assert_eq!(hub.fetch(home.path(), &home, &[]).unwrap(), file);
    for missing in ["runs/last.safetensors", "runs/last.pth", "../net", "a/b/c", "resnet50", "lab/a b", ""] {
        assert!(hub.fetch(missing, &home, &[]).unwrap_err().to_string().contains("no such file"), "{missing}");
    }
    assert!(hub.requests.lock().is_empty());
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let all = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
    for (from, cache) in ["/a", "/b/hub", "/c/huggingface/hub"].into_iter().enumerate() {
        assert_eq!(settings(&all[from..]).cache.unwrap(), Path::new(cache));
    }
    assert!(!settings(&[("HF_HUB_OFFLINE", "0")]).offline);
}
