//! What `ebbtide train` runs by default, on the smallest card that it promises to fit.

use ebbtide::{
    Result,
    plan::{self, Recompute},
    prelude::*,
    vision::{Batch, Image, MaskRcnn, MaskRcnnOptions},
};

use crate::standard_step::{CLASSES, GIB};

/// Two steps of AdamW with the most mask RoIs, and a detection. The photos are as long as they can be, and half of them
/// are upright, so all are padded to 1,344 × 1,344.
fn train_and_detect(device: &Device, dtype: DType, micro_batch: usize) -> Result<()> {
    let mut model = MaskRcnn::new(MaskRcnnOptions::new(CLASSES).dtype(dtype), &mut Init::new(device, 0));
    let (mut generator, mut optimizer) = (Generator::new(1), AdamW::new(4e-4));
    let photo = |index: usize| {
        let shape = if index.is_multiple_of(2) { [3, 800, 1333] } else { [3, 1333, 800] };
        Image::new("", Tensor::zeros(shape, DType::U8, device))
    };
    let batch = Batch::new((0..36).map(photo).collect(), vec![Default::default(); 36]);
    for _ in 0..2 {
        let (_, gradients) = model.gradients(&batch, micro_batch, &mut generator)?;
        optimizer.step(&mut model, gradients)?;
    }
    model.detect(&[photo(0)]).map(drop)
}

#[test]
fn the_largest_photos_train_on_a_card_of_2_gb() {
    // A card's gigabyte is 1,024 MiB.
    let usable = plan::usable(Bytes(2 * GIB));
    // Cards without tensor cores default to f32.
    for dtype in [DType::BF16, DType::F32] {
        let step = |device: &Device| train_and_detect(device, dtype, 1);
        let fits = plan::fits(usable, Recompute::AsNeeded, step).unwrap();
        assert!(fits, "{dtype} needs {} of {usable}", plan::least_budget(step).unwrap());
    }
}
