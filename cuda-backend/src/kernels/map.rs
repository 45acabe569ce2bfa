//! Elementwise ops. Each form of chain has a generated kernel, which takes any shape, strides and alignment.

use std::sync::LazyLock;

use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{Chain, Form, Map, MapOp, Source},
};
use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{chain_code::chain_code, check, guesses::Named, walk::Walk, words};

/// The elements that one thread handles.
const WIDTH: usize = 8;

/// By form, and by whether offsets need 64 bits. They are never freed: the tape bounds the number of forms.
static SOURCES: LazyLock<Mutex<HashMap<(Form, bool), &CudaSource>>> = LazyLock::new(Mutex::default);

pub(crate) fn map(kernel: &Map, call: &CudaCall) -> Result<()> {
    let [output] = check::exactly(call.outputs);
    run_one(*kernel, call.inputs, output, call)
}

pub(crate) fn chain(chain: &Chain, call: &CudaCall) -> Result<()> {
    run(chain, call.inputs, call.outputs, call)
}

/// Enqueues `map` on arrays that lie within those of `call` or its workspace.
pub(super) fn run_one(map: Map, inputs: &[Array], output: &Array, call: &CudaCall) -> Result<()> {
    run(&Chain::of(map, inputs.iter().map(|input| input.dtype), output), inputs, &[*output], call)
}

fn run(chain: &Chain, inputs: &[Array], outputs: &[Array], call: &CudaCall) -> Result<()> {
    chain.expect(inputs, outputs);
    assert!(outputs[0].layout().is_writable(), "{outputs:?} overlap themselves");
    if outputs[0].count() == 0 {
        return Ok(());
    }
    let (arrays, settings) = arguments(chain, inputs, outputs);
    let mut walk = Walk::new(arrays.iter().map(Array::layout));
    let is_packed = |(index, array): (usize, &Array)| {
        let bytes = (WIDTH * array.dtype.size()).min(16);
        array.address.is_multiple_of(bytes as u64) && walk.has_aligned_runs(index, bytes / array.dtype.size())
    };
    let packed: u64 = arrays.iter().enumerate().map(|array| u64::from(is_packed(array)) << array.0).sum();
    let (run, threads) = (walk.sizes[0], walk.sizes[0].div_ceil(WIDTH));
    // Where a thread cannot store its elements at once, neighbouring threads take neighbouring elements.
    let (gap, packed) = if packed & 1 == 1 { (1, packed) } else { (threads, 0) };
    walk.sizes[0] = threads;

    let is_wide = arrays.iter().any(|array| array.layout().span() > i32::MAX as usize);
    let (source, function) = kernel_of(chain, is_wide);
    let mut job = walk.words();
    job.extend([run as u64, gap as u64, packed]);
    job.extend(arrays.iter().map(|array| array.address).chain(settings).chain([0]));
    // SAFETY: the walk follows each array's own strides over their common shape, and reaches an array eight elements at
    // a time only where it is aligned. A thread alone reads and writes its elements of the outputs, and reads first.
    unsafe { call.launch(source, function, CudaGrid::covering(walk.count()), &[words(&job)]) }
}

pub(super) fn kernel_of(chain: &Chain, is_wide: bool) -> Named {
    let source = *SOURCES.lock().entry((chain.form(), is_wide)).or_insert_with(|| {
        Box::leak(Box::new(CudaSource::new("a chain of elementwise ops", chain_code(chain, is_wide).leak())))
    });
    (source, "chain_any")
}

/// The arrays and the settings, in the order in which [`chain_code`] numbers them.
fn arguments(chain: &Chain, inputs: &[Array], outputs: &[Array]) -> (SmallVec<[Array; 6]>, SmallVec<[u64; 8]>) {
    let (mut arrays, mut settings) = (SmallVec::from_slice(outputs), SmallVec::new());
    let mut positions = chain.positions.iter().map(|layout| {
        let mut array = outputs[0];
        (array.address, array.strides) = (layout.offset as u64, layout.strides);
        array
    });
    let float = |value: f32| u64::from(value.to_bits());
    for term in &chain.terms {
        match term.source {
            Source::Input(input) => arrays.push(inputs[input]),
            Source::Output(output) => arrays.push(outputs[output]),
            Source::Op(op, _) => {
                arrays.extend(op.is_positional().then(|| positions.next().expect("each has its positions")));
                match op {
                    MapOp::Fill(value) if term.dtype == DType::I32 => settings.push(value as i32 as u64),
                    MapOp::Fill(value) if term.dtype == DType::U8 => settings.push((value as u8).into()),
                    MapOp::Fill(value) => settings.push(float(value as f32)),
                    MapOp::Count { start } => settings.push(start as u64),
                    MapOp::Bernoulli { seed, probability } => settings.extend([seed, float(probability)]),
                    _ => op.for_each_setting(|setting| settings.push(float(setting))),
                }
            }
        }
    }
    assert!(arrays.len() <= Chain::MAX_ARRAYS, "a chain has {} arrays", arrays.len());
    (arrays, settings)
}
