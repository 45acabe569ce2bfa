use ebbtide_device::Device;
use ebbtide_testing::{Case, cases};
use ebbtide_vision::ops::features::{PackedMasks, mask_targets};
use ebbtide_vision_data::Mask;
use rand::RngExt;

use crate::{
    reference,
    support::{assert_close, assert_panics, boxes, diverged_boxes, indices, random_box, rng, values},
};

fn noise(image_size: [usize; 2], window: [usize; 4]) -> Mask {
    let mut rng = rng(0);
    Mask::from_fn(image_size, window, |_, _| rng.random_bool(0.6))
}

fn match_the_reference(device: &Device) {
    let masks: [&[Mask]; 4] = [
        &[noise([97, 61], [0, 0, 97, 61]), noise([97, 61], [0; 4]), noise([97, 61], [30, 11, 37, 45])],
        &[],
        &[noise([300, 210], [170, 100, 130, 110]), Mask::from_fn([300, 210], [40, 50, 1, 1], |_, _| true)],
        &[noise([33, 40], [1, 2, 31, 33])],
    ];
    let (sizes, slots) = ([[143, 227], [10, 10], [89, 127], [40, 33]], 3);
    let packed = PackedMasks::new(&masks, &sizes, slots, device);
    for size in [28, 5, 1] {
        let (mut rng, mut edges, mut objects, mut expected) = (rng(1), Vec::new(), Vec::new(), Vec::new());
        for (image, &[height, width]) in sizes.iter().enumerate() {
            let whole = [0.0, 0.0, width as f32, height as f32];
            for slot in 0..slots {
                for roi in (0..6).map(|_| random_box([height, width], &mut rng)).chain([whole, [7.0; 4]]) {
                    edges.push(roi);
                    objects.push((image * slots + slot) as i32);
                    expected.extend(match masks[image].get(slot) {
                        Some(mask) => reference::mask_target(mask, [height, width], roi, size),
                        None => vec![0.0; size * size],
                    });
                }
            }
        }
        let targets = mask_targets(&packed, &boxes(&edges, device), &indices(&objects, device), size);
        assert_eq!(targets.shape(), [edges.len(), size, size]);
        assert_close(&targets, &expected);
    }
}

fn are_zero_without_an_object(device: &Device) {
    let edges = boxes(&[[0.0, 0.0, 9.0, 9.0]; 3], device);
    let one = PackedMasks::new(&[&[noise([9, 9], [0, 0, 9, 9])]], &[[9, 9]], 1, device);
    assert_close(&mask_targets(&one, &edges, &indices(&[-1, 1, i32::MAX], device), 2), &[0.0; 12]);
    assert_eq!(mask_targets(&one, &boxes(&[], device), &indices(&[], device), 28).shape(), [0, 28, 28]);
    for slots in [0, 2] {
        let none = PackedMasks::new(&[&[]], &[[9, 9]], slots, device);
        assert_close(&mask_targets(&none, &edges, &indices(&[-1, 0, 1], device), 2), &[0.0; 12]);
    }
}

fn survive_diverged_boxes(device: &Device) {
    let (packed, edges) =
        (PackedMasks::new(&[&[noise([30, 30], [0, 0, 30, 30])]], &[[45, 45]], 1, device), diverged_boxes());
    let targets = mask_targets(&packed, &boxes(&edges, device), &indices(&vec![0; edges.len()], device), 2);
    assert!(values(&targets).iter().all(|target| (0.0..=1.0).contains(target)));
}

fn name_mistakes(device: &Device) {
    let masks = [noise([9, 9], [0, 0, 9, 9]), noise([9, 9], [0, 0, 4, 4])];
    assert_panics("1 slots for the 2 masks of image 0", || PackedMasks::new(&[&masks], &[[9, 9]], 1, device));
    assert_panics("[9, 9] to [0, 9]", || PackedMasks::new(&[&masks], &[[0, 9]], 2, device));
    let packed = PackedMasks::new(&[&masks], &[[9, 9]], 2, device);
    assert_panics("i32[1]", || mask_targets(&packed, &boxes(&[], device), &indices(&[0], device), 28));
}

pub fn cases() -> Vec<Case> {
    cases![match_the_reference, are_zero_without_an_object, survive_diverged_boxes, name_mistakes]
}
