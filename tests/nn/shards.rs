use std::{fs, path::Path};

use ebbtide::{
    nn::{Weights, save_shards},
    prelude::*,
};
use ebbtide_testing::{Case, cases};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::support::{assert_fails, random, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        shards_round_trip,
        a_save_replaces_the_earlier_model_and_nothing_else,
        a_failed_save_leaves_the_earlier_model,
        a_bad_index_says_why,
        a_bad_shard_is_named_and_changes_nothing,
        shards_may_be_links_as_in_the_hubs_cache,
    ]
}

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 3] =
    ["model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors"];
const SIZE: Bytes = Bytes(32);

/// In shards of `SIZE`, the first two share one, and the third is too large for any.
fn model(seed: u64, device: &Device) -> Vec<Param> {
    (0..).zip([4, 4, 20, 3]).map(|(at, count)| Param::new(random([count], 10 * seed + at, device))).collect()
}

fn saved(device: &Device) -> TempDir {
    let folder = tempdir().unwrap();
    save_shards(&model(1, device), &folder, SIZE).unwrap();
    folder
}

fn files(folder: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[track_caller]
fn assert_holds(path: impl AsRef<Path>, seed: u64, device: &Device) {
    let target = model(99, device);
    target.load(path).unwrap();
    assert_eq!(snapshot(&target), snapshot(&model(seed, device)));
}

fn shards_round_trip(device: &Device) {
    let folder = saved(device);
    assert_eq!(files(&folder), [&SHARDS[..], &[INDEX]].concat());
    let index: Value = serde_json::from_slice(&fs::read(folder.path().join(INDEX)).unwrap()).unwrap();
    let map = json!({"0": SHARDS[0], "1": SHARDS[0], "2": SHARDS[1], "3": SHARDS[2]});
    assert_eq!(index, json!({"metadata": {"total_size": 124}, "weight_map": map}));
    assert_holds(&folder, 1, device);
    assert_holds(folder.path().join(INDEX), 1, device);
}

fn a_save_replaces_the_earlier_model_and_nothing_else(device: &Device) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("notes"), "kept").unwrap();
    fs::write(folder.path().join(INDEX), json!({"weight_map": {"a": "notes", "b": SHARDS[0]}}).to_string()).unwrap();
    for (seed, (size, count)) in (0..).zip([(32, 4), (32, 4), (1, 5), (124, 1), (32, 4)]) {
        save_shards(&model(seed, device), &folder, Bytes(size)).unwrap();
        assert_holds(&folder, seed, device);
        assert_eq!(files(&folder).len(), count + 1, "{:?}", files(&folder));
    }
    assert_eq!(fs::read(folder.path().join("notes")).unwrap(), b"kept");
}

fn a_failed_save_leaves_the_earlier_model(device: &Device) {
    let (folder, diverged) = (saved(device), model(2, device));
    diverged[3].set(Tensor::full([3], f64::NAN, DType::F32, device)).unwrap();
    assert_fails(save_shards(&diverged, &folder, SIZE), &["`3` holds NaN"]);
    assert_fails(save_shards(&vec![diverged[0].clone(); 1001], &folder, Bytes(1)), &["limit of 1000"]);
    assert_eq!(files(&folder).len(), 4);
    assert_holds(&folder, 1, device);
}

fn a_bad_index_says_why(device: &Device) {
    let (folder, other) = (saved(device), saved(device));
    let [first, second, third] = SHARDS;
    let open = |text: &str| {
        fs::write(folder.path().join(INDEX), text).unwrap();
        Weights::open(&folder)
    };
    let with_last = |entries: &str| {
        open(&format!(r#"{{"weight_map": {{"0": "{first}", "1": "{first}", "2": "{second}", {entries}}}}}"#))
    };
    with_last(&format!(r#""3": "{third}""#)).unwrap();

    // The first two lead to a sound shard.
    let sibling = Path::new("..").join(other.path().file_name().unwrap()).join(third);
    let outside = [json!(sibling), json!(other.path().join(third))];
    for name in outside.into_iter().chain(["..", ".", "", "a/b", "a/", "..\\a"].map(|name| json!(name))) {
        assert_fails(with_last(&format!(r#""3": {name}"#)), &[INDEX, "must lie in the folder of its index"]);
    }
    fs::create_dir(folder.path().join("folder")).unwrap();
    fs::copy(folder.path().join(third), folder.path().join("twin")).unwrap();
    for (entries, cause) in [
        (r#""3": "absent""#.into(), "its shard absent is missing".into()),
        (r#""3": "folder""#.into(), "its shard folder is no file".into()),
        (format!(r#""3": "{INDEX}""#), format!("its shard {INDEX}: it is no safetensors file")),
        (format!(r#""3": "{third}", "0": "{third}""#), "`0` is listed twice".into()),
        (format!(r#""3": "{third}", "4": "{third}""#), format!("{third} lacks `4`")),
        (format!(r#""4": "{third}""#), format!("{third} holds `3`, which the index does not list")),
        (format!(r#""3": "{third}", "4": "twin""#), format!("twin holds `3`, which the index puts in {third}")),
        (r#""3": 7"#.into(), "expected a string".into()),
    ] {
        assert_fails(with_last(&entries), &[&cause]);
    }
    let many = serde_json::Map::from_iter((0..1001).map(|number| (number.to_string(), json!(number.to_string()))));
    assert_fails(open(&json!({"weight_map": many}).to_string()), &["1001 shards"]);
    assert_fails(open(r#"{"weight_map": {}}"#), &["0 shards"]);
    assert_fails(open(r#"{"weight_map": {"0": "#), &["EOF"]);
    assert_fails(open("\u{feff} {}"), &["missing field `weight_map`"]);
    assert_fails(Weights::open(folder.path().join("folder")), &["holds no model.safetensors"]);
}

fn a_bad_shard_is_named_and_changes_nothing(device: &Device) {
    let (folder, target) = (saved(device), model(2, device));
    let path = folder.path().join(SHARDS[2]);
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    for (bytes, cause) in [(&bytes[..], "does not match its checksum"), (&bytes[..bytes.len() - 1], "truncated")] {
        fs::write(&path, bytes).unwrap();
        assert_fails(target.load(&folder), &[SHARDS[2], cause]);
        assert_eq!(snapshot(&target), snapshot(&model(2, device)));
    }
}

fn shards_may_be_links_as_in_the_hubs_cache(device: &Device) {
    let (blobs, snapshot) = (saved(device), tempdir().unwrap());
    for name in files(&blobs) {
        let blob = blobs.path().join(format!("blob of {name}"));
        fs::rename(blobs.path().join(&name), &blob).unwrap();
        std::os::unix::fs::symlink(blob, snapshot.path().join(name)).unwrap();
    }
    assert_holds(&snapshot, 1, device);
}
