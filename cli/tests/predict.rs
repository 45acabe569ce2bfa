//! `ebbtide predict`, with a small model of random weights.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
    time::Duration,
};

use ebbtide::{
    prelude::*,
    vision::{
        Depth, Image, MaskRcnn, MaskRcnnOptions,
        data::{CocoDataset, Dataset, Detection, Photo, Shapes, Tiling, draw::Overlay},
    },
};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const CLASSES: [&str; 2] = ["../../up", "/root"];

/// A folder with `model.safetensors` in it.
struct Place {
    folder: TempDir,
    model: MaskRcnn,
}

impl Place {
    fn new() -> Self {
        let options = MaskRcnnOptions::new(2).backbone(Depth::ResNet18).channels(8).size(64);
        let model = MaskRcnn::new(options, &mut Init::new(&Device::cpu().unwrap(), 1));
        let place = Self { folder: tempdir().unwrap(), model };
        place.model.save_model(place.path("model.safetensors"), &CLASSES.map(String::from)).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A PNG, whatever its name says.
    fn photo(&self, name: &str, size: [usize; 2]) -> Photo {
        let photo = Shapes::new(1, 96, 0).get(0).unwrap().photo.resize(size);
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        Overlay::new(photo.clone()).save(self.path(name)).unwrap();
        photo
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
        command.args("predict --device cpu --weights model.safetensors --json".split(' ')).args(arguments.split(' '));
        command.current_dir(&self.folder);
        command
    }

    #[track_caller]
    fn predict(&self, arguments: &str, status: i32) -> (Value, String) {
        let Output { status: actual, stdout, stderr } = self.command(arguments).output().unwrap();
        let errors = String::from_utf8(stderr).unwrap();
        assert_eq!(actual.code(), Some(status), "{errors}");
        (serde_json::from_slice(&stdout).unwrap_or_default(), errors)
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    fn detect(&self, photo: &Photo) -> Vec<Detection> {
        self.model.detect(&[Image::from_photo(photo, &Device::cpu().unwrap())]).unwrap().remove(0)
    }

    /// Changes the parameter whose name ends so.
    fn set(&self, name: &str, change: impl FnOnce(Tensor) -> Tensor) {
        let (_, param) = self.model.parameters().into_iter().find(|(own, _)| own.ends_with(name)).unwrap();
        param.set(change(param.tensor().detach())).unwrap();
    }

    /// The paths of all files under a folder, from there.
    fn files(&self, name: &str) -> Vec<String> {
        fn walk(path: &Path) -> Vec<PathBuf> {
            let Ok(entries) = fs::read_dir(path) else { return vec![path.into()] };
            entries.flat_map(|entry| walk(&entry.unwrap().path())).collect()
        }
        let root = self.path(name);
        let mut files: Vec<_> =
            walk(&root).iter().map(|it| it.strip_prefix(&root).unwrap().display().to_string()).collect();
        files.sort();
        files
    }
}

#[test]
fn results_and_masks_are_the_models_own_in_the_photos_pixels() {
    let place = Place::new();
    let photo = place.photo("photos/wide.png", [150, 90]);
    let found = place.detect(&photo);
    let (report, _) = place.predict(&format!("photos --out out --draw-score {}", found[20].score), 0);
    assert_eq!([&report["photos"], &report["detections"], &report["drawn"]], [1, 100, 20]);

    let results = place.json("out/results.json");
    assert_eq!(results.as_array().unwrap().len(), found.len());
    for (entry, detection) in results.as_array().unwrap().iter().zip(&found) {
        let [x1, y1, x2, y2] = detection.bbox.map(f64::from);
        let bbox = entry["bbox"].as_array().unwrap().iter().map(|value| value.as_f64().unwrap());
        assert!(bbox.zip([x1, y1, x2 - x1, y2 - y1]).all(|(written, own)| (written - own).abs() < 1e-4));
        assert_eq!(entry["category_name"], CLASSES[detection.label as usize - 1]);
        assert_eq!(entry["segmentation"], json!({"size": [90, 150], "counts": detection.mask().to_compressed_rle()}));
    }
    let listed = &place.json("out/photos.json")["images"][0];
    assert_eq!((&listed["id"], &listed["file_name"]), (&results[0]["image_id"], &json!("wide.png")));
    let open = |key: &str| Photo::open(place.path("out").join(listed[key].as_str().unwrap())).unwrap();
    let (overlay, ids) = (open("overlay"), open("masks"));
    assert!(overlay.size() == photo.size() && overlay.rgb() != photo.rgb());
    let masks: Vec<_> = found[..20].iter().map(Detection::mask).collect();
    let id_at =
        |at: usize| masks.iter().position(|mask| mask.get(at % 150, at / 150)).map_or(0, |index| index as u8 + 1);
    assert!(ids.rgb().iter().step_by(3).copied().eq((0..150 * 90).map(id_at)));
    assert!(ids.rgb().iter().any(|&id| id > 0));
}

#[test]
fn a_bad_photo_does_not_stop_the_rest() {
    let place = Place::new();
    place.photo("photos/z.png", [64, 64]);
    let whole = fs::read(place.path("photos/z.png")).unwrap();
    for (name, bytes) in [("cut.png", &whole[..whole.len() / 2]), ("empty.jpg", b""), ("words.JPG", b"words")] {
        fs::write(place.path("photos").join(name), bytes).unwrap();
    }
    // These are no photos, and are passed over.
    ["photos/._z.png", "photos/notes.txt"].iter().for_each(|name| fs::write(place.path(name), "x").unwrap());
    let (report, errors) = place.predict("photos absent.png --out out --classes cat,dog", 1);
    assert_eq!(place.json("out/photos.json")["categories"][1], json!({"id": 2, "name": "dog"}));
    let failed = report["failed"].as_array().unwrap().iter().map(|failure| failure["file"].as_str().unwrap());
    let expected = ["photos/cut.png", "photos/empty.jpg", "photos/words.JPG", "absent.png"];
    assert_eq!(Vec::from_iter(failed), expected);
    assert!(expected.iter().all(|file| errors.contains(&format!("error: {file}: "))), "{errors}");
    assert_eq!(place.files("out"), ["masks/z.png", "overlays/z.png", "photos.json", "results.json"]);
}

#[test]
fn every_file_stays_inside_the_folder_under_a_name_of_its_own() {
    let place = Place::new();
    let photos = ["in/a.jpg", "in/a.png", "in/sub/A.png", r"in/x\..\..\..\b.png"];
    photos.iter().for_each(|name| drop(place.photo(name, [40, 30])));
    let arguments = "in --out in/out --overwrite --masks each --draw-score 0 --max-detections";
    // The second run neither takes the first one's pictures for photos, nor leaves its second masks behind.
    for most in [2, 1] {
        assert_eq!(place.predict(&format!("{arguments} {most}"), 0).0["photos"], 4);
    }
    let stems = ["a", "a-2", "A-3", "b"];
    let written = stems.map(|stem| [format!("in/out/masks/{stem}/1.png"), format!("in/out/overlays/{stem}.png")]);
    let others = ["in/out/photos.json", "in/out/results.json", "model.safetensors"].into_iter().chain(photos);
    let mut expected: Vec<_> = written.concat().into_iter().chain(others.map(String::from)).collect();
    expected.sort();
    assert_eq!(place.files(""), expected);
}

#[test]
fn earlier_predictions_are_replaced_only_when_asked_and_then_whole() {
    let place = Place::new();
    ["a.png", "b.png"].iter().for_each(|name| drop(place.photo(name, [40, 30])));
    place.predict("a.png --out out --masks each --draw-score 0 --max-detections 2", 0);
    fs::write(place.path("out/masks/notes.txt"), "mine").unwrap();
    let state = || (place.files("out"), place.json("out/results.json"));
    let earlier = state();
    assert!(place.predict("b.png --out out", 1).1.contains("out: it holds earlier predictions, which --overwrite"));
    assert!(place.predict("out/overlays --out out --overwrite", 1).1.contains("--overwrite would remove this photo"));
    assert_eq!(state(), earlier);
    place.predict("b.png --out out --overwrite", 0);
    assert_eq!(place.files("out"), ["masks/b.png", "masks/notes.txt", "overlays/b.png", "photos.json", "results.json"]);

    // What a run leaves that is cut short.
    fs::remove_file(place.path("out/results.json")).unwrap();
    assert!(place.predict("a.png --out out", 1).1.contains("it holds earlier predictions"));
}

#[test]
fn overwriting_removes_only_the_pictures_that_were_predicted() {
    let place = Place::new();
    ["a.png", "b.png"].iter().for_each(|name| drop(place.photo(name, [40, 30])));
    place.predict("a.png --out out --masks each --draw-score 0 --max-detections 2", 0);
    let mine = ["masks/a/fixed.png", "masks/fixed/1.png", "overlays/figure.png"];
    mine.iter().for_each(|name| drop(place.photo(&format!("out/{name}"), [40, 30])));
    let assert_holds = |predicted: [&str; 2]| {
        let mut expected = [&mine[..], &predicted, &["photos.json", "results.json"]].concat();
        expected.sort();
        assert_eq!(place.files("out"), expected);
    };
    assert!(place.predict("b.png --out out --overwrite", 0).1.contains("has files that photos.json does not name"));
    assert_holds(["masks/b.png", "overlays/b.png"]);

    // A run that fails at its second photo's overlay has written pictures, and no list of its photos.
    place.photo("c.png", [40, 30]);
    fs::create_dir_all(place.path("out/overlays/c.png/in the way")).unwrap();
    place.predict("a.png c.png --out out --overwrite", 1);
    assert!(place.path("out/overlays/a.png").exists() && !place.path("out/results.json").exists());
    place.predict("b.png --out out --overwrite", 0);
    assert_holds(["masks/b.png", "overlays/b.png"]);
}

#[test]
fn what_ebbtide_has_drawn_is_not_taken_for_photos() {
    let place = Place::new();
    ["in/a.png", "in/masks/mine.png", "in/run/samples/0.png"].iter().for_each(|name| drop(place.photo(name, [40, 30])));
    fs::write(place.path("in/run/settings.json"), r#"{"run_format_version": 1}"#).unwrap();
    for out in ["in/first", "in/second", "third"] {
        assert_eq!(place.predict(&format!("in --out {out} --max-detections 1"), 0).0["photos"], 2);
    }
}

#[test]
fn the_cap_is_the_models_own_and_rises_for_a_photo_that_fills_it() {
    let mut place = Place::new();
    place.model = MaskRcnn::new(place.model.options().size(128), &mut Init::new(&Device::cpu().unwrap(), 1));
    let photo = place.photo("a.png", [96, 96]);
    let count = |place: &Place, flags: &str| {
        place.model.save_model(place.path("model.safetensors"), &CLASSES.map(String::from)).unwrap();
        place.predict(&format!("a.png --out out --overwrite --no-overlays{flags}"), 0).0["detections"].take()
    };
    place.model.set_most_detections(120);
    assert_eq!([count(&place, ""), count(&place, " --max-detections 110")], [120, 110]);

    place.set("cls_score.bias", |_| Tensor::from_slice(&[0.0_f32, 5.0, 0.0], [3], &Device::cpu().unwrap()));
    place.model.set_most_detections(400);
    let sure = place.detect(&photo).len();
    assert!((101..400).contains(&sure), "{sure}");
    place.model.set_most_detections(100);
    assert_eq!([count(&place, ""), count(&place, " --max-detections 100")], [sure, 100]);
}

#[test]
fn outputs_that_are_not_finite_are_a_failure() {
    let place = Place::new();
    place.photo("a.png", [40, 30]);
    ["fc7.weight", "cls_score.weight"].iter().for_each(|name| place.set(name, |weight| weight * 1e25));
    place.model.save_model(place.path("model.safetensors"), &CLASSES.map(String::from)).unwrap();
    assert!(place.predict("a.png --out out", 1).1.contains("a.png: the model's outputs are not finite"));
    assert!(place.files("out").is_empty());
}

#[test]
fn a_folder_of_predictions_is_no_data_set() {
    let place = Place::new();
    place.photo("a.png", [40, 30]);
    let find = |folder: &str| ebbtide::vision::data::Layout::find(place.path(folder), None);
    for (out, data, flags) in [
        ("plain", "plain", ""),
        ("bare", "bare", " --no-overlays"),
        ("both", "both", " --write labelme --write yolo"),
        ("set/train", "set", " --write labelme"),
    ] {
        place.predict(&format!("a.png --out {out}{flags}"), 0);
        let Err(error) = find(data) else { panic!("{data} was read") };
        assert!(error.to_string().contains("it holds predictions; name the labels"), "{data}: {error}");
    }
    assert_eq!(find("both/labelme").unwrap().train.path(), place.path("both/labelme"));

    let index = fs::read_to_string(place.path("plain/photos.json")).unwrap();
    fs::write(place.path("plain/photos.json"), index.trim_end().strip_suffix('}').unwrap()).unwrap();
    assert!(find("plain").is_err_and(|error| error.to_string().contains("it holds predictions")));

    // The user's own labels are read, though predictions were written beside them.
    fs::copy(place.path("both/labelme/a.json"), place.path("both/a.json")).unwrap();
    assert_eq!(find("both").unwrap().train.path(), place.path("both"));
}

#[test]
fn an_earlier_folder_is_known_by_its_version() {
    let place = Place::new();
    place.photo("a.png", [40, 30]);
    place.predict("a.png --out out", 0);
    let mut index = place.json("out/photos.json");
    assert_eq!(index["info"]["predict_format_version"], 1);
    for (version, status, cause) in [
        (json!(1), 0, ""),
        (json!(2), 1, "photos.json: its format version is 2"),
        (json!(null), 1, "this is not from `ebbtide predict`"),
    ] {
        index["info"]["predict_format_version"] = version;
        fs::write(place.path("out/photos.json"), format!("{index:#}")).unwrap();
        let (_, errors) = place.predict("a.png --out out --overwrite", status);
        assert!(errors.contains(cause), "{errors}");
        assert_eq!(place.json("out/photos.json"), index);
    }
}

#[test]
fn a_run_in_which_every_photo_fails_keeps_the_earlier_results() {
    let place = Place::new();
    place.photo("a.png", [40, 30]);
    place.predict("a.png --out out", 0);
    let state = || (place.files("out"), ["out/photos.json", "out/results.json"].map(|file| place.json(file)));
    let earlier = state();
    fs::write(place.path("b.png"), "no picture").unwrap();
    assert!(place.predict("b.png --out out --overwrite", 1).1.contains("1 of 1 photos failed"));
    assert_eq!(state(), earlier);
}

#[test]
fn mistakes_are_refused_before_anything_is_written() {
    let place = Place::new();
    place.photo("data/masks/a.png", [40, 30]);
    place.photo("a.png", [40, 30]);
    fs::create_dir(place.path("none")).unwrap();
    let before = place.files("");
    let assert_refused = |arguments: &str, status, cause: &str| {
        let (_, errors) = place.predict(arguments, status);
        assert!(errors.contains(cause), "{errors}");
        assert!(place.files("") == before && !place.path("out").exists());
    };
    assert_refused("a.png --out data", 1, "data/masks: this is not from `ebbtide predict`");
    assert_refused("none --out out", 1, "none: there is no JPEG");
    assert_refused("absent --out out", 1, "absent: No such file");
    assert_refused("a.png --out out --classes a,b,c", 1, "it predicts 2 classes, and --classes has 3");
    assert_refused("a.png --out out --min-score NaN", 2, "from 0 to 1");
    fs::File::options().write(true).open(place.path("model.safetensors")).unwrap().set_len(1 << 20).unwrap();
    assert_refused("a.png --out out", 1, "model.safetensors: it is truncated");
}

#[test]
fn tiles_are_the_models_own_unless_flags_say_otherwise() {
    let mut place = Place::new();
    let photo = place.photo("a.png", [200, 140]);
    place.model.set_most_detections(5);
    let own = Tiling { scale: 0.5, side: 64, overlap: 24 };
    for (saved, flags, used) in [
        (None, "", None),
        (None, " --tile 96", Some(Tiling { scale: 1.0, side: 96, overlap: 24 })),
        (None, " --scale 0.5", Some(Tiling { overlap: 16, ..own })),
        (Some(own), "", Some(own)),
        (Some(own), " --tile 40", Some(Tiling { side: 40, overlap: 20, ..own })),
        (Some(own), " --tile-overlap 8 --scale 0.6", Some(Tiling { scale: 0.6, overlap: 8, ..own })),
        (Some(own), " --tile off", None),
        (Some(own), " --size 64", None),
    ] {
        place.model.set_tiling(saved);
        place.model.save_model(place.path("model.safetensors"), &CLASSES.map(String::from)).unwrap();
        let (_, errors) = place.predict(&format!("a.png --out out --overwrite --max-detections 5{flags}"), 0);
        place.model.set_tiling(used);
        let (results, found) = (place.json("out/results.json"), place.detect(&photo));
        let masks = results.as_array().unwrap().iter().map(|entry| entry["segmentation"]["counts"].as_str().unwrap());
        assert!(masks.eq(found.iter().map(|found| found.mask().to_compressed_rle())), "{flags}");
        assert_eq!(found.len() > 5, used.is_some());
        assert_eq!(errors.contains("a.png is shrunk from 200x140 to 91x64"), used.is_none(), "{errors}");
        assert_eq!(errors.contains("photos are seen at a scale of"), used.is_some(), "{errors}");
    }
    for (flags, status, cause) in [
        ("--tile 16", 1, "a tile's side is from 32"),
        ("--tile-overlap 33", 1, "overlap by at most 32"),
        ("--scale NaN", 1, "the scale is from"),
        ("--tile off --scale 2", 1, "--tile is off"),
        ("--tile 64 --size 64", 2, "cannot be used with"),
    ] {
        let (_, errors) = place.predict(&format!("a.png --out new {flags}"), status);
        assert!(errors.contains(cause) && !place.path("new").exists(), "{errors}");
    }
}

const WRITING: &str = "--no-overlays --masks none --max-detections 6 --write labelme,yolo,csv --write-score";

#[test]
fn labels_hold_the_objects_above_their_score_and_lie_with_their_photos() {
    let place = Place::new();
    let found = place.detect(&place.photo("in/=a.png", [120, 90]));
    place.photo("in/sub/b.jfif", [40, 30]);
    let (report, errors) = place.predict(&format!("in --out in/out {WRITING} {}", found[4].score), 0);
    assert!(!errors.contains("shrunk"), "{errors}");
    let labelme = ["_a.json", "_a.png", "b.json", "b.png"];
    let yolo = ["data.yaml", "images/train/_a.png", "images/train/b.png", "labels/train/_a.txt", "labels/train/b.txt"];
    assert!(place.files("in/out/labelme") == labelme && place.files("in/out/yolo") == yolo);
    let table = fs::read_to_string(place.path("in/out/objects.csv")).unwrap();
    assert_eq!(report["written"], table.lines().count() - 1);
    let areas = table.lines().filter(|row| row.starts_with("\"'=a.png\",")).map(|row| row.rsplit(',').next().unwrap());
    assert!(areas.eq(found[..4].iter().map(|found| found.mask().area().to_string())), "{table}");
    let masks: Vec<_> = found[..4].iter().map(Detection::mask).filter(|mask| mask.area() > 0).collect();
    for set in ["in/out/labelme", "in/out/yolo"] {
        let dataset = CocoDataset::open(place.path(set)).unwrap();
        let read = dataset.get(0).unwrap().target.masks;
        assert!(dataset.len() == 2 && !read.is_empty() && read.len() == masks.len(), "{set}");
        for (read, own) in read.iter().zip(&masks) {
            assert!(10 * read.overlap(own) > 9 * read.area().max(own.area()), "{set}: {read:?} is not {own:?}");
        }
    }

    // The copies are not taken for more photos, and go with the run that made them.
    assert!(place.predict("in/out/labelme --out in/out --overwrite", 1).1.contains("would remove this photo"));
    assert_eq!(place.predict("in --out in/out --overwrite --no-overlays --masks none", 0).0["photos"], 2);
    assert_eq!(place.files("in/out"), ["photos.json", "results.json"]);
    assert!(!place.path("in/out/yolo").exists());
}

#[test]
fn corrected_labels_and_other_peoples_files_are_never_overwritten() {
    let place = Place::new();
    ["a.png", "b.png"].iter().for_each(|name| drop(place.photo(name, [40, 30])));
    let predict =
        |photos: &str, status| place.predict(&format!("{photos} --out out --overwrite {WRITING} 0"), status).1;
    // A folder from a run without labels, to which its owner has added a table.
    place.predict("a.png --out out", 0);
    fs::write(place.path("out/objects.csv"), "mine").unwrap();
    assert!(predict("a.png", 1).contains("objects.csv: this is not from `ebbtide predict`"));
    fs::remove_file(place.path("out/objects.csv")).unwrap();
    predict("a.png", 0);

    fs::write(place.path("out/labelme/b.json"), "mine").unwrap();
    assert!(predict("b.png", 1).contains("b.json: this is not from `ebbtide predict`"));
    for file in ["labelme/a.json", "yolo/labels/train/a.txt", "yolo/data.yaml", "objects.csv"] {
        let (path, before) = (place.path("out").join(file), place.files("out"));
        let written = fs::read(&path).unwrap();
        fs::write(&path, "corrected").unwrap();
        assert!(predict("a.png", 1).contains(&format!("{file}: it has been edited")));
        assert!(place.files("out") == before && fs::read(&path).unwrap() == b"corrected");
        fs::write(&path, written).unwrap();
    }

    // A run that is cut short leaves labels, which are known and guarded all the same.
    fs::create_dir_all(place.path("out/overlays/a.png/in the way")).unwrap();
    place.predict("a.png --out out --overwrite --write labelme", 1);
    assert!(place.path("out/labelme/a.json").exists() && !place.path("out/results.json").exists());
    let written = fs::read(place.path("out/labelme/a.json")).unwrap();
    fs::write(place.path("out/labelme/a.json"), "corrected").unwrap();
    assert!(predict("a.png", 1).contains("it has been edited"));
    fs::write(place.path("out/labelme/a.json"), written).unwrap();
    let ledger = fs::read_to_string(place.path("out/written.jsonl")).unwrap();
    fs::write(place.path("out/written.jsonl"), ledger + "{\"file\": \"yolo/../../b.png\"}\n{\"fi").unwrap();
    fs::create_dir(place.path("out/yolo")).unwrap();
    place.predict("b.png --out out --overwrite", 0);
    assert!(place.files("out/labelme") == ["b.json"] && place.path("b.png").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_48_megapixel_photo_takes_under_a_gib_more() {
    let place = Place::new();
    let peak_kib = |size| {
        place.photo("photo.png", size);
        let mut command = place.command("photo.png --out out --overwrite --draw-score 0");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut peak = 0;
        while child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let high = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
            peak = high.map_or(peak, |kib| kib.trim().parse::<usize>().unwrap());
            thread::sleep(Duration::from_millis(2));
        }
        assert!(child.wait().unwrap().success());
        assert_eq!(place.json("out/results.json").as_array().unwrap().len(), 100);
        peak
    };
    let (ordinary, large) = (peak_kib([800, 600]), peak_kib([8000, 6000]));
    assert!(ordinary < large && large < ordinary + (1 << 20), "{large} KiB against {ordinary}");
}
