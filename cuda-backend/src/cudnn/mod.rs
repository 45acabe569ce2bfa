//! What convolutions and attention share of cuDNN's graph API.

#[cfg(test)]
mod described;
mod descriptor;
mod target;

#[cfg(test)]
pub(crate) use described::DescribedCard;
pub(crate) use descriptor::{BehaviorNote, Descriptor, Handle, NumericalNote, Outcome, Pointer, last_error};
pub(crate) use target::{Target, variant_pack};
