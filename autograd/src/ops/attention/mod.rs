mod cache;
mod options;

pub use cache::KvCache;
use ebbtide_device::{
    DType, Layout,
    kernels::{Attention, AttentionBackward, AttentionBiasGrad, AttentionForward, HEADS_INSIDE},
};
pub use options::AttentionOptions;

use super::{copy::ALIGNMENT, rejoin::are_parts_of_one};
use crate::{Call, Saved, TapeEntry, Tensor};

/// Its number among the entry's inputs.
const BIAS: usize = 3;
/// A card gives each tile of a bias's gradient one block, and wants so many.
const TILE: usize = 64;
const WANTED_TILES: usize = 512;

fn heads_inside(shape: [usize; 4]) -> Layout {
    Layout::in_order(shape.into(), &HEADS_INSIDE)
}

/// The layout of the one projection that the inputs were cut from, if they were. Gradients that lie likewise are the
/// projection's as they are.
fn joined_layout(sizes: &Attention, inputs: [&Tensor; 3]) -> Option<Layout> {
    let joined = heads_inside(sizes.joined_shape());
    (sizes.can_join() && are_parts_of_one(inputs.into_iter().zip(sizes.parts_of(joined)), joined)).then_some(joined)
}

/// A small bias that many samples share, as Swin's windows do, is summed in parts, which backward then adds up.
fn bias_gradient_output(call: Call, bias: &Tensor, sizes: &Attention) -> Call {
    let [samples, heads, rows, columns] = bias.dims();
    let parts = (WANTED_TILES / (heads * rows.div_ceil(TILE) * columns.div_ceil(TILE)).max(1)).min(sizes.batch);
    match samples == 1 && parts > 1 {
        true => call.output([parts, heads, rows, columns], DType::F32),
        false => call.output(bias.shape(), bias.dtype()),
    }
}

impl Tensor {
    /// `softmax(scale · q · kᵀ) · v` for these queries `[B, H, Q, D]`, keys `[B, G, K, D]` and values `[B, G, K, E]`.
    /// `G` divides `H`, and each `H / G` consecutive heads share one head of the keys and values. The
    /// [options](AttentionOptions) add masks, a bias and dropout. A query that sees no key gives zeros.
    ///
    /// The `[Q, K]` scores are never stored, so memory grows linearly with the length. Saves the inputs, those of the
    /// options too, the output, and one or two `f32` for each query.
    ///
    /// It reads views as they lie if their rows of `D` are aligned and without gaps. The result and the gradients lie
    /// as `[B, S, heads, D]`, so nothing here copies:
    ///
    /// ```
    /// # use ebbtide_autograd::{AttentionOptions, Tensor};
    /// # use ebbtide_device::{DType, Device};
    /// let projected = Tensor::zeros([2, 100, 3 * 768], DType::BF16, &Device::dry());
    /// let heads = projected.reshape([2, 100, 3 * 12, 64]).transpose(1, 2);
    /// let [q, k, v] = heads.chunk(1, 3).try_into().unwrap();
    /// let mixed = q.attention(k, v, AttentionOptions::new().causal()).transpose(1, 2).flatten(2);
    /// assert_eq!(mixed.dims(), [2, 100, 768]);
    /// ```
    ///
    /// From Ampere on, `bf16` and `f16` run on tensor cores with any option, if `D` and `E` are multiples of 8 up to 128.
    /// The rest runs in slower kernels, in full `f32`. So do a scale that is not positive, and the gradient of a bias that
    /// has one row or one column.
    ///
    /// cuDNN takes it where `D` is `E`, both lengths are at least 64, and there is no option but `causal`, `scale` and
    /// `key_lengths`, except for heads of 64 on Hopper. Each new shape then compiles a kernel, so pad batches to a few
    /// lengths, and the last bits of the queries' gradient vary from run to run.
    #[track_caller]
    pub fn attention(self, keys: Tensor, values: Tensor, options: AttentionOptions) -> Self {
        let (sizes, extras) = options.describe(&self, &keys, &values);
        let (q, k, v) = (self.with_plain_rows(), keys.with_plain_rows(), values.with_plain_rows());
        let layouts = [sizes.query_shape(), sizes.key_shape(), sizes.value_shape()].map(heads_inside);
        let output_layout = heads_inside(sizes.output_shape());

        let entry = TapeEntry::new([Some(&q), Some(&k), Some(&v), extras.bias.as_ref()]);
        let call = Call::new(q.device(), AttentionForward(sizes)).inputs([&q, &k, &v]).inputs(extras.iter());
        let call = call.output_with_layout(output_layout, sizes.dtype);
        let [y, lse] = call.output(sizes.lse_shape(), DType::F32).run_array();
        if !entry.wants_any() {
            return y;
        }
        let (saved, extras) = ([&q, &k, &v, &y, &lse].map(Self::save), extras.as_ref().map(Self::save));
        let joined = joined_layout(&sizes, [&q, &k, &v]).filter(|_| (0..BIAS).all(|input| entry.wants(input)));
        entry.record(y, move |dy, slots| {
            let (dy, saved, extras) = (dy.to_layout(output_layout), saved.map(Saved::take), extras.map(Saved::take));
            let with_inputs = |call: Call| call.inputs(&saved).input(&dy).inputs(extras.iter());
            if let Some(bias) = extras.bias.as_ref().filter(|_| slots.wants(BIAS)) {
                let call = with_inputs(Call::new(dy.device(), AttentionBiasGrad(sizes)));
                slots.add(BIAS, bias_gradient_output(call, bias, &sizes).run());
            }
            if !(0..BIAS).any(|input| slots.wants(input)) {
                return;
            }
            let call = with_inputs(Call::new(dy.device(), AttentionBackward(sizes)));
            drop((dy, saved, extras));
            let output = |call: Call, layout| call.output_with_layout(layout, sizes.dtype);
            let gradients = match joined {
                Some(joined) => {
                    let whole = output(call, joined).run();
                    sizes.parts_of(joined).map(|part| whole.clone().with_layout(part))
                }
                None => layouts.into_iter().fold(call, output).run_array(),
            };
            for (input, gradient) in gradients.into_iter().enumerate() {
                slots.add(input, gradient);
            }
        })
    }

    /// The same `[B, H, S, D]` values in rows without gaps, which are aligned if rows of that size can be.
    #[track_caller]
    fn with_plain_rows(self) -> Self {
        let layout @ Layout { shape, strides, offset } = self.layout();
        let is_aligned = |elements: usize| (elements * self.dtype().size()).is_multiple_of(ALIGNMENT);
        let rows_are_aligned = is_aligned(offset) && (0..3).all(|axis| shape[axis] == 1 || is_aligned(strides[axis]));
        if strides[3] == 1 && !layout.is_broadcast() && (rows_are_aligned || !is_aligned(shape[3])) {
            return self;
        }
        let layout = heads_inside(self.dims());
        self.to_layout(layout)
    }
}
