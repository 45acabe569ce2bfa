//! A photo's text file. Each line is an object: its class's number, then its corners as fractions of the photo.

use std::ops::RangeInclusive;

use super::Names;
use crate::labels::scalar::{Id, Number};
use crate::labels::tools::figure::Figure;
use crate::labels::tools::shapes::{Class, Shape, class_named};

/// Tools let an outline reach past the photo's edge. Further out, the numbers are pixels.
const FRACTIONS: RangeInclusive<f64> = -1.0..=2.0;

/// A polygon may still have a number too many.
pub(super) fn shapes(text: &str, names: Option<&Names>) -> Vec<Shape> {
    let lines = (1..).zip(text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r')));
    // DOS ends a file with a control character.
    let lines =
        lines.map(|(number, line)| (number, line.split('#').next().unwrap_or_default().trim_end_matches('\x1A')));
    let shape = |(number, line): (usize, &str)| {
        let (class, figure) = read(line, names).unwrap_or_else(|cause| (class_named(""), Figure::Faulty(cause)));
        Shape { title: format!("on line {number}"), class, group: None, figure }
    };
    lines.filter(|(_, line)| !line.trim().is_empty()).map(shape).collect()
}

fn read(line: &str, names: Option<&Names>) -> Result<(Class, Figure), String> {
    let mut numbers = line.split_whitespace().map(Number::read);
    let class = class(numbers.next().unwrap_or(Ok(0.0))?, names)?;
    let mut numbers = numbers.collect::<Result<Vec<_>, _>>()?;
    numbers.shrink_to_fit();
    let figure = match numbers.len() {
        // The fifth is a score, or the id of a track.
        4 | 5 => Figure::Box,
        count @ ..4 => return Err(format!("it has {count} numbers after its class, too few for a polygon")),
        _ if are_keypoints(&numbers) => return Err("it holds a box and keypoints, as in a pose set".into()),
        count => match numbers[..count / 2 * 2].iter().find(|number| !FRACTIONS.contains(number)) {
            Some(number) => return Err(format!("its coordinate {number} is not a fraction of the photo, from 0 to 1")),
            None => Figure::Fractions(numbers),
        },
    };
    Ok((class, figure))
}

fn class(number: f64, names: Option<&Names>) -> Result<Class, String> {
    let index = number as usize;
    if index as f64 != number {
        return Err(format!("it starts with {number}, which is not a class's number"));
    }
    let name = match names {
        Some(names) => {
            names.get(&index).ok_or_else(|| format!("its class {index} is not among the {} names", names.len()))?
        }
        None => "",
    };
    let name = if name.trim().is_empty() { format!("class {index}") } else { name.trim().into() };
    Ok((Id::Number(index as i128), name))
}

/// After a box, each keypoint is x, y and whether it is hidden, covered or seen.
fn are_keypoints(numbers: &[f64]) -> bool {
    let (keypoints, rest) = numbers[4..].as_chunks::<3>();
    let states = || keypoints.iter().map(|[_, _, state]| *state);
    rest.is_empty() && states().all(|state| [0.0, 1.0, 2.0].contains(&state)) && states().any(|state| state == 2.0)
}
