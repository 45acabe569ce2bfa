//! What convolutions and attention share of cuDNN's graph API.

mod descriptor;

pub(crate) use descriptor::{BehaviorNote, Descriptor, Handle, NumericalNote, Outcome, Pointer};
