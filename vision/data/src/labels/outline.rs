//! A mask as a file gives it, which for a large data set is far smaller than its bits.

use std::fmt;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::scalar::{NO_NUMBER, Number};
use crate::mask::{Footprint, Mask, Patch};

pub(super) enum Outline {
    /// None of them is empty, but there may be none.
    Polygons(Vec<Vec<f64>>),
    /// Polygons in fractions of the photo's sides.
    Fractions(Vec<Vec<f64>>),
    Runs(Runs),
    /// With the polygons that belong to the same object.
    Painted(Vec<Patch>, Vec<Vec<f64>>),
}

#[derive(Deserialize)]
pub(super) struct Runs {
    /// Height, then width.
    pub(super) size: [Number; 2],
    pub(super) counts: Counts,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "the counts of run lengths are neither a string nor a list of whole numbers")]
pub(super) enum Counts {
    Compressed(String),
    Plain(Vec<u32>),
    Spelled(Vec<Count>),
}

/// A count written as `5.0` or `"5"`.
#[derive(Deserialize)]
#[serde(try_from = "Number")]
pub(super) struct Count(u32);

impl TryFrom<Number> for Count {
    type Error = &'static str;

    fn try_from(Number(count): Number) -> Result<Self, Self::Error> {
        if f64::from(count as u32) == count { Ok(Self(count as u32)) } else { Err("not a count") }
    }
}

impl Outline {
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Polygons(polygons) if polygons.is_empty())
    }

    pub(super) fn mask(&self, image_size: [usize; 2]) -> Result<Mask, String> {
        let mask = match self {
            Self::Polygons(polygons) => Mask::from_polygons(image_size, polygons),
            Self::Fractions(polygons) => Mask::from_polygons(image_size, &in_pixels(polygons, image_size)),
            Self::Painted(patches, polygons) => Mask::from_patches(image_size, patches, polygons),
            Self::Runs(Runs { size: [Number(rows), Number(columns)], counts }) => {
                let [width, height] = image_size;
                if [*columns, *rows] != [width as f64, height as f64] {
                    return Err(format!("its run lengths are for a {columns}x{rows} photo, not {width}x{height}"));
                }
                match counts {
                    Counts::Compressed(text) => Mask::from_compressed_rle(image_size, text),
                    Counts::Plain(counts) => Mask::from_rle(image_size, counts),
                    Counts::Spelled(counts) => Mask::from_rle(image_size, &Vec::from_iter(counts.iter().map(|n| n.0))),
                }
            }
        };
        mask.map_err(|cause| cause.to_string())
    }

    pub(super) fn footprint(&self, image_size: [usize; 2]) -> Result<Footprint, String> {
        match self {
            Self::Polygons(polygons) => Footprint::of_polygons(image_size, polygons).map_err(|cause| cause.to_string()),
            _ => self.mask(image_size).map(|mask| Footprint { window: mask.window(), area: mask.area() }),
        }
    }

    /// The box around the corners, which a sharp one carries well past the last pixel.
    pub(super) fn extent(&self) -> Option<[f32; 4]> {
        let Self::Polygons(polygons) = self else { return None };
        let corners = polygons.iter().flat_map(|polygon| polygon.as_chunks().0);
        corners
            .map(|&[x, y]| [x, y, x, y].map(|value| value as f32))
            .reduce(|a, b| [a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])])
    }
}

fn in_pixels(polygons: &[Vec<f64>], [width, height]: [usize; 2]) -> Vec<Vec<f64>> {
    let scale = |&[x, y]: &[f64; 2]| [x * width as f64, y * height as f64];
    polygons.iter().map(|polygon| polygon.as_chunks().0.iter().flat_map(scale).collect()).collect()
}

/// An entry of a segmentation's list.
enum Part {
    Coordinate(f64),
    List(Vec<f64>),
}

impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PartVisitor)
    }
}

struct PartVisitor;

impl<'de> Visitor<'de> for PartVisitor {
    type Value = Part;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a polygon as a list of x, y numbers")
    }

    fn visit_u64<E>(self, value: u64) -> Result<Part, E> {
        Ok(Part::Coordinate(value as f64))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Part, E> {
        Ok(Part::Coordinate(value as f64))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Part, E> {
        Ok(Part::Coordinate(value))
    }

    fn visit_unit<E: Error>(self) -> Result<Part, E> {
        Err(E::custom(NO_NUMBER))
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Part, E> {
        Number::parse(value).map(|number| Part::Coordinate(number.0))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Part, A::Error> {
        let numbers = Vec::<Number>::deserialize(SeqAccessDeserializer::new(list))?;
        Ok(Part::List(numbers.iter().map(|number| number.0).collect()))
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OutlineVisitor)
    }
}

struct OutlineVisitor;

impl<'de> Visitor<'de> for OutlineVisitor {
    type Value = Outline;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a segmentation: lists of x, y numbers, or run lengths with counts and a size")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Outline, A::Error> {
        Runs::deserialize(MapAccessDeserializer::new(map)).map(Outline::Runs)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Outline, A::Error> {
        let (mut polygons, mut flat) = (Vec::with_capacity(1), Vec::new());
        while let Some(part) = parts.next_element()? {
            match part {
                Part::Coordinate(value) => flat.push(value),
                Part::List(list) => polygons.extend((!list.is_empty()).then_some(list)),
            }
        }
        if !flat.is_empty() && !polygons.is_empty() {
            return Err(A::Error::custom("a segmentation mixes numbers with lists"));
        }
        // A list of [x, y] pairs is one polygon.
        if polygons.iter().all(|polygon| polygon.len() == 2) {
            flat.extend(polygons.drain(..).flatten());
        }
        polygons.extend((!flat.is_empty()).then_some(flat));
        Ok(Outline::Polygons(polygons))
    }
}
