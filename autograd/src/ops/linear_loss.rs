//! An output layer and its cross entropy as one op, which holds the logits of only some rows at a time.

use ebbtide_device::{
    DType, Layout,
    kernels::{CrossEntropy, CrossEntropyToGradient, Map, MapOp, MatMul},
};

use super::{
    as_caller,
    loss::mean_over_labelled,
    map,
    matmul::{multiply, product_on},
};
use crate::{Call, Slots, TapeEntry, Tensor, recompute::is_in_checkpoint};

/// Matrix products are several times slower on rows that are not aligned, so classes and chunks come in such multiples.
const UNIT: usize = 64;
const MAX_CHUNK_BYTES: usize = 512 << 20;
/// A few large products are faster than many small ones.
const WANTED_CHUNKS: usize = 4;
/// The logits' gradients lie within ±1, and are made before the loss's own gradient is known. This factor keeps the
/// small ones from vanishing in `f16`, and is divided out in `f32`.
const GAIN: f32 = 16384.0;

impl Tensor {
    /// The mean [`cross_entropy`](Self::cross_entropy) of the logits `self […, K] · weightᵀ`, for a weight `[C, K]`
    /// and `i32` labels `[…]`. It makes the logits for a chunk of rows at a time, so use it where `C` is large.
    ///
    /// It takes the wanted gradients while it has each chunk, and saves those, in `f32`. So run it under
    /// [`no_grad`](crate::no_grad) if no backward will follow. In a [`checkpoint`](crate::checkpoint) it saves its
    /// inputs instead, and backward makes the logits again.
    #[track_caller]
    pub fn linear_cross_entropy(self, weight: Tensor, labels: Tensor) -> Self {
        let fits = match (&self.shape()[..], &weight.shape()[..]) {
            ([rows @ .., k], [_, inner]) => k == inner && *rows == labels.shape()[..] && labels.dtype() == DType::I32,
            _ => false,
        };
        assert!(
            fits && self.dtype().is_float() && weight.dtype().is_float(),
            "linear_cross_entropy needs […, K], a weight [C, K] and i32 […], got {self:?}, {weight:?} and {labels:?}"
        );
        let labels = labels.checked_below(weight.shape()[0], "linear_cross_entropy", "label");
        let (entry, product) = (TapeEntry::new([&self, &weight]), product_on(&self));
        let (wanted, dtypes) = ([entry.wants(0), entry.wants(1)], [self.dtype(), weight.dtype()]);
        let operands = [self.detach(), weight.detach(), labels.clone()];

        let total = if entry.wants_any() && is_in_checkpoint() {
            let saved = operands.each_ref().map(Tensor::save);
            entry.record(run_chunks(operands, product, [false; 2]).0, move |dy, slots| {
                let (_, gradients) = run_chunks(saved.map(|saved| saved.take()), product, wanted);
                add_scaled(gradients, dy, dtypes, slots);
            })
        } else {
            let (total, gradients) = run_chunks(operands, product, wanted);
            let saved = gradients.map(|gradient| Some(gradient?.save()));
            entry.record(total, move |dy, slots| add_scaled(saved.map(|saved| Some(saved?.take())), dy, dtypes, slots))
        };
        mean_over_labelled(total, labels)
    }
}

/// The sum of the losses, and `GAIN` times its wanted gradients by the hidden states and the weight, in `f32`.
#[track_caller]
fn run_chunks([x, weight, labels]: [Tensor; 3], product: MatMul, wanted: [bool; 2]) -> (Tensor, [Option<Tensor>; 2]) {
    let (device, dtype, shape) = (x.device().clone(), x.dtype(), x.shape());
    let (rows, [classes, k]) = (labels.count(), weight.dims());
    let width = classes.next_multiple_of(UNIT);
    let (x, labels) = (x.contiguous().reshape([1, rows, k]), labels.contiguous().reshape([rows]));
    let weight = padded(weight, width, dtype).reshape([1, width, k]);

    let mut total = Tensor::zeros([], DType::F32, &device);
    let (mut dx, mut dweight) =
        (as_caller(|| wanted[0].then(|| Tensor::zeros([1, rows, k], DType::F32, &device))), None);
    let height = chunk_height(rows, k, width * dtype.size());
    for start in (0..rows.max(1)).step_by(height) {
        let len = height.min(rows - start);
        let (x, labels) = (x.clone().narrow(1, start, len), labels.clone().narrow(0, start, len));
        let logits = multiply(product, x.clone(), weight.clone().transpose(1, 2)).output([1, len, width], dtype).run();
        let logits = logits.reshape([len, width]);
        if wanted == [false; 2] {
            let call = Call::new(&device, CrossEntropy { classes }).inputs([&logits, &labels]);
            let [losses, _] = call.output([len], DType::F32).output([len, 2], DType::F32).run_array();
            total = total + losses.sum_all();
            continue;
        }
        let call = Call::new(&device, CrossEntropyToGradient { classes, scale: GAIN }).input(&labels);
        let [dlogits, losses] = call.update(logits).output([len], DType::F32).run_array();
        let dlogits = dlogits.reshape([1, len, width]);
        total = total + losses.sum_all();
        if let Some(all) = dx {
            let call = multiply(product, dlogits.clone(), weight.clone());
            dx = Some(call.update_part(all, |all| all.slice(1, start, len, 1)).run());
        }
        if wanted[1] {
            let call = multiply(MatMul { accumulate: dweight.is_some(), ..product }, dlogits.transpose(1, 2), x);
            dweight = Some(call.update_or_output(dweight, Layout::contiguous(weight.shape()), DType::F32).run());
        }
    }
    let unpadded = |dweight: Tensor| dweight.reshape([width, k]).narrow(0, 0, classes);
    (total, [dx.map(|dx| dx.reshape(shape)), dweight.map(unpadded)])
}

/// The rows of a chunk. They depend on the shapes alone, so that a budget does not change the order of any sum.
fn chunk_height(rows: usize, k: usize, row_bytes: usize) -> usize {
    // Each chunk reads and writes the weight's whole gradient, so one much smaller than that is slow and saves little.
    let most = rows.div_ceil(WANTED_CHUNKS).max(2 * k).min(MAX_CHUNK_BYTES / row_bytes.max(1) / UNIT * UNIT);
    let chunks = rows.div_ceil(most.max(UNIT)).max(1);
    rows.div_ceil(chunks).max(1).next_multiple_of(UNIT)
}

/// The weight in `dtype`, with rows of zeros up to `height`.
#[track_caller]
fn padded(weight: Tensor, height: usize, dtype: DType) -> Tensor {
    let [classes, k] = weight.dims();
    if classes == height {
        return weight.cast(dtype).contiguous();
    }
    let copy = Call::new(weight.device(), Map { op: MapOp::Copy, in_place: None }).input(&weight);
    copy.update_part(Tensor::zeros([height, k], dtype, weight.device()), |all| all.slice(0, 0, classes, 1)).run()
}

/// Brings the gradients of [`run_chunks`] to the scale of `dy`, and adds them to their slots in the same pass.
fn add_scaled(gradients: [Option<Tensor>; 2], dy: Tensor, dtypes: [DType; 2], slots: &mut Slots<'_>) {
    let factor = dy / GAIN;
    for (input, (gradient, dtype)) in gradients.into_iter().zip(dtypes).enumerate() {
        let Some(gradient) = gradient else { continue };
        let total = match slots.take(input) {
            Some(partial) => map(MapOp::MulAdd, [gradient, factor.clone(), partial], dtype),
            None => map(MapOp::Mul { scale: 1.0 }, [gradient, factor.clone()], dtype),
        };
        slots.add(input, total);
    }
}
