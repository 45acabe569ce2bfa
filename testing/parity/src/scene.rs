//! The model and the batch that are compared. Both come from seeds, so a fixture need not hold them.
//! After a change here, write the fixtures again: `scripts/compare_torchvision.py --write-fixture`, also with `--v2`.

use ebbtide_autograd::{Generator, Tensor};
use ebbtide_device::{DType, Device, Result};
use ebbtide_nn::{Init, Module};
use ebbtide_vision::{
    Batch, Depth, GivenSamples, Image, MaskRcnn, MaskRcnnOptions, Variant,
    data::{Mask, Target},
};

use crate::Arrays;

/// COCO's, as torchvision counts them, without the background.
pub const CLASSES: usize = 90;

/// Width and height, in units of the model's size. The first is enlarged, the second shrunk, the third is limited by
/// its longer side, and each is padded.
const IMAGE_SIZES: [[f32; 2]; 3] = [[1.13, 0.83], [1.21, 1.57], [2.31, 0.91]];

/// Boxes in fractions of their image, with labels. Some overlap, touch an edge, or are too small or thin for any
/// anchor. The last image has none.
const OBJECTS: [&[([f32; 4], u32)]; 3] = [
    &[([0.06, 0.11, 0.47, 0.72], 1), ([0.21, 0.17, 0.58, 0.81], 90), ([0.71, 0.63, 0.76, 0.69], 17)],
    &[
        ([0.0, 0.03, 0.97, 1.0], 44),
        ([0.13, 0.52, 0.88, 0.61], 2),
        ([0.55, 0.08, 0.83, 0.33], 44),
        ([0.09, 0.7, 0.31, 0.93], 63),
    ],
    &[],
];

/// The layers that feed the pyramid.
pub const LATERALS: &str = "backbone.fpn.inner_blocks";

/// With initial values, the predictors say almost the same of every box, and no class scores 0.05.
/// With these gains, one image fills its 100 detections and the others stop at that score.
const GAINS: [(&str, f32); 5] = [
    (LATERALS, 8.0),
    ("rpn.head.cls_logits", 4.0),
    ("rpn.head.bbox_pred", 2.0),
    ("roi_heads.box_predictor.cls_score", 2.4),
    ("roi_heads.box_predictor.bbox_pred", 4.0),
];

/// The second variant on ResNet-18 and 32 channels. At full width, its box head takes a CPU too long for a test.
pub fn narrow_v2() -> MaskRcnnOptions {
    MaskRcnnOptions::new(CLASSES).variant(Variant::V2).backbone(Depth::ResNet18).channels(32)
}

/// A model with random weights that detects something, and in which every parameter matters.
pub fn model(options: MaskRcnnOptions, device: &Device) -> Result<MaskRcnn> {
    let mut init = Init::new(device, 1);
    let model = MaskRcnn::new(options, &mut init);
    vary_constants(&model, &mut init)?;
    GAINS.into_iter().try_for_each(|(prefix, gain)| scale_weights(&model, prefix, gain))?;
    // A second convolution in the RPN would shrink its outputs, until proposals tie.
    if let Some((name, weight)) = model.parameters().iter().find(|(name, _)| name == "rpn.head.conv.1.0.weight") {
        let fan_in = 9.0 * weight.tensor().shape()[1] as f32;
        scale_weights(&model, name, (2.0 / fan_in).sqrt() / 0.01)?;
    }
    Ok(model)
}

/// Multiplies the weights whose names start with `prefix`, but for those of norms.
pub fn scale_weights(module: &dyn Module, prefix: &str, gain: f32) -> Result<()> {
    let mut weights = module.parameters();
    weights.retain(|(name, weight)| name.starts_with(prefix) && weight.tensor().shape().len() > 1);
    assert!(!weights.is_empty(), "no weight is named {prefix}");
    weights.iter().try_for_each(|(_, weight)| weight.set(weight.tensor().detach() * gain))
}

/// Draws the biases and the batch norms, whose initial zeros and ones would hide a mix-up among them.
pub fn vary_constants(module: &dyn Module, init: &mut Init) -> Result<()> {
    for (name, param) in module.parameters() {
        let value = param.tensor().detach();
        let &[count] = &value.shape()[..] else { continue };
        let noise = init.uniform([count], 1.0);
        // The variances are small, and the scales with them, so that epsilon shows.
        param.set(match name.rsplit('.').next() {
            Some("running_var") => (noise * 0.3 + 1.0) * 0.01,
            Some("weight") => (noise * 0.3 + 1.0) * 0.1 * value,
            _ => noise * 0.05,
        })?;
    }
    Ok(())
}

/// Three images for a model of this size. The first is `f32` and the others are `u8`.
pub fn batch(size: usize, device: &Device) -> Batch {
    let mut generator = Generator::new(2);
    let draw = |index: usize| {
        let sides @ [width, height] = IMAGE_SIZES[index].map(|side| (side * size as f32) as usize);
        let mut target = Target::default();
        for &(fractions, label) in OBJECTS[index] {
            let bbox = [0, 1, 2, 3].map(|edge| fractions[edge] * sides[edge % 2] as f32);
            target.boxes.push(bbox);
            target.labels.push(label);
            target.masks.push(notched_ellipse(bbox, sides));
        }
        let pixels = Tensor::from_slice(&paint(sides, &target.masks, &mut generator), [height, width, 3], device);
        let pixels = if index == 0 { pixels.cast(DType::F32) / 255.0 } else { pixels };
        (Image::new(format!("image {index}"), pixels.permute([2, 0, 1])), target)
    };
    let (images, targets) = (0..IMAGE_SIZES.len()).map(draw).unzip();
    Batch::new(images, targets)
}

/// The anchors and RoIs that torchvision sampled in [`batch`].
pub fn samples(arrays: &Arrays) -> GivenSamples {
    let anchors = |image| arrays.get(&format!("samples.{image}.anchors"));
    let rois = |image| arrays.get::<f32>(&format!("samples.{image}.rois")).as_chunks().0.to_vec();
    let (anchors, rois) = (0..IMAGE_SIZES.len()).map(|image| (anchors(image), rois(image))).unzip();
    GivenSamples { anchors, rois }
}

/// No flip or transposition leaves it the same.
fn notched_ellipse([x1, y1, x2, y2]: [f32; 4], sides: [usize; 2]) -> Mask {
    let centred = |at: usize, low: f32, high: f32| (2.0 * at as f32 + 1.0 - low - high) / (high - low);
    Mask::from_fn(sides, [0, 0, sides[0], sides[1]], |x, y| {
        let (x, y) = (centred(x, x1, x2), centred(y, y1, y2));
        x * x + y * y <= 1.0 && !(x > 0.3 && y < 0.0)
    })
}

/// RGB bytes: a colour for each tile of the background and for each object, under noise.
fn paint([width, height]: [usize; 2], masks: &[Mask], generator: &mut Generator) -> Vec<u8> {
    const TILES: usize = 5;
    let colours: Vec<_> = (0..TILES * TILES + masks.len()).map(|_| generator.next_u64().to_le_bytes()).collect();
    let pixel = |at: usize| {
        let (x, y) = (at % width, at / width);
        let object = masks.iter().rposition(|mask| mask.get(x, y));
        let colour = colours[object.unwrap_or(masks.len() + y * TILES / height * TILES + x * TILES / width)];
        let noise = generator.next_u64().to_le_bytes();
        [0, 1, 2].map(|channel| colour[channel] / 4 * 3 + noise[channel] / 4)
    };
    (0..width * height).flat_map(pixel).collect()
}
