//! Turns the table into [`MapOp`](super::MapOp), its loops for the CPU and its text for CUDA.

/// An op of the table as text.
#[derive(Clone, Copy, Debug)]
pub struct Formula {
    pub name: &'static str,
    pub operands: &'static [&'static str],
    pub settings: &'static [&'static str],
    pub on_floats: &'static str,
    pub on_integers: Option<&'static str>,
}

/// What a backward op takes beside the gradient. The output is the better one: the next op often saves it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    Input,
    Output,
}

#[inline]
pub(super) fn each<T: Copy>([a, b, c]: [&[T]; 3], results: &mut [T], formula: impl Fn([T; 3]) -> T) {
    results.iter_mut().zip(a).zip(b).zip(c).for_each(|(((result, &a), &b), &c)| *result = formula([a, b, c]));
}

/// Gives each backward op an entry of its own.
macro_rules! table {
    ($(
        $(#[$doc:meta])* $op:ident $({ $($setting:ident),* })? ($($operand:ident),*) = $formula:expr
        $(, exactly $exact:expr)?
        $(=> $backward:ident $({ $($passed:ident),* })? ($dy:ident, $value:ident: $reads:ident) = $slope:expr)?;
    )*) => {
        ops! {$(
            $(#[$doc])* $op [$($operand),*] $({ $($setting),* })? = $formula $(, $exact)?;
            $($backward [$dy, $value] $({ $($passed),* })? = $slope;)?
        )*}

        impl MapOp {
            /// The backward op of a function of one operand.
            #[allow(unused_variables, reason = "an op without a backward op passes no settings on")]
            pub fn backward(self) -> Option<(Self, Reads)> {
                match self {
                    $(Self::$op $({ $($setting),* })? => {
                        None $(.or(Some((Self::$backward $({ $($passed),* })?, Reads::$reads))))?
                    })*
                    _ => None,
                }
            }
        }
    };
}

macro_rules! ops {
    ($($(#[$doc:meta])* $op:ident $operands:tt $({ $($setting:ident),* })? = $formula:expr $(, $exact:expr)?;)*) => {
        /// A function of up to three operands. The first four move or make bits, and have no formula.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum MapOp {
            /// No operand. Exact for every `i32`.
            Fill(f64),
            /// No operand. The `i32` that is `start` plus the element's position.
            Count { start: i32 },
            /// No operand. The `u8` 1 if [`is_drawn`](crate::kernels::is_drawn) at the element's position, or else 0.
            Bernoulli { seed: u64, probability: f32 },
            /// Its operand, bit for bit where the dtypes are equal.
            Copy,
            $($(#[$doc])* $op $({ $($setting: f32),* })?,)*
        }

        impl MapOp {
            /// Every op that has a formula, with each setting at `setting`.
            pub fn all(setting: f32) -> Vec<Self> {
                vec![$(Self::$op $({ $($setting: setting),* })?),*]
            }

            pub fn formula(self) -> Option<&'static Formula> {
                match self {
                    $(Self::$op { .. } => Some(&const { Formula {
                        name: stringify!($op),
                        operands: ops!(@names $operands),
                        settings: &[$($(stringify!($setting)),*)?],
                        on_floats: stringify!($formula),
                        on_integers: ops!(@text $($exact)?),
                    } }),)*
                    _ => None,
                }
            }

            /// The number of operands.
            pub fn arity(self) -> usize {
                self.formula().map_or(usize::from(self == Self::Copy), |formula| formula.operands.len())
            }

            /// Calls `visit` with the settings of its formula.
            pub fn for_each_setting(self, mut visit: impl FnMut(f32)) {
                match self {
                    $(Self::$op $({ $($setting),* })? => { $($(visit($setting);)*)? })*
                    _ => {}
                }
            }

            /// Runs its formula. All three slices are as long as `results`. Inlined, so that the CPU back end optimises it.
            #[inline]
            pub fn apply(self, operands: [&[f32]; 3], results: &mut [f32]) {
                match self {
                    $(Self::$op $({ $($setting),* })? => each(operands, results, |ops!(@bind $operands)| $formula),)*
                    _ => panic!("{self:?} has no formula"),
                }
            }

            /// Like [`apply`](Self::apply), on integers.
            #[inline]
            pub fn apply_exactly(self, operands: [&[i32]; 3], results: &mut [i32]) {
                match self {
                    $($(Self::$op { .. } => each(operands, results, |ops!(@bind $operands)| $exact),)?)*
                    _ => panic!("{self:?} is not exact on integers"),
                }
            }
        }
    };
    (@names [$($operand:ident),*]) => { &[$(stringify!($operand)),*] };
    (@bind [$($operand:ident),*]) => { [$($operand,)* ..] };
    (@text) => { None };
    (@text $formula:expr) => { Some(stringify!($formula)) };
}

pub(super) use {ops, table};
