//! Boxes from predicted deltas, and the deltas that should have been predicted.

use bytemuck::{Pod, Zeroable};
use ebbtide_device::{
    CudaArg, CudaCall, CudaGrid, CudaSource,
    DType::{F32, I32},
    HostInput, HostOutput, Kernel, Result,
};
use rayon::prelude::*;

use super::{
    Quad,
    launch::{HEAD_CHANNELS, NULL, RATIOS, address, head_pixels, list, pointer, position, quads, quads_mut},
    overlap::BACKGROUND,
};

static SOURCE: CudaSource = CudaSource::new("coder.cu", include_str!("coder.cu"));

/// ln(1000 / 16)
pub const MAX_LOG_SCALE: f32 = 4.135_166_6;
pub const MIN_PROPOSAL_SIDE: f32 = 1e-3;
pub const MIN_DETECTION_SIDE: f32 = 1e-2;
const ABSENT: (Quad, f32) = ([0.0; 4], f32::NEG_INFINITY);

/// What the deltas of a box's centre, and those of its sides, are multiplied by.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Weights {
    pub shift: f32,
    pub scale: f32,
}

impl Weights {
    pub const ANCHORS: Self = Self { shift: 1.0, scale: 1.0 };
    pub const ROIS: Self = Self { shift: 10.0, scale: 5.0 };

    fn argument(&self) -> CudaArg<'_> {
        CudaArg::Struct(bytemuck::bytes_of(self))
    }

    /// Applies four deltas, and clips to the image's height and width.
    fn decode(self, from: Quad, deltas: &[f32], size: &[f32]) -> Quad {
        // Unlike `min` and `max` these pass NaN on, so that a box with one fails the test of its sides.
        let at_most = |value: f32, limit: f32| if value > limit { limit } else { value };
        let clip = |value: f32, limit: f32| at_most(if value < 0.0 { 0.0 } else { value }, limit);
        let from = centred(from);
        let [[x1, x2], [y1, y2]] = [0, 1].map(|axis| {
            let centre = deltas[axis] / self.shift * from[2 + axis] + from[axis];
            let half = 0.5 * (at_most(deltas[2 + axis] / self.scale, MAX_LOG_SCALE).exp() * from[2 + axis]);
            [centre - half, centre + half].map(|edge| clip(edge, size[1 - axis]))
        });
        [x1, y1, x2, y2]
    }

    fn encode(self, from: Quad, object: Quad) -> Quad {
        let (from, to) = (centred(from), centred(object));
        let shift = |axis: usize| self.shift * (to[axis] - from[axis]) / from[2 + axis];
        let scale = |axis: usize| self.scale * (to[2 + axis] / from[2 + axis]).ln();
        [shift(0), shift(1), scale(0), scale(1)]
    }
}

/// The centre's x and y, the width and the height.
fn centred([x1, y1, x2, y2]: Quad) -> Quad {
    let (width, height) = (x2 - x1, y2 - y1);
    [x1 + 0.5 * width, y1 + 0.5 * height, width, height]
}

/// Fills boxes and scores `[N, groups, L]` from each slot's image, group and entry in `order`. Thin boxes score -inf.
fn decode_each(
    order: &HostInput<'_>,
    outputs: &mut [HostOutput<'_>],
    min_side: f32,
    decode: impl Fn(usize, usize, i32) -> Option<(Quad, f32)> + Sync,
) {
    let [_, groups, length] = order.dims();
    let [boxes, scores] = outputs else { unreachable!("decoding has two outputs") };
    let slots = (quads_mut(boxes), scores.slice::<f32>(), order.slice::<i32>()).into_par_iter();
    slots.enumerate().for_each(|(slot, (own, score, &index))| {
        (*own, *score) = decode(slot / length / groups, slot / length % groups, index).unwrap_or(ABSENT);
        if !(own[2] - own[0] >= min_side && own[3] - own[1] >= min_side) {
            *score = f32::NEG_INFINITY;
        }
    });
}

/// Each level's picks `[N, levels, keep]`, anchors `[A, 4]`, image sizes `[N, 2]` and the RPN head's map of each level
/// → boxes `[N, levels, keep, 4]` and scores `[N, levels, keep]`.
pub struct DecodeAnchors;

impl Kernel for DecodeAnchors {
    fn name(&self) -> &'static str {
        "decoding anchors"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (images, mut anchors, sizes) = (inputs[0].shape[0], quads(&inputs[1]), inputs[2].slice::<f32>());
        let mut own_anchors = |head| anchors.split_off(..head_pixels(head, images) * RATIOS).expect("enough anchors");
        let levels: Vec<_> = inputs[3..].iter().map(|head| (head.to_f32(), own_anchors(head))).collect();
        decode_each(&inputs[0], outputs, MIN_PROPOSAL_SIDE, |image, level, index| {
            let (head, anchors) = &levels[level];
            let anchor = position(index, anchors.len())?;
            let (pixel, ratio) =
                (list(head, (image * anchors.len() + anchor) / RATIOS, HEAD_CHANNELS), anchor % RATIOS);
            let deltas = list(&pixel[RATIOS..], ratio, 4);
            Some((Weights::ANCHORS.decode(anchors[anchor], deltas, list(sizes, image, 2)), pixel[ratio]))
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let heads = &call.inputs[3..];
        let ([images, _, keep], levels) = (call.inputs[0].dims(), heads.len());
        let anchor_count = heads.iter().map(|head| head_pixels(head, images) * RATIOS).sum();
        let mut anchors = address(&call.inputs[1], F32, &[anchor_count, 4]);
        for (level, head) in heads.iter().enumerate() {
            let pixels = head_pixels(head, images);
            let arguments = [
                head.into(),
                anchors.into(),
                pointer(&call.inputs[2], F32, &[images, 2]),
                pointer(&call.inputs[0], I32, &[images, levels, keep]),
                pointer(&call.outputs[0], F32, &[images, levels, keep, 4]),
                pointer(&call.outputs[1], F32, &[images, levels, keep]),
                images.into(),
                pixels.into(),
                level.into(),
                levels.into(),
                keep.into(),
                Weights::ANCHORS.argument(),
                MIN_PROPOSAL_SIDE.into(),
            ];
            // SAFETY: the arguments match, and the kernel checks each pick against its level's anchors.
            unsafe { call.launch(&SOURCE, "decode_anchors", CudaGrid::covering(images * keep), &arguments)? };
            anchors += (pixels * RATIOS * size_of::<Quad>()) as u64;
        }
        Ok(())
    }
}

/// Each class's picks `[N, K - 1, P]`, proposals `[N, P, 4]`, image sizes `[N, 2]`, probabilities `[N, P, K]` and
/// deltas `[N, P, K * 4]` → boxes `[N, K - 1, P, 4]` and scores `[N, K - 1, P]`.
pub struct DecodeClasses;

impl Kernel for DecodeClasses {
    fn name(&self) -> &'static str {
        "decoding detections"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [_, length, classes] = inputs[3].dims();
        let (proposals, sizes) = (quads(&inputs[1]), inputs[2].slice::<f32>());
        let (probabilities, deltas) = (inputs[3].slice::<f32>(), inputs[4].to_f32());
        decode_each(&inputs[0], outputs, MIN_DETECTION_SIDE, |image, group, index| {
            let row = image * length + position(index, length)?;
            let prediction = row * classes + 1 + group;
            let decoded = Weights::ROIS.decode(proposals[row], list(&deltas, prediction, 4), list(sizes, image, 2));
            Some((decoded, probabilities[prediction]))
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, length, classes], deltas) = (call.inputs[3].dims(), &call.inputs[4]);
        assert!(deltas.shape == [images, length, classes * 4] && deltas.is_contiguous(), "wrong deltas: {deltas:?}");
        let arguments = [
            pointer(&call.inputs[1], F32, &[images, length, 4]),
            pointer(&call.inputs[3], F32, &[images, length, classes]),
            deltas.into(),
            pointer(&call.inputs[2], F32, &[images, 2]),
            pointer(&call.inputs[0], I32, &[images, classes - 1, length]),
            pointer(&call.outputs[0], F32, &[images, classes - 1, length, 4]),
            pointer(&call.outputs[1], F32, &[images, classes - 1, length]),
            images.into(),
            length.into(),
            classes.into(),
            Weights::ROIS.argument(),
            MIN_DETECTION_SIDE.into(),
        ];
        // SAFETY: the arguments match, and the kernel checks each pick against the number of proposals.
        unsafe { call.launch(&SOURCE, "decode_classes", CudaGrid::covering(call.outputs[1].count()), &arguments) }
    }
}

/// Indices `[N, S]`, matches `[N, L]`, the boxes that were matched (`[L, 4]` or `[N, L, 4]`), the objects' boxes
/// `[N, G, 4]` and perhaps their classes `[N, G]` → the fields of [`RoiSamples`](super::RoiSamples), in order.
/// Without classes, a positive has the label 1.
pub struct EncodeSamples(pub Weights);

impl Kernel for EncodeSamples {
    fn name(&self) -> &'static str {
        "encoding samples"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, samples], [_, length], [_, slots, _]) = (inputs[0].dims(), inputs[1].dims(), inputs[3].dims());
        let (matches, candidates, objects) = (inputs[1].slice::<i32>(), quads(&inputs[2]), quads(&inputs[3]));
        let image_stride = if inputs[2].shape.len() == 2 { 0 } else { length };
        let classes = inputs.get(4).map(HostInput::slice::<i32>);
        let [boxes, labels, matched, targets, counts] = outputs else { unreachable!("encoding has five outputs") };
        let (boxes, targets) = (quads_mut(boxes), quads_mut(targets));
        let (labels, matched, counts) = (labels.slice::<i32>(), matched.slice::<i32>(), counts.slice::<i32>());
        counts.fill(0);
        for (slot, &index) in inputs[0].slice::<i32>().iter().enumerate() {
            (boxes[slot], labels[slot], matched[slot], targets[slot]) = ([0.0; 4], -1, -1, [0.0; 4]);
            let (image, Some(index)) = (slot / samples, position(index, length)) else { continue };
            boxes[slot] = candidates[image * image_stride + index];
            let found = matches[image * length + index];
            if let Some(object) = position(found, slots) {
                matched[slot] = found;
                labels[slot] = classes.map_or(1, |classes| classes[image * slots + object]);
                targets[slot] = self.0.encode(boxes[slot], objects[image * slots + object]);
                counts[image * 2] += 1;
                counts[image * 2 + 1] += 1;
            } else if found == BACKGROUND {
                labels[slot] = 0;
                counts[image * 2 + 1] += 1;
            }
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let (inputs, outputs) = (call.inputs, call.outputs);
        let ([images, samples], [_, length], [_, slots, _]) = (inputs[0].dims(), inputs[1].dims(), inputs[3].dims());
        let (candidates, image_stride) = match inputs[2].shape.len() {
            2 => (pointer(&inputs[2], F32, &[length, 4]), 0),
            _ => (pointer(&inputs[2], F32, &[images, length, 4]), length),
        };
        let arguments = [
            candidates,
            pointer(&inputs[1], I32, &[images, length]),
            pointer(&inputs[0], I32, &[images, samples]),
            pointer(&inputs[3], F32, &[images, slots, 4]),
            inputs.get(4).map_or(NULL, |classes| pointer(classes, I32, &[images, slots])),
            pointer(&outputs[0], F32, &[images, samples, 4]),
            pointer(&outputs[1], I32, &[images, samples]),
            pointer(&outputs[2], I32, &[images, samples]),
            pointer(&outputs[3], F32, &[images, samples, 4]),
            pointer(&outputs[4], I32, &[images, 2]),
            image_stride.into(),
            length.into(),
            slots.into(),
            samples.into(),
            self.0.argument(),
        ];
        // SAFETY: the arguments match, and the kernel checks each index and each match before it follows them.
        unsafe { call.launch(&SOURCE, "encode_samples", CudaGrid::new([images, 1, 1], 256), &arguments) }
    }
}
