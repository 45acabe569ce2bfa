//! Loads kernels on first use, and enqueues them. Everything here needs the context to be current.

use std::{
    collections::hash_map::Entry,
    ffi::{CString, c_void},
    num::NonZero,
    ptr, thread,
};

use cudarc::driver::{
    result,
    sys::{self, CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as MAX_SHARED},
};
use ebbtide_device::{CudaArg, CudaGrid, CudaLauncher, CudaSource, DType, Error, Result};
use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{
    compiler::compile_cached,
    kernels::{
        guesses::{Named, followers, usual},
        is_variant, only_variant,
    },
    libraries,
    stream::{During, Stream},
};

/// The limits of every card since Kepler.
const MAX_BLOCKS: [usize; 3] = [i32::MAX as usize, 65535, 65535];
const MAX_THREADS: usize = 1024;
const FIRST_EARLY_START_ARCH: u32 = 90;

pub(crate) struct Launcher {
    stream: sys::CUstream,
    arch: u32,
    preferred_dtype: DType,
    multiprocessors: usize,
    loaded: Mutex<Loaded>,
}

// SAFETY: the driver lets any thread use a stream, a module and its functions.
unsafe impl Send for Launcher {}
// SAFETY: as for `Send`.
unsafe impl Sync for Launcher {}

#[derive(Default)]
struct Loaded {
    modules: HashMap<ModuleKey, Module>,
    /// By the source's address, so that a launch hashes no code.
    functions: HashMap<(*const CudaSource, &'static str), Function>,
}

/// The code, since a source that is a `const` has an address for each use, and what was put before it.
type ModuleKey = (&'static str, String);

struct Module(sys::CUmodule);

struct Function {
    raw: sys::CUfunction,
    /// The dynamic shared memory that it is known to be allowed.
    shared_bytes: usize,
    /// The size of each parameter. Empty if the driver does not tell.
    parameters: Vec<usize>,
    /// Whether it waits for the kernel before by itself: see `await_earlier_kernels` in `common.cuh`.
    starts_early: bool,
}

impl Launcher {
    /// The stream must outlive it.
    pub fn new(stream: &Stream, preferred_dtype: DType) -> Result<Self> {
        let multiprocessors =
            stream.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        Ok(Self {
            stream: stream.raw(),
            arch: stream.arch()?,
            preferred_dtype,
            multiprocessors,
            loaded: Mutex::default(),
        })
    }

    pub fn function(&self, source: &'static CudaSource, name: &'static str) -> Result<sys::CUfunction> {
        Ok(self.loaded.lock().function((source, name), self)?.raw)
    }
}

impl CudaLauncher for Launcher {
    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    unsafe fn launch(
        &self,
        source: &'static CudaSource,
        name: &'static str,
        grid: CudaGrid,
        arguments: &[CudaArg<'_>],
    ) -> Result<()> {
        let failed = |cause: Error| Error::Driver(format!("{name} of {} with {grid:?}: {cause}", source.name()));
        check_grid(grid).map_err(failed)?;
        let values: SmallVec<[_; 16]> = arguments.iter().map(Value::new).collect();
        let (function, starts_early) = {
            let mut loaded = self.loaded.lock();
            let function = loaded.function((source, name), self)?;
            check_arguments(&function.parameters, &values).map_err(failed)?;
            function.allow_shared(grid.shared_bytes).map_err(failed)?;
            (function.raw, function.starts_early)
        };
        let mut pointers: SmallVec<[_; 16]> =
            values.iter().map(|value| value.bytes().as_ptr() as *mut c_void).collect();
        let mut early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: grid.blocks[2] as u32,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.stream,
            attrs: &raw mut early_start,
            numAttrs: starts_early.into(),
        };
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), ptr::null_mut()) }
            .during("cuLaunchKernelEx")
            .map_err(failed)
    }
}

impl Loaded {
    fn function(&mut self, (source, name): Named, launcher: &Launcher) -> Result<&mut Function> {
        let slot = match self.functions.entry((source, name)) {
            Entry::Occupied(found) => return Ok(found.into_mut()),
            Entry::Vacant(slot) => slot,
        };
        load(&mut self.modules, (source, name), launcher)?;
        let module = &self.modules[&module_key((source, name))];
        let symbol = CString::new(name).map_err(Error::invalid)?;
        // SAFETY: the module is loaded.
        let raw = unsafe { result::module::get_function(module.0, symbol) }
            .during(&format!("looking up the extern \"C\" kernel {name} in {}", source.name()))?;
        // SAFETY: the function has just been loaded.
        let parameters = unsafe { libraries::parameter_sizes(raw) };
        let starts_early = launcher.arch >= FIRST_EARLY_START_ARCH && is_variant(source, name);
        Ok(slot.insert(Function { raw, shared_bytes: 0, parameters, starts_early }))
    }
}

/// The program waits for a compiler that uses one core. So the others compile what it will likely want. A guess
/// that fails is dropped, and gives its error if it is ever wanted.
fn load(modules: &mut HashMap<ModuleKey, Module>, wanted: Named, launcher: &Launcher) -> Result<()> {
    let key = module_key(wanted);
    if modules.contains_key(&key) {
        return Ok(());
    }
    let compile = |(code, before): &ModuleKey, source: &CudaSource| {
        compile_cached(source.name(), &[before, *code].concat(), launcher.arch)
    };
    let spare_cores = thread::available_parallelism().map_or(1, NonZero::get) - 1;
    let guesses =
        followers(wanted).chain(modules.is_empty().then(|| usual(launcher.preferred_dtype)).into_iter().flatten());
    let guesses = guesses.map(|named| (module_key(named), named.0));
    let guesses = guesses.filter(|(other, _)| *other != key && !modules.contains_key(other));
    let guesses = Vec::from_iter(guesses.take(spare_cores));
    // They are joined here, since a thread that is in NVRTC when the process exits could crash it.
    thread::scope(|scope| {
        let threads = Vec::from_iter(guesses.iter().filter_map(|&(ref key, source)| {
            Some((key, source, thread::Builder::new().spawn_scoped(scope, move || compile(key, source)).ok()?))
        }));
        let module = Module::load(wanted.0, &compile(&key, wanted.0)?)?;
        modules.insert(key, module);
        for (key, source, thread) in threads {
            let module =
                thread.join().expect("compiling does not panic").and_then(|cubin| Module::load(source, &cubin));
            modules.extend(module.ok().map(|module| (key.clone(), module)));
        }
        Ok(())
    })
}

fn module_key((source, name): Named) -> ModuleKey {
    (source.code(), only_variant(source, name))
}

impl Module {
    fn load(source: &CudaSource, cubin: &[u8]) -> Result<Self> {
        let ([major, minor], driver) = (libraries::nvrtc()?, libraries::driver()?);
        let call = format!("cuModuleLoadData of {} (NVRTC {major}.{minor}, driver {driver})", source.name());
        // SAFETY: it is a whole cubin, and the driver keeps its own copy.
        unsafe { result::module::load_data(cubin.as_ptr().cast()) }.during(&call).map(Self)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and the back end has waited for its kernels.
        let _ = unsafe { result::module::unload(self.0) };
    }
}

impl Function {
    /// Past 48 KiB, its static shared memory included, a function has to ask. The limit is never lowered, because
    /// another entry may stand for the same function.
    fn allow_shared(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.shared_bytes {
            let wanted = i32::try_from(bytes).unwrap_or(i32::MAX);
            // SAFETY: the function is loaded.
            unsafe {
                if wanted
                    > result::function::get_function_attribute(self.raw, MAX_SHARED).during("cuFuncGetAttribute")?
                {
                    sys::cuFuncSetAttribute(self.raw, MAX_SHARED, wanted).during("asking for its shared memory")?;
                }
            }
            self.shared_bytes = bytes;
        }
        Ok(())
    }
}

/// An argument as the kernel reads it.
enum Value<'a> {
    /// So many bytes of the words. Every host that CUDA runs on is little-endian.
    Words([u64; 2], usize),
    Borrowed(&'a [u8]),
}

impl<'a> Value<'a> {
    fn new(argument: &CudaArg<'a>) -> Self {
        match *argument {
            CudaArg::Array(array) => Self::Words([array.address, array.dtype.code()], 16),
            CudaArg::I32(value) => Self::Words([value as u64, 0], 4),
            CudaArg::I64(value) => Self::Words([value as u64, 0], 8),
            CudaArg::U64(value) => Self::Words([value, 0], 8),
            CudaArg::F32(value) => Self::Words([value.to_bits().into(), 0], 4),
            CudaArg::Struct(bytes) => Self::Borrowed(bytes),
            other => unreachable!("the CUDA back end cannot pass {other:?}"),
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Words(words, size) => &bytemuck::bytes_of(words)[..*size],
            Self::Borrowed(bytes) => bytes,
        }
    }
}

fn check_grid(grid: CudaGrid) -> Result<()> {
    let blocks_fit = grid.blocks.iter().zip(MAX_BLOCKS).all(|(&blocks, most)| blocks <= most);
    if blocks_fit && (1..=MAX_THREADS).contains(&grid.threads) {
        return Ok(());
    }
    Err(Error::invalid(format!("a grid has at most {MAX_BLOCKS:?} blocks, of 1 to {MAX_THREADS} threads")))
}

/// Refuses a list that would make the driver read past an argument, or that has another length.
fn check_arguments(parameters: &[usize], values: &[Value<'_>]) -> Result<()> {
    let sizes = || values.iter().map(|value| value.bytes().len());
    let covered = parameters.len() == values.len() && sizes().zip(parameters).all(|(given, &read)| given >= read);
    if covered || parameters.is_empty() {
        return Ok(());
    }
    let given: Vec<_> = sizes().collect();
    Err(Error::invalid(format!("its parameters take {parameters:?} bytes, and the arguments have {given:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_passed_as_c_holds_them() {
        assert_eq!(Value::new(&(-2_i32).into()).bytes(), (-2_i32).to_ne_bytes());
        assert_eq!(Value::new(&(-2_i64).into()).bytes(), (-2_i64).to_ne_bytes());
        assert_eq!(Value::new(&1.5_f32.into()).bytes(), 1.5_f32.to_ne_bytes());
    }

    #[test]
    fn a_missing_or_short_argument_is_refused() {
        let values = [1_i32.into(), 2_usize.into()].each_ref().map(Value::new);
        assert!(check_arguments(&[4, 8], &values).is_ok());
        assert!(check_arguments(&[8, 8], &values).is_err());
        assert!(check_arguments(&[4, 8, 4], &values).is_err());
    }

    #[test]
    fn a_grid_past_the_limits_is_refused() {
        assert!(check_grid(CudaGrid::new(MAX_BLOCKS, 1024)).is_ok());
        for (blocks, threads) in [([1 << 31, 1, 1], 1), ([1, 65536, 1], 1), ([1; 3], 1025), ([1; 3], 0)] {
            assert!(check_grid(CudaGrid::new(blocks, threads)).is_err());
        }
    }
}
