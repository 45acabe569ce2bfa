//! Tensors, and a tape that frees each saved value as soon as it can.
//!
//! - `recompute`: the bytes behind tensors, and how they are dropped and made again. It knows nothing of gradients.
//! - `tensor` and `tape`: which gradients lead where. Edges own no data.
//! - `call`: the one way to run a kernel on tensors.
//! - `ops`: the built-in ops, written with the same [`Call`], [`TapeEntry`] and [`Saved`] that users have.

mod call;
mod deferred_drop;
mod flag;
mod generator;
mod grad_check;
mod in_place;
mod ops;
mod param;
mod planned_update;
mod recompute;
mod tape;
mod tensor;

pub use call::Call;
pub use generator::Generator;
pub use grad_check::grad_check;
#[doc(hidden)]
pub use ops::RecurrentPass;
pub use ops::{AttentionOptions, ConvOptions, KvCache, Operand, Order, Pair, PoolOptions, Sides};
pub use ops::{BceOptions, CrossEntropyOptions, CtcOptions, KlDivOptions, Reduction};
#[doc(hidden)]
pub use ops::{ConvEpilogue, embed, fold_norm, running_moments};
pub use ops::{GridPadding, GridSampleOptions};
pub use param::Param;
#[doc(hidden)]
pub use param::{ParamLock, WeakParam};
#[doc(hidden)]
pub use planned_update::PlannedUpdate;
#[doc(hidden)]
pub use tape::{BackwardPass, off_the_tape};
pub use tape::{Gradients, Saved, Slots, TapeEntry, checkpoint, is_grad_enabled, no_grad};
pub use tensor::Tensor;
