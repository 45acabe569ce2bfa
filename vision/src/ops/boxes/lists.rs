//! The kernels that lay out padded lists of boxes and scores.

use ebbtide_device::{
    CudaCall, CudaGrid, CudaSource,
    DType::{F32, I32},
    HostInput, HostOutput, Kernel, Result,
};
use rayon::prelude::*;

use super::launch::{list, pointer, position, quads, quads_mut, within};

static SOURCE: CudaSource = CudaSource::new("lists.cu", include_str!("lists.cu"));

/// Boxes `[N, groups, L, 4]`, scores `[N, groups, L]` and indices `[N, keep]` into each image's `groups * L`
/// → the fields of [`Detections`](super::Detections), in order. A label is its box's group, counted from 1.
pub struct GatherBest;

impl Kernel for GatherBest {
    fn name(&self) -> &'static str {
        "gathering the best boxes"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, groups, group_length], [_, keep]) = (inputs[1].dims(), inputs[2].dims());
        let (boxes, scores, length) = (quads(&inputs[0]), inputs[1].slice::<f32>(), groups * group_length);
        let [best_boxes, best_scores, labels, counts] = outputs else { unreachable!("gathering has four outputs") };
        let (best_boxes, best_scores) = (quads_mut(best_boxes), best_scores.slice::<f32>());
        let (labels, counts) = (labels.slice::<i32>(), counts.slice::<i32>());
        counts.fill(0);
        for (slot, &index) in inputs[2].slice::<i32>().iter().enumerate() {
            let (image, index) = (slot / keep, position(index, length));
            (best_boxes[slot], best_scores[slot], labels[slot]) = index.map_or(([0.0; 4], 0.0, -1), |index| {
                (boxes[image * length + index], scores[image * length + index], 1 + (index / group_length) as i32)
            });
            counts[image] += i32::from(index.is_some());
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, groups, group_length], [_, keep]) = (call.inputs[1].dims(), call.inputs[2].dims());
        let arguments = [
            pointer(&call.inputs[0], F32, &[images, groups, group_length, 4]),
            pointer(&call.inputs[1], F32, &[images, groups, group_length]),
            pointer(&call.inputs[2], I32, &[images, keep]),
            pointer(&call.outputs[0], F32, &[images, keep, 4]),
            pointer(&call.outputs[1], F32, &[images, keep]),
            pointer(&call.outputs[2], I32, &[images, keep]),
            pointer(&call.outputs[3], I32, &[images]),
            groups.into(),
            group_length.into(),
            keep.into(),
        ];
        // SAFETY: the arguments match, and the kernel checks each index before it follows it.
        unsafe { call.launch(&SOURCE, "gather_best", CudaGrid::new([images, 1, 1], 256), &arguments) }
    }
}

/// Proposals `[N, P, 4]` and their counts, objects `[N, G, 4]` and theirs → both, `[N, P + G, 4]`, and the counts.
pub struct AppendObjects;

impl Kernel for AppendObjects {
    fn name(&self) -> &'static str {
        "appending the true boxes"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [boxes, counts] = outputs else { unreachable!("appending has two outputs") };
        let (length, boxes) = (boxes.shape[1], quads_mut(boxes));
        boxes.fill([0.0; 4]);
        for (image, count) in counts.slice::<i32>().iter_mut().enumerate() {
            let [proposals, objects] = [0, 2].map(|first| {
                let slots = inputs[first].shape[1];
                &list(quads(&inputs[first]), image, slots)[..within(inputs[first + 1].slice()[image], slots)]
            });
            let both = [proposals, objects].concat();
            boxes[image * length..][..both.len()].copy_from_slice(&both);
            *count = both.len() as i32;
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, length, _], [_, slots, _]) = (call.inputs[0].dims(), call.inputs[2].dims());
        let arguments = [
            pointer(&call.inputs[0], F32, &[images, length, 4]),
            pointer(&call.inputs[1], I32, &[images]),
            pointer(&call.inputs[2], F32, &[images, slots, 4]),
            pointer(&call.inputs[3], I32, &[images]),
            pointer(&call.outputs[0], F32, &[images, length + slots, 4]),
            pointer(&call.outputs[1], I32, &[images]),
            length.into(),
            slots.into(),
        ];
        // SAFETY: the arguments match, and the kernel clamps the counts that it reads.
        unsafe { call.launch(&SOURCE, "append_objects", CudaGrid::new([images, 1, 1], 256), &arguments) }
    }
}

/// Probabilities `[N, P, K]` and the proposals' counts `[N]` → scores `[N, K - 1, P]`, without the background.
/// Padding, and what is not above `min_score`, scores -inf.
pub struct ScoresByClass {
    pub min_score: f32,
}

impl Kernel for ScoresByClass {
    fn name(&self) -> &'static str {
        "listing scores by class"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [_, length, classes] = inputs[0].dims();
        let (probabilities, counts) = (inputs[0].slice::<f32>(), inputs[1].slice::<i32>());
        outputs[0].slice().par_chunks_mut(length).enumerate().for_each(|(group, scores)| {
            let (image, class) = (group / (classes - 1), 1 + group % (classes - 1));
            for (proposal, slot) in scores.iter_mut().enumerate() {
                let score = probabilities[(image * length + proposal) * classes + class];
                let present = proposal < within(counts[image], length) && score > self.min_score;
                *slot = if present { score } else { f32::NEG_INFINITY };
            }
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let [images, length, classes] = call.inputs[0].dims();
        let arguments = [
            pointer(&call.inputs[0], F32, &[images, length, classes]),
            pointer(&call.inputs[1], I32, &[images]),
            pointer(&call.outputs[0], F32, &[images, classes - 1, length]),
            images.into(),
            length.into(),
            classes.into(),
            self.min_score.into(),
        ];
        // SAFETY: the arguments match, and threads past the output's end return at once.
        unsafe { call.launch(&SOURCE, "scores_by_class", CudaGrid::covering(call.outputs[0].count()), &arguments) }
    }
}
