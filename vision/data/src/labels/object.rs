//! One annotation, checked against its photo.

use super::json::numbers;
use super::listing::ListedAnnotation;
use super::outline::Outline;
use crate::mask::Footprint;
use crate::sample::lies_within;

/// A stated box may miss each edge of its mask by this many pixels, or by this share of the side if that is more.
const EDGE_PIXELS: f32 = 2.0;
const EDGE_SHARE: f32 = 0.05;
const LEFT_OUT: &str = "left out";

pub(super) struct Object {
    /// The index of its category while the file is read, and its label from then on.
    pub(super) class: u32,
    pub(super) bbox: [f32; 4],
    pub(super) crowd: bool,
    /// As the file states it, or else `pixels`.
    pub(super) area: f64,
    pub(super) pixels: u32,
    pub(super) outline: Outline,
    /// How messages name it.
    pub(super) title: Box<str>,
}

impl Object {
    /// The object and its window, or nothing if it has no pixels. Tells `note` the cause and the action where it mends
    /// something or leaves it out.
    pub(super) fn read(
        placed @ ListedAnnotation { annotation, category, .. }: &ListedAnnotation,
        outline: Option<Outline>,
        image_size: [usize; 2],
        mut note: impl FnMut(String, &str),
    ) -> Result<Option<(Self, [usize; 4])>, String> {
        let Some(outline) = without_lines(outline, &mut note) else { return Ok(None) };
        let extent = outline.extent();
        if extent.is_some_and(is_fractions) {
            return Err("its polygon lies within 0 to 1; coordinates must be pixels, not fractions of the photo".into());
        }
        let mask = outline.footprint(image_size)?;
        if mask.area == 0 {
            note("its mask covers no pixel of the photo".into(), LEFT_OUT);
            return Ok(None);
        }
        let stated = numbers(&annotation.bbox);
        let bbox = agreeing_box(&stated, extent, mask, image_size).unwrap_or_else(|| {
            if !stated.is_empty() {
                note(format!("its bbox {stated:?} disagrees with its mask"), "the mask's box is used");
            }
            mask.bbox()
        });
        let pixels = mask.area as u32;
        let area = annotation.area.map(|area| area.0).filter(|&area| area > 0.0).unwrap_or(pixels.into());
        let (crowd, title) = (annotation.is_crowd(), placed.title().into());
        Ok(Some((Self { class: *category, bbox, crowd, area, pixels, outline, title }, mask.window)))
    }
}

/// Taken as pixels, such an outline would be a dot in the photo's corner.
fn is_fractions(extent: [f32; 4]) -> bool {
    extent.iter().all(|edge| (0.0..=1.0).contains(edge)) && extent.iter().any(|edge| edge.fract() != 0.0)
}

fn without_lines(outline: Option<Outline>, note: &mut impl FnMut(String, &str)) -> Option<Outline> {
    let Some(mut outline) = outline.filter(|outline| !outline.is_empty()) else {
        note("it has no segmentation".into(), LEFT_OUT);
        return None;
    };
    if let Outline::Polygons(polygons) = &mut outline
        && polygons.extract_if(.., |polygon| polygon.len() < 6).count() > 0
    {
        let action = if polygons.is_empty() { LEFT_OUT } else { "its other polygons are used" };
        note("it has a polygon of fewer than three corners".into(), action);
    }
    (!outline.is_empty()).then_some(outline)
}

/// The stated `x, y, width, height` as corners, if each edge lies near the mask's or the outline's, or between them.
fn agreeing_box(stated: &[f64], extent: Option<[f32; 4]>, mask: Footprint, size: [usize; 2]) -> Option<[f32; 4]> {
    let [x, y, width, height] = <[f64; 4]>::try_from(stated).ok()?.map(|value| value as f32);
    let mut bbox = [x, y, x + width, y + height];
    if !lies_within(bbox, size) {
        bbox = [0, 1, 2, 3].map(|edge| bbox[edge].clamp(0.0, size[edge % 2] as f32));
    }
    let tight = mask.bbox();
    let loose = extent.unwrap_or(tight);
    let agrees = (0..4).all(|edge| {
        let slack = EDGE_PIXELS.max(EDGE_SHARE * mask.window[edge % 2 + 2] as f32);
        (tight[edge].min(loose[edge]) - slack..=tight[edge].max(loose[edge]) + slack).contains(&bbox[edge])
    });
    (agrees && bbox[0] < bbox[2] && bbox[1] < bbox[3]).then_some(bbox)
}
