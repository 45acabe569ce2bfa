//! The layers whose shapes follow the classes. Each has rows for every output: the background, and then each class.

use std::collections::HashMap;

use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::Result;

const PREFIXES: [&str; 2] = ["roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits."];

pub(super) fn is_predictor(name: &str) -> bool {
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The outputs for the background and `classes` in a file that predicts `known`, if it has them all.
pub(super) fn outputs_of(classes: &[String], known: &[String]) -> Option<Vec<usize>> {
    let outputs: HashMap<_, _> = known.iter().zip(1..).collect();
    [Some(0)].into_iter().chain(classes.iter().map(|name| outputs.get(name).copied())).collect()
}

/// To the rows of some outputs, among the values of a file's predictor.
pub(super) fn set(param: &Param, values: &[f32], outputs: &[usize]) -> Result<()> {
    let like = param.tensor();
    let length = like.count() / outputs.len();
    let rows = outputs.iter().flat_map(|output| &values[output * length..][..length]);
    param.set(Tensor::from_slice(&Vec::from_iter(rows.copied()), like.shape(), like.device()))
}
