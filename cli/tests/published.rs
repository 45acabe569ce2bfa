//! `--weights coco`. Every command here has a cache of its own, and a mock on the loopback interface for its mirror.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
    sync::mpsc::{self, Receiver},
    thread,
};

use ebbtide::{
    prelude::*,
    vision::{
        Depth, MaskRcnn, MaskRcnnOptions,
        data::{Dataset, Shapes, draw::Overlay},
    },
};
use tempfile::{TempDir, tempdir};

const V1: &str = "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth";
const V2: &str = "maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth";

/// A folder with a photo, and a mirror that has the wrong bytes for every file.
struct Place {
    folder: TempDir,
    mirror: String,
    requests: Receiver<String>,
}

impl Place {
    fn new() -> Self {
        let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let (folder, mirror) = (tempdir().unwrap(), format!("http://{}", listener.local_addr().unwrap()));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                sender.send(Vec::from_iter(lines).join("\n")).ok();
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nwrong").ok();
            }
        });
        Overlay::new(Shapes::new(1, 96, 0).get(0).unwrap().photo).save(folder.path().join("photo.png")).unwrap();
        Self { folder, mirror, requests }
    }

    /// Whether it succeeded, and its standard error.
    fn predict(&self, weights: &str, variables: &[(&str, &str)]) -> (bool, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
        command.args("predict photo.png --device cpu --out out --overwrite --weights".split(' ')).arg(weights);
        command.current_dir(&self.folder).env_clear().envs(variables.iter().copied());
        command.env("EBBTIDE_WEIGHTS_MIRROR", &self.mirror).env("TORCH_HOME", self.folder.path().join("torch"));
        let output = command.output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    }

    fn save_model(&self, name: &str) {
        let options = MaskRcnnOptions::new(1).backbone(Depth::ResNet18).channels(8).size(64);
        let model = MaskRcnn::new(options, &mut Init::new(&Device::cpu().unwrap(), 1));
        model.save_model(self.folder.path().join(name), &["own".into()]).unwrap();
    }
}

#[test]
fn each_name_asks_for_its_file_and_holds_it_to_its_hash() {
    let place = Place::new();
    // A data set of this name is no model.
    fs::create_dir(place.folder.path().join("coco")).unwrap();
    for (name, file) in [("coco", V2), ("coco-v2", V2), ("coco-v1", V1)] {
        let (succeeded, errors) = place.predict(name, &[]);
        let start_of_hash = &file[file.len() - 12..file.len() - 4];
        assert!(!succeeded && errors.contains(&format!(", not {start_of_hash}")), "{errors}");
        assert!(place.requests.try_recv().unwrap().starts_with(&format!("GET /{file} ")));
    }
    assert_eq!(fs::read_dir(place.folder.path().join("torch/hub/checkpoints")).unwrap().count(), 0);

    let (succeeded, errors) = place.predict("coco", &[("HF_HUB_OFFLINE", "1")]);
    assert!(!succeeded && errors.contains("HF_HUB_OFFLINE") && place.requests.try_recv().is_err(), "{errors}");
}

#[test]
fn a_model_of_such_a_name_is_opened_with_a_warning() {
    let place = Place::new();
    fs::create_dir(place.folder.path().join("coco-v1")).unwrap();
    place.save_model("coco");
    place.save_model("coco-v1/model.safetensors");
    for (name, warns) in [("coco", true), ("coco-v1", true), ("./coco", false)] {
        let (succeeded, errors) = place.predict(name, &[]);
        assert!(succeeded && errors.contains("not the published model") == warns, "{errors}");
    }
    assert!(place.requests.try_recv().is_err());
}
