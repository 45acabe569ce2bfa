//! The losses that `rows.rs` does not cover.

/// What the weighted cross entropies measure. Their logits are `[outer, W, inner]`, with a loss at each of the
/// `outer * inner` *positions*. Their targets are `i32` or `u8` labels, one a position, or else probabilities of any
/// float dtype in the logits' shape.
///
/// The loss is `-Σ weight * ((1 - smoothing) * target + smoothing / classes) * log_softmax(logits)` over the classes.
/// A term whose factor is 0 is left out. A label that is negative or `ignored` gives 0, and any other from `classes` up
/// gives NaN. Nothing is kept between forward and backward, since with few classes that would outweigh the logits.
#[derive(Clone, Copy, Debug)]
pub struct ClassTargets {
    /// The columns from here on are padding. Only an `inner` of 1 has any.
    pub classes: usize,
    pub ignored: i32,
    pub smoothing: f32,
}

/// `logits`, `targets`, and any `f32` weights `[classes]` → the `f32` losses `[positions]`.
#[derive(Clone, Copy, Debug)]
pub struct WeightedCrossEntropy(pub ClassTargets);

/// `f32` gradients of the losses, `[positions]` or `[1]` for all, `targets`, and any weights → updates `logits` to their
/// gradient, with 0 in the padding. A second output, if there is one, gets the losses.
#[derive(Clone, Copy, Debug)]
pub struct WeightedCrossEntropyToGradient(pub ClassTargets);

/// `log_probs [N, T, C]`, `i32` labels `[N, S]`, `i32` numbers of frames `[N]` and of labels `[N]` → the `f32` table
/// `[N, T, 2S + 1]` and the `f32` losses `[N]` of connectionist temporal classification (Graves et al. 2006).
///
/// A text's *states* are its labels with a blank before, between and after them. The table has the log-probability of
/// all paths that are in a state at a frame, and means nothing past a text's own frames and states. Lengths and labels
/// that are out of range count as the nearest that is not.
#[derive(Clone, Copy, Debug)]
pub struct CtcPaths {
    pub blank: usize,
    /// Counts each text's frames and states from their ends.
    pub reversed: bool,
}

/// The inputs of [`CtcPaths`], its table, its reversed table, its losses and their `f32` gradients → adds the gradient
/// of `log_probs` into the `f32` output. A text whose loss has a gradient of 0 adds nothing, even if that loss is infinite.
#[derive(Clone, Copy, Debug)]
pub struct CtcGradient {
    pub blank: usize,
}

super::built_in!(WeightedCrossEntropy, "cross entropy");
super::built_in!(WeightedCrossEntropyToGradient, "cross entropy's gradient");
super::built_in!(CtcPaths, "CTC's paths");
super::built_in!(CtcGradient, "CTC's gradient");
