//! What the reader of each format gives.

use std::{collections::HashMap, io};

use safetensors::Dtype;

/// A tensor in a file.
pub(super) struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Whether reading it can show that the file is damaged.
    pub has_checksum: bool,
    /// Gives its values, row-major.
    pub read: Box<dyn Fn() -> io::Result<Vec<u8>> + Send + Sync>,
}

/// What a file's header says.
pub(super) struct Contents {
    pub tensors: Vec<(String, StoredTensor)>,
    pub metadata: HashMap<String, String>,
}
