//! The part of a large photo that is worth drawing.

use ebbtide::{
    Result,
    vision::data::{Detection, Photo},
};

/// Up to `longest` pixels each way around the first detection, or around the middle, with the detections that reach in.
pub fn excerpt(photo: &Photo, found: &[Detection], longest: usize) -> Result<(Photo, Vec<Detection>)> {
    let (whole, size) = (photo.size(), photo.size().map(|side| side.min(longest)));
    let corner @ [left, top] = [0, 1].map(|axis| {
        let centre =
            found.first().map_or(whole[axis] / 2, |first| first.bbox[axis].midpoint(first.bbox[axis + 2]) as usize);
        centre.saturating_sub(size[axis] / 2).min(whole[axis] - size[axis])
    });
    let rows = photo.rgb().chunks_exact(whole[0] * 3).skip(top).take(size[1]);
    let rgb = Vec::from_iter(rows.map(|row| &row[left * 3..][..size[0] * 3])).concat();
    let moved = |detection: &Detection| {
        let bbox = [0, 1, 2, 3].map(|edge| detection.bbox[edge] - corner[edge % 2] as f32);
        let reaches_in = (0..2).all(|axis| bbox[axis] < size[axis] as f32 && bbox[axis + 2] > 0.0);
        reaches_in
            .then(|| Detection::new(bbox, detection.label, detection.score, detection.probabilities().into(), size))
    };
    Ok((Photo::new(photo.name(), size[0], size[1], rgb)?, found.iter().filter_map(moved).collect()))
}
