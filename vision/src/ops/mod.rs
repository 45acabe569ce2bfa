//! The detection ops. Each runs on the device for a whole batch at once, and none makes the host wait.
//! They are public for their tests, and not part of the stable interface.

pub mod boxes;
pub mod features;
pub mod weights;
