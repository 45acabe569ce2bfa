//! LSTM and GRU layers. Each step is a product on cuBLASLt and one kernel of ours.

use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Layout, Result,
    kernels::{MATMUL_WORKSPACE, MatMul, Recurrence, RecurrentBackward, RecurrentCell, RecurrentForward},
};

use super::{check, divisor::divisor, epilogue, words};
use crate::matmul::MatMuls;

static SOURCE: CudaSource = source!("recurrent.cu");

/// The function of this name for a dtype.
macro_rules! typed {
    ($name:literal, $dtype:expr) => {
        match $dtype {
            DType::F32 => concat!($name, "_f32"),
            DType::BF16 => concat!($name, "_bf16"),
            DType::F16 => concat!($name, "_f16"),
            other => panic!("a recurrence cannot take {other}"),
        }
    };
}

pub(crate) fn forward(
    &RecurrentForward(sizes): &RecurrentForward,
    call: &CudaCall,
    matmuls: &mut MatMuls,
) -> Result<()> {
    let ([projected, weight, bias, first_hidden, first_memory, lengths @ ..], [y, hidden, memory, kept @ ..]) =
        (call.inputs, call.outputs)
    else {
        panic!("a recurrence got the wrong number of arrays")
    };
    let (Recurrence { batch, units, dtype, .. }, width) = (sizes, sizes.gate_width());
    check::row_major(weight, dtype, &[width, units]);
    check::row_major(bias, DType::F32, &[width]);
    let sequence = |array, dtype, parts| checked_address(array, dtype, &sizes.sequence_shape(parts));
    let [sums, memories, hiddens] = match kept {
        [] => [0; 3],
        _ => {
            let [sums, memories, hiddens] = check::exactly(kept);
            [sequence(sums, dtype, Recurrence::SUMS), sequence(memories, DType::F32, 1), sequence(hiddens, dtype, 1)]
        }
    };
    let mut product = matrix(memory, 0, [batch, width]);
    product.address = call.workspace + MATMUL_WORKSPACE as u64;
    let arrays = [
        sequence(projected, dtype, sizes.cell.gates()),
        product.address,
        bias.address,
        sequence(y, dtype, 1),
        start_state(sizes, first_hidden, hidden, dtype, call)?,
        start_state(sizes, first_memory, memory, DType::F32, call)?,
        sums,
        memories,
        hiddens,
    ];
    let function = match sizes.cell {
        RecurrentCell::Lstm => typed!("lstm_forward", dtype),
        RecurrentCell::Gru => typed!("gru_forward", dtype),
    };

    let mut transposed = matrix(weight, 0, [units, width]);
    transposed.strides = Layout::in_order(transposed.shape, &[0, 2, 1]).strides;
    let (factors, product) = ([matrix(hidden, 0, [batch, units]), transposed], [product]);
    let (mut job, grid) = (step_words(sizes, lengths), CudaGrid::covering(batch * units));
    for step in sizes.order() {
        matmuls.multiply(&MatMul::plain(sizes.tf32), &call.on(&factors, &product))?;
        job[0] = step as u64;
        // SAFETY: the words are a `Step` and a `Forward`. Each array has been checked against the sizes, the workspace
        // has room for the product, and a thread touches only its own unit of this step.
        unsafe { call.launch(&SOURCE, function, grid, &[words(&job), words(&arrays)])? };
    }
    Ok(())
}

pub(crate) fn backward(
    &RecurrentBackward(sizes): &RecurrentBackward,
    call: &CudaCall,
    matmuls: &mut MatMuls,
) -> Result<()> {
    let ([sums, memories, weight, dy, d_last_hidden, d_last_memory, lengths @ ..], [d_hidden, d_memory, d_gates @ ..]) =
        (call.inputs, call.outputs)
    else {
        panic!("a recurrence's gradient got the wrong number of arrays")
    };
    let (Recurrence { batch, units, dtype, .. }, width) = (sizes, sizes.gate_width());
    let (function, [d_projected, d_recurrent]) = match sizes.cell {
        RecurrentCell::Lstm => (typed!("lstm_backward", dtype), [&check::exactly::<1>(d_gates)[0]; 2]),
        RecurrentCell::Gru => (typed!("gru_backward", dtype), check::exactly(d_gates).each_ref()),
    };
    check::row_major(weight, dtype, &[width, units]);
    let sequence = |array, dtype, parts| checked_address(array, dtype, &sizes.sequence_shape(parts));
    let arrays = [
        sequence(sums, dtype, Recurrence::SUMS),
        sequence(memories, DType::F32, 1),
        sequence(dy, dtype, 1),
        start_state(sizes, d_last_hidden, d_hidden, DType::F32, call)?,
        start_state(sizes, d_last_memory, d_memory, DType::F32, call)?,
        sequence(d_projected, dtype, sizes.cell.gates()),
        sequence(d_recurrent, dtype, sizes.cell.gates()),
    ];

    let adding = MatMul { accumulate: true, ..MatMul::plain(sizes.tf32) };
    let (weight, total) = (matrix(weight, 0, [width, units]), [matrix(d_hidden, 0, [batch, units])]);
    let (mut job, grid) = (step_words(sizes, lengths), CudaGrid::covering(batch * units));
    for step in sizes.order().rev() {
        job[0] = step as u64;
        // SAFETY: the words are a `Step` and a `Backward`. Each array has been checked against the sizes, and a thread
        // touches only its own unit of this step.
        unsafe { call.launch(&SOURCE, function, grid, &[words(&job), words(&arrays)])? };
        matmuls.multiply(&adding, &call.on(&[matrix(d_recurrent, step, [batch, width]), weight], &total))?;
    }
    Ok(())
}

#[track_caller]
fn checked_address(array: &Array, dtype: DType, shape: &[usize]) -> u64 {
    check::row_major(array, dtype, shape);
    array.address
}

/// Copies `first` to the output that the steps update, and gives that one's address.
fn start_state(sizes: Recurrence, first: &Array, running: &Array, dtype: DType, call: &CudaCall) -> Result<u64> {
    [first, running].into_iter().for_each(|state| check::row_major(state, dtype, &sizes.state_shape()));
    epilogue::copy(*first, running, call).map(|()| running.address)
}

/// The kernels' `Step`, at step 0.
fn step_words(sizes: Recurrence, lengths: &[Array]) -> [u64; 6] {
    let lengths = lengths.first().map_or(0, |lengths| checked_address(lengths, DType::I32, &[sizes.batch]));
    let [units, multiplier, shift] = divisor(sizes.units);
    [0, sizes.batch as u64, units, multiplier, shift, lengths]
}

/// One of the row-major matrices that lie in `array` one after another, as a product takes it.
fn matrix(array: &Array, index: usize, [rows, columns]: [usize; 2]) -> Array {
    let (mut matrix, layout) = (*array, Layout::contiguous([1, rows, columns].into()));
    matrix.address += (index * rows * columns * array.dtype.size()) as u64;
    (matrix.shape, matrix.strides) = (layout.shape, layout.strides);
    matrix
}
