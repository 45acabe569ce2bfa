//! Drivers, libraries and cards that the machine does not have, through stand-ins that run nothing.

mod attention;
mod graphs;
mod memory;
mod opening;
mod recurrent;
#[cfg(feature = "vision")]
mod resnet;
