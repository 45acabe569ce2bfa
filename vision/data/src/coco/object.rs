//! One annotation, checked against its photo.

use super::json::{Annotation, Counts, Number, Segmentation};
use crate::sample::lies_within;
use crate::{Mask, Result};

/// A stated box may miss each edge of its mask by this many pixels, or by this share of the side if that is more.
const EDGE_PIXELS: f32 = 2.0;
const EDGE_SHARE: f32 = 0.05;

pub(super) struct Object {
    /// The index of its category while the file is read, and its label from then on.
    pub(super) class: u32,
    pub(super) bbox: [f32; 4],
    pub(super) crowd: bool,
    pub(super) outline: Outline,
}

/// A mask as the file gives it, which for a large data set is far smaller than its bits.
pub(super) enum Outline {
    Polygons(Vec<Vec<f64>>),
    Runs(Counts),
}

impl Outline {
    pub(super) fn mask(&self, image_size: [usize; 2]) -> Result<Mask> {
        match self {
            Self::Polygons(polygons) => Mask::from_polygons(image_size, polygons),
            Self::Runs(Counts::Plain(counts)) => Mask::from_rle(image_size, counts),
            Self::Runs(Counts::Compressed(text)) => Mask::from_compressed_rle(image_size, text),
        }
    }

    /// The box around the corners, which a sharp one carries well past the last pixel.
    fn extent(&self) -> Option<[f32; 4]> {
        let Self::Polygons(polygons) = self else { return None };
        let corners = polygons.iter().flat_map(|polygon| polygon.as_chunks().0);
        corners
            .map(|&[x, y]| [x, y, x, y].map(|value| value as f32))
            .reduce(|a, b| [a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])])
    }
}

impl Object {
    /// The object and its mask, or nothing if it has no pixels. Tells `note` of what it mends or leaves out.
    pub(super) fn read(
        annotation: Annotation,
        class: u32,
        image_size: [usize; 2],
        mut note: impl FnMut(String),
    ) -> Result<Option<(Self, Mask)>, String> {
        let Some(outline) = read_outline(annotation.segmentation, image_size, &mut note)? else { return Ok(None) };
        let mask = outline.mask(image_size).map_err(|cause| cause.to_string())?;
        if mask.bits().is_empty() {
            note("its mask covers no pixel of the photo; left out".into());
            return Ok(None);
        }
        if outline.extent().is_some_and(is_fractions) {
            return Err("its polygon lies within 0 to 1; coordinates must be pixels, not fractions of the photo".into());
        }
        let stated = numbers(annotation.bbox.unwrap_or_default());
        let bbox = agreeing_box(&stated, &outline, &mask).unwrap_or_else(|| {
            if !stated.is_empty() {
                note(format!("its bbox {stated:?} disagrees with its mask; the mask's box is used"));
            }
            mask.bbox()
        });
        let crowd = annotation.iscrowd.is_some_and(|flag| flag.0);
        Ok(Some((Self { class, bbox, crowd, outline }, mask)))
    }
}

/// Taken as pixels, such an outline would be a dot in the photo's corner.
fn is_fractions(extent: [f32; 4]) -> bool {
    extent.iter().all(|edge| (0.0..=1.0).contains(edge)) && extent.iter().any(|edge| edge.fract() != 0.0)
}

fn numbers(list: Vec<Number>) -> Vec<f64> {
    list.into_iter().map(|number| number.0).collect()
}

fn read_outline(
    segmentation: Option<Segmentation>,
    [width, height]: [usize; 2],
    note: &mut impl FnMut(String),
) -> Result<Option<Outline>, String> {
    let mut polygons = match segmentation {
        Some(Segmentation::Runs { size: [Number(rows), Number(columns)], counts }) => {
            if [columns, rows] != [width as f64, height as f64] {
                return Err(format!("its run lengths are for a {columns}x{rows} photo, not {width}x{height}"));
            }
            return Ok(Some(Outline::Runs(counts)));
        }
        Some(Segmentation::Polygons(polygons)) => polygons,
        Some(Segmentation::Polygon(polygon)) => vec![polygon],
        None => Vec::new(),
    };
    polygons.retain(|polygon| !polygon.is_empty());
    let stated = polygons.len();
    polygons.retain(|polygon| polygon.len() >= 6);
    match (stated, polygons.len()) {
        (0, _) => note("it has no segmentation; left out".into()),
        (_, 0) => note("its polygon has fewer than three corners; left out".into()),
        (_, kept) if kept < stated => note("a polygon of it has fewer than three corners; the rest are used".into()),
        _ => {}
    }
    Ok((!polygons.is_empty()).then(|| Outline::Polygons(polygons.into_iter().map(numbers).collect())))
}

/// The stated `x, y, width, height` as corners, if each edge lies near the mask's or the outline's, or between them.
fn agreeing_box(stated: &[f64], outline: &Outline, mask: &Mask) -> Option<[f32; 4]> {
    let [x, y, width, height] = <[f64; 4]>::try_from(stated).ok()?.map(|value| value as f32);
    let (mut bbox, size) = ([x, y, x + width, y + height], mask.image_size());
    if !lies_within(bbox, size) {
        bbox = [0, 1, 2, 3].map(|edge| bbox[edge].clamp(0.0, size[edge % 2] as f32));
    }
    let tight = mask.bbox();
    let loose = outline.extent().unwrap_or(tight);
    let agrees = (0..4).all(|edge| {
        let slack = EDGE_PIXELS.max(EDGE_SHARE * mask.window()[edge % 2 + 2] as f32);
        (tight[edge].min(loose[edge]) - slack..=tight[edge].max(loose[edge]) + slack).contains(&bbox[edge])
    });
    (agrees && bbox[0] < bbox[2] && bbox[1] < bbox[3]).then_some(bbox)
}
