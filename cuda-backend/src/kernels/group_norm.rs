use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, Result,
    kernels::{GroupNormFactors, GroupNormGradFactors, REDUCTION_WORKSPACE},
};

use super::{
    check::{self, f32_pointer},
    divisor::divisor,
    pack::{Pack, packed},
    tiling::{BLOCK_THREADS, Tiling},
    words,
};

static SOURCE: CudaSource = source!("row_team.cuh", "sample_norm.cuh", "group_norm.cu");

/// Maps of one shape and dtype that are not empty, with their statistics.
struct Grouping {
    images: usize,
    channels: usize,
    groups: usize,
    pixels: usize,
    pack: Pack,
    statistics: CudaArg<'static>,
}

impl Grouping {
    #[track_caller]
    fn new(maps: &[&Array], statistics: &Array) -> Self {
        let ([images, channels, height, width], [_, groups, _]) = (check::float_map(maps[0]), statistics.dims());
        maps.iter().for_each(|map| check::laid_out_like(map, maps[0].dtype, maps[0]));
        assert!(maps[0].count() > 0 && channels.is_multiple_of(groups), "{:?} makes no {groups} groups", maps[0]);
        let (pack, statistics) = (Pack::widest(channels, maps), f32_pointer(statistics, &[images, groups, 2]));
        Self { images, channels, groups, pixels: height * width, pack, statistics }
    }

    fn per_image<const N: usize>(&self, arrays: &[Array]) -> [CudaArg<'static>; N] {
        check::exactly(arrays).each_ref().map(|array| f32_pointer(array, &[self.images, self.channels]))
    }

    /// Launches a function that sums over the pixels, and one that finishes each group. The call's last two outputs take
    /// the sums.
    ///
    /// # Safety
    /// Each comes with its first arguments, which have these shapes.
    unsafe fn launch(&self, [sum, finish]: [(&'static str, &[CudaArg]); 2], call: &CudaCall) -> Result<()> {
        const HALF: usize = REDUCTION_WORKSPACE / 2;
        let Self { images, channels, groups, pixels, pack, .. } = *self;
        let room = HALF / size_of::<f32>() / (images * channels);
        let tiling = Tiling::wave([images, pixels, channels / pack.width()], 32, room);
        let totals = self.per_image::<2>(&call.outputs[call.outputs.len() - 2..]);
        let partials =
            if tiling.splits == 1 { totals } else { [0, HALF].map(|at| (call.workspace + at as u64).into()) };
        let sizes = [images, groups, channels / groups, pixels, tiling.splits].map(|size| size as u64);
        let block_for_each_group = CudaGrid::new([images * groups, 1, 1], BLOCK_THREADS);
        // SAFETY: the caller vouches for the operands, and each half of the workspace has room for every split's sums.
        unsafe {
            call.launch(&SOURCE, sum.0, tiling.grid(), &[sum.1, &partials, &[words(&tiling.words())]].concat())?;
            call.launch(
                &SOURCE,
                finish.0,
                block_for_each_group,
                &[finish.1, &partials, &totals, &[words(&sizes)]].concat(),
            )
        }
    }
}

pub(crate) fn factors(kernel: &GroupNormFactors, call: &CudaCall) -> Result<()> {
    let ([x, weight], [statistics, _, _]) = (check::exactly(&call.inputs[..2]), check::exactly(call.outputs));
    let grouping @ Grouping { channels, pack, statistics, .. } = Grouping::new(&[x], statistics);
    let bias = call.inputs.get(2).map_or(0_u64.into(), |bias| f32_pointer(bias, &[channels]));
    let finish = [x.into(), f32_pointer(weight, &[channels]), bias, kernel.eps.into(), statistics];
    // SAFETY: the shapes agree, and the kernel does not follow a null bias.
    unsafe { grouping.launch([(packed!("sum_moments", pack), &[x.into()]), ("finish_factors_any", &finish)], call) }
}

pub(crate) fn grad_factors(_: &GroupNormGradFactors, call: &CudaCall) -> Result<()> {
    let ([dy, x, statistics, weight], [factors @ .., _, _]) =
        (check::exactly(call.inputs), check::exactly::<5>(call.outputs));
    let grouping @ Grouping { channels, groups, pack, statistics, .. } = Grouping::new(&[dy, x], statistics);
    let (members, [scale, slope, level]) = (divisor(channels / groups), grouping.per_image(factors));
    let sum = [dy.into(), x.into(), statistics, words(&members)];
    let finish = [statistics, f32_pointer(weight, &[channels]), scale, slope, level];
    // SAFETY: the shapes agree.
    unsafe { grouping.launch([(packed!("sum_gradients", pack), &sum), ("finish_gradients_any", &finish)], call) }
}
