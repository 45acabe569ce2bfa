//! The kernels that every back end has, as descriptions: a back end finds its code for one through [`BuiltIn`].
//! This is the contract between the tape and the back ends, and not part of the stable interface.
//!
//! Unless a kernel says otherwise:
//! - Its arrays are dense and 16-byte aligned. A *map* has an NCHW shape and lies channels-last; the rest is row-major.
//! - Convolutions, pooling and resizing also take maps of one or three sides. They see each as a volume, whose missing
//!   sides come first and are 1, so their triples are depth, height, width.
//! - Its float arrays share one dtype. It computes in `f32` and rounds once.
//! - With `accumulate`, it adds to what its output holds.
//! - Its inputs may be empty while an output is not: a sum of nothing is zero.
//! - Arrays may pass 2³¹ elements.
//! - On the CPU its result is the same, bit for bit, on every run.

mod attention;
mod conv;
mod gather;
mod list;
mod losses;
mod map;
mod matmul;
mod norm;
mod optimizer;
mod order;
mod pool;
mod random;
mod recurrent;
mod resize;
mod rows;
mod sample_norm;
mod scan;
mod signs;

pub use attention::*;
pub use conv::*;
pub use gather::*;
pub use list::BuiltIn;
pub(crate) use list::for_host;
pub use losses::*;
pub use map::*;
pub use matmul::*;
pub use norm::*;
pub use optimizer::*;
pub use order::*;
pub use pool::*;
pub use random::*;
pub use recurrent::*;
pub use resize::*;
pub use rows::*;
pub use sample_norm::*;
pub use scan::*;
pub use signs::*;

/// Room for the partial results of a reduction that many blocks share.
pub const REDUCTION_WORKSPACE: usize = 2 << 20;

/// Implements `Kernel` for a type in `list.rs`.
macro_rules! built_in {
    ($kernel:ident, $name:literal $(, workspace = $bytes:expr)? $(, operations = $count:expr)?) => {
        // Fails to compile if the list lacks the kernel.
        const _: fn(&$kernel) -> $crate::kernels::BuiltIn<'_> = |kernel| $crate::kernels::BuiltIn::$kernel(kernel);

        impl $crate::Kernel for $kernel {
            fn name(&self) -> &'static str {
                $name
            }
            $(fn workspace_bytes(&self) -> usize {
                $bytes
            })?
            $(fn operations(&self, inputs: &[$crate::Shape], outputs: &[$crate::Shape]) -> u64 {
                let count: fn(&[$crate::Shape], &[$crate::Shape]) -> u64 = $count;
                count(inputs, outputs)
            })?
        }
    };
}
use built_in;
