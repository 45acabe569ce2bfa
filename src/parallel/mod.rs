//! Data-parallel training: one process a GPU, each with the whole model and a share of every batch.
//!
//! ```
//! use ebbtide::{parallel::World, prelude::*};
//!
//! // Without torchrun, mpirun or srun, this is a world of one.
//! let world = World::join()?;
//! // With its own seed, each rank has its own dropout masks. The broadcast makes the weights equal.
//! let mut init = Init::new(world.device(), world.rank() as u64);
//! let (mut net, mut optimizer) = (Linear::new(1, 1, &mut init), Sgd::new(0.1));
//! world.broadcast(&net)?;
//! let loader = DataLoader::new(64, 16, |index| Ok(index as f32 / 64.0)).shard(world.rank(), world.size());
//! for batch in loader.epoch(0)? {
//!     let batch = batch?;
//!     let x = Tensor::from_slice(&batch, [batch.len(), 1], world.device());
//!     let gradients = world.backward(&net, net.forward(x.clone()).mse(x * 2.0))?;
//!     optimizer.step(&mut net, gradients)?;
//! }
//! # Ok::<(), ebbtide::Error>(())
//! ```

mod backward;
mod bucket;
mod control;
mod exchange;
mod launcher;
mod meeting;
mod message;
mod options;
mod peers;
mod star;
mod world;

use std::hash::{DefaultHasher, Hash, Hasher};

pub use options::WorldOptions;
pub use world::World;

/// The same in every process of one program.
fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
