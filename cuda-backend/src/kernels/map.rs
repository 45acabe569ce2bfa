use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{Map, MapOp},
};

use super::{
    check,
    walk::{MAX_ARRAYS, Walk},
    words,
};

static SOURCE: CudaSource = source!("map.cu");

/// From this many elements on, a flat array of odd length is worth a second launch for its last few.
const WORTH_TWO_LAUNCHES: usize = 1 << 16;

/// In the order of `Opcode` in `map.cu`.
#[derive(Clone, Copy)]
enum Opcode {
    Fill,
    Copy,
    CopyBf16Bits,
    Affine,
    Relu,
    Exp,
    Log,
    Sqrt,
    Sigmoid,
    Tanh,
    Clamp,
    Add,
    Sub,
    Mul,
    Div,
    AddRelu,
    Lerp,
    ReluBackward,
    SigmoidBackward,
    TanhBackward,
    ClampBackward,
    Bce,
    SmoothL1,
    MulAdd,
    BceBackward,
    SmoothL1Backward,
}

pub(super) fn elementwise(kernel: &Map, call: &CudaCall) -> Result<()> {
    let [output] = check::exactly(call.outputs);
    map(*kernel, call.inputs, output, call)
}

/// Enqueues `map` on arrays that lie within those of `call` or its workspace.
pub(crate) fn map(map: Map, inputs: &[Array], output: &Array, call: &CudaCall) -> Result<()> {
    let arity = map.op.arity();
    assert!(
        inputs.len() + usize::from(map.in_place.is_some()) == arity
            && map.in_place.is_none_or(|operand| operand < arity)
            && inputs.iter().all(|input| input.shape == output.shape)
            && output.layout().is_writable(),
        "{map:?} cannot take {inputs:?} to {output:?}"
    );
    if output.count() == 0 {
        return Ok(());
    }
    let mut arrays = [*output; MAX_ARRAYS];
    for (operand, input) in (0..arity).filter(|&operand| map.in_place != Some(operand)).zip(inputs) {
        arrays[1 + operand] = *input;
    }
    let (opcode, settings) = encode(map.op, &mut arrays);
    let mut pass = Pass { arrays, arity, opcode, settings };

    let walk = Walk::new(output.shape, &arrays.map(|array| array.strides)[..=arity]);
    let run = walk.axes[0].size;
    if !pass.is_packed(&walk, 0) {
        pass.launch(&walk, 1, call)
    } else if run.is_multiple_of(8) {
        pass.launch(&walk, 8, call)
    } else if walk.rank == 1 && run >= WORTH_TWO_LAUNCHES {
        let head = run / 8 * 8;
        pass.launch(&walk.with_innermost_size(head), 8, call)?;
        for (array, stride) in pass.arrays.iter_mut().zip(walk.axes[0].strides) {
            array.address += (head * stride * array.dtype.size()) as u64;
        }
        pass.launch(&walk.with_innermost_size(run - head), 1, call)
    } else {
        pass.launch(&walk, 1, call)
    }
}

/// An op as the kernel takes it.
struct Pass {
    /// The output, then the operands. The kernel ignores the rest.
    arrays: [Array; MAX_ARRAYS],
    arity: usize,
    opcode: Opcode,
    settings: [f32; 2],
}

impl Pass {
    /// Whether an array can be reached 16 bytes at a time.
    fn is_packed(&self, walk: &Walk, index: usize) -> bool {
        let Array { dtype, address, .. } = self.arrays[index];
        dtype.is_float() && address.is_multiple_of(16) && walk.has_aligned_runs(index, 16 / dtype.size())
    }

    fn launch(&self, walk: &Walk, width: usize, call: &CudaCall) -> Result<()> {
        let functions = match width {
            8 => ["map0_by8", "map1_by8", "map2_by8", "map3_by8"],
            _ => ["map0_by1", "map1_by1", "map2_by1", "map3_by1"],
        };
        let packed = (0..=self.arity).map(|index| u64::from(self.is_packed(walk, index)) << index).sum();
        let fields = walk.words(width, packed);
        let ([out, a, b, c], [p, q]) = (self.arrays.each_ref().map(Into::into), self.settings.map(Into::into));
        let arguments = [out, a, b, c, words(&fields), (self.opcode as i32).into(), p, q];
        // SAFETY: the walk follows each array's own strides over their common shape, and reaches an array 16 bytes at
        // a time only where it is aligned. No two threads write one element.
        unsafe { call.launch(&SOURCE, functions[self.arity], CudaGrid::covering(walk.count() / width), &arguments) }
    }
}

/// The opcode and its settings. An `i32` would lose digits as a float, so fills and copies pass its bits off as `f32`.
fn encode(op: MapOp, [output, first, ..]: &mut [Array; MAX_ARRAYS]) -> (Opcode, [f32; 2]) {
    let plain = |opcode| (opcode, [0.0; 2]);
    match op {
        MapOp::Fill(value) => {
            let value = match output.dtype {
                DType::I32 => {
                    output.dtype = DType::F32;
                    f32::from_bits((value as i32).cast_unsigned())
                }
                DType::U8 => f32::from(value as u8),
                _ => value as f32,
            };
            (Opcode::Fill, [value, 0.0])
        }
        MapOp::Copy => match (first.dtype, output.dtype) {
            (DType::BF16, DType::BF16) | (DType::F16, DType::F16) => {
                (first.dtype, output.dtype) = (DType::BF16, DType::BF16);
                plain(Opcode::CopyBf16Bits)
            }
            (DType::I32, DType::I32) => {
                (first.dtype, output.dtype) = (DType::F32, DType::F32);
                plain(Opcode::Copy)
            }
            _ => plain(Opcode::Copy),
        },
        MapOp::Affine { scale, shift } => (Opcode::Affine, [scale, shift]),
        MapOp::Relu => plain(Opcode::Relu),
        MapOp::Exp => plain(Opcode::Exp),
        MapOp::Log => plain(Opcode::Log),
        MapOp::Sqrt => plain(Opcode::Sqrt),
        MapOp::Sigmoid => plain(Opcode::Sigmoid),
        MapOp::Tanh => plain(Opcode::Tanh),
        MapOp::Clamp { min, max } => (Opcode::Clamp, [min, max]),
        MapOp::Add => plain(Opcode::Add),
        MapOp::Sub => plain(Opcode::Sub),
        MapOp::Mul { scale } => (Opcode::Mul, [scale, 0.0]),
        MapOp::Div => plain(Opcode::Div),
        MapOp::AddRelu => plain(Opcode::AddRelu),
        MapOp::Lerp { weight } => (Opcode::Lerp, [weight, 0.0]),
        MapOp::ReluBackward => plain(Opcode::ReluBackward),
        MapOp::SigmoidBackward => plain(Opcode::SigmoidBackward),
        MapOp::TanhBackward => plain(Opcode::TanhBackward),
        MapOp::ClampBackward { min, max } => (Opcode::ClampBackward, [min, max]),
        MapOp::BceWithLogits => plain(Opcode::Bce),
        MapOp::SmoothL1 { beta } => (Opcode::SmoothL1, [beta, 0.0]),
        MapOp::MulAdd => plain(Opcode::MulAdd),
        MapOp::BceWithLogitsBackward => plain(Opcode::BceBackward),
        MapOp::SmoothL1Backward { beta } => (Opcode::SmoothL1Backward, [beta, 0.0]),
    }
}
