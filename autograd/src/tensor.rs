use std::fmt;

use ebbtide_device::{Category, Checks, DType, Device, Layout, Result, Shape};

use crate::{
    recompute::{self, Handle, View},
    tape::{Edge, is_grad_enabled},
};

/// An immutable array on a device, with its place on the tape.
///
/// Ops take tensors by value and overwrite a buffer that nobody else holds. `clone` copies no data: it marks a fork.
/// Operators take references too, as in `&a + &b`. A negative axis counts from the end.
/// Elementwise ops wait until their result is needed, and then run as one kernel.
///
/// A mistake of shape or dtype panics at the caller's line. An op that runs out of memory does not: its output keeps
/// its shape and carries the error, later ops pass it on, and it comes out of the next call that returns a `Result`.
/// So does an index past its axis.
///
/// ```
/// # use ebbtide_autograd::*;
/// # use ebbtide_device::{DType, Device};
/// # let device = Device::dry();
/// let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3], &device);
/// let centred = &x - x.clone().mean_keep_axes([-1]);
/// let products = centred.clone().matmul(centred.transpose(0, 1)) / 3.0;
/// assert_eq!(products.dims(), [2, 2]);
/// println!("{products}");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Tensor {
    pub(crate) value: Handle,
    pub(crate) view: View,
    pub(crate) edge: Option<Edge>,
    /// The view's, unless it has excess precision: see `ops/precision.rs`.
    pub(crate) dtype: DType,
    /// Its values mean nothing if one of these fails.
    pub(crate) checks: Checks,
    /// Whether it is a gradient, or is computed from one by ops that would be on the tape.
    pub(crate) is_from_gradient: bool,
}

impl Tensor {
    /// Off the tape.
    pub(crate) fn new(value: Handle, view: View) -> Self {
        Self { value, view, edge: None, dtype: view.dtype, checks: Checks::default(), is_from_gradient: false }
    }

    /// The size of each axis. Images and feature maps read NCHW, however they lie in memory.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.view.layout.shape
    }

    /// The shape as an array, as in `let [n, c, h, w] = x.dims()`. Panics on another number of axes.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        match self.shape()[..].try_into() {
            Ok(dims) => dims,
            Err(_) => panic!("expected a tensor with {N} axes, got {self:?}"),
        }
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape().count()
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where it lives.
    #[inline]
    pub fn device(&self) -> &Device {
        self.value.device()
    }

    /// Gives the error of an op that could not make it, if any. This does not wait for the device, so an index past its
    /// axis shows only at a read, `backward`, `step` or `sync`.
    pub fn check(&self) -> Result<()> {
        self.value.buffer().map(drop).inspect_err(|_| drop(self.device().acknowledge_error()))
    }

    /// Like `check`, and it waits for the checks of the values that it was made from.
    #[doc(hidden)]
    pub fn verify(&self) -> Result<()> {
        self.check()?;
        self.device().verify(&self.checks)
    }

    /// Whether a gradient can flow back from it.
    pub fn is_tracked(&self) -> bool {
        self.edge.is_some()
    }

    /// The same values, cut off from the tape. A gradient must be detached before a loss may use it, as a constant.
    #[inline]
    pub fn detach(self) -> Self {
        Self { edge: None, is_from_gradient: false, ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn layout(&self) -> Layout {
        self.view.layout
    }

    /// Whether it carries an error. Unlike `check`, this leaves the error for `sync` to report.
    #[doc(hidden)]
    pub fn has_failed(&self) -> bool {
        self.value.buffer().is_err()
    }

    /// The same values in a buffer that nobody else holds, so that an update will allocate nothing.
    #[doc(hidden)]
    #[track_caller]
    pub fn exclusive(&self) -> Self {
        drop(self.value.buffer());
        if self.can_overwrite() {
            return self.clone();
        }
        let copy = self.clone().copy_as(self.dtype(), self.layout().packed());
        drop(copy.value.buffer());
        Self { edge: self.edge.clone(), ..copy }
    }

    /// The result of an op that has nothing to do. Like any other result, it is off the tape under `no_grad`.
    #[inline]
    pub(crate) fn unchanged(self) -> Self {
        if is_grad_enabled() { self } else { self.detach() }
    }

    /// Says what its bytes are for, in memory reports.
    #[doc(hidden)]
    pub fn reported_as(self, category: Category) -> Self {
        self.value.buffer().iter().for_each(|buffer| buffer.assign(category));
        self
    }

    /// Another view of the same value, off the tape.
    #[inline]
    pub(crate) fn with_layout(self, layout: Layout) -> Self {
        Self { view: View { layout, ..self.view }, edge: None, ..self }
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.shape() == other.shape() && self.dtype() == other.dtype() && self.device() == other.device()
    }

    pub(crate) fn fills_buffer(&self) -> bool {
        let whole = self.value.bytes() == self.view.bytes() || self.value.error().is_some();
        whole && self.layout().offset == 0 && self.layout().is_dense()
    }

    /// Whether an op that consumes it may reuse its buffer.
    pub(crate) fn can_overwrite(&self) -> bool {
        let is_whole = self.fills_buffer() && !self.has_excess_precision();
        is_whole && self.value.is_only_claim() && !recompute::would_keep(&self.value)
    }

    #[track_caller]
    pub(crate) fn expect_float(&self, op: &str) {
        assert!(self.dtype().is_float(), "{op} needs a float tensor, got {self:?}");
    }

    #[track_caller]
    pub(crate) fn expect_axis(&self, op: &str, axis: usize) -> usize {
        assert!(axis < self.shape().len(), "{op}: {self:?} has no axis {axis}");
        self.shape()[axis]
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {:?}", self.dtype(), self.shape(), self.device())
    }
}
