//! What convolutions and attention share of cuDNN's graph API.

#[cfg(test)]
mod described;
mod descriptor;
mod target;

#[cfg(test)]
pub(crate) use described::DescribedCard;
pub(crate) use descriptor::{BehaviorNote, CudnnResult, Descriptor, Handle, NumericalNote, Pointer, last_error};
pub(crate) use target::{Target, variant_pack};
