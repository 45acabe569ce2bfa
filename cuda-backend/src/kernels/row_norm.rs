use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, Result,
    kernels::{REDUCTION_WORKSPACE, RowNorm, RowNormBackward, RowNormParamGrads},
};

use super::{
    check::{self, f32_pointer},
    pack::{Pack, packed},
    row_team::RowTeams,
    tiling::{BLOCK_THREADS, Tiling, WAVE_BLOCKS},
    words,
};

pub(super) static SOURCE: CudaSource = source!("row_team.cuh", "sample_norm.cuh", "row_norm.cu");

/// `MAX_HOLDERS` in the kernels.
const MAX_HOLDERS: usize = 512;
const NULL: CudaArg = CudaArg::U64(0);

/// The kernels' `Holders`: a thread for each pack of a row.
struct Holders {
    rows: usize,
    width: usize,
    lanes: usize,
}

impl Holders {
    /// If the rows are whole packs, and fit a block.
    fn of(&RowTeams { rows, width, pack, .. }: &RowTeams) -> Option<Self> {
        let packs = width / pack.width();
        let lanes = if packs <= 32 { packs.next_power_of_two() } else { packs.next_multiple_of(32) };
        let fits = pack.width() > 1 && width.is_multiple_of(pack.width()) && (1..=MAX_HOLDERS).contains(&packs);
        fits.then_some(Self { rows, width, lanes })
    }

    /// Of blocks with about so many threads. There is always one, which writes the sums of no rows.
    fn grid(&self, threads: usize, max_blocks: usize) -> CudaGrid {
        let teams = (threads / self.lanes).max(1);
        CudaGrid::new([self.rows.div_ceil(2 * teams).clamp(1, max_blocks), 1, 1], teams * self.lanes)
    }

    /// A kernel's own arguments, followed by those of its `Holders`.
    fn after<'a>(&self, own: &[CudaArg<'a>]) -> Vec<CudaArg<'a>> {
        [own, &[self.rows.into(), self.width.into(), (self.lanes as i32).into()]].concat()
    }
}

/// The gradient of the weight and perhaps of the bias, each summed in parts that share the workspace.
struct ParamGrads<'a> {
    outputs: &'a [Array],
    width: usize,
    call: &'a CudaCall<'a>,
}

impl ParamGrads<'_> {
    fn room(&self) -> usize {
        REDUCTION_WORKSPACE / self.outputs.len().max(1)
    }

    fn max_parts(&self) -> usize {
        (self.room() / size_of::<f32>() / self.width.max(1)).max(1)
    }

    /// Where a kernel leaves so many parts of each. A single one is the result.
    fn parts(&self, parts: usize) -> [CudaArg<'static>; 2] {
        [0, 1].map(|index| match self.outputs.get(index) {
            None => NULL,
            Some(output) if parts == 1 => f32_pointer(output, &[self.width]),
            Some(_) => (self.call.workspace + (index * self.room()) as u64).into(),
        })
    }

    fn finish(&self, parts: usize) -> Result<()> {
        if parts == 1 || self.outputs.is_empty() {
            return Ok(());
        }
        assert!(parts <= self.max_parts(), "the workspace has no room for {parts} parts");
        let arguments = [self.parts(parts), self.parts(1), [parts.into(), self.width.into()]];
        let grid = CudaGrid::new([self.width.div_ceil(8), self.outputs.len(), 1], BLOCK_THREADS);
        // SAFETY: the parts lie in the workspace, and the grid has a layer for each output that exists.
        unsafe { self.call.launch(&SOURCE, "finish_param_grads_any", grid, arguments.as_flattened()) }
    }

    /// In a pass of their own.
    fn sum(&self, [dy, x, statistics]: &[Array; 3]) -> Result<()> {
        let rows = check::floats::<2>(x)[0];
        check::laid_out_like(dy, x.dtype, x);
        let pack = Pack::widest(self.width, &[dy, x]);
        let tiling = Tiling::wave([1, rows, self.width / pack.width()], 32, self.max_parts());
        let ([products, sums], fields) = (self.parts(tiling.splits), tiling.words());
        let arguments = [dy.into(), x.into(), f32_pointer(statistics, &[rows, 2]), products, sums, words(&fields)];
        // SAFETY: the tiling has the shape of both matrices, and no more splits than there is room for.
        unsafe { self.call.launch(&SOURCE, packed!("param_grads", pack), tiling.grid(), &arguments) }?;
        self.finish(tiling.splits)
    }
}

pub(crate) fn forward(kernel: &RowNorm, call: &CudaCall) -> Result<()> {
    let ([x, weight], [y, statistics]) = (check::exactly(&call.inputs[..2]), check::exactly(call.outputs));
    let teams @ RowTeams { rows, width, pack, .. } = RowTeams::new(&[x, y]);
    let (weight, statistics) = (f32_pointer(weight, &[width]), f32_pointer(statistics, &[rows, 2]));
    let bias = call.inputs.get(2).map_or(NULL, |bias| f32_pointer(bias, &[width]));
    let own = [x.into(), weight, bias, y.into(), statistics, kernel.centred.into(), kernel.eps.into()];
    let (function, grid, arguments) = match Holders::of(&teams) {
        Some(holders) => {
            (packed!("held_forward", pack), holders.grid(BLOCK_THREADS, 8 * WAVE_BLOCKS), holders.after(&own))
        }
        None => (packed!("swept_forward", pack), teams.grid(), teams.after(&own)),
    };
    // SAFETY: the shapes agree, and neither kernel follows a null bias.
    unsafe { call.launch(&SOURCE, function, grid, &arguments) }
}

pub(crate) fn backward(kernel: &RowNormBackward, call: &CudaCall) -> Result<()> {
    let ([dy, x, statistics, weight], dx) = (check::exactly(call.inputs), &call.outputs[0]);
    let teams @ RowTeams { rows, width, pack, .. } = RowTeams::new(&[dy, x, dx]);
    let parameters = ParamGrads { outputs: &call.outputs[1..], width, call };
    assert_eq!(parameters.outputs.len(), kernel.parameters, "the workspace is for so many gradients");
    let (weight, statistics) = (f32_pointer(weight, &[width]), f32_pointer(statistics, &[rows, 2]));
    let own = [dy.into(), x.into(), statistics, weight, dx.into(), kernel.centred.into(), kernel.accumulate.into()];
    let Some(holders) = Holders::of(&teams) else {
        if kernel.parameters > 0 {
            parameters.sum(check::exactly(&call.inputs[..3]))?;
        }
        // SAFETY: the shapes agree.
        return unsafe { call.launch(&SOURCE, packed!("swept_backward", pack), teams.grid(), &teams.after(&own)) };
    };
    // One block fills a multiprocessor.
    let grid = holders.grid(MAX_HOLDERS, (WAVE_BLOCKS / 2).min(parameters.max_parts()));
    let arguments = holders.after(&[&own[..], &parameters.parts(grid.blocks[0])].concat());
    // SAFETY: the shapes agree, there is room for a part from each block, and the kernel does not follow a null.
    unsafe { call.launch(&SOURCE, packed!("held_backward", pack), grid, &arguments) }?;
    parameters.finish(grid.blocks[0])
}

pub(crate) fn param_grads(_: &RowNormParamGrads, call: &CudaCall) -> Result<()> {
    let [width] = call.outputs[0].dims();
    assert_eq!(call.inputs[1].shape[1], width, "a gradient has the width of the rows");
    ParamGrads { outputs: call.outputs, width, call }.sum(check::exactly(call.inputs))
}
