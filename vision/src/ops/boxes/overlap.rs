//! The kernels that compare boxes with each other: suppression and matching.

use ebbtide_device::{
    CudaCall, CudaGrid, CudaSource,
    DType::{F32, I32},
    HostInput, HostOutput, Kernel, Result,
};
use rayon::prelude::*;

use super::{
    MAX_KEPT, Quad,
    launch::{NULL, list, pointer, quads, within},
};

static SOURCE: CudaSource = CudaSource::new("overlap.cu", include_str!("overlap.cu"));

/// The match of a box that is on no object.
pub const BACKGROUND: i32 = -1;
/// The match of padding, and of a box between the two thresholds.
const IGNORED: i32 = -2;

fn iou(a: Quad, b: Quad) -> f32 {
    let area = |[x1, y1, x2, y2]: Quad| (x2 - x1) * (y2 - y1);
    let (width, height) = (a[2].min(b[2]) - a[0].max(b[0]), a[3].min(b[3]) - a[1].max(b[1]));
    let both = width * height;
    if width > 0.0 && height > 0.0 { both / (area(a) + area(b) - both) } else { 0.0 }
}

/// Boxes `[N, groups, L, 4]` and scores `[N, groups, L]`, best first in each group → the scores, with -inf for each
/// box that overlaps a better survivor of its group by more than `max_iou`. A box that scores -inf is absent.
pub struct Suppress {
    pub max_iou: f32,
}

impl Kernel for Suppress {
    fn name(&self) -> &'static str {
        "non-maximum suppression"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let [_, _, length] = inputs[1].dims();
        let groups = quads(&inputs[0]).par_chunks(length).zip(inputs[1].slice::<f32>().par_chunks(length));
        groups.zip(outputs[0].slice().par_chunks_mut(length)).for_each(|((boxes, scores), kept_scores)| {
            let mut survivors = Vec::new();
            for ((&own, &score), kept_score) in boxes.iter().zip(scores).zip(kept_scores) {
                *kept_score = f32::NEG_INFINITY;
                if score > f32::NEG_INFINITY && !survivors.iter().any(|&better| iou(better, own) > self.max_iou) {
                    survivors.push(own);
                    *kept_score = score;
                }
            }
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let shape @ [images, groups, length] = call.inputs[1].dims();
        assert!(length <= MAX_KEPT, "cannot suppress among {length} boxes");
        let arguments = [
            pointer(&call.inputs[0], F32, &[images, groups, length, 4]),
            pointer(&call.inputs[1], F32, &shape),
            pointer(&call.outputs[0], F32, &shape),
            length.into(),
            self.max_iou.into(),
        ];
        // SAFETY: the arguments match, and each block stays within its own group, whose flags fit in shared memory.
        unsafe { call.launch(&SOURCE, "suppress", CudaGrid::new([images * groups, 1, 1], 1024), &arguments) }
    }
}

/// The objects' boxes `[N, G, 4]` and counts `[N]`, then either boxes `[L, 4]` that all images share or boxes
/// `[N, L, 4]` and their counts `[N]` → matches `[N, L]`: the object that a box overlaps most, or a negative value.
pub struct Match {
    pub positive_from: f32,
    pub negative_under: f32,
    /// Whether a box that ties some object's best IoU is positive, however low that is.
    pub rescue: bool,
    /// `N * G`
    pub object_slots: usize,
}

impl Match {
    /// `best_ious` is empty if nothing is to be rescued.
    fn match_box(&self, own: Quad, objects: &[Quad], best_ious: &[f32]) -> i32 {
        let (mut best, mut best_object, mut rescued) = (0.0, 0, false);
        for (index, &object) in objects.iter().enumerate() {
            let overlap = iou(object, own);
            rescued |= best_ious.get(index) == Some(&overlap);
            if overlap > best {
                (best, best_object) = (overlap, index as i32);
            }
        }
        if rescued || best >= self.positive_from {
            best_object
        } else if best < self.negative_under {
            BACKGROUND
        } else {
            IGNORED
        }
    }
}

impl Kernel for Match {
    fn name(&self) -> &'static str {
        "matching boxes"
    }

    fn workspace_bytes(&self) -> usize {
        if self.rescue { self.object_slots * size_of::<f32>() } else { 0 }
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, slots, _], [_, length]) = (inputs[0].dims(), outputs[0].dims());
        let (objects, object_counts, boxes) = (quads(&inputs[0]), inputs[1].slice::<i32>(), quads(&inputs[2]));
        let counts = inputs.get(3).map(HostInput::slice::<i32>);
        outputs[0].slice().par_chunks_mut(length).enumerate().for_each(|(image, matches)| {
            let objects = &list(objects, image, slots)[..within(object_counts[image], slots)];
            let boxes = counts.map_or(boxes, |counts| &list(boxes, image, length)[..within(counts[image], length)]);
            let best_iou = |&object: &Quad| boxes.iter().map(|&own| iou(object, own)).fold(0.0, f32::max);
            let best_ious = if self.rescue { objects.par_iter().map(best_iou).collect() } else { Vec::new() };
            matches.fill(IGNORED);
            matches.par_iter_mut().zip(boxes).for_each(|(slot, &own)| *slot = self.match_box(own, objects, &best_ious));
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, slots, _], [_, length]) = (call.inputs[0].dims(), call.outputs[0].dims());
        assert_eq!(images * slots, self.object_slots);
        let (boxes, counts) = match call.inputs.get(3) {
            Some(counts) => (pointer(&call.inputs[2], F32, &[images, length, 4]), pointer(counts, I32, &[images])),
            None => (pointer(&call.inputs[2], F32, &[length, 4]), NULL),
        };
        let best_ious = if self.rescue { call.workspace.into() } else { NULL };
        let arguments = [
            boxes,
            counts,
            length.into(),
            pointer(&call.inputs[0], F32, &[images, slots, 4]),
            pointer(&call.inputs[1], I32, &[images]),
            slots.into(),
            best_ious,
            pointer(&call.outputs[0], I32, &[images, length]),
            self.positive_from.into(),
            self.negative_under.into(),
        ];
        let grid = CudaGrid::new([length.div_ceil(256), images, 1], 256);
        // SAFETY: the arguments match, `find_best_ious` taking the first seven. The workspace has a float for each
        // object slot, and the kernels clamp the counts that they read.
        unsafe {
            if self.rescue {
                let count = self.object_slots;
                call.launch(&SOURCE, "clear_best_ious", CudaGrid::covering(count), &[best_ious, count.into()])?;
                call.launch(&SOURCE, "find_best_ious", grid, &arguments[..7])?;
            }
            call.launch(&SOURCE, "match_boxes", grid, &arguments)
        }
    }
}
