use std::fs;

use ebbtide_vision_data::draw::{FileNames, Overlay, ResultsWriter, save_instance_ids, save_mask};
use ebbtide_vision_data::{Detection, Photo, Target, score_results};

use crate::coco::clean;
use crate::{SIZE, assert_refused, folder_with, rectangle};

fn solid(bbox: [f32; 4], label: u32) -> Detection {
    Detection::new(bbox, label, 0.9, vec![1.0; 28 * 28], SIZE)
}

fn drawn(size: [usize; 2], draw: impl FnOnce(Overlay) -> Overlay) -> image::RgbImage {
    let (folder, black) = (tempfile::tempdir().unwrap(), vec![0; size[0] * size[1] * 3]);
    let path = folder.path().join("overlay.png");
    draw(Overlay::new(Photo::new("black", size[0], size[1], black).unwrap())).save(&path).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    image::open(path).unwrap().into_rgb8()
}

#[test]
fn an_overlay_tints_the_mask_rims_it_and_names_its_class() {
    let mask = rectangle(SIZE, [5, 20, 40, 20]);
    let target = Target::new(vec![mask.bbox()], vec![1], vec![mask]);
    let [image, other] = ["ant", "пчела"].map(|name| drawn(SIZE, |overlay| overlay.objects(&target, &[name.into()])));
    let (rim, inside) = (image[(5, 30)].0, image[(20, 30)].0);
    assert_eq!(inside, rim.map(|channel| (f32::from(channel) * 0.4).round() as u8));
    assert!(rim != [0; 3] && image[(4, 30)].0 == [0; 3] && image[(45, 30)].0 == [0; 3]);
    let mut differing = image.enumerate_pixels().filter(|&(x, y, pixel)| other[(x, y)] != *pixel).peekable();
    assert!(differing.peek().is_some() && differing.all(|(_, y, _)| (8..21).contains(&y)));
}

#[test]
fn nothing_is_drawn_outside_the_photo() {
    let wild = [[-50.0, -50.0, 900.0, 900.0], [69.0, 44.0, 70.0, 45.0], [f32::NAN; 4], [9.0, 9.0, 1.0, 1.0]];
    let (detections, classes) = (wild.map(|bbox| solid(bbox, 1)), ["\n<a>".repeat(500)]);
    for size in [SIZE, [1, 1]] {
        let image = drawn(size, |overlay| overlay.detections(&detections, &classes));
        assert_eq!(image.dimensions(), (size[0] as u32, size[1] as u32));
    }
}

#[test]
fn masks_are_written_pixel_for_pixel() {
    let folder = tempfile::tempdir().unwrap();
    let (path, first, second) =
        (folder.path().join("mask.png"), solid([2.0, 3.0, 40.0, 30.0], 1), solid([30.0, 9.0, 60.0, 40.0], 1));
    let (top, under) = (first.mask(), second.mask());
    save_mask(&top, &path).unwrap();
    let image = image::open(&path).unwrap().into_luma8();
    assert!(image.enumerate_pixels().all(|(x, y, pixel)| pixel[0] == 255 * u8::from(top.get(x as usize, y as usize))));
    for last in [2, 300] {
        save_instance_ids(SIZE, &[vec![first.clone(); last - 1], vec![second.clone()]].concat(), &path).unwrap();
        let image = image::open(&path).unwrap().into_luma16();
        let id = |x, y| if top.get(x, y) { 1 } else { last * usize::from(under.get(x, y)) };
        let widened = if last == 2 { 257 } else { 1 };
        assert!(
            image.enumerate_pixels().all(|(x, y, pixel)| usize::from(pixel[0]) == id(x as usize, y as usize) * widened)
        );
    }
    assert_refused(save_mask(&top, folder.path().join("absent/mask.png")), "absent");
}

#[test]
fn written_results_are_scored_by_their_names() {
    let folder = folder_with(&clean(), 0);
    let path = folder.path().join("results.json");
    let mut writer = ResultsWriter::create(&path, &["ant".into(), "bee".into()]).unwrap();
    writer.add(1, "1.png", &[]).unwrap();
    writer.add(2, "0.png", &[solid([2.0, 3.0, 10.0, 8.0], 1), solid([20.0, 9.0, 24.0, 15.0], 2)]).unwrap();
    assert!(!path.exists());
    writer.finish().unwrap();
    let scores = score_results(folder.path().join("annotations.json"), &path, 100, |_| ()).unwrap().scores;
    assert_eq!([scores.box_ap, scores.mask_ap50], [1.0; 2]);
    ResultsWriter::create(&path, &[]).unwrap().finish().unwrap();
    assert_eq!(fs::read_to_string(path).unwrap(), "[\n]\n");
}

#[test]
fn names_from_data_become_plain_distinct_file_names() {
    let (mut names, long) = (FileNames::default(), "é".repeat(300));
    for (name, stem) in [
        ("../../up.jpg", "up"),
        ("C:\\photos\\UP.png", "UP-2"),
        ("/up-2.png", "up-2-2"),
        ("..", "unnamed"),
        ("a/", "unnamed-2"),
        (".a:b\0\n.c.jpg", "a_b__.c"),
        (&long, &long[..150]),
    ] {
        assert_eq!(names.stem(name), stem);
    }
}
