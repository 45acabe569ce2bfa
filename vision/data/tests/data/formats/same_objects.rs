//! One generated set, written in each format.

use std::f64::consts::TAU;

use ebbtide_vision_data::{CheckOptions, CocoDataset, Dataset, Layout, Mask};
use image::ImageFormat;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};
use tiff::encoder::colortype::Gray16;

use super::{Export, cvat, encoded, grey, label_images, labelme, objects, via, yolo};
use crate::{SIZE, assert_refused};

const CLASSES: [&str; 3] = ["bolt", "nut", "washer"];
const PHOTOS: usize = 12;

struct Object {
    class: usize,
    polygon: Vec<[f64; 2]>,
    mask: Mask,
}

/// Jagged stars on a grid, since an image of ids cannot hold objects that overlap. The first photo has none.
fn generated() -> Vec<Vec<Object>> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut object = |cell: usize| {
        let (centre, corners) =
            ([11.5 + 23.0 * (cell % 3) as f64, 11.0 + 22.0 * (cell / 3) as f64], random.random_range(5..12));
        let corner = |at| {
            let (radius, angle) = (random.random_range(5.0..10.5), TAU * f64::from(at) / f64::from(corners));
            [centre[0] + radius * angle.cos(), centre[1] + radius * angle.sin()]
        };
        let polygon = Vec::from_iter((0..corners).map(corner));
        let mask = Mask::from_polygons(SIZE, &[polygon.concat()]).unwrap();
        Object { class: random.random_range(0..CLASSES.len()), polygon, mask }
    };
    (0..PHOTOS).map(|photo| (0..photo % 7).map(&mut object).collect()).collect()
}

fn written(format: &str, photos: &[Vec<Object>]) -> Export {
    let export = Export::with(&[]);
    let (mut images, mut annotations, mut xml, mut records) = (Vec::new(), Vec::new(), String::new(), Map::new());
    for (id, objects) in photos.iter().enumerate() {
        let (name, each) =
            (format!("{id:02}.png"), |write: &dyn Fn(&Object) -> Value| Vec::from_iter(objects.iter().map(write)));
        let text = |write: &dyn Fn(&Object) -> String| String::from_iter(objects.iter().map(write));
        let photo = encoded(grey(SIZE, |_, _| id as u8), ImageFormat::Png);
        let place = match format {
            "Cellpose" => name.clone(),
            "a file for each object" => format!("{id:02}/images/{name}"),
            _ => format!("images/{name}"),
        };
        export.write(&place, photo);
        match format {
            "COCO" => {
                images.push(json!({"id": id, "file_name": name}));
                annotations.extend(each(
                    &|one| json!({"image_id": id, "category_id": one.class, "segmentation": [one.polygon.concat()]}),
                ));
            }
            "YOLO" => {
                _ = export.write(&format!("labels/{id:02}.txt"), text(&|one| yolo::line(one.class, &one.polygon)))
            }
            "labelme" | "labelme's masks" => {
                let shapes = each(&|one| match format {
                    "labelme" => labelme::shape(CLASSES[one.class], "polygon", &one.polygon),
                    _ => labelme::painted(CLASSES[one.class], &one.mask),
                });
                export.write(&format!("labels/{id:02}.json"), labelme::file(&name, &shapes).to_string());
            }
            "CVAT" => xml += &cvat::image(&name, "", &text(&|one| cvat::polygon(CLASSES[one.class], &one.polygon, ""))),
            "CVAT's masks" => {
                xml += &cvat::image(&name, "", &text(&|one| cvat::painted(CLASSES[one.class], &one.mask)))
            }
            "VIA" => {
                let regions = each(&|one| {
                    via::region(via::outline("polygon", &one.polygon), json!({"class": CLASSES[one.class]}))
                });
                records.insert(name.clone(), via::record(&name, regions.into()));
            }
            "StarDist" | "Cellpose" => {
                let place = |at| objects.iter().position(|one| one.mask.get(at % SIZE[0], at / SIZE[0]));
                let ids =
                    Vec::from_iter((0..SIZE[0] * SIZE[1]).map(|at| place(at).map_or(0, |place| place as u16 + 1)));
                let file =
                    if format == "StarDist" { format!("masks/{id:02}.tif") } else { format!("{id:02}_masks.tif") };
                export.write(&file, label_images::tiff::<Gray16>(&ids, 1));
            }
            _ => {
                std::fs::create_dir(export.path(&format!("{id:02}/masks"))).unwrap();
                for (at, one) in objects.iter().enumerate() {
                    let mask = encoded(grey(SIZE, |x, y| 255 * u8::from(one.mask.get(x, y))), ImageFormat::Png);
                    export.write(&format!("{id:02}/masks/{at}.png"), mask);
                }
            }
        }
    }
    let categories = Vec::from_iter(CLASSES.iter().enumerate().map(|(id, name)| json!({"id": id, "name": name})));
    let coco = json!({"images": images, "annotations": annotations, "categories": categories});
    match format {
        "COCO" => export.write("annotations.json", coco.to_string()),
        "YOLO" => export.write("data.yaml", format!("train: images\nnames: {CLASSES:?}")),
        "CVAT" | "CVAT's masks" => export.write("annotations.xml", cvat::file(&xml)),
        "VIA" => export.write("via.json", Value::from(records).to_string()),
        _ => &export,
    };
    export
}

#[test]
fn every_format_gives_the_same_objects() {
    let photos = generated();
    // With whether it names classes, and the pixels by which a mask may differ because its corners are rounded.
    for (format, has_classes, rounding) in [
        ("COCO", true, 0),
        ("YOLO", true, 1),
        ("labelme", true, 0),
        ("labelme's masks", true, 0),
        ("CVAT", true, 3),
        ("CVAT's masks", true, 0),
        ("VIA", true, 0),
        ("StarDist", false, 0),
        ("Cellpose", false, 0),
        ("a file for each object", false, 0),
    ] {
        let export = written(format, &photos);
        let dataset = CocoDataset::open(export.path("")).unwrap();
        assert_eq!((dataset.len(), dataset.problems()), (PHOTOS, &[][..]), "{format}");
        assert_eq!(dataset.classes(), if has_classes { &CLASSES[..] } else { &["object"] }, "{format}");
        for (index, expected) in photos.iter().enumerate() {
            let found = objects(&dataset, index);
            assert_eq!(usize::from(dataset.get(index).unwrap().photo.rgb()[0]), index, "{format}");
            assert_eq!(found.len(), expected.len(), "{format}");
            for ((class, mask), one) in found.iter().zip(expected) {
                let differing = mask.area() + one.mask.area() - 2 * mask.overlap(&one.mask);
                assert!(differing <= rounding, "{format}: {differing} pixels of {mask:?} differ");
                assert!(!has_classes || *class == CLASSES[one.class], "{format}");
            }
        }
    }
}

#[test]
fn results_are_scored_against_any_format() {
    let (photos, mut results) = (generated(), Vec::new());
    for (id, objects) in photos.iter().enumerate() {
        // Each photo's first object is missed.
        results.extend(objects.iter().skip(1).map(|one| {
            json!({
                "image_id": 0, "category_id": 0, "file_name": format!("{id:02}.png"), "score": 0.5,
                "category_name": CLASSES[one.class], "segmentation": [one.polygon.concat()],
            })
        }));
    }
    let score = |format, results: &[Value]| {
        let export = written(format, &photos);
        let source = Layout::find(export.path(""), None).unwrap().train;
        let kept = Export::with(&[]);
        kept.write("results.json", json!(results).to_string());
        source
            .score_results(kept.path("results.json"), None, &CheckOptions::default(), |_| ())
            .map(|all| all.scores.mask_ap)
    };
    let expected = score("COCO", &results).unwrap();
    assert!((0.5..0.9).contains(&expected), "{expected}");
    for format in ["YOLO", "labelme", "CVAT's masks", "VIA"] {
        assert_eq!(score(format, &results).unwrap(), expected, "{format}");
    }
    results[1]["file_name"].take();
    assert_refused(score("YOLO", &results), "result 2 needs a file_name");
}
