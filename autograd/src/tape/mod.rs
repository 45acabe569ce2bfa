//! The graph of gradients. Tensors own their entries, so an abandoned forward pass frees itself.

mod backward;
mod entry;
mod gradients;
mod mode;
mod pass;
mod slots;
mod version;

pub use entry::TapeEntry;
pub(crate) use entry::{Edge, Leaf};
pub use gradients::Gradients;
pub use mode::{is_grad_enabled, no_grad};
pub use pass::{Pass, off_the_tape};
pub use slots::Slots;
pub(crate) use version::Changes;
