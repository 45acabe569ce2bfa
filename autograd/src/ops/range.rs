//! Refusing integers that are out of range, without waiting for the device.

use ebbtide_device::{Checks, DType, Error, Layout, Place, Result};

use crate::{Tensor, off_the_tape, recompute::Handle};

fn past(size: usize, kind: &'static str) -> impl FnOnce(i32) -> Option<String> {
    move |greatest| {
        let is_past = usize::try_from(greatest).is_ok_and(|greatest| greatest >= size);
        is_past.then(|| format!("the {kind} {greatest} is past an axis of {size}"))
    }
}

impl Tensor {
    /// These indices, with a check that none lies past an axis of `size`. `kind` is the op's word for one.
    #[track_caller]
    pub(super) fn checked_below(self, size: usize, op: &'static str, kind: &'static str) -> Self {
        self.checked(op, Self::max_all, past(size, kind))
    }

    /// Like `checked_below`, for `i32` or `u8` labels of which one may be ignored.
    #[track_caller]
    pub(super) fn checked_as_labels(self, classes: usize, ignored: Option<i32>, op: &'static str) -> Self {
        let counted = |labels: Self, ignored| labels.clone().masked_fill(labels.eq(ignored), 0);
        let greatest = |labels| ignored.into_iter().fold(labels, counted).max_all().cast(DType::I32);
        self.checked(op, greatest, past(classes, "label"))
    }

    /// Like `checked_below`, where a negative one is an error too.
    #[track_caller]
    pub(super) fn checked_within(self, end: usize, op: &'static str, kind: &'static str) -> Self {
        let fault = move |value| {
            let is_within = usize::try_from(value).is_ok_and(|value| value < end);
            (!is_within).then(|| format!("the {kind} {value} is not from 0 to {}", end - 1))
        };
        self.checked(op, Self::max_all, fault).checked(op, Self::min_all, fault)
    }

    /// This integer divisor, with a check that none of it is 0.
    #[track_caller]
    pub(super) fn checked_as_divisor(self, op: &'static str) -> Self {
        let has_zero = |divisor: Self| divisor.eq(0).max_all().cast(DType::I32);
        self.checked(op, has_zero, |found| (found != 0).then(|| "an integer is divided by 0".into()))
    }

    /// The `i32` result of `op` on bytes, as bytes, with a check that all of it fits.
    #[track_caller]
    pub(super) fn checked_into_bytes(self, op: &'static str) -> Self {
        // Only a difference can be too small, and only the others too large.
        let extreme = if op == "-" { Self::min_all } else { Self::max_all };
        let fault =
            |value| format!("the result {value} does not fit in u8: `cast` the operands to I32 or a float first");
        self.checked(op, extreme, move |value| u8::try_from(value).is_err().then(|| fault(value))).cast(DType::U8)
    }

    /// The same values, which are an error if `fault` finds one in the `i32` that `summary` reduces them to.
    /// Whatever is computed from the result carries the check on.
    #[track_caller]
    pub(super) fn checked(
        self,
        op: &'static str,
        summary: impl FnOnce(Self) -> Self,
        fault: impl FnOnce(i32) -> Option<String> + Send + 'static,
    ) -> Self {
        if self.count() == 0 || self.has_failed() {
            return self;
        }
        let place = Place::here();
        let number = place.clone().enter(|| off_the_tape(|| summary(self.clone().without_repeats())));
        let judge = move |number| match fault(number) {
            Some(fault) => Err(Error::OutOfRange(format!("{op} at {place}: {fault}"))),
            None => Ok(()),
        };
        match number.start_check(judge).inspect(|check| self.device().defer_op_checks(check)) {
            Ok(check) => Self { checks: self.checks.join(&check), ..self },
            Err(error) => Self { value: Handle::new(self.device(), Err(error)).publish(), ..self },
        }
    }

    /// See `Device::start_check`. This tensor is the number.
    #[doc(hidden)]
    pub fn start_check(&self, judge: impl FnOnce(i32) -> Result<()> + Send + 'static) -> Result<Checks> {
        assert!(self.dtype() == DType::I32 && self.count() == 1 && self.fills_buffer(), "{self:?} is no number");
        self.device().start_check(&*self.value.buffer()?, judge)
    }

    /// One position of each axis along which it is broadcast.
    fn without_repeats(self) -> Self {
        let layout = self.layout();
        let shape =
            layout.shape.iter().zip(layout.strides.iter()).map(|(&size, &stride)| if stride == 0 { 1 } else { size });
        self.with_layout(Layout { shape: shape.collect(), ..layout })
    }
}
