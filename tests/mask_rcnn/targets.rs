//! What a user's data can get wrong.

use ebbtide::{
    prelude::*,
    vision::{
        Batch, MaskRcnn,
        data::{Mask, Target},
    },
};
use ebbtide_parity::scene;
use ebbtide_testing::{Case, cases};

use crate::support::{SMALL_SIZE, small_options};

pub fn cases() -> Vec<Case> {
    cases![a_bad_batch_is_refused_before_anything_is_allocated]
}

/// Words of the message, and how to spoil a target so as to get it.
type Fault = (&'static str, fn(&mut Target));

const FAULTS: [Fault; 12] = [
    ("not finite", |target| target.boxes[2][1] = f32::NAN),
    ("not finite", |target| target.boxes[2][2] = f32::INFINITY),
    ("empty or inverted", |target| target.boxes[2][2] = target.boxes[2][0]),
    ("empty or inverted", |target| target.boxes[2].swap(1, 3)),
    ("reaches outside", |target| target.boxes[2][0] = -2.0),
    ("reaches outside", |target| target.boxes[2][2] = target.masks[2].image_size()[0] as f32 + 2.0),
    ("label 0", |target| target.labels[2] = 0),
    ("label 91", |target| target.labels[2] = 91),
    ("mask is for a 5x7 image", |target| target.masks[2] = Mask::from_fn([5, 7], [0, 0, 5, 7], |_, _| true)),
    ("3 boxes", |target| target.boxes.truncate(3)),
    ("3 labels", |target| target.labels.truncate(3)),
    ("3 masks", |target| target.masks.truncate(3)),
];

fn a_bad_batch_is_refused_before_anything_is_allocated(device: &Device) {
    let (model, good) = (MaskRcnn::new(small_options(), &mut Init::new(device, 0)), scene::batch(SMALL_SIZE, device));
    let refusal = |batch: &Batch| {
        let before = device.memory_stats();
        let message = model.losses(batch, &mut Generator::new(0)).unwrap_err().to_string();
        assert_eq!(device.memory_stats(), before, "{message}");
        message
    };
    for (words, spoil) in FAULTS {
        let mut batch = good.clone();
        spoil(&mut batch.targets[1]);
        let message = refusal(&batch);
        assert!(message.contains(good.images[1].name()) && message.contains(words), "no `{words}` in: {message}");
    }
    assert!(refusal(&Batch::new(Vec::new(), Vec::new())).contains("0 images"));
    assert!(refusal(&Batch::new(good.images.clone(), good.targets[..2].into())).contains("3 images and 2 targets"));
    model.losses(&good, &mut Generator::new(0)).unwrap().total().backward().unwrap();
}
