use std::{collections::BTreeMap, mem};

use ebbtide_device::{
    DType, DeviceKind, Result,
    kernels::{FindNotFinite, MapOp},
};

use super::node::{Edge, Leaf};
use crate::{
    Call, Param, Tensor,
    ops::{as_caller, map},
};

/// What [`backward`](Tensor::backward) returns: a gradient for each trainable parameter and tracked input that the
/// loss depends on. There is no `zero_grad`: an optimiser's step consumes this.
///
/// A gradient has no gradient of its own, so backward refuses a loss that was computed from one that is not detached.
/// For a penalty, use [`Tensor::grad`].
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    pub(super) by_leaf: BTreeMap<Leaf, Tensor>,
    /// Of some of them. See [`Tensor::witness`].
    pub(super) witnesses: BTreeMap<Leaf, Tensor>,
}

impl Gradients {
    /// A parameter's gradient.
    pub fn get(&self, param: &Param) -> Option<&Tensor> {
        self.by_leaf.get(&param.leaf())
    }

    /// Takes a parameter's gradient out.
    pub fn remove(&mut self, param: &Param) -> Option<Tensor> {
        self.witnesses.remove(&param.leaf());
        self.by_leaf.remove(&param.leaf())
    }

    /// The [witness](Tensor::witness) of a parameter's gradient, if backward made one.
    #[doc(hidden)]
    pub fn witness_of(&self, param: &Param) -> Option<Tensor> {
        self.witnesses.get(&param.leaf()).cloned()
    }

    /// Sets a parameter's gradient, which must have its shape, dtype and device.
    ///
    /// ```
    /// # use ebbtide_autograd::*;
    /// # use ebbtide_device::{DType, Device};
    /// # let weight = Param::new(Tensor::ones([3], DType::F32, &Device::dry()));
    /// let mut gradients = weight.tensor().exp().sum_all().backward()?;
    /// if let Some(gradient) = gradients.remove(&weight) {
    ///     gradients.insert(&weight, gradient.clamp(-1.0, 1.0));
    /// }
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    #[track_caller]
    pub fn insert(&mut self, param: &Param, gradient: Tensor) {
        let value = param.tensor();
        assert!(gradient.is_like(&value), "Gradients::insert: {gradient:?} is no gradient of {value:?}");
        self.witnesses.remove(&param.leaf());
        self.by_leaf.insert(param.leaf(), gradient.rounded().into_gradient());
    }

    /// The gradient of a tensor from [`Tensor::tracked`] or [`Param::tensor`].
    pub fn of(&self, input: &Tensor) -> Option<&Tensor> {
        match input.edge.as_ref()? {
            Edge::Leaf(leaf, _) => self.by_leaf.get(leaf),
            Edge::Output(entry, _) => self.by_leaf.get(entry.retained.as_ref()?),
        }
    }

    /// The number of gradients.
    pub fn len(&self) -> usize {
        self.by_leaf.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.by_leaf.is_empty()
    }

    /// Gives the first error that any gradient carries.
    pub fn check(&self) -> Result<()> {
        self.by_leaf.values().try_for_each(Tensor::check)
    }

    /// Adds the gradients of another pass. [`Tensor::backward_onto`] does the same in less memory.
    #[track_caller]
    pub fn accumulate(&mut self, other: Self) {
        for (leaf, gradient) in other.by_leaf {
            self.witnesses.remove(&leaf);
            let total = match self.by_leaf.remove(&leaf) {
                Some(partial) => partial + gradient,
                None => gradient,
            };
            self.by_leaf.insert(leaf, total.into_gradient());
        }
    }

    /// Multiplies every gradient.
    #[track_caller]
    pub fn scale(&mut self, factor: f32) {
        // Only a larger factor can make a finite gradient overflow.
        self.witnesses.retain(|_, _| factor.abs() <= 1.0);
        let scaled = mem::take(&mut self.by_leaf)
            .into_iter()
            .map(|(leaf, gradient)| (leaf, (gradient * factor).into_gradient()));
        self.by_leaf = as_caller(|| scaled.collect());
    }

    /// The Euclidean norm of all the parameters' gradients together, as an `f32` scalar. `None` if there are none.
    #[track_caller]
    pub fn norm(&self) -> Option<Tensor> {
        let of_params = self.by_leaf.iter().filter(|(leaf, _)| leaf.is_param).map(|(_, gradient)| gradient);
        let squares = as_caller(|| of_params.fold(None, |total, gradient| Some(gradient.add_squares_to(total))))?;
        Some(squares.sqrt().into_gradient())
    }

    /// Whether all gradients, those of tracked inputs too, are finite. It waits for each device.
    #[doc(hidden)]
    #[track_caller]
    pub fn are_finite(&self) -> Result<bool> {
        self.check()?;
        let mut left = Vec::new();
        for (leaf, gradient) in &self.by_leaf {
            let witness = gradient.witness_if_needed(self.witnesses.get(leaf).cloned())?;
            left.push(witness.unwrap_or_else(|| gradient.clone()));
        }
        left.retain(|gradient| gradient.device().kind() != DeviceKind::Dry);
        // An input can lie on another device than the weights.
        while let Some(device) = left.first().map(|gradient| gradient.device().clone()) {
            let mut call = Call::new(&device, FindNotFinite);
            for gradient in left.extract_if(.., |gradient| *gradient.device() == device) {
                call = call.input(&gradient.clone().to_layout(gradient.layout().packed()));
            }
            if call.output([], DType::I32).run().item::<i32>()? != 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Scales the parameters' gradients down so that their [`norm`](Self::norm) is at most `max_norm`, and gives the
    /// norm that they had. It does not wait for the device. A norm past 1.8e19 overflows to infinity, and then every finite
    /// gradient becomes zero.
    #[track_caller]
    pub fn clip_norm(&mut self, max_norm: f32) -> Option<Tensor> {
        assert!(max_norm > 0.0, "clip_norm needs a positive norm, got {max_norm}");
        let norm = self.norm()?;
        let limit = Tensor::full([], f64::from(max_norm), DType::F32, norm.device());
        let factor = (limit / (norm.clone() + 1e-6)).clamp(0.0, 1.0);
        let clip = |(leaf, gradient): (Leaf, Tensor)| {
            let dtype = gradient.dtype();
            (
                leaf,
                if leaf.is_param {
                    map(MapOp::Mul { scale: 1.0 }, [gradient, factor.clone()], dtype).into_gradient()
                } else {
                    gradient
                },
            )
        };
        self.by_leaf = as_caller(|| mem::take(&mut self.by_leaf).into_iter().map(clip).collect());
        // One NaN spreads to all the gradients, and a step may see only some of them.
        let witnesses = mem::take(&mut self.witnesses).into_iter();
        self.witnesses = as_caller(|| witnesses.map(clip).collect());
        Some(norm)
    }
}

impl Tensor {
    /// One `f32` that is finite only if all of this gradient is. It stands in for a gradient that may go to the host, so
    /// that checking all of them needs none back.
    #[track_caller]
    pub(super) fn witness(&self) -> Self {
        let dense = self.clone().to_layout(self.layout().packed());
        Call::new(self.device(), FindNotFinite).input(&dense).output([], DType::F32).run()
    }

    /// What to check in this gradient's place: the witness that was `made`, or else a new one if it may go to the host.
    #[doc(hidden)]
    #[track_caller]
    pub fn witness_if_needed(&self, made: Option<Self>) -> Result<Option<Self>> {
        if made.is_some() || !self.device().is_offloading() {
            return Ok(made);
        }
        let witness = self.witness();
        witness.check().map(|()| Some(witness))
    }
}
