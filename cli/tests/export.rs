//! `ebbtide export`, with a small model of random weights. `vision/tests/onnx` looks into the graph.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use ebbtide::{
    nn::save_weights,
    prelude::*,
    vision::{Depth, MaskRcnn, MaskRcnnOptions, data::Tiling},
};
use tempfile::{TempDir, tempdir};

const TILING: Tiling = Tiling { scale: 0.5, side: 96, overlap: 32 };

fn small() -> MaskRcnnOptions {
    MaskRcnnOptions::new(2).backbone(Depth::ResNet18).channels(8).size(64)
}

fn model(options: MaskRcnnOptions) -> MaskRcnn {
    MaskRcnn::new(options, &mut Init::new(&Device::cpu().unwrap(), 1))
}

fn classes() -> [String; 2] {
    ["cat", "dog"].map(String::from)
}

/// A folder with `model.safetensors` in it.
struct Place(TempDir);

impl Place {
    fn new(options: MaskRcnnOptions) -> Self {
        let place = Self(tempdir().unwrap());
        model(options).save_model(place.path("model.safetensors"), &classes()).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Gives all that it printed.
    #[track_caller]
    fn export(&self, arguments: &str, status: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
        let Output { status: actual, stdout, stderr } =
            command.arg("export").args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        let printed = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert_eq!(actual.code(), Some(status), "{printed}");
        printed
    }

    /// Whether the file is what the library writes for a model with these options.
    fn holds(&self, name: &str, options: MaskRcnnOptions) -> bool {
        model(options).save_onnx(self.path("expected.onnx"), &classes()).unwrap();
        self.read(name) == self.read("expected.onnx")
    }
}

#[test]
fn the_file_has_the_models_own_settings_unless_flags_change_them() {
    let place = Place::new(small().most_detections(300));
    let printed = place.export("--weights model.safetensors --out own.onnx", 0);
    assert_eq!(printed, "wrote own.onnx: it gives up to 300 objects that score above 0.05\n");
    assert!(place.holds("own.onnx", small().most_detections(300)));

    place.export("--weights model.safetensors --out new/set.onnx --min-score 0.4 --max-detections 7 --size 96", 0);
    assert!(place.holds("new/set.onnx", small().min_score(0.4).most_detections(7).size(96)));
    assert!(place.read("new/set.onnx") != place.read("own.onnx"));
}

#[test]
fn full_masks_are_asked_for() {
    let place = Place::new(small());
    place.export("--weights model.safetensors --out full.onnx --full-masks", 0);
    model(small()).save_onnx_with_full_masks(place.path("library.onnx"), &classes()).unwrap();
    assert!(place.read("full.onnx") == place.read("library.onnx"));
}

#[test]
fn a_tiled_model_says_what_it_takes_and_flags_change_that() {
    let place = Place::new(small().tiling(Some(TILING)));
    let printed = place.export("--weights model.safetensors --out tiled.onnx", 0);
    assert!(
        printed.contains("a scale of 0.5, in tiles of 96 px") && printed.contains("it takes one tile"),
        "{printed}"
    );
    assert!(place.holds("tiled.onnx", small().tiling(Some(TILING))));

    assert!(!place.export("--weights model.safetensors --out whole.onnx --size 128", 0).contains("tile"));
    assert!(place.holds("whole.onnx", small().size(128)));
    place.export("--weights model.safetensors --out off.onnx --tile off", 0);
    assert!(place.holds("off.onnx", small()));
    place.export("--weights model.safetensors --out larger.onnx --tile 200", 0);
    assert!(place.holds("larger.onnx", small().tiling(Some(Tiling { side: 200, ..TILING }))));
}

#[test]
fn a_state_dict_gets_its_class_names_from_the_flag() {
    let place = Place::new(small());
    save_weights(&model(small()), place.path("bare.safetensors"), &[]).unwrap();
    assert!(place.export("--weights bare.safetensors --out bare.onnx", 0).contains("does not name its 2 classes"));
    let printed = place.export("--weights bare.safetensors --out named.onnx --classes cat", 1);
    assert!(printed.contains("it predicts 2 classes, and --classes has 1"), "{printed}");
    place.export("--weights bare.safetensors --out named.onnx --classes cat,dog", 0);
    assert!(place.holds("named.onnx", small().size(800)));
}

#[test]
fn only_an_onnx_file_is_replaced_and_only_when_asked() {
    let place = Place::new(small());
    for name in ["earlier.onnx", "notes.txt"] {
        fs::write(place.path(name), "earlier").unwrap();
    }
    for (arguments, cause) in [
        ("--out earlier.onnx", "earlier.onnx: it exists: --overwrite replaces it"),
        ("--out notes.txt --overwrite", "is no .onnx file"),
        ("--out . --overwrite", "this is a folder"),
        ("--out notes.txt/model.onnx", "cannot make this folder"),
    ] {
        let printed = place.export(&format!("--weights model.safetensors {arguments}"), 1);
        assert!(printed.contains(cause), "{printed}");
    }
    place.export("--weights notes.txt --out earlier.onnx --overwrite", 1);
    assert_eq!([place.read("earlier.onnx"), place.read("notes.txt")], [b"earlier"; 2]);

    place.export("--weights model.safetensors --out earlier.onnx --overwrite", 0);
    assert_eq!(fs::read_dir(&place.0).unwrap().count(), 3);
    assert!(place.holds("earlier.onnx", small()));
}

#[test]
fn its_own_input_is_never_replaced() {
    let place = Place::new(small());
    let weights = place.read("model.safetensors");
    fs::write(place.path("misnamed.onnx"), &weights).unwrap();
    std::os::unix::fs::symlink("misnamed.onnx", place.path("link")).unwrap();
    for arguments in [
        "--weights model.safetensors --out ./model.safetensors",
        "--weights . --out model.safetensors",
        "--weights misnamed.onnx --out misnamed.onnx",
        "--weights link --out misnamed.onnx",
        "--weights model.safetensors --out missing/../model.safetensors",
    ] {
        let printed = place.export(&format!("{arguments} --overwrite"), 1);
        assert!(printed.contains("choose another --out"), "{printed}");
    }
    assert!(place.read("model.safetensors") == weights && place.read("misnamed.onnx") == weights);
}

#[test]
fn bad_flags_and_missing_weights_write_nothing() {
    let place = Place::new(small());
    for flag in ["--min-score 1.5", "--min-score nan", "--max-detections 0", "--max-detections 4097", "--size 1"] {
        place.export(&format!("--weights model.safetensors --out model.onnx {flag}"), 2);
    }
    assert!(place.export("--weights missing.safetensors --out model.onnx", 1).contains("missing.safetensors"));
    assert_eq!(fs::read_dir(&place.0).unwrap().count(), 1);
}
