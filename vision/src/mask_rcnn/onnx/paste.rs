//! Masks at the photo's size, as `Detection::mask` pastes them.

use super::{
    super::mask_head::MASK_SIDE,
    schema::Element::{F32, I64},
    value::Value,
};

/// Probabilities `[N, 28, 28]` over boxes `[N, 4]`, in a photo of `size` → `bool [N, H, W]`.
///
/// A bilinear resize is a matrix product on each side, so all masks are pasted at once, with no loop.
pub fn paste<'g>(masks: Value<'g>, boxes: Value<'g>, size: Value<'g>) -> Value<'g> {
    masks.graph.begin_stage("paste");
    let [across, down] = [0, 1].map(|axis| {
        let [low, high] = [axis, axis + 2].map(|edge| boxes.gather(1, [edge]));
        blend_weights(low, high, size.gather(0, 1 - axis))
    });
    down.binary("MatMul", masks.binary("MatMul", across.permute([0, 2, 1]))).binary("Greater", 0.5)
}

/// `[N, length, 28]`: how much each pixel of an axis takes from each cell of a mask between the edges `[N, 1]`.
fn blend_weights<'g>(low: Value<'g>, high: Value<'g>, length: Value<'g>) -> Value<'g> {
    // The mask has a border of zeros, which are cells 0 and 29 and need no weights.
    let padded = (MASK_SIDE + 2) as f32;
    let (centre, half) = ((high + low) * 0.5, (high - low) * (0.5 * padded / MASK_SIDE as f32));
    let [first, last] = [centre - half, centre + half].map(|edge| edge.cast(I64));
    let offsets = (length.count_up() - first).cast(F32);
    let positions = low.constant(padded) / (last - first + 1).cast(F32) * (offsets + 0.5) - 0.5;
    let cells = low.constant(std::array::from_fn::<_, MASK_SIDE, _>(|cell| (cell + 1) as f32));
    (low.constant(1.0) - (positions.unsqueeze(2) - cells).unary("Abs")).relu()
}
