//! Tensors, and a tape that frees each saved value as soon as it can.
//!
//! - `storage` and `call`: bytes on a device, and the one way to run a kernel on them.
//! - `tape`: which gradients lead where. Its edges own no data.
//! - `recompute`: how a saved value gives up its bytes inside a [`checkpoint`], and gets them back.
//! - `ops`: the built-in ops, written with the same [`Call`], [`TapeEntry`] and [`Saved`] that users have.

mod call;
mod deferred_drop;
mod generator;
mod grad_check;
mod in_place;
mod ops;
mod param;
mod recompute;
mod storage;
mod tape;
mod tensor;

pub use call::Call;
pub use generator::Generator;
pub use grad_check::grad_check;
pub use ops::{AttentionOptions, ConvOptions, Operand, Order, Pair, PoolOptions};
#[doc(hidden)]
pub use ops::{ConvEpilogue, embed, fold_norm, running_moments};
pub use param::Param;
#[doc(hidden)]
pub use param::{ParamLock, WeakParam};
pub use recompute::{Saved, checkpoint};
pub use tape::{Gradients, Slots, TapeEntry, is_grad_enabled, no_grad};
#[doc(hidden)]
pub use tape::{Pass, off_the_tape};
pub use tensor::Tensor;
