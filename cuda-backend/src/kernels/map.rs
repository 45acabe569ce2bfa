use ebbtide_device::{
    Array, CudaCall, CudaGrid, CudaSource, DType, Result,
    kernels::{Map, MapOp},
};

use super::{
    check,
    opcode::{Opcode, encode},
    walk::{MAX_ARRAYS, Walk},
    words,
};

static SOURCE: CudaSource = source!("map.cu");

/// From this many elements on, a flat array of odd length is worth a second launch for its last few.
const WORTH_TWO_LAUNCHES: usize = 1 << 16;

pub(crate) fn elementwise(kernel: &Map, call: &CudaCall) -> Result<()> {
    let [output] = check::exactly(call.outputs);
    map(*kernel, call.inputs, output, call)
}

/// Enqueues `map` on arrays that lie within those of `call` or its workspace.
pub(super) fn map(map: Map, inputs: &[Array], output: &Array, call: &CudaCall) -> Result<()> {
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
    let special = match map.op {
        MapOp::Sin | MapOp::Cos | MapOp::Pow { .. } => Some("map1_slow"),
        MapOp::SinBackward | MapOp::CosBackward | MapOp::PowBackward { .. } => Some("map2_slow"),
        op => op.is_exact_on(arrays.map(|array| array.dtype)).then_some("map_exactly"),
    };
    let mut args = MapArgs { arrays, arity, opcode, settings, special };

    let walk = Walk::new(output.shape, &arrays.map(|array| array.strides)[..=arity]);
    let run = walk.axes[0].size;
    if special.is_some() || !args.is_packed(&walk, 0) {
        args.launch(&walk, 1, call)
    } else if run.is_multiple_of(8) {
        args.launch(&walk, 8, call)
    } else if walk.rank == 1 && run >= WORTH_TWO_LAUNCHES {
        let head = run / 8 * 8;
        args.launch(&walk.with_innermost_size(head), 8, call)?;
        for (array, stride) in args.arrays.iter_mut().zip(walk.axes[0].strides) {
            array.address += (head * stride * array.dtype.size()) as u64;
        }
        args.launch(&walk.with_innermost_size(run - head), 1, call)
    } else {
        args.launch(&walk, 1, call)
    }
}

/// An op as the kernel takes it.
struct MapArgs {
    /// The output, then the operands. The kernel ignores the rest.
    arrays: [Array; MAX_ARRAYS],
    arity: usize,
    opcode: Opcode,
    settings: [f32; 2],
    /// The function of an op that the usual ones leave out. It takes one element a thread.
    special: Option<&'static str>,
}

impl MapArgs {
    /// Whether an array can be reached 16 bytes at a time, or a `u8` output 8.
    fn is_packed(&self, walk: &Walk, index: usize) -> bool {
        let Array { dtype, address, .. } = self.arrays[index];
        if dtype == DType::U8 {
            return index == 0 && address.is_multiple_of(8) && walk.has_aligned_runs(index, 8);
        }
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
        let function = self.special.unwrap_or(functions[self.arity]);
        // SAFETY: the walk follows each array's own strides over their common shape, and reaches an array 16 bytes at
        // a time only where it is aligned. No two threads write one element.
        unsafe { call.launch(&SOURCE, function, CudaGrid::covering(walk.count() / width), &arguments) }
    }
}
