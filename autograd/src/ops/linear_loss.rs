//! An output layer and its cross entropy as one op, which holds the logits of only some rows at a time.

use ebbtide_device::{
    DType, Layout,
    kernels::{
        ClassTargets, CrossEntropy, CrossEntropyToGradient, Map, MapOp, MatMul, WeightedCrossEntropy,
        WeightedCrossEntropyToGradient,
    },
};

use super::{
    CrossEntropyOptions, Reduction, as_caller, map,
    matmul::{multiply, product_on},
};
use crate::{Call, Saved, Slots, TapeEntry, Tensor, recompute::is_in_checkpoint};

const OP: &str = "linear_cross_entropy";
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
        self.linear_cross_entropy_with(weight, labels, CrossEntropyOptions::new())
    }

    /// [`linear_cross_entropy`](Self::linear_cross_entropy) with options. Its labels may be `u8` too, but not
    /// probabilities, which would be as large as the logits.
    ///
    /// [`Reduction::None`] gives a loss for each label, as DPO and GRPO need. It then saves its inputs, and backward makes
    /// the logits again.
    #[track_caller]
    pub fn linear_cross_entropy_with(self, weight: Tensor, labels: Tensor, options: CrossEntropyOptions) -> Self {
        let fits = match (&self.shape()[..], &weight.shape()[..]) {
            ([rows @ .., k], [_, inner]) => k == inner && *rows == labels.shape()[..] && !labels.dtype().is_float(),
            _ => false,
        };
        assert!(
            fits && self.dtype().is_float() && weight.dtype().is_float(),
            "{OP} needs […, K], a weight [C, K] and integer labels […], got {self:?}, {weight:?} and {labels:?}"
        );
        let (shape, classes) = (labels.shape(), weight.shape()[0]);
        let options = options.for_classes(OP, classes);
        let labels = options.signed(labels).checked_below(classes, OP, "label");
        // Class weights past 1 would overflow with `GAIN`, so the largest is divided out here and comes back at the end.
        let (class_weights, largest) = as_caller(|| options.weight.clone().map(within_one)).unzip();
        let is_each = options.reduction == Reduction::None;
        let job = Job { product: product_on(&self), smoothing: options.smoothing, is_each };
        let mut losses = job.record([self, weight, labels.clone()], class_weights);
        if let Some(largest) = largest {
            losses = losses * largest;
        }
        match options.reduction {
            Reduction::None => losses.reshape(shape),
            Reduction::Mean => losses / options.total_weight(labels.reshape([shape.count()])),
            reduction => reduction.apply(losses, shape),
        }
    }
}

/// `values` over their largest magnitude, and that magnitude, which is never 0.
#[track_caller]
fn within_one(values: Tensor) -> (Tensor, Tensor) {
    let largest = match values.count() {
        0 => Tensor::ones([], DType::F32, values.device()),
        _ => values.clone().abs().max_all().maximum(f32::MIN_POSITIVE),
    };
    (values / largest.clone(), largest)
}

#[derive(Clone, Copy)]
struct Job {
    product: MatMul,
    smoothing: f32,
    /// Whether it gives each row's loss, and not their sum.
    is_each: bool,
}

/// What differs from row to row, or from class to class. All of it lies within ±1.
struct Factors {
    of_classes: Option<Tensor>,
    /// They scale the gradients, and not the losses.
    of_rows: Option<Tensor>,
}

impl Job {
    /// The op, of the hidden states, the weight and the labels.
    #[track_caller]
    fn record(self, operands: [Tensor; 3], of_classes: Option<Tensor>) -> Tensor {
        let entry = TapeEntry::new(&operands[..2]);
        let (wanted, dtypes) = ([entry.wants(0), entry.wants(1)], [operands[0].dtype(), operands[1].dtype()]);
        let (operands, factors) = (operands.map(Tensor::detach), Factors { of_classes, of_rows: None });
        // The gradients can be taken now only if all rows will share one factor.
        let runs_again = entry.wants_any() && (self.is_each || is_in_checkpoint());
        if !runs_again {
            let (losses, gradients) = self.run_chunks(operands, &factors, wanted);
            let saved = gradients.map(|gradient| Some(gradient?.save()));
            return entry.record(losses, move |dy, slots| {
                add_scaled(saved.map(|saved| Some(saved?.take())), dy, dtypes, slots);
            });
        }
        let (saved, of_classes) =
            (operands.each_ref().map(Tensor::save), factors.of_classes.as_ref().map(Tensor::save));
        entry.record(self.run_chunks(operands, &factors, [false; 2]).0, move |dy, slots| {
            let (of_rows, dy) = match self.is_each {
                true => {
                    let (of_rows, largest) = within_one(dy);
                    (Some(of_rows), largest)
                }
                false => (None, dy),
            };
            let factors = Factors { of_classes: of_classes.map(Saved::take), of_rows };
            let summed = Self { is_each: false, ..self };
            add_scaled(summed.run_chunks(saved.map(Saved::take), &factors, wanted).1, dy, dtypes, slots);
        })
    }

    /// The losses, and `GAIN` times their wanted gradients by the hidden states and the weight, in `f32`.
    #[track_caller]
    fn run_chunks(
        self,
        [x, weight, labels]: [Tensor; 3],
        factors: &Factors,
        wanted: [bool; 2],
    ) -> (Tensor, [Option<Tensor>; 2]) {
        let (device, dtype, shape, product) = (x.device().clone(), x.dtype(), x.shape(), self.product);
        let (rows, [classes, k]) = (labels.count(), weight.dims());
        let width = classes.next_multiple_of(UNIT);
        let (x, labels) = (x.contiguous().reshape([1, rows, k]), labels.contiguous().reshape([rows]));
        let weight = padded(weight, width, dtype).reshape([1, width, k]);

        let (mut total, mut parts) = (Tensor::zeros([], DType::F32, &device), Vec::new());
        let (mut dx, mut dweight) =
            (as_caller(|| wanted[0].then(|| Tensor::zeros([1, rows, k], DType::F32, &device))), None);
        let height = chunk_height(rows, k, width * dtype.size());
        for start in (0..rows.max(1)).step_by(height) {
            let len = height.min(rows - start);
            let (x, labels) = (x.clone().narrow(1, start, len), labels.clone().narrow(0, start, len));
            let logits = multiply(product, x.clone(), weight.clone().transpose(1, 2));
            let logits = logits.output([1, len, width], dtype).run().reshape([len, width]);
            let of_rows = factors.of_rows.clone().map(|all| all.narrow(0, start, len));
            let factors = Factors { of_classes: factors.of_classes.clone(), of_rows };
            let (losses, dlogits) = self.measure(logits, &labels, classes, factors, wanted != [false; 2]);
            match self.is_each {
                true => parts.push(losses),
                false => total = total + losses.sum_all(),
            }
            let Some(dlogits) = dlogits else { continue };
            let dlogits = dlogits.reshape([1, len, width]);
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
        let losses = if self.is_each { Tensor::cat(parts, 0) } else { total };
        (losses, [dx.map(|dx| dx.reshape(shape)), dweight.map(unpadded)])
    }

    /// A chunk's losses, and if it is wanted, `GAIN` times their gradient in the place of the logits.
    #[track_caller]
    fn measure(
        self,
        logits: Tensor,
        labels: &Tensor,
        classes: usize,
        Factors { of_classes, of_rows }: Factors,
        wants_gradient: bool,
    ) -> (Tensor, Option<Tensor>) {
        let (device, [len, width]) = (labels.device(), logits.dims());
        let is_plain = self.smoothing == 0.0 && of_classes.is_none() && of_rows.is_none();
        let settings = ClassTargets { classes, ignored: -1, smoothing: self.smoothing };
        let call = match (is_plain, wants_gradient) {
            (true, false) => {
                let call = Call::new(device, CrossEntropy { classes }).inputs([&logits, labels]);
                let [losses, _] = call.output([len], DType::F32).output([len, 2], DType::F32).run_array();
                return (losses, None);
            }
            (false, false) => {
                let call = Call::new(device, WeightedCrossEntropy(settings));
                let call = call.inputs([&logits.reshape([len, width, 1]), labels]).inputs(&of_classes);
                return (call.output([len], DType::F32).run(), None);
            }
            (true, true) => {
                Call::new(device, CrossEntropyToGradient { classes, scale: GAIN }).input(labels).update(logits)
            }
            (false, true) => {
                let gains = of_rows.unwrap_or_else(|| Tensor::ones([1], DType::F32, device)) * GAIN;
                let call = Call::new(device, WeightedCrossEntropyToGradient(settings)).inputs([&gains, labels]);
                call.inputs(&of_classes).update(logits.reshape([len, width, 1]))
            }
        };
        let [dlogits, losses] = call.output([len], DType::F32).run_array();
        (losses, Some(dlogits))
    }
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

/// Brings the gradients of [`Job::run_chunks`] to the scale of `dy`, and adds them to their slots in the same pass.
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
