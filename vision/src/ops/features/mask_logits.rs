//! The mask head's last layer, for each RoI's own class alone.

use bytemuck::{Pod, Zeroable};
use ebbtide_autograd::{Call, TapeEntry, Tensor};
use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, HostInput, HostOutput, Kernel, Result};
use rayon::prelude::*;

static SOURCE: CudaSource = CudaSource::new("mask_logits.cu", include_str!("mask_logits.cu"));

/// The blocks that share a RoI, so that a few RoIs fill a card.
const PARTS: usize = 5;
const THREADS: usize = 256;

/// The logits `f32 [R, 2S, 2S]` of a 1×1 convolution `[K, C, 1, 1]` with a bias `[K]`, each RoI's from the filter that
/// its label names. `labels` is `i32 [R]`, and one that names no filter gives zeros.
///
/// A pixel of `map [R, 4C, S, S]` holds the C channels of each of 2 × 2 pixels in turn. C is a multiple of 8.
/// Saves the map, the weight and the labels.
#[track_caller]
pub fn mask_logits(map: Tensor, weight: Tensor, bias: Tensor, labels: &Tensor) -> Tensor {
    let ([rois, depth, side, width], [classes, channels, height, taps]) = (map.dims(), weight.dims());
    let is_map = map.dtype().is_float() && depth == 4 * channels && side == width && (1..1 << 10).contains(&side);
    let is_layer = [height, taps] == [1, 1] && channels.is_multiple_of(8) && bias.shape() == [classes];
    let is_bounded = [rois, classes].iter().all(|&count| count < 1 << 24) && (1..1 << 20).contains(&channels);
    assert!(
        is_map && is_layer && is_bounded && labels.dtype() == DType::I32 && labels.shape() == [rois],
        "mask_logits needs [R, 4C, S, S], [K, C, 1, 1], [K] and i32 [R], got {map:?}, {weight:?}, {bias:?} and {labels:?}"
    );
    let map = map.channels_last();
    let (entry, dtype) = (TapeEntry::new([&map, &weight, &bias]), map.dtype());
    let [weight, bias] = [weight, bias].map(|tensor| tensor.detach().cast(DType::F32).contiguous());
    let labels = labels.clone().contiguous();
    let [rois_, side_, channels_, classes_] = [rois, side, channels, classes].map(|size| size as u32);
    let sizes = Sizes { rois: rois_, side: side_, channels: channels_, classes: classes_, parts: PARTS as u32 };
    let call = Call::new(map.device(), MaskLogits(sizes)).inputs([&map, &weight, &bias, &labels]);
    let logits = call.output([rois, 2 * side, 2 * side], DType::F32).run();
    if !entry.wants_any() {
        return logits;
    }
    let saved = [&map, &weight, &labels].map(Tensor::save);
    entry.record(logits, move |gradient, slots| {
        let (inputs, gated) = (saved.map(|saved| saved.take()), slots.can_gate(0));
        let [for_map, for_weight, for_bias] = Call::new(gradient.device(), MaskLogitsBackward { sizes, gated })
            .inputs(&inputs)
            .input(&gradient.contiguous())
            .output_channels_last([rois, depth, side, side], dtype)
            .output([classes, channels, 1, 1], DType::F32)
            .output([classes], DType::F32)
            .run_array();
        slots.add_gated(0, for_map, gated);
        slots.add(1, for_weight);
        slots.add(2, for_bias);
    })
}

/// The kernels' `Sizes`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sizes {
    rois: u32,
    side: u32,
    channels: u32,
    classes: u32,
    parts: u32,
}

impl Sizes {
    /// The pixels of one mask.
    fn pixels(self) -> usize {
        4 * (self.side as usize).pow(2)
    }

    /// Where a pixel, counted over all RoIs in the map's order, lies among the logits.
    fn place_in_masks(self, pixel: usize) -> usize {
        let (side, own) = (self.side as usize, pixel % self.pixels());
        pixel - own + (own / 4 / side * 2 + own / 2 % 2) * 2 * side + own / 4 % side * 2 + own % 2
    }

    fn class_of(self, label: i32) -> Option<usize> {
        (label.cast_unsigned() < self.classes).then_some(label as usize)
    }

    /// Checks a launch's map and weight, and picks its variant.
    fn variant(map: &Array, weight: &Array, [f32, bf16, f16]: [&'static str; 3]) -> &'static str {
        assert!(map.is_channels_last() && weight.is_contiguous());
        assert!(map.address.is_multiple_of(16) && weight.address.is_multiple_of(16));
        match map.dtype {
            DType::BF16 => bf16,
            DType::F16 => f16,
            _ => f32,
        }
    }

    fn grid(self) -> CudaGrid {
        CudaGrid::new([self.rois as usize, PARTS, 1], THREADS)
    }
}

/// The map, the weight, the bias, the labels → the logits.
struct MaskLogits(Sizes);

impl Kernel for MaskLogits {
    fn name(&self) -> &'static str {
        "mask_logits"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (sizes, map, labels) = (self.0, inputs[0].to_f32(), inputs[3].slice::<i32>());
        let (weight, bias, channels) = (inputs[1].slice::<f32>(), inputs[2].slice::<f32>(), sizes.channels as usize);
        let rois = outputs[0].slice().par_chunks_mut(sizes.pixels()).zip(map.par_chunks(sizes.pixels() * channels));
        rois.zip(labels).for_each(|((logits, map), &label)| {
            let Some(class) = sizes.class_of(label) else { return logits.fill(0.0) };
            for (pixel, values) in map.chunks(channels).enumerate() {
                let products = values.iter().zip(&weight[class * channels..]).map(|(value, weight)| value * weight);
                logits[sizes.place_in_masks(pixel)] = products.sum::<f32>() + bias[class];
            }
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([map, weight, bias, labels], [logits]) = (call.inputs, call.outputs) else { unreachable!() };
        let name = Sizes::variant(map, weight, ["mask_logits_f32", "mask_logits_bf16", "mask_logits_f16"]);
        let [weight, bias, labels, logits] = [weight, bias, labels, logits].map(|array| array.address.into());
        let arguments = [map.into(), weight, bias, labels, logits, CudaArg::Struct(bytemuck::bytes_of(&self.0))];
        // SAFETY: `mask_logits` checked the shapes and made the arrays dense. The kernel checks each label.
        unsafe { call.launch(&SOURCE, name, self.0.grid(), &arguments) }
    }
}

/// The map, the weight, the labels, the logits' gradient → the gradients of the map, the weight and the bias.
struct MaskLogitsBackward {
    sizes: Sizes,
    /// Whether the map's gradient is zero where the map is not positive.
    gated: bool,
}

impl Kernel for MaskLogitsBackward {
    fn name(&self) -> &'static str {
        "mask_logits' gradient"
    }

    fn workspace_bytes(&self) -> usize {
        self.sizes.rois as usize * PARTS * (self.sizes.channels as usize + 1) * size_of::<f32>()
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (sizes, map, labels) = (self.sizes, inputs[0].to_f32(), inputs[2].slice::<i32>());
        let (weight, gradient, channels) =
            (inputs[1].slice::<f32>(), inputs[3].slice::<f32>(), sizes.channels as usize);
        let [for_map, for_weight, for_bias] = outputs else { unreachable!() };
        // Each RoI's gradient of its class's weights, and after them that of the bias.
        let partials: Vec<_> = for_map.with_f32(|for_map| {
            let of_roi = |(roi, for_map): (usize, &mut [f32])| {
                for_map.fill(0.0);
                let (class, mut sums) = (sizes.class_of(labels[roi])?, vec![0.0; channels + 1]);
                for (pixel, for_pixel) in (roi * sizes.pixels()..).zip(for_map.chunks_mut(channels)) {
                    let (from_logit, values) = (gradient[sizes.place_in_masks(pixel)], &map[pixel * channels..]);
                    sums[channels] += from_logit;
                    for (channel, own) in for_pixel.iter_mut().enumerate() {
                        sums[channel] += from_logit * values[channel];
                        if !self.gated || values[channel] > 0.0 {
                            *own = from_logit * weight[class * channels + channel];
                        }
                    }
                }
                Some((class, sums))
            };
            for_map.par_chunks_mut(sizes.pixels() * channels).enumerate().filter_map(of_roi).collect()
        });
        let (for_weight, for_bias) = (for_weight.slice::<f32>(), for_bias.slice::<f32>());
        for_weight.fill(0.0);
        for_bias.fill(0.0);
        for (class, sums) in partials {
            for_weight[class * channels..][..channels].iter_mut().zip(&sums).for_each(|(total, sum)| *total += sum);
            for_bias[class] += sums[channels];
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([map, weight, labels, gradient], [for_map, for_weight, for_bias]) = (call.inputs, call.outputs) else {
            unreachable!()
        };
        let names = ["mask_logits_backward_f32", "mask_logits_backward_bf16", "mask_logits_backward_f16"];
        let (name, sizes) = (Sizes::variant(map, weight, names), CudaArg::Struct(bytemuck::bytes_of(&self.sizes)));
        let [weight, labels, gradient, for_weight, for_bias] =
            [weight, labels, gradient, for_weight, for_bias].map(|array| array.address.into());
        let partials = call.workspace.into();
        let first = [map.into(), weight, labels, gradient, for_map.into(), partials, self.gated.into(), sizes];
        let columns = (self.sizes.channels as usize + 1).div_ceil(32);
        let by_class = CudaGrid::new([self.sizes.classes as usize, columns, 1], 1024);
        // SAFETY: as in forward. The workspace has room for each block's partial sums, which the second kernel reads.
        unsafe {
            call.launch(&SOURCE, name, self.sizes.grid(), &first)?;
            call.launch(&SOURCE, "mask_weight_gradients", by_class, &[partials, labels, for_weight, for_bias, sizes])
        }
    }
}
