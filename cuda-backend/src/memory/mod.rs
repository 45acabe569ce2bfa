//! The card's memory, and copies to and within it. Everything here needs the context to be current.

mod apart;
mod move_down;
mod process;
mod range;
mod slots;
mod staging;

pub(crate) use apart::launch_apart;
pub(crate) use move_down::move_bytes;
pub(crate) use process::Process;
pub(crate) use range::AddressRange;
pub(crate) use slots::Slots;
pub(crate) use staging::Staging;
