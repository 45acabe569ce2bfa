//! Data-parallel training: one process a GPU, each with the whole model and a share of every batch. Start at [`World`].

mod backward;
mod bucket;
mod control;
mod exchange;
mod fingerprint;
mod launcher;
mod meeting;
mod message;
mod options;
mod peers;
mod star;
mod world;

pub use options::WorldOptions;
pub use world::World;
