//! The graph of gradients. Tensors own their entries, so an abandoned forward pass frees itself.

mod backward;
mod entry;
mod gradients;
mod mode;
mod pass;
mod second_order;
mod slots;
mod tracked;
mod version;

pub use entry::TapeEntry;
pub(crate) use entry::{Edge, Leaf};
pub use gradients::Gradients;
pub use mode::{is_grad_enabled, no_grad};
pub use pass::{Pass, off_the_tape};
pub(crate) use second_order::is_reading_gradient;
pub use slots::Slots;
pub(crate) use version::Changes;
