//! Checkpoints. Within a region, each kernel call leaves a *recipe*: the kernel, and where its operands came from.
//! A value that is saved there keeps its recipe in place of its bytes, and backward makes it again by replaying calls.
//!
//! Note [Recipes own upwards only]: a saved value owns its recipe, and a recipe owns those of its operands, or the
//! bytes of operands from outside the region. A storage knows its recipe only weakly. So a recipe lives while its
//! region is open or an unrun tape entry needs it, and a tensor that is merely kept pins nothing but itself.

mod recipe;
mod region;
mod replay;
mod saved;

pub(crate) use recipe::{Origin, record};
pub use region::checkpoint;
pub(crate) use region::{outside_regions, would_keep};
pub use saved::Saved;
