//! Values as text, for people.

use std::fmt;

use ebbtide_device::{DeviceKind, Result};

use crate::{Tensor, recompute::unrecorded};

const OPENING: &str = "tensor(";
const MAX_SHOWN_WHOLE: usize = 1000;
/// The positions shown at each end of a shortened axis.
const EDGE: usize = 3;
const LINE_WIDTH: usize = 80;
const DECIMALS: usize = 4;

/// The values in nested rows, and then the dtype, shape and device, which are all that `Debug` shows.
///
/// ```text
/// tensor([[ 0.5000, -1.0000],
///         [ 2.2500,  3.0000]], f32[2, 2] on cpu)
/// ```
///
/// Past 1,000 elements it shows three positions at each end of each axis, and reads only those from the device. It
/// waits for the device. A precision, as in `{x:.2}`, sets the decimals. A failed tensor shows its error, which it
/// still carries afterwards.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = self
            .values_as_text(f.precision())
            .unwrap_or_else(|error| format!("<failed: {}>", error.to_string().lines().next().unwrap_or_default()));
        write!(f, "{OPENING}{values}, {self:?}{})", if self.is_tracked() { ", tracked" } else { "" })
    }
}

impl Tensor {
    fn values_as_text(&self, decimals: Option<usize>) -> Result<String> {
        self.value.buffer()?;
        if self.count() == 0 {
            return Ok("[]".into());
        }
        if self.device().kind() == DeviceKind::Dry {
            return Ok("<no values>".into());
        }
        // A checkpoint around the caller has no use for these copies.
        unrecorded(|| {
            let whole = self.clone().detach();
            let shown = if self.count() > MAX_SHOWN_WHOLE { whole.edges_from(0) } else { whole };
            let cells = if self.dtype().is_float() {
                float_cells(&shown.download()?, decimals)
            } else {
                shown.download::<i32>()?.iter().map(i32::to_string).collect()
            };
            let width = cells.iter().map(String::len).max().unwrap_or(0);
            let cells: Vec<_> = cells.iter().map(|cell| format!("{cell:>width$}")).collect();
            Ok(nest(&cells, &shown.shape(), &self.shape(), OPENING.len()))
        })
    }

    /// Both ends of each axis from `axis` on. It narrows all of them before it joins any, so every copy is small.
    fn edges_from(self, axis: usize) -> Self {
        match self.shape().get(axis) {
            None => self,
            Some(&size) if size <= 2 * EDGE => self.edges_from(axis + 1),
            Some(&size) => Self::cat(
                [0, size - EDGE].map(|start| self.clone().narrow(axis, start, EDGE).edges_from(axis + 1)),
                axis,
            ),
        }
    }
}

/// One notation for all: whole numbers, fixed decimals, or exponents where fixed decimals would hide a value.
fn float_cells(values: &[f32], decimals: Option<usize>) -> Vec<String> {
    let sizes = || values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let (least, most) = (sizes().fold(f32::INFINITY, f32::min), sizes().fold(0.0, f32::max));
    let are_whole = decimals.is_none() && sizes().all(|size| size.fract() == 0.0);
    let decimals = decimals.unwrap_or(DECIMALS);
    let cell = |value: &f32| match value {
        _ if !value.is_finite() => value.to_string(),
        _ if most >= 1e8 || least < 1e-4 => format!("{value:.decimals$e}"),
        _ if are_whole => format!("{value:.0}."),
        _ => format!("{value:.decimals$}"),
    };
    values.iter().map(cell).collect()
}

/// Brackets around `cells`, which have the shape `shown`, starting at `column`. Dots mark what `whole` has more.
fn nest(cells: &[String], shown: &[usize], whole: &[usize], column: usize) -> String {
    let Some(&count) = shown.first() else { return cells[0].clone() };
    let inner = |cells| nest(cells, &shown[1..], &whole[1..], column + 1);
    let mut items: Vec<_> = cells.chunks(cells.len() / count).map(inner).collect();
    if count < whole[0] {
        items.insert(EDGE, "...".into());
    }
    let on_a_line = if shown.len() == 1 { ((LINE_WIDTH - column) / (cells[0].len() + 2)).max(1) } else { 1 };
    let lines: Vec<_> = items.chunks(on_a_line).map(|line| line.join(", ")).collect();
    let next_line = format!(",{}{}", "\n".repeat((shown.len() - 1).max(1)), " ".repeat(column + 1));
    format!("[{}]", lines.join(&next_line))
}
