//! `ebbtide train`, run as a user runs it, on a narrow ResNet-18 and a few tiny photos.

mod average;
mod crashes;
mod folder;
mod older_runs;
mod patience;
mod photos;
mod ranks;
mod recipe;
mod resume;
mod scores;
mod soundness;
mod tiles;
mod turns;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use ebbtide::{
    nn::Weights,
    vision::data::{Photo, draw::Overlay},
};
use serde_json::{Value, json};
use tempfile::TempDir;

const SMALL: &str = "--backbone resnet18 --backbone-weights none --channels 8 --size 32 --batch 2";
/// The first release's recipe.
const PLAIN: &str = "--ema off --patience off --scale-jitter off --color-jitter off --copy-paste off \
                     --vertical-flip off --quarter-turns off";
const LABELS: &str = "data/train/_annotations.coco.json";

/// A data set in `data`, with its runs beside it.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        Self::with_classes(&["left", "right"])
    }

    /// Five photos to train on, of which two are upright, and one to score. Each has an object of each class.
    fn with_classes(classes: &[&str]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        let objects: Vec<_> = (0..classes.len()).map(|class| (class, [2 + 6 * class, 4 + 3 * class, 12, 14])).collect();
        project.write_split("train", classes, &[[48, 40], [40, 48], [48, 40], [40, 48], [48, 40]], &objects);
        project.write_split("valid", classes, &[[48, 40]], &objects);
        project
    }

    /// Ten photos in `data/train`, and no validation set.
    fn without_validation() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.write_split("train", &["left", "right"], &[[48, 40]; 10], &[(0, [2, 4, 12, 14]), (1, [8, 7, 12, 14])]);
        project
    }

    /// Each object is a class with the left, top, width and height of a rectangle.
    fn write_split(&self, split: &str, classes: &[&str], sizes: &[[usize; 2]], objects: &[(usize, [usize; 4])]) {
        let folder = self.path("data").join(split);
        fs::create_dir_all(&folder).unwrap();
        let (mut images, mut annotations) = (Vec::new(), Vec::new());
        for (image, &[width, height]) in sizes.iter().enumerate() {
            let name = format!("{split}{image}.png");
            let rgb = (0..width * height * 3).map(|at| (at * (image + 119) + usize::from(split != "train")) as u8);
            Overlay::new(Photo::new(&name, width, height, rgb.collect()).unwrap()).save(folder.join(&name)).unwrap();
            images.push(json!({"id": image, "file_name": name, "width": width, "height": height}));
            for &(class, bbox @ [x, y, w, h]) in objects {
                let (id, polygon) = (annotations.len(), [x, y, x + w, y, x + w, y + h, x, y + h]);
                annotations.push(
                    json!({"id": id, "image_id": image, "category_id": class, "bbox": bbox, "segmentation": [polygon]}),
                );
            }
        }
        let categories: Vec<_> = classes.iter().enumerate().map(|(id, name)| json!({"id": id, "name": name})).collect();
        let file = json!({"images": images, "annotations": annotations, "categories": categories});
        fs::write(folder.join("_annotations.coco.json"), file.to_string()).unwrap();
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs `shell` first, in the process that becomes the command.
    fn start_after(&self, shell: &str, run: &str, flags: &str) -> Child {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{shell}\nexec \"$@\""), "sh", env!("CARGO_BIN_EXE_ebbtide")]);
        command.args(["train", "data", "--device", "cpu", "--json", "--out", run]).args(flags.split_whitespace());
        command.current_dir(self.0.path()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn start(&self, run: &str, flags: &str) -> Child {
        self.start_after("", run, flags)
    }

    /// Gives the report and the messages.
    #[track_caller]
    fn train(&self, run: &str, flags: &str) -> (Value, String) {
        let output = self.start(run, flags).wait_with_output().unwrap();
        let messages = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{messages}");
        (report(&output), messages)
    }

    #[track_caller]
    fn assert_refused(&self, run: &str, flags: &str, cause: &str) {
        assert_failed(self.start(run, flags), cause);
    }

    /// Another of ebbtide's commands. Gives its report and its messages.
    #[track_caller]
    fn run(&self, line: &str) -> (Value, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
        let output =
            command.args(line.split(' ')).args(["--device", "cpu", "--json"]).current_dir(&self.0).output().unwrap();
        let messages = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{messages}");
        (report(&output), messages)
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        fs::write(self.path(name), value.to_string()).unwrap();
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Whatever their metadata.
    fn have_same_weights(&self, files: [&str; 2]) -> bool {
        let [first, second] = files.map(|file| Weights::open(self.path(file)).unwrap());
        first.names().eq(second.names())
            && first.names().all(|name| first.floats(name).unwrap() == second.floats(name).unwrap())
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A run's records of one kind.
    fn log(&self, run: &str, event: &str) -> Vec<Value> {
        let text = self.text(&format!("{run}/log.jsonl"));
        let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| record["event"] == event).collect()
    }

    fn column(&self, run: &str, event: &str, key: &str) -> Vec<Value> {
        self.log(run, event).iter().map(|record| record[key].clone()).collect()
    }

    fn files(&self, run: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(run)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn have_same(&self, runs: [&str; 2], file: &str) -> bool {
        let [first, second] = runs.map(|run| fs::read(self.path(run).join(file)).unwrap());
        first == second
    }

    /// The weights, the optimiser and the random state bit for bit, and the way there.
    #[track_caller]
    fn assert_same_runs(&self, runs @ [first, second]: [&str; 2]) {
        for (event, key) in [("step", "step"), ("step", "losses"), ("step", "lr"), ("score", "step")] {
            assert_eq!(self.column(first, event, key), self.column(second, event, key));
        }
        assert_eq!(self.files(first), self.files(second));
        for file in self.files(first).iter().filter(|file| file.ends_with(".safetensors")) {
            assert!(self.have_same(runs, file), "{file} differs");
        }
    }

    /// Within rounding.
    #[track_caller]
    fn assert_same_first_losses(&self, runs: [&str; 2]) {
        let [first, second] = runs.map(|run| self.log(run, "step").remove(0));
        assert_eq!(first["mask_rois"], second["mask_rois"]);
        for (name, loss) in first["losses"].as_object().unwrap() {
            let ratio = second["losses"][name].as_f64().unwrap() / loss.as_f64().unwrap();
            assert!((ratio - 1.0).abs() < 1e-4, "{name} is {ratio} times as much in {}", runs[1]);
        }
    }

    fn wait_for_a_step(&self, run: &str) {
        let (started, log) = (Instant::now(), self.path(run).join("log.jsonl"));
        while !fs::metadata(&log).is_ok_and(|log| log.len() > 0) {
            assert!(started.elapsed() < Duration::from_secs(120), "the run never took a step");
            thread::sleep(Duration::from_millis(2));
        }
    }
}

fn report(output: &Output) -> Value {
    serde_json::from_str(String::from_utf8_lossy(&output.stdout).lines().next_back().unwrap()).unwrap()
}

#[track_caller]
fn assert_failed(child: Child, cause: &str) {
    let output = child.wait_with_output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {messages}", output.status);
    assert!(messages.contains(cause), "`{messages}` does not say `{cause}`");
}
