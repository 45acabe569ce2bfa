//! Data-parallel training: one process a GPU, each with the whole model and a share of every batch. Start at [`World`].

mod backward;
mod bucket;
mod control;
mod exchange;
mod fingerprint;
mod launcher;
mod message;
mod options;
mod peers;
mod rendezvous;
mod tcp_collective;
mod world;

pub use options::WorldOptions;
pub use world::World;
