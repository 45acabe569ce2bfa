//! The recipe of a new run that is given no flags. `docs/train.md` lists it.

pub const BATCH: usize = 36;
/// Of whole photos, and of tiles.
pub const SIZE: usize = 800;
pub const STEPS: usize = 700;
pub const EMA: f32 = 0.999;
pub const SCALE_JITTER: [f32; 2] = [0.6, 1.5];
/// The scale of crops was chosen for their objects, and scoring keeps to it.
pub const SCALE_JITTER_OF_CROPS: [f32; 2] = [0.8, 1.25];
pub const COLOR_JITTER: f32 = 0.3;
pub const COPY_PASTE: f32 = 0.25;
/// In tenths of the steps.
pub const PATIENCE: usize = 4;
/// In steps. The first scores of a run are near zero, and their order is chance.
pub const LEAST_PATIENCE: usize = 300;
