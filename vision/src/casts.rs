//! Weights in the form that kernels read, made once for all the micro-batches of a step.

use std::{cell::RefCell, collections::HashMap};

use ebbtide_autograd::{Call, Param, Saved, TapeEntry, Tensor, no_grad, off_the_tape};
use ebbtide_device::{
    DType,
    kernels::{Map, MapOp},
};

/// They are saved and not held, so a budget can still drop them. No weight may change while this lives.
#[derive(Default)]
pub(crate) struct Casts(RefCell<HashMap<u64, Cast>>);

struct Cast {
    weight: Saved,
    scale: Tensor,
    shift: Option<Tensor>,
}

impl Casts {
    /// `param` as a channels-last map of `shape` and `dtype`, with each output channel times its scale, and the shift.
    /// The first call for a parameter gets both from `fold`.
    pub fn get(
        &self,
        param: &Param,
        shape: [usize; 4],
        dtype: DType,
        fold: impl FnOnce() -> (Tensor, Option<Tensor>),
    ) -> (Tensor, Option<Tensor>) {
        let (mut casts, master) = (self.0.borrow_mut(), param.tensor());
        let (weight, scale, shift) = match casts.remove(&param.id()) {
            // Taking a save sets the budget's clock back to its time, so the last that is taken must be a new one.
            Some(Cast { weight, scale, shift }) => (off_the_tape(|| weight.take().save().take()), scale, shift),
            None => no_grad(|| {
                let (scale, shift) = fold();
                let scale = scale.reshape([shape[0], 1, 1, 1]).broadcast_to(shape);
                let call = Call::new(master.device(), Map { op: MapOp::Mul { scale: 1.0 }, in_place: None });
                let call = call.inputs([&master.clone().reshape(shape), &scale]).output_channels_last(shape, dtype);
                (call.run(), scale, shift.map(|shift| shift.cast(dtype)))
            }),
        };
        // Outside any checkpoint, which would drop it.
        let saved = off_the_tape(|| weight.save());
        casts.insert(param.id(), Cast { weight: saved, scale: scale.clone(), shift: shift.clone() });

        let param = param.clone();
        let weight = TapeEntry::new([&master]).record(weight, move |gradient, slots| {
            let earlier = slots.take(0).unwrap_or_else(|| param.tensor().zeros_like());
            let own_shape = earlier.shape();
            let call = Call::new(gradient.device(), Map { op: MapOp::MulAdd, in_place: Some(2) });
            slots.add(0, call.inputs([&gradient, &scale]).update(earlier.reshape(shape)).run().reshape(own_shape));
        });
        (weight, shift)
    }
}
