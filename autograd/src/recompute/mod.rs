//! The bytes behind tensors, and how they are dropped and made again.
//!
//! Each device has one [`Graph`](graph::Graph), with one record for each *value*: an immutable buffer that a kernel
//! call or an upload made. A call also leaves a *recipe*: its kernel and its operands. It does so under `no_grad` too,
//! but not `off_the_tape`, as in backward and in an optimiser: there only a call that is [deferred](defer) has one,
//! until it runs. Three kinds of claim keep a record:
//!
//! | claim | held by | the value's bytes |
//! |---|---|---|
//! | a [`Handle`] | a tensor, or a replay under way | stay |
//! | a [`Save`] | a backward rule, or an open checkpoint | stay, unless a checkpoint or a budget drops them |
//! | a *reader* | a recipe that has it as an operand | go, unless that recipe is due or pending |
//!
//! A value is *missing* if it has no bytes and is wanted: by a save, or by a due recipe. A recipe is *due* if one of its
//! outputs is missing. So dropping a saved value marks the calls back to the nearest values with bytes, and those stay.
//!
//! `Graph::settle` keeps these invariants:
//! - A value with a handle has bytes, or is deferred. It keeps them, unless its only handle lends them to a kernel.
//! - Each operand of a recipe has bytes or a recipe. When a value without a recipe goes, so do the recipes that read it.
//! - So a missing value can always be made again.
//!
//! A checkpoint (`region`) and a budget (`evict`) are two policies over this: drop now, or drop when memory is short.
//! A ReLU's save can also move to a smaller value that serves its rule as well: see [`signs`].

mod call;
mod claims;
mod defer;
mod evict;
mod forms;
mod fuse;
mod graph;
mod listed;
mod price;
mod product;
mod prune;
mod recipes;
mod recording;
mod records;
mod region;
mod replay;
mod run;
mod signs;
mod step;
mod store;
mod stretch;
mod trace;
mod walk;

pub(crate) use call::{KernelCall, Output, View};
pub(crate) use claims::{Handle, Save};
pub(crate) use defer::{defer, make_room};
pub(crate) use listed::{aside, lazily};
pub(crate) use prune::end_backward;
pub(crate) use recording::{EntrySpan, in_region, is_in_checkpoint, save, unrecorded, would_keep};
pub(crate) use replay::{restore, restore_factor};
pub(crate) use run::run;
pub(crate) use signs::{Kept, SignsSave};
pub(crate) use trace::{Trace, trace};
