//! Downloads of files with a known hash. Their addresses are the mock's too.

use std::time::Duration;

use super::*;

const NAME: &str = "net-00d8b29a.pth";
/// Of `weights()`.
const SHA256: &str = "00d8b29a0ff12cbfc949f95ea0848dd386221682f57b3380e5820e1b65b23d78";

thread_local! {
    static TOLD: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

fn fetch(server: &Mock, home: &TempDir, more: &[(&str, &str)]) -> Result<PathBuf> {
    let settings = Settings {
        tell: |line| TOLD.with_borrow_mut(|lines| lines.push(line.to_string())),
        tell_every: Duration::ZERO,
        ..server.settings(home, &[&[("TORCH_HOME", home.path().to_str().unwrap())], more].concat())
    };
    Published { url: &format!("{}/models/{NAME}", server.url), sha256: SHA256 }.fetch_with(&settings)
}

fn whole() -> Vec<u8> {
    cut_after(weights().len())
}

#[test]
fn it_comes_once_into_torchs_cache_and_no_token_goes_out() {
    let (server, home) = (Mock::new(vec![whole()]), tempdir().unwrap());
    let offline = [("HF_HUB_OFFLINE", "1")];
    let error = fetch(&server, &home, &offline).unwrap_err().to_string();
    assert!(error.contains("is not there, and HF_HUB_OFFLINE is set") && error.contains(&server.url), "{error}");

    let file = fetch(&server, &home, &[("HF_TOKEN", "made-up")]).unwrap();
    assert_eq!(file, home.path().join("hub/checkpoints").join(NAME));
    assert_eq!(fs::read(&file).unwrap(), weights());
    let told = TOLD.take();
    assert!(told[0].starts_with(&format!("downloading {NAME} into")), "{told:?}");
    assert_eq!(told.last().unwrap(), &format!("{NAME}: 0 of 0 MiB"));

    assert_eq!(fetch(&server, &home, &[]).unwrap(), file);
    assert_eq!(fetch(&server, &home, &offline).unwrap(), file);
    assert!(TOLD.take().is_empty());
    let [request] = &server.requests.lock()[..] else { panic!("not one request") };
    assert!(request.starts_with(&format!("get /models/{NAME} ")) && !request.contains("made-up"));
}

#[test]
fn a_mirror_takes_the_hosts_place() {
    let (host, mirror) = (Mock::new(vec![]), Mock::new(vec![reply(302, &["location: /moved"], b""), whole()]));
    let (home, folder) = (tempdir().unwrap(), format!("{}/torch/", mirror.url));
    assert_eq!(fs::read(fetch(&host, &home, &[("EBBTIDE_WEIGHTS_MIRROR", &folder)]).unwrap()).unwrap(), weights());
    assert!(mirror.requests.lock()[0].starts_with(&format!("get /torch/{NAME} ")));
    assert!(host.requests.lock().is_empty());
}

#[test]
fn other_bytes_are_refused_and_leave_no_file() {
    let mut changed = whole();
    *changed.last_mut().unwrap() ^= 1;
    for (replies, cause) in [
        (vec![changed], format!(", not {SHA256}")),
        (vec![reply(200, &[], b"<html>Please sign in</html>")], "the 27 bytes that came have the SHA-256".into()),
        (vec![reply(404, &[], b"")], "answered 404 Not Found. Set".into()),
        (vec![reply(403, &[], b"")], "answered 403 Forbidden. Set".into()),
        (vec![cut_after(10); 6], "broke off".into()),
    ] {
        let home = tempdir().unwrap();
        let error = fetch(&Mock::new(replies), &home, &[]).unwrap_err().to_string();
        assert!(error.starts_with(NAME) && error.contains(&cause), "{error}");
        assert!(error.contains("EBBTIDE_WEIGHTS_MIRROR") && error.contains(home.path().to_str().unwrap()), "{error}");
        assert_eq!(files_under(home.path()), 0, "{error}");
    }
}

#[test]
fn a_cut_transfer_goes_on_and_starts_again_if_its_parts_are_wrong() {
    let (start, rest) = (cut_after(10), part(10..weights().len(), "server: mock"));
    let mut damaged = start.clone();
    *damaged.last_mut().unwrap() ^= 1;
    let (server, home) = (Mock::new(vec![damaged, rest.clone(), start, rest]), tempdir().unwrap());
    assert_eq!(fs::read(fetch(&server, &home, &[]).unwrap()).unwrap(), weights());
    let resumed = Vec::from_iter(server.requests.lock().iter().map(|request| request.contains("range: bytes=10-")));
    assert_eq!((resumed, files_under(home.path())), (vec![false, true, false, true], 1));
}

#[test]
fn a_damaged_copy_is_never_used_and_stays_until_a_good_one_has_come() {
    let (server, home) = (Mock::new(vec![whole(), reply(404, &[], b""), whole()]), tempdir().unwrap());
    let file = fetch(&server, &home, &[]).unwrap();
    fs::write(&file, "half").unwrap();
    let error = fetch(&server, &home, &[("HF_HUB_OFFLINE", "1")]).unwrap_err().to_string();
    assert!(error.contains("has another SHA-256"), "{error}");
    fetch(&server, &home, &[]).unwrap_err();
    assert_eq!(fs::read(&file).unwrap(), b"half");
    assert_eq!(fs::read(fetch(&server, &home, &[]).unwrap()).unwrap(), weights());
}

#[test]
fn the_cache_lies_where_torch_has_it() {
    let all = [("TORCH_HOME", "/a"), ("XDG_CACHE_HOME", "/b")];
    for (from, cache) in ["/a/hub/checkpoints", "/b/torch/hub/checkpoints"].into_iter().enumerate() {
        assert_eq!(settings(&all[from..]).torch_cache.unwrap(), Path::new(cache));
    }
}
