//! Weight files: safetensors both ways, whole or in shards, and PyTorch's `.pth` to read.

mod checksum;
mod contents;
mod index;
mod json;
mod load;
mod open;
mod pytorch;
mod safetensors_file;
mod save;
mod save_shards;

use std::{collections::HashSet, path::Path};

use ebbtide_device::{Error, Result};
pub use json::read_json;
pub use open::Weights;
pub(crate) use save::{save_module, stage_module};
pub use save::{save_tensors, save_weights};
pub use save_shards::save_shards;

const VERSION_KEY: &str = "ebbtide_format_version";
const VERSION: u32 = 1;

// Tensors go between files and devices as plain bytes.
const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// Flattened or renamed fields can collide, and a file has one tensor a name.
fn expect_distinct_names<T>(parameters: &[(String, T)], path: &Path) -> Result<()> {
    let mut seen = HashSet::new();
    match parameters.iter().find(|(name, _)| !seen.insert(name)) {
        Some((name, _)) => Err(Error::file(path, format!("the module has two parameters named `{name}`"))),
        None => Ok(()),
    }
}
