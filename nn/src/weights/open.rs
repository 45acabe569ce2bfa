use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use ebbtide_device::{Error, Result};
use safetensors::{SafeTensorError, SafeTensors, tensor::TensorInfo};

use super::{VERSION, VERSION_KEY};

/// Enough to tell what kind of file it is.
const HEAD_BYTES: u64 = 64;
/// A file starts with its header's length.
const LENGTH_BYTES: usize = size_of::<u64>();

/// A safetensors file, read into the host's memory.
pub struct Weights {
    pub(super) path: PathBuf,
    /// Sorted by name.
    pub(super) tensors: Vec<(String, TensorInfo)>,
    metadata: HashMap<String, String>,
    bytes: Vec<u8>,
    data_start: usize,
}

impl Weights {
    /// Reads a file and checks its structure. It may come from ebbtide or from any other writer.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |cause| Error::file(path, cause);
        let (mut file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
        file.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
        if let Some(cause) = other_kind_of_file(&bytes) {
            return Err(Error::file(path, cause));
        }
        file.read_to_end(&mut bytes).map_err(unreadable)?;

        let (header_bytes, header) =
            SafeTensors::read_metadata(&bytes).map_err(|cause| Error::file(path, damage(&cause, bytes.len())))?;
        let metadata = header.metadata().clone().unwrap_or_default();
        if let Some(version) = metadata.get(VERSION_KEY)
            && !version.parse().is_ok_and(|version: u32| version <= VERSION)
        {
            let cause = format!("its format version is {version}, and this ebbtide reads up to {VERSION}: upgrade it");
            return Err(Error::file(path, cause));
        }
        let tensors = header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        Ok(Self { path: path.into(), tensors, metadata, bytes, data_start: LENGTH_BYTES + header_bytes }.sorted())
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.iter().map(|(name, _)| name.as_str())
    }

    /// A value from the file's metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// Gives each tensor a new name. If two get the same one, loading that name is an error.
    #[must_use]
    pub fn rename(mut self, mut new_name: impl FnMut(&str) -> String) -> Self {
        self.tensors.iter_mut().for_each(|(name, _)| *name = new_name(name));
        self.sorted()
    }

    pub(super) fn data(&self, tensor: &TensorInfo) -> &[u8] {
        let (start, end) = tensor.data_offsets;
        &self.bytes[self.data_start..][start..end]
    }

    fn sorted(mut self) -> Self {
        self.tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
        self
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tensors from {}", self.tensors.len(), self.path.display())
    }
}

/// Says what a file is, if it does not start like a safetensors file.
fn other_kind_of_file(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        // A header's length fits 32 bits. This comes first because a length can start like a pickle.
        [_, _, _, _, 0, 0, 0, 0, ..] => return None,
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, such as a PyTorch .pth file: convert it with safetensors.torch.save_file"
        }
        [0x80, 2..=5, _, _, _, _, _, _, ..] => {
            "it is a Python pickle, such as an old PyTorch .pth file: convert it with safetensors.torch.save_file"
        }
        _ if head.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights: fetch them with `git lfs pull`"
        }
        _ if head.trim_ascii_start().starts_with(b"<") => "it is a web page, not the weights: check the download",
        _ if head.len() < LENGTH_BYTES => "it is truncated, or is no safetensors file",
        _ => "it is no safetensors file",
    })
}

fn damage(cause: &SafeTensorError, bytes: usize) -> String {
    match cause {
        SafeTensorError::InvalidHeaderLength => format!("it is truncated: its {bytes} bytes end within the header"),
        SafeTensorError::MetadataIncompleteBuffer => {
            format!("it is truncated or has bytes to spare: its header does not describe a file of {bytes} bytes")
        }
        _ => format!("it is no valid safetensors file: {cause}"),
    }
}
