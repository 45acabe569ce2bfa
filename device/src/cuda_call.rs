//! What a CUDA kernel's launcher sees. It names no CUDA library, so an op needs no back end to build.

use crate::{Array, Launch, Result};

/// CUDA C++ source, compiled with NVRTC on first use and cached on disk.
///
/// A prelude comes before it, so that one kernel serves every dtype. All arithmetic is in `float`:
///
/// ```c
/// struct Array { void* data; int dtype; };        // an `&Array` argument; dtype is F32, BF16, F16, I32 or U8
/// float load(Array a, long long i);
/// void  store(Array a, long long i, float value);
/// void  load8(Array a, long long i, float (&values)[8]);          // floats; element i is 16-byte aligned
/// void  store8(Array a, long long i, const float (&values)[8]);
/// void  atomic_add(Array a, long long i, float value);            // floats
/// long long thread_index();                                       // along x, over the whole grid
/// long long thread_count();
/// float warp_sum(float value);                                    // over all 32 lanes, to all of them
/// float warp_max(float value);
/// unsigned long long random_bits(unsigned long long seed, unsigned long long index);
/// // and the macros INFINITY and NAN
/// ```
#[derive(Debug)]
pub struct CudaSource {
    name: &'static str,
    code: &'static str,
}

impl CudaSource {
    /// Source whose kernels are `extern "C" __global__` functions. The name appears in compiler errors.
    pub const fn new(name: &'static str, code: &'static str) -> Self {
        Self { name, code }
    }

    /// The name that it was given.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The source, without the prelude.
    pub fn code(&self) -> &'static str {
        self.code
    }
}

/// One parameter of a CUDA kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum CudaArg<'a> {
    /// The prelude's `Array`.
    Array(&'a Array),
    /// An `int`.
    I32(i32),
    /// A `long long`. A `usize` converts to this.
    I64(i64),
    /// An `unsigned long long`, or a pointer such as [`Array::address`].
    U64(u64),
    /// A `float`.
    F32(f32),
    /// A struct by value, laid out as C lays it out.
    Struct(&'a [u8]),
}

macro_rules! arguments {
    ($($from:ty => |$value:ident| $argument:expr),*) => {$(
        impl<'a> From<$from> for CudaArg<'a> {
            fn from($value: $from) -> Self {
                $argument
            }
        }
    )*};
}
arguments!(
    &'a Array => |array| Self::Array(array),
    i32 => |value| Self::I32(value),
    bool => |value| Self::I32(value.into()),
    i64 => |value| Self::I64(value),
    usize => |value| Self::I64(value as i64),
    u64 => |value| Self::U64(value),
    f32 => |value| Self::F32(value)
);

/// The blocks and threads of one launch. A grid without blocks launches nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CudaGrid {
    /// Blocks along x, y and z.
    pub blocks: [usize; 3],
    /// Threads in a block, along x.
    pub threads: usize,
    /// Dynamic shared memory for each block.
    pub shared_bytes: usize,
}

impl CudaGrid {
    /// `blocks` blocks of `threads` threads.
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// At least `count` threads along x, in blocks of 256.
    pub fn covering(count: usize) -> Self {
        Self::new([count.div_ceil(256), 1, 1], 256)
    }

    /// With dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// The CUDA back end's side of [`CudaCall::launch`].
#[doc(hidden)]
pub trait CudaLauncher {
    fn multiprocessors(&self) -> usize;

    /// # Safety
    /// As for [`CudaCall::launch`].
    unsafe fn launch(
        &self,
        source: &'static CudaSource,
        function: &'static str,
        grid: CudaGrid,
        arguments: &[CudaArg<'_>],
    ) -> Result<()>;
}

/// The arrays of one launch on a CUDA device, and the way to enqueue code on them.
pub struct CudaCall<'a> {
    /// What the kernel may read.
    pub inputs: &'a [Array],
    /// What it may read and write.
    pub outputs: &'a [Array],
    /// The address of its [`workspace_bytes`](crate::Kernel::workspace_bytes) of scratch, 256-byte aligned.
    pub workspace: u64,
    launcher: &'a dyn CudaLauncher,
}

impl<'a> CudaCall<'a> {
    #[doc(hidden)]
    pub fn new(launch: Launch<'a>, launcher: &'a dyn CudaLauncher) -> Self {
        Self { inputs: launch.inputs, outputs: launch.outputs, workspace: launch.workspace, launcher }
    }

    /// A call on parts of this one's arrays or workspace, for a kernel that runs another as one of its steps.
    #[doc(hidden)]
    pub fn on<'b>(&'b self, inputs: &'b [Array], outputs: &'b [Array]) -> CudaCall<'b> {
        CudaCall { inputs, outputs, workspace: self.workspace, launcher: self.launcher }
    }

    /// The card's count, for a kernel whose blocks each keep one busy.
    #[doc(hidden)]
    pub fn multiprocessors(&self) -> usize {
        self.launcher.multiprocessors()
    }

    /// Enqueues `function` of `source` on the device's stream.
    ///
    /// # Safety
    /// The arguments must match the function's parameters. It must read only this call's arrays and workspace, and
    /// write only its outputs and workspace.
    pub unsafe fn launch(
        &self,
        source: &'static CudaSource,
        function: &'static str,
        grid: CudaGrid,
        arguments: &[CudaArg<'_>],
    ) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        // SAFETY: the caller gives the same guarantees.
        unsafe { self.launcher.launch(source, function, grid, arguments) }
    }
}
