//! Numbers as the commands report them.

use ebbtide::Bytes;

use crate::output::say;

pub fn rounded(value: f64, decimals: i32) -> f64 {
    let scale = 10_f64.powi(decimals);
    (value * scale).round() / scale
}

pub fn gib(bytes: Bytes) -> f64 {
    rounded(bytes.gib(), 3)
}

/// Of sorted values, of which there is at least one.
pub fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

pub fn print_json(report: &impl serde::Serialize) {
    say!("{}", serde_json::to_string(report).expect("a report is plain data"));
}
