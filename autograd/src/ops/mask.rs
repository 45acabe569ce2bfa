//! Masks, and choosing between values. A mask is a `u8` tensor in which anything but 0 is true.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use ebbtide_device::{DType, kernels::MapOp};

use super::{
    map,
    operand::{Operand, Value, expect_broadcast, shared_dtype},
    second_order::share_of_maximum,
};
use crate::{TapeEntry, Tensor};

impl Tensor {
    /// A `u8` mask that is 1 where `self == other`, and 0 elsewhere. Masks combine with `&`, `|`, `^` and `!`.
    ///
    /// Every comparison with a NaN is false, but for [`ne`](Self::ne). Integers compare exactly with integers, and as
    /// `f32` with an `f32`.
    ///
    /// ```
    /// # use ebbtide_autograd::Tensor;
    /// fn accuracy(logits: Tensor, labels: Tensor) -> Tensor {
    ///     logits.argmax(1).eq(labels).mean_all()
    /// }
    /// ```
    #[track_caller]
    pub fn eq(self, other: impl Operand) -> Self {
        map(MapOp::Equal, self.comparands("eq", other.value()), DType::U8)
    }

    /// The mask of `self != other`. See [`eq`](Self::eq).
    #[track_caller]
    pub fn ne(self, other: impl Operand) -> Self {
        map(MapOp::NotEqual, self.comparands("ne", other.value()), DType::U8)
    }

    /// The mask of `self < other`. See [`eq`](Self::eq).
    #[track_caller]
    pub fn lt(self, other: impl Operand) -> Self {
        map(MapOp::Less, self.comparands("lt", other.value()), DType::U8)
    }

    /// The mask of `self <= other`. See [`eq`](Self::eq).
    #[track_caller]
    pub fn le(self, other: impl Operand) -> Self {
        map(MapOp::LessOrEqual, self.comparands("le", other.value()), DType::U8)
    }

    /// The mask of `self > other`. See [`eq`](Self::eq).
    #[track_caller]
    pub fn gt(self, other: impl Operand) -> Self {
        let [a, b] = self.comparands("gt", other.value());
        map(MapOp::Less, [b, a], DType::U8)
    }

    /// The mask of `self >= other`. See [`eq`](Self::eq).
    #[track_caller]
    pub fn ge(self, other: impl Operand) -> Self {
        let [a, b] = self.comparands("ge", other.value());
        map(MapOp::LessOrEqual, [b, a], DType::U8)
    }

    /// `then` where this mask is true, and `otherwise` elsewhere. All three broadcast. Two numbers give `f32`, or `i32`
    /// if both are. Saves the mask.
    #[doc(alias = "where")]
    #[track_caller]
    pub fn if_else(self, then: impl Operand, otherwise: impl Operand) -> Self {
        self.choose("if_else", then.value(), otherwise.value())
    }

    /// `value` where `mask` is true, and this tensor elsewhere. Both broadcast to its shape. Saves the mask.
    #[track_caller]
    pub fn masked_fill(self, mask: Tensor, value: impl Operand) -> Self {
        let value = value.value().into_tensor("masked_fill", self.dtype(), self.device());
        for other in [&mask, &value] {
            let fits = self.shape().broadcast(&other.shape()) == Some(self.shape());
            assert!(fits, "masked_fill: {other:?} does not broadcast to {self:?}");
        }
        mask.choose("masked_fill", Value::Tensor(value), Value::Tensor(self))
    }

    /// The greater of each pair, or NaN if either is. Equal values share the gradient. Saves both.
    #[track_caller]
    pub fn maximum(self, other: impl Operand) -> Self {
        self.extreme_of_pairs("maximum", MapOp::Maximum, other.value())
    }

    /// The lesser of each pair, or NaN if either is. Equal values share the gradient. Saves both.
    #[track_caller]
    pub fn minimum(self, other: impl Operand) -> Self {
        self.extreme_of_pairs("minimum", MapOp::Minimum, other.value())
    }

    #[track_caller]
    fn comparands(self, op: &str, other: Value) -> [Self; 2] {
        if let Value::Tensor(other) = &other {
            shared_dtype(op, &self, other);
        }
        let dtype = if self.dtype().is_float() { self.view.dtype } else { other.dtype() };
        let other = other.into_tensor(op, dtype, self.device());
        [self, other]
    }

    #[track_caller]
    fn choose(self, op: &str, then: Value, otherwise: Value) -> Self {
        self.expect_mask(op);
        let dtype = match (&then, &otherwise) {
            (Value::Tensor(tensor), _) | (_, Value::Tensor(tensor)) => tensor.dtype(),
            (Value::Integer(_), Value::Integer(_)) => DType::I32,
            _ => DType::F32,
        };
        let then = then.into_tensor(op, dtype, self.device());
        let otherwise = otherwise.into_tensor(op, dtype, self.device());
        shared_dtype(op, &then, &otherwise);
        expect_broadcast(op, &self, &then);
        expect_broadcast(op, &self, &otherwise);

        let entry = TapeEntry::new([&then, &otherwise]);
        let saved = entry.wants_any().then(|| self.save());
        let chosen = map(MapOp::Where, [then, otherwise, self], dtype);
        let Some(mask) = saved else { return chosen };
        entry.record_differentiable(chosen, move |dy, slots| {
            let (mask, zero) = (mask.take(), Tensor::zeros([], dtype, dy.device()));
            if !slots.wants(1) {
                return slots.add(0, mask.if_else(dy, zero));
            }
            if slots.wants(0) {
                slots.add(0, mask.clone().if_else(dy.clone(), zero.clone()));
            }
            slots.add(1, mask.if_else(zero, dy));
        })
    }

    #[track_caller]
    fn extreme_of_pairs(self, name: &str, op: MapOp, other: Value) -> Self {
        let other = other.into_tensor(name, self.dtype(), self.device());
        let (dtype, entry) = (shared_dtype(name, &self, &other), TapeEntry::new([&self, &other]));
        let saved = entry.wants_any().then(|| [self.save(), other.save()]);
        let extreme = map(op, [self, other], dtype);
        let Some([a, b]) = saved else { return extreme };
        entry.record_differentiable(extreme, move |dy, slots| {
            // A minimum's gradient goes where the other operand is the maximum.
            let [a, b] = if op == MapOp::Maximum { [a.take(), b.take()] } else { [b.take(), a.take()] };
            if slots.wants(1) {
                slots.add(1, share_of_maximum(dy.clone(), b.clone(), a.clone()));
            }
            if slots.wants(0) {
                slots.add(0, share_of_maximum(dy, a, b));
            }
        })
    }

    #[track_caller]
    fn expect_mask(&self, op: &str) {
        assert!(self.dtype() == DType::U8, "{op} needs a u8 mask, got {self:?}");
    }
}

macro_rules! logic {
    ($($operator:ident::$method:ident = $symbol:literal, $op:ident;)*) => {$(
        /// Logic on `u8` masks, in which anything but 0 is true. It gives 1 or 0.
        impl $operator for Tensor {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.expect_mask($symbol);
                let dtype = shared_dtype($symbol, &self, &other);
                map(MapOp::$op, [self, other], dtype)
            }
        }
    )*};
}
logic! {
    BitAnd::bitand = "&", And;
    BitOr::bitor = "|", Or;
    BitXor::bitxor = "^", Xor;
}

/// 1 where a `u8` mask is 0, and 0 elsewhere.
impl Not for Tensor {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.expect_mask("!");
        self.eq(0)
    }
}
