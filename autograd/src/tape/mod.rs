//! The graph of gradients. Tensors own their entries, so an abandoned forward pass frees itself.

mod backward;
mod entry;
mod from_gradient;
mod gradients;
mod mode;
mod node;
mod pass;
mod saved;
mod second_order;
mod slots;
mod tracked;
mod version;

pub use entry::TapeEntry;
pub(crate) use from_gradient::is_reading_gradient;
pub use gradients::Gradients;
pub use mode::{checkpoint, is_grad_enabled, no_grad, off_the_tape};
pub(crate) use node::{Edge, Leaf};
pub use pass::BackwardPass;
pub use saved::Saved;
pub(crate) use second_order::Repeatable;
pub use slots::Slots;
pub(crate) use version::Changes;
