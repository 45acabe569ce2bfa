use std::fs;

use ebbtide::{prelude::*, vision::MaskRcnn};

use crate::{Project, SMALL};

const NAMES: [&str; 4] = ["<script>&\"a\"</script>", "=1+1,\"b\"", "../../up\u{1}", "@窓"];

#[test]
fn a_run_leaves_its_files_and_class_names_stay_text() {
    let project = Project::with_classes(&NAMES);
    let (report, messages) = project.train("run", &format!("{SMALL} --epochs 1 --eval-every 2"));
    let files = "ap.svg ap_by_class.csv ap_by_class.svg best.safetensors events.out.tfevents.ebbtide log.jsonl \
                 losses.svg model.safetensors samples settings.json split.json state.safetensors";
    assert_eq!(project.files("run").join(" "), files);
    assert_eq!(
        (project.files("run/samples"), project.files(".")),
        (vec!["0.png".into()], vec!["data".into(), "run".into()])
    );
    for key in ["box_ap", "mask_ap", "mask_ap50", "train_s", "data_wait_s", "peak_reserved_gib"] {
        assert!(report[key].is_f64(), "{key} in {report}");
    }
    for word in ["objectness", "rpn_box", "class", "roi_box", "mask", "images/s", "peak", "left"] {
        assert!(messages.contains(word), "{word} in {messages}");
    }
    // Five photos make three batches of two.
    assert_eq!(project.column("run", "step", "step"), [1, 2, 3]);
    assert_eq!(project.column("run", "score", "step"), [2, 3]);
    let aps = project.column("run", "score", "mask_ap");
    let last_is_best = aps[1].as_f64() >= aps[0].as_f64();
    assert_eq!(report["best_step"], if last_is_best { 3 } else { 2 });
    assert_eq!(
        fs::read(project.path("run/best.safetensors")).ok() == fs::read(project.path("run/model.safetensors")).ok(),
        last_is_best
    );
    let opened = MaskRcnn::open(project.path("run/best.safetensors"), &Device::dry(), |options| options).unwrap();
    assert_eq!(opened.classes, NAMES);

    let svg = project.text("run/ap_by_class.svg");
    assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains("<script") && !svg.contains('\u{1}'), "{svg}");
    let cells = [r#""<script>&""a""</script>","#, r#""'=1+1,""b""","#, "\"../../up\u{1}\",", r#""'@窓","#];
    let csv = project.text("run/ap_by_class.csv");
    assert!(
        csv.lines().count() == 5 && csv.lines().skip(1).zip(cells).all(|(row, cell)| row.starts_with(cell)),
        "{csv}"
    );

    // TensorBoard's own writer frames the version so.
    let events = fs::read(project.path("run/events.out.tfevents.ebbtide")).unwrap();
    assert_eq!(events[..31], *b"\x0f\x00\x00\x00\x00\x00\x00\x00mS+\t\x1a\rbrain.Event:2\xfc\x98Q)");
    let count = |tag: &str| events.windows(tag.len()).filter(|bytes| *bytes == tag.as_bytes()).count();
    assert_eq!([count("loss/total"), count("loss/mask"), count("ap/mask50")], [3, 3, 2]);
}

#[test]
fn nothing_is_overwritten_by_accident() {
    let (project, flags) = (Project::new(), format!("{SMALL} --steps 2 --stop-at 1"));
    project.train("run", &flags);
    let log = project.text("run/log.jsonl");
    project.assert_refused("run", &flags, "a run is already here");
    assert_eq!(project.text("run/log.jsonl"), log);

    for name in ["settings.json", "model.safetensors", "log.jsonl"] {
        let folder = format!("holds-{name}");
        fs::create_dir(project.path(&folder)).unwrap();
        fs::write(project.path(&folder).join(name), "{}").unwrap();
        project.assert_refused(&folder, &flags, &format!("{name}: a run would overwrite this"));
    }
    project.assert_refused("run/log.jsonl/below", &flags, "cannot write the run here");

    // A run that never took a step may start again.
    fs::create_dir(project.path("unstarted")).unwrap();
    fs::copy(project.path("run/settings.json"), project.path("unstarted/settings.json")).unwrap();
    project.train("unstarted", &flags);
}
