//! From a photo's bytes to the padded image that the backbone sees, and the way back for boxes.

use super::{
    super::{
        MaskRcnnOptions,
        framing::{IMAGENET_MEAN, IMAGENET_STD, SIZE_MULTIPLE},
    },
    graph::Attribute::Text,
    schema::Element::{F32, F64, I64},
    value::Value,
};

/// Sizes are `i64 [2]`, and read height, width.
pub struct Framing<'g> {
    /// `[1, 3, H, W]`, normalised, resized and padded.
    pub image: Value<'g>,
    pub original: Value<'g>,
    pub padded: Value<'g>,
    /// The resized image's width, height, width and height, as `f32`.
    pub box_limits: Value<'g>,
}

impl<'g> Framing<'g> {
    /// `photo` is `u8 [H, W, 3]`.
    pub fn new(photo: Value<'g>, options: &MaskRcnnOptions) -> Self {
        let graph = photo.graph;
        graph.begin_stage("framing");
        let original = photo.lengths(0..2);
        let (mut image, mut resized) = (photo.cast(F32).unsqueeze(0).permute([0, 3, 1, 2]), original);
        if options.tiling.is_none() {
            resized = resized_size(original, options);
            let inputs = [graph.skipped(), graph.skipped(), Value::concat(0, &[photo.constant([1, 3]), resized])];
            let attributes = [("mode", Text("linear")), ("coordinate_transformation_mode", Text("half_pixel"))];
            image = image.op("Resize", &inputs, &attributes);
        }
        let gain = graph.floats(&[3, 1, 1], &IMAGENET_STD.map(|std| 1.0 / (255.0 * std)));
        let bias = graph.floats(&[3, 1, 1], &[0, 1, 2].map(|channel| -IMAGENET_MEAN[channel] / IMAGENET_STD[channel]));
        let multiple = SIZE_MULTIPLE as i64;
        let padded = (resized + (multiple - 1)) / multiple * multiple;
        let image = (image * gain + bias).binary("Pad", Value::concat(0, &[photo.constant([0; 6]), padded - resized]));
        Self { image, original, padded, box_limits: by_edge(resized) }
    }

    /// Boxes `[N, 4]` of the image, in the photo's own pixels.
    pub fn to_original(&self, boxes: Value<'g>) -> Value<'g> {
        boxes * (by_edge(self.original) / self.box_limits)
    }
}

/// As `Resize::apply`, in `f64` too: in `f32` many sizes would round down to another number.
fn resized_size<'g>(size: Value<'g>, options: &MaskRcnnOptions) -> Value<'g> {
    let (size, resize) = (size.cast(F64), options.resize);
    let [shorter, longest] = [resize.shorter, resize.longest].map(|side| size.constant(side as i64).cast(F64));
    let [height, width] = [0, 1].map(|axis| size.gather(0, axis));
    let scale = (shorter / height.min(width)).min(longest / height.max(width));
    (size * scale).cast(I64).max(1)
}

fn by_edge(size: Value<'_>) -> Value<'_> {
    size.gather(0, [1, 0, 1, 0]).cast(F32)
}
