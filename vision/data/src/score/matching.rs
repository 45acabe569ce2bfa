//! COCO's greedy matching of one photo's detections of one class.

use rayon::prelude::*;

use crate::{Detection, Mask, Truth};

/// The IoU thresholds 0.5, 0.55, ... 0.95.
pub(super) const THRESHOLDS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Right,
    Wrong,
    InCrowd,
}

/// A detection's score, and its verdict at each threshold: for its box, then for its mask.
pub(super) struct Judged {
    pub(super) score: f32,
    pub(super) verdicts: [[Verdict; THRESHOLDS]; 2],
}

struct Region<'a> {
    bbox: [f32; 4],
    mask: &'a Mask,
    mask_area: f64,
    crowd: bool,
}

/// `detections` all have `label`, and come best first.
pub(super) fn judge(detections: &[&Detection], label: u32, truth: &Truth) -> Vec<Judged> {
    let mut regions = Vec::new();
    for (target, crowd) in [(&truth.objects, false), (&truth.crowds, true)] {
        for at in (0..target.labels.len()).filter(|&at| target.labels[at] == label) {
            let mask = &target.masks[at];
            regions.push(Region { bbox: target.boxes[at], mask, mask_area: mask.area() as f64, crowd });
        }
    }
    let ious: Vec<_> = detections.par_iter().map(|detection| ious(detection, &regions)).collect();
    let mut taken = [(); 2].map(|()| [(); THRESHOLDS].map(|()| vec![false; regions.len()]));
    let judge = |(detection, ious): (&&Detection, Vec<[f64; 2]>)| Judged {
        score: detection.score,
        verdicts: [0, 1].map(|kind| {
            std::array::from_fn(|step| {
                // Rounded as numpy's linspace rounds it, for IoUs that sit on a threshold.
                let threshold = step as f64 * ((0.95 - 0.5) / 9.0) + 0.5;
                let taken = &mut taken[kind][step];
                let near = (0..regions.len()).filter(|&at| !taken[at] && ious[at][kind] >= threshold);
                // Any object comes before any crowd, and the last of equals wins.
                let best = near.max_by(|&a, &b| {
                    regions[b].crowd.cmp(&regions[a].crowd).then(ious[a][kind].total_cmp(&ious[b][kind]))
                });
                match best {
                    None => Verdict::Wrong,
                    Some(at) if regions[at].crowd => Verdict::InCrowd,
                    Some(at) => {
                        taken[at] = true;
                        Verdict::Right
                    }
                }
            })
        }),
    };
    detections.iter().zip(ious).map(judge).collect()
}

/// The box's and the mask's IoU with each region. Against a crowd, it is the share of the detection that lies inside.
fn ious(detection: &Detection, regions: &[Region]) -> Vec<[f64; 2]> {
    if regions.is_empty() {
        return Vec::new();
    }
    let (bbox, mask) = (detection.bbox, detection.mask());
    let mask_area = mask.area() as f64;
    let with = |region: &Region| {
        let iou = |shared: f64, own: f64, other: f64| {
            if shared > 0.0 { shared / if region.crowd { own } else { own + other - shared } } else { 0.0 }
        };
        let other = region.bbox;
        let shared = [bbox[0].max(other[0]), bbox[1].max(other[1]), bbox[2].min(other[2]), bbox[3].min(other[3])];
        [iou(area(shared), area(bbox), area(other)), iou(mask.overlap(region.mask) as f64, mask_area, region.mask_area)]
    };
    regions.iter().map(with).collect()
}

fn area(bbox: [f32; 4]) -> f64 {
    let [x1, y1, x2, y2] = bbox.map(f64::from);
    (x2 - x1).max(0.0) * (y2 - y1).max(0.0)
}
