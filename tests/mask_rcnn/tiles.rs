//! Detecting in tiles.

use std::ops::ControlFlow;

use ebbtide::{
    prelude::*,
    vision::{
        Depth, Image, MaskRcnn, MaskRcnnOptions,
        data::{Dataset, Detection, Photo, Shapes, Tiling},
    },
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};

use crate::support::small_options;

const TILING: Tiling = Tiling { scale: 1.5, side: 64, overlap: 16 };

pub fn cases() -> Vec<Case> {
    cases![
        a_photo_gives_what_its_tiles_give_one_by_one,
        a_photo_within_one_tile_is_not_enlarged,
        every_way_to_detect_takes_tiles,
        the_cap_rises_for_each_tile_that_fills_it,
        the_devices_memory_does_not_grow_with_the_photo,
    ]
}

fn model(options: MaskRcnnOptions, device: &Device) -> MaskRcnn {
    scene::model(options.most_detections(6), device).unwrap()
}

fn photo(size: [usize; 2]) -> Photo {
    Shapes::new(1, 96, 0).get(0).unwrap().photo.resize(size)
}

#[track_caller]
fn assert_alike(actual: &[Detection], expected: &[Detection]) {
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{actual:?} against {expected:?}");
    for one in expected {
        let is_near = |other: &Detection| one.bbox.iter().zip(other.bbox).all(|(a, b)| (a - b).abs() < 0.01);
        let is_alike = |other| is_near(other) && one.label == other.label && (one.score - other.score).abs() < 1e-4;
        assert!(actual.iter().any(is_alike), "{one:?} is not among {actual:?}");
    }
}

fn a_photo_gives_what_its_tiles_give_one_by_one(device: &Device) {
    // Its 12 tiles are more than run together. The tiled model's `size` must play no part.
    let (photo, whole) = (photo([130, 100]), model(small_options().size(TILING.side), device));
    let alone = |tile| whole.detect_photo(&TILING.cut(&photo, tile)).unwrap();
    let expected = TILING.merge(photo.size(), TILING.tiles(&photo).unwrap().into_iter().map(alone).collect());
    let found = model(small_options().size(200).tiling(Some(TILING)), device).detect_photo(&photo).unwrap();
    assert_alike(&found, &expected);
    assert!(found.len() > 12 && found.iter().all(|one| one.image_size() == photo.size()));
}

fn a_photo_within_one_tile_is_not_enlarged(device: &Device) {
    let (photo, tiling) = (photo([50, 40]), Tiling { scale: 1.0, side: 128, overlap: 16 });
    let tiled = model(small_options().size(128).tiling(Some(tiling)), device);
    let at_its_own_size = model(small_options().size(40), device);
    assert_alike(&tiled.detect_photo(&photo).unwrap(), &at_its_own_size.detect_photo(&photo).unwrap());
}

fn every_way_to_detect_takes_tiles(device: &Device) {
    let options = MaskRcnnOptions::new(3).backbone(Depth::ResNet18).channels(8).most_detections(6);
    let (model, shapes) =
        (MaskRcnn::new(options.tiling(Some(TILING)), &mut Init::new(device, 1)), Shapes::new(1, 70, 0));
    let photo = shapes.get(0).unwrap().photo;
    let (expected, bytes) = (model.detect_photo(&photo).unwrap(), Image::from_photo(&photo, device));
    let floats = Image::new("floats", bytes.pixels().clone().cast(DType::F32) / 255.0);
    assert_eq!(model.detect(&[bytes, floats]).unwrap(), [expected.clone(), expected.clone()]);
    let mut scored = Vec::new();
    let keep = |_, _, found| {
        scored = found;
        Ok(ControlFlow::Continue(()))
    };
    model.score_with(&shapes, keep).unwrap();
    assert!(scored == expected && expected.len() > 6);
}

fn the_cap_rises_for_each_tile_that_fills_it(device: &Device) {
    let (mut model, photo) = (model(small_options().tiling(Some(TILING)), device), photo([70, 30]));
    let (_, bias) = model.parameters().into_iter().find(|(name, _)| name.ends_with("cls_score.bias")).unwrap();
    let raised: Vec<_> = (0..=scene::CLASSES).map(|label| if label == 1 { 50.0_f32 } else { 0.0 }).collect();
    bias.set(Tensor::from_slice(&raised, [raised.len()], device)).unwrap();
    let (capped, crowded) = (model.detect_photo(&photo).unwrap(), model.detect_crowded_photo(&photo).unwrap());
    model.set_most_detections(400);
    assert!(capped.len() <= 12 && crowded.len() > 12, "{} and {}", capped.len(), crowded.len());
    assert_eq!(crowded.len(), model.detect_photo(&photo).unwrap().len());
}

/// It runs on the dry device, which assumes the most detections.
fn the_devices_memory_does_not_grow_with_the_photo(_: &Device) {
    let (device, tiling) = (Device::dry(), Tiling { scale: 1.0, side: 800, overlap: 128 });
    let model = MaskRcnn::new(MaskRcnnOptions::new(3).tiling(Some(tiling)), &mut Init::new(&device, 0));
    let peak = |[width, height]: [usize; 2]| {
        device.reset_peak();
        model.detect_photo(&Photo::new("black", width, height, vec![0; width * height * 3]).unwrap()).unwrap();
        device.memory_stats().peak_allocated
    };
    let (one_tile, several) = (peak([800, 800]), peak([1400, 1400]));
    assert!(one_tile < several && several < Bytes(2 << 30), "{one_tile} and {several}");
    assert_eq!(peak([4000, 7000]), several);

    // With room for one tile only, it takes one at a time.
    let budget = Bytes(one_tile.0 * 11 / 10);
    device.set_budget(budget).unwrap();
    device.set_host_limit(Bytes(0)).unwrap();
    assert!(peak([1400, 1400]) <= budget);
}
