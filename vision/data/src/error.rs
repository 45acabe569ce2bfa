//! The crate's one error type.

use std::io;
use std::path::PathBuf;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with a file or with data. Every message names the thing at fault and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A photo could not be decoded, or has a size that cannot be used.
    #[error("{name}: {cause}")]
    Photo {
        /// The photo's name.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A photo's objects do not fit it or each other.
    #[error("{image}: {cause}")]
    Target {
        /// The photo's name.
        image: String,
        /// Which object is wrong, and how.
        cause: String,
    },
    /// Polygons or run lengths do not describe a mask.
    #[error("invalid mask: {0}")]
    Mask(String),
    /// An annotation file cannot be trained on.
    #[error("{}: {cause}", path.display())]
    Annotations {
        /// The annotation file, or the folder that should hold it.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A loader could not start.
    #[error("cannot load batches: {0}")]
    Loader(String),
    /// Weights could not be found or downloaded.
    #[error("{name}: {cause}")]
    Hub {
        /// The name or path that was asked for.
        name: String,
        /// Why there is no file for it.
        cause: String,
    },
}

impl Error {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }
}

/// Lets `?` carry a data error through a training loop.
impl From<Error> for ebbtide_device::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io { path, cause } => Self::file(path, cause),
            Error::Annotations { path, cause } => Self::file(path, cause),
            other => Self::invalid(other),
        }
    }
}
