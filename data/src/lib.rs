//! Loading batches ahead of time, and fetching published weights. It runs on the host and holds no tensors.

mod endless;
mod epoch;
#[cfg(feature = "hub")]
pub mod hub;
mod loader;
mod order;
mod prefetch;
mod shard;

#[doc(hidden)]
pub use endless::{Augment, Endless};
pub use epoch::Epoch;
pub use loader::DataLoader;
