//! Checkpoints and budgets. A kernel call can leave a *recipe*: the kernel, and where its operands came from.
//! A saved value with a recipe can give up its bytes, and backward makes it again by replaying calls.
//! Within a checkpoint's region it does so at once. Elsewhere it does so only when the device runs short.
//!
//! Note [Who owns a recipe]: a storage knows its recipe only weakly, so a tensor that is merely kept pins nothing but
//! itself. A recipe lives while an unrun tape entry needs it:
//! - In a region, a saved value owns its recipe, which owns those of its operands, and saves the operands that come
//!   from outside. The region owns them all while it is open.
//! - Elsewhere, the op's tape entry owns its recipes, and they own next to nothing, so they cost no memory until
//!   something is evicted. An evicted value then takes a hold on all that its replay will need.
//! - Under a budget, a value that a region has made again goes on owning its recipe, so that it can be evicted, unless
//!   that would keep a large input of the region alive.
//!
//! The exception is a value made from nothing, such as zeros or noise. It owns its recipe, which pins no tensor.

mod ancestry;
mod evict;
mod keeper;
mod recipe;
mod region;
mod replay;
mod saved;
mod stretch;

pub(crate) use recipe::{Origin, Recipe, run};
pub use region::checkpoint;
pub(crate) use region::{EntrySpan, is_in_checkpoint, unrecorded, would_keep};
pub use saved::Saved;
