//! What `scripts/compare_torchvision.py` and the tests of its fixture share: a seeded model and batch, the files that
//! pass between Rust and Python, and a way to keep a gradient in a few numbers.

mod arrays;
pub mod mobilenet;
pub mod scene;
mod sketch;

pub use arrays::Arrays;
pub use sketch::sketch;
