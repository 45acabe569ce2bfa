use ebbtide_device::{
    DType, Layout, Shape,
    kernels::{MAX_UNROUNDED, MatMul, has_low_rank},
};

use super::{SavedRelu, as_caller, second_order};
use crate::{Call, TapeEntry, Tensor};

/// The entry would keep a weight that is this many times smaller than the output anyway, for its recipe.
const SMALL_BESIDE_OUTPUT: usize = 16;
const SMALL_BESIDE_INPUT: usize = 256;

/// The plain product, with the device's present precision.
pub(super) fn product_on(x: &Tensor) -> MatMul {
    MatMul::plain(x.device().tf32())
}

/// Starts a call on `a [B, M, K]` and `b [B, K, N]`. Transposed views are read as they lie.
#[track_caller]
pub(super) fn multiply(kernel: MatMul, a: Tensor, b: Tensor) -> Call {
    let readable = |matrices: Tensor| {
        let transposed = Layout::in_order(matrices.shape(), &[0, 2, 1]);
        if matrices.layout().matches(&transposed) { matrices.to_layout(transposed) } else { matrices.contiguous() }
    };
    let (a, b) = as_caller(|| (readable(a), readable(b)));
    Call::new(a.device(), kernel).take_input(a).take_input(b)
}

/// A gradient as another and a scale, where that spares the pass which would scale it.
fn without_scale(dy: Tensor) -> (Tensor, f32) {
    match dy.value.before_scale() {
        Some((value, scale)) => (Tensor { value, ..dy }, scale),
        None => (dy, 1.0),
    }
}

/// `partial + a · b` for one pair of matrices, off the tape.
fn add_product(kernel: MatMul, partial: Option<Tensor>, [a, b]: [Tensor; 2], is_adapter: bool) -> Tensor {
    let ([_, rows, _], [_, _, width], dtype) = (a.dims(), b.dims(), a.dtype());
    let deferred = |a, b| multiply(kernel, a, b).output([1, rows, width], dtype).defer();
    match partial.map(Tensor::contiguous) {
        None => deferred(a, b),
        // An adapter's term waits for its layer's, which comes next and takes it in.
        Some(partial) if is_adapter || partial.value.is_adapter() => partial + deferred(a, b),
        Some(partial) => multiply(MatMul { accumulate: true, ..kernel }, a, b).update(partial).run(),
    }
}

impl Tensor {
    /// The matrix product of `[…, M, K]` and `[…, K, N]`, whose leading axes broadcast. A factor that is broadcast is
    /// copied for each product, unless it is a single matrix on the right.
    /// Saves each factor if the other's gradient is wanted.
    #[track_caller]
    pub fn matmul(self, other: Tensor) -> Self {
        let (left, right) = (self.shape(), other.shape());
        let sizes = match (&left[..], &right[..]) {
            ([a @ .., m, k], [b @ .., inner, n]) if k == inner && self.dtype() == other.dtype() => {
                Shape::from(a).broadcast(&b.into()).map(|batch| (batch, *m, *k, *n))
            }
            _ => None,
        };
        let Some((batch, m, k, n)) = sizes.filter(|_| self.dtype().is_float()) else {
            panic!("matmul needs […, M, K] and […, K, N] of one float dtype, got {self:?} and {other:?}")
        };
        let with_batch = |matrix: [usize; 2]| Shape::from_iter(batch.iter().copied().chain(matrix));
        let (a, shape) = (self.broadcast_to(with_batch([m, k])), with_batch([m, n]));
        // One matrix on the right meets all the rows at once, so neither it nor its gradient is repeated.
        let (count, m, b) = match right[..right.len() - 2].iter().all(|&size| size == 1) {
            true => (1, batch.count() * m, other),
            false => (batch.count(), m, other.broadcast_to(with_batch([k, n]))),
        };
        let (a, b) = (a.reshape([count, m, k]), b.reshape([count, k, n]));

        let (entry, kernel, dtype) = (TapeEntry::new([&a, &b]), product_on(&a), a.dtype());
        let (for_a, for_b) = (entry.save_for(0, &b), entry.save_for(1, &a));
        let product = multiply(kernel, a.detach(), b.detach()).output([count, m, n], dtype).defer();
        let entry = entry.with_second_order(second_order::matmul(for_a.clone(), for_b.clone()));
        let product = entry.record(product, move |dy, slots| {
            if let Some(a) = for_b {
                slots.add(1, multiply(kernel, a.take().transpose(1, 2), dy.clone()).output([count, k, n], dtype).run());
            }
            if let Some(b) = for_a {
                slots.add(0, multiply(kernel, dy, b.take().transpose(1, 2)).output([count, m, k], dtype).defer());
            }
        });
        product.reshape(shape)
    }

    /// `self […, K] · weightᵀ + bias`, for a weight `[N, K]` and a bias `[N]`, which are cast to this tensor's dtype.
    /// Saves the input if the weight's gradient is wanted, and the weight if the input's is, uncast unless it is small.
    #[track_caller]
    pub fn linear(self, weight: Tensor, bias: Option<Tensor>) -> Self {
        self.linear_fused(weight, bias, false)
    }

    /// [`linear`](Self::linear) and a ReLU in one kernel call. It also saves what [`relu`](Self::relu) does.
    #[track_caller]
    pub fn linear_relu(self, weight: Tensor, bias: Option<Tensor>) -> Self {
        self.linear_fused(weight, bias, true)
    }

    #[track_caller]
    fn linear_fused(self, weight: Tensor, bias: Option<Tensor>, relu: bool) -> Self {
        self.expect_float("linear");
        let mut shape = self.shape();
        let (rows, k, n) = match (&shape[..], &weight.shape()[..]) {
            ([rows @ .., k], &[n, inner]) if *k == inner && bias.as_ref().is_none_or(|bias| bias.shape() == [n]) => {
                (rows.iter().product(), *k, n)
            }
            _ => panic!("linear needs […, K], a weight [N, K] and a bias [N], got {self:?}, {weight:?} and {bias:?}"),
        };
        *shape.last_mut().expect("it has an axis") = n;

        // The entry comes before the reshape, so that its slot is the one that the input's other readers add into.
        let (entry, input_shape) = (TapeEntry::new([Some(&self), Some(&weight), bias.as_ref()]), self.shape());
        let x = self.detach().reshape([1, rows, k]);
        let (plain, dtype) = (product_on(&x), x.dtype());
        // A master weight's gradient is summed in f32 and never rounded.
        let weight_dtype = if weight.dtype() == dtype { dtype } else { DType::F32 };
        // The kernels of an adapter round its weights as they read them.
        let is_low_rank = has_low_rank(k, n) && bias.is_none() && !relu;
        let is_read_as_it_is = is_low_rank && weight.dtype() == DType::F32 && k * n <= MAX_UNROUNDED;
        let read_as = if is_read_as_it_is { DType::F32 } else { dtype };
        let as_matrix = move |weight: Tensor| weight.detach().cast(read_as).reshape([1, n, k]);
        // A cast that is small beside the activations is cheaper to keep than to launch again.
        let is_small = SMALL_BESIDE_OUTPUT * k <= rows || SMALL_BESIDE_INPUT * n <= rows;
        let weight = if is_small { as_caller(|| as_matrix(weight)) } else { weight };
        let (for_x, for_weight) = (entry.save_for(0, &weight), entry.save_for(1, &x));
        let bias = as_caller(|| bias.map(|bias| bias.detach().cast(dtype).contiguous()));
        let weight = as_caller(|| as_matrix(weight));
        let call = multiply(MatMul { bias: bias.is_some(), relu, ..plain }, x, weight.transpose(1, 2));
        let y = call.inputs(&bias).output([1, rows, n], dtype).defer();
        let activated = if relu && entry.wants_any() { Some(SavedRelu::new(&y)) } else { None };

        let entry = entry.with_second_order(second_order::linear(for_x.clone(), for_weight.clone(), activated.clone()));
        let y = entry.record(y, move |mut dy, slots| {
            if let Some(relu) = activated {
                dy = relu.pass_back(dy);
            }
            let (dy, scale) = if is_low_rank && k < n { without_scale(dy) } else { (dy, 1.0) };
            let (dy, scaled) = (dy.contiguous(), MatMul { scale, ..plain });
            slots.add(2, dy.clone());
            if let Some(x) = for_weight {
                let partial = slots.take_for_term(1, weight_dtype).map(|partial| partial.reshape([1, n, k]));
                let weight_dtype = partial.as_ref().map_or(weight_dtype, Tensor::dtype);
                let kernel = MatMul { accumulate: partial.is_some(), ..scaled };
                let call = multiply(kernel, dy.clone().transpose(1, 2), x.take());
                slots.add(
                    1,
                    call.update_or_output(partial, Layout::contiguous([1, n, k].into()), weight_dtype)
                        .run()
                        .reshape([n, k]),
                );
            }
            if let Some(weight) = for_x {
                let partial = slots.take(0).map(|partial| partial.reshape([1, rows, k]));
                let weight = as_matrix(weight.take_factor());
                slots.add(0, add_product(scaled, partial, [dy, weight], is_low_rank && n < k).reshape(input_shape));
            }
        });
        y.reshape(shape)
    }
}
