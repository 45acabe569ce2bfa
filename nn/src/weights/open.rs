use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use bytemuck::pod_collect_to_vec;
use ebbtide_device::{Error, Result};
use half::{bf16, f16};
use safetensors::Dtype;

use super::{
    VERSION, VERSION_KEY, checksum,
    contents::{Contents, StoredTensor},
    index::{INDEX_FILE, Index, SINGLE_FILE},
    pytorch, safetensors_file,
};

/// Enough to tell what kind of file it is.
const HEAD_BYTES: u64 = 64;
/// A `.pth` view can claim any size, whatever its file holds.
const MAX_FLOATS_READ: usize = 1 << 30;

/// An open weight file: safetensors, what `torch.save` wrote, or an index of several such. A tensor's values are read
/// when they are asked for.
pub struct Weights {
    pub(crate) path: PathBuf,
    /// Sorted by name.
    pub(super) tensors: Vec<(String, StoredTensor)>,
    metadata: HashMap<String, String>,
}

impl Weights {
    /// Opens a file and checks its structure. Its first bytes tell its format, not its name. Where ebbtide wrote
    /// it, the header is held to its checksum now, and each tensor when it is read.
    ///
    /// A `.pth` file may be the zip kind or the older one, and no code in it is run. The keys of nested dictionaries
    /// are joined with dots.
    ///
    /// An index such as `model.safetensors.index.json` opens all its shards, which must lie beside it and hold just the
    /// tensors that it lists. A folder stands for its `model.safetensors`, or else for that index.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let found = [SINGLE_FILE, INDEX_FILE].map(|name| path.join(name)).into_iter().find(|file| file.is_file());
            let cause = format!("this folder holds no {SINGLE_FILE}, and no {INDEX_FILE}");
            path = found.ok_or_else(|| Error::file(&path, cause))?;
        }
        let Contents { tensors, metadata } = read_file_or_shards(&path).map_err(|cause| Error::file(&path, cause))?;
        Ok(Self { path, tensors, metadata }.sorted())
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.iter().map(|(name, _)| name.as_str())
    }

    /// A tensor's shape, if the file has that tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.named(name).next().map(|tensor| &tensor.shape[..])
    }

    /// The values of a tensor of floats, row-major. It may have up to 2³⁰ of them.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let refuse = |cause: &str| Error::file(&self.path, format!("the tensor `{name}` {cause}"));
        let tensor = self.named(name).next().ok_or_else(|| refuse("is missing"))?;
        if tensor.shape.iter().product::<usize>() > MAX_FLOATS_READ {
            return Err(refuse(&format!("is past the limit of {MAX_FLOATS_READ} values")));
        }
        to_floats(tensor.dtype, &self.data(tensor)?).ok_or_else(|| refuse(&format!("holds {}", tensor.dtype)))
    }

    /// A value from the file's metadata. A `.pth` file has none, and an index has its first shard's.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// Gives each tensor a new name. If two get the same one, loading that name is an error.
    #[must_use]
    pub fn rename(mut self, mut new_name: impl FnMut(&str) -> String) -> Self {
        self.tensors.iter_mut().for_each(|(name, _)| *name = new_name(name));
        self.sorted()
    }

    /// Keeps only the tensors whose names pass.
    #[must_use]
    pub fn filter(mut self, mut keep: impl FnMut(&str) -> bool) -> Self {
        self.tensors.retain(|(name, _)| keep(name));
        self
    }

    /// Swaps the axes of the matrices whose names pass, for files that hold linear weights as `[inputs, outputs]`.
    /// Tensors with another number of axes stay as they are.
    #[must_use]
    pub fn transpose(mut self, mut swap: impl FnMut(&str) -> bool) -> Self {
        let change = |(name, tensor): (String, StoredTensor)| match tensor.shape[..] {
            [rows, columns] if swap(&name) => {
                let read = Box::new(move || (tensor.read)().map(|bytes| transposed(&bytes, rows, columns)));
                (name, StoredTensor { shape: vec![columns, rows], read, ..tensor })
            }
            _ => (name, tensor),
        };
        self.tensors = self.tensors.into_iter().map(change).collect();
        self
    }

    /// After a rename there may be several.
    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = &StoredTensor> {
        let first = self.tensors.partition_point(|(other, _)| other.as_str() < name);
        self.tensors[first..].iter().take_while(move |(other, _)| other == name).map(|(_, tensor)| tensor)
    }

    pub(super) fn data(&self, tensor: &StoredTensor) -> Result<Vec<u8>> {
        (tensor.read)().map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                Error::file(&self.path, format!("it is truncated or damaged: {cause}"))
            }
            _ => Error::file(&self.path, cause),
        })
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

pub(super) fn to_floats(dtype: Dtype, bytes: &[u8]) -> Option<Vec<f32>> {
    // The bytes are copied because they need not be aligned.
    Some(match dtype {
        Dtype::F64 => pod_collect_to_vec(bytes).into_iter().map(|value: f64| value as f32).collect(),
        Dtype::F32 => pod_collect_to_vec(bytes),
        Dtype::F16 => pod_collect_to_vec(bytes).into_iter().map(f16::to_f32).collect(),
        Dtype::BF16 => pod_collect_to_vec(bytes).into_iter().map(bf16::to_f32).collect(),
        _ => return None,
    })
}

fn transposed(bytes: &[u8], rows: usize, columns: usize) -> Vec<u8> {
    let size = bytes.len().checked_div(rows * columns).unwrap_or(0);
    let mut swapped = Vec::with_capacity(bytes.len());
    for index in 0..rows * columns {
        swapped.extend_from_slice(&bytes[(index % rows * columns + index / rows) * size..][..size]);
    }
    swapped
}

fn read_file_or_shards(path: &Path) -> io::Result<Contents> {
    let (_, head) = open_with_head(path)?;
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
    // A header's length can start like JSON too, but has zeros in it.
    if text.trim_ascii_start().starts_with(b"{") && !text.contains(&0) {
        Index::open(path)?.join(path.parent().unwrap_or(path), read_file)
    } else {
        read_file(path)
    }
}

fn read_file(path: &Path) -> io::Result<Contents> {
    let contents = read_contents(path)?;
    if let Some(version) = contents.metadata.get(VERSION_KEY)
        && !version.parse().is_ok_and(|version: u32| version <= VERSION)
    {
        let cause = format!("its format version is {version}, and this ebbtide reads up to {VERSION}: upgrade it");
        return Err(io::Error::other(cause));
    }
    checksum::verified(contents)
}

fn open_with_head(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let (mut file, mut head) = (File::open(path)?, Vec::new());
    file.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((file, head))
}

fn read_contents(path: &Path) -> io::Result<Contents> {
    let (file, head) = open_with_head(path)?;
    let cause = match head[..] {
        // A header's length fits 32 bits. This comes first because a length can start like a pickle.
        [_, _, _, _, 0, 0, 0, 0, ..] => return safetensors_file::open(file),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, _, _, _, _, _, _, ..] => return pytorch::open(path),
        [] => "it is empty",
        _ if head.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights: fetch them with `git lfs pull`"
        }
        _ if head.trim_ascii_start().starts_with(b"<") => "it is a web page, not the weights: check the download",
        _ if head.len() < safetensors_file::LENGTH_BYTES => "it is truncated, or is no weight file",
        _ => "it is no safetensors file, and no PyTorch .pth file",
    };
    Err(io::Error::other(cause))
}
