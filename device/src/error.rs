use std::{
    error, fmt,
    io::{self, Write},
    ops::Deref,
    path::PathBuf,
    sync::Arc,
};

use crate::{Bytes, MemoryReport};

/// The result of anything in ebbtide that can fail without a bug in the program.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong without a bug in the program. Mistakes of shape or dtype panic instead.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device or its budget has no room. Drop the step's tensors and the loop can go on.
    #[error("{0}")]
    OutOfMemory(Arc<OutOfMemory>),
    /// A driver, library, card or kernel is missing. The message says how to get it.
    #[error("{0}")]
    Unavailable(String),
    /// The driver or one of its libraries reported a failure.
    #[error("{0}")]
    Driver(String),
    /// An index or a label lay past its axis, an integer was divided by zero, or a `u8` result did not fit. The message
    /// names the op, its line and the value. No step has used the result, and the loop can go on.
    #[error("{0}")]
    OutOfRange(String),
    /// An optimiser skipped a step, because a gradient held a NaN or an infinity. The loop can go on.
    #[error("{0}")]
    NotFinite(String),
    /// A value was read from the dry device.
    #[error("the dry device holds no values to read: it only follows shapes and memory")]
    NoData,
    /// Backward reached a part of the tape that an earlier backward had run and freed.
    #[error("backward already ran through this graph and freed it: add the losses up and call backward once")]
    GraphConsumed,
    /// An op read a parameter's tensor, or a view of it, that was taken before the parameter last changed.
    #[error("the forward pass used a weight's old values: call `tensor()`, and make its views, anew after each step")]
    OutdatedWeight,
    /// Backward started from a tensor that no trainable parameter or tracked tensor leads to.
    #[error("this tensor has no graph: it was made under no_grad, detached, or from frozen parameters alone")]
    NotTracked,
    /// A loss was computed from one of backward's gradients, which have no gradients of their own.
    #[error(
        "this loss was computed from a gradient that `backward` gave, so that term would train nothing: for a penalty, \
         take the gradient with `grad`, and if it is meant as a constant, `detach()` it"
    )]
    GradientInLoss,
    /// `grad` met an op that has no gradient of its gradient. This is where the program called that op.
    #[error(
        "the op at {0} has no gradient of its gradient, so `grad` cannot pass it: write it with arithmetic, \
         activations, sums, matrix products, convolutions or norms"
    )]
    NoSecondOrder(String),
    /// A file of weights, state or settings cannot be read or written, or does not hold what it should.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A setting or a piece of data cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A file or folder of a data set, of predictions or of the Hub's cache could not be read or written.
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
    /// A data loader's function failed with an error that is not ebbtide's. That error is this one's `source()`.
    #[error("item {index} failed to load: {}", &**source)]
    #[non_exhaustive]
    Item {
        /// The index that the function was given.
        index: usize,
        #[doc(hidden)]
        source: Foreign,
    },
    /// Another rank of a data-parallel job has failed in this call. All are still in step, so the loop can go on.
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    RankFailed {
        /// The lowest rank that failed.
        rank: usize,
        /// The message of its error.
        cause: String,
    },
    /// A data-parallel job cannot go on: a rank is lost, never came, or is out of step. The message names it.
    #[error("{0}")]
    JobEnded(String),
}

/// An `Arc` of an error is an error too, so as a source it would hide the one inside from `downcast_ref`.
#[derive(Clone)]
pub struct Foreign(Arc<dyn error::Error + Send + Sync>);

impl Deref for Foreign {
    type Target = dyn error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl Error {
    /// An [`Error::File`].
    pub fn file(path: impl Into<PathBuf>, cause: impl fmt::Display) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }

    /// An [`Error::Invalid`].
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::Invalid(message.to_string())
    }

    /// Makes an [`Error::Io`], for `map_err`.
    #[doc(hidden)]
    pub fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    #[doc(hidden)]
    pub fn item(index: usize, source: Box<dyn error::Error + Send + Sync>) -> Self {
        Self::Item { index, source: Foreign(source.into()) }
    }

    #[doc(hidden)]
    pub fn rank_failed(rank: usize, cause: String) -> Self {
        Self::RankFailed { rank, cause }
    }
}

// Not derived, because `io::Error` is not `Clone`. Its copy keeps the kind and the message.
impl Clone for Error {
    fn clone(&self) -> Self {
        match self {
            Self::OutOfMemory(failure) => Self::OutOfMemory(failure.clone()),
            Self::Unavailable(message) => Self::Unavailable(message.clone()),
            Self::Driver(message) => Self::Driver(message.clone()),
            Self::OutOfRange(message) => Self::OutOfRange(message.clone()),
            Self::NotFinite(message) => Self::NotFinite(message.clone()),
            Self::NoData => Self::NoData,
            Self::GraphConsumed => Self::GraphConsumed,
            Self::OutdatedWeight => Self::OutdatedWeight,
            Self::NotTracked => Self::NotTracked,
            Self::GradientInLoss => Self::GradientInLoss,
            Self::NoSecondOrder(place) => Self::NoSecondOrder(place.clone()),
            Self::File { path, cause } => Self::file(path, cause),
            Self::Invalid(message) => Self::Invalid(message.clone()),
            Self::Io { path, cause } => Self::io(path)(io::Error::new(cause.kind(), cause.to_string())),
            Self::Photo { name, cause } => Self::Photo { name: name.clone(), cause: cause.clone() },
            Self::Target { image, cause } => Self::Target { image: image.clone(), cause: cause.clone() },
            Self::Mask(message) => Self::Mask(message.clone()),
            Self::Annotations { path, cause } => Self::Annotations { path: path.clone(), cause: cause.clone() },
            Self::Loader(message) => Self::Loader(message.clone()),
            Self::Hub { name, cause } => Self::Hub { name: name.clone(), cause: cause.clone() },
            Self::Item { index, source } => Self::Item { index: *index, source: source.clone() },
            Self::RankFailed { rank, cause } => Self::rank_failed(*rank, cause.clone()),
            Self::JobEnded(message) => Self::JobEnded(message.clone()),
        }
    }
}

// `main` and `unwrap` print an error with `Debug`, and the message is what their reader needs.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An allocation that did not fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The device's name.
    pub device: String,
    /// The op that asked.
    pub op: &'static str,
    /// The op's module or source line.
    pub place: String,
    /// What it asked for.
    pub requested: Bytes,
    /// See [`Device::set_host_limit`](crate::Device::set_host_limit).
    pub host_limit: Bytes,
    /// Every byte at that moment, after the tape had dropped all that it could make again.
    pub report: MemoryReport,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, op, place, requested, host_limit, report } = self;
        write!(
            f,
            "out of memory on {device}: {op} in {place} needs {requested}, and {} is in use",
            report.stats.on_device()
        )?;
        if let Some(budget) = report.stats.budget {
            write!(f, " of a budget of {budget}")?;
        }
        if report.stats.reserved_on_host.0 > 0 {
            write!(f, ". The host holds {} of its limit of {host_limit}", report.stats.reserved_on_host)?;
        }
        write!(f, "\n{report}\nTry {}.", report.advice())
    }
}

/// Prints a line on standard error. Unlike `eprintln!`, it does not end a run whose terminal has gone.
pub fn warn(message: fmt::Arguments<'_>) {
    writeln!(io::stderr(), "ebbtide: {message}").ok();
}
