//! Operators on references. Each clones its operand, which copies no data.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Sub};

use crate::Tensor;

macro_rules! binary {
    ($operator:ident::$method:ident: $($left:ty, $right:ty => |$a:ident, $b:ident| $owned:expr;)*) => {$(
        impl $operator<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, $b: $right) -> Tensor {
                let $a = self;
                let (a, b) = $owned;
                $operator::$method(a, b)
            }
        }
    )*};
}

macro_rules! with_tensors {
    ($($operator:ident::$method:ident),*) => {$(
        binary! { $operator::$method:
            &Tensor, &Tensor => |a, b| (a.clone(), b.clone());
            &Tensor, Tensor => |a, b| (a.clone(), b);
            Tensor, &Tensor => |a, b| (a, b.clone());
        }
    )*};
}
with_tensors!(Add::add, Sub::sub, Mul::mul, Div::div, BitAnd::bitand, BitOr::bitor, BitXor::bitxor);

macro_rules! with_numbers {
    ($($operator:ident::$method:ident),*) => {$(
        binary! { $operator::$method:
            &Tensor, f32 => |x, c| (x.clone(), c);
            &Tensor, i32 => |x, c| (x.clone(), c);
            f32, &Tensor => |c, x| (c, x.clone());
            i32, &Tensor => |c, x| (c, x.clone());
        }
    )*};
}
with_numbers!(Add::add, Sub::sub, Mul::mul, Div::div);

impl Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        -self.clone()
    }
}

impl Not for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn not(self) -> Tensor {
        !self.clone()
    }
}
