use ebbtide_device::{
    Array, CudaCall, CudaSource, DType, Result,
    kernels::{AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, UpsampleNearest, UpsampleNearestBackward, Window},
};

use super::{
    check,
    divisor::divisor,
    maps::{MAX_SIDE, Maps, Sources, sources},
    pack::{Pack, packed},
    words,
};

static SOURCES: Sources = sources!("pool.cu");

/// The kernels' `Window`, which makes the map `y` from `x`.
#[track_caller]
fn window_fields(window: Window, x: &Array, y: &Array) -> Vec<u64> {
    let Window { size, stride, padding, dilation, counts_padding } = window;
    let ([_, _, inputs @ ..], [_, _, outputs @ ..]) = (x.shape.as_volume(), y.shape.as_volume());
    let fits = |axis: usize| {
        [size, stride, dilation].iter().all(|values| (1..=MAX_SIDE).contains(&values[axis]))
            && window.reach(axis) <= MAX_SIDE
            && padding[axis] <= size[axis] / 2
            && outputs[axis].saturating_sub(1) * stride[axis] < (inputs[axis] + padding[axis]).min(MAX_SIDE)
    };
    assert!((0..3).all(fits) && window.taps() <= MAX_SIDE, "{window:?} cannot take {x:?} to {y:?}");
    let plain = [size, padding].map(|sides| sides.map(|value| value as u64));
    let divisors = [stride, dilation].map(|sides| sides.map(divisor));
    let flags = [window.winner_dtype() != DType::U8, counts_padding].map(u64::from);
    [plain.as_flattened(), divisors.as_flattened().as_flattened(), &flags].concat()
}

fn source_of_max(window: Window, maps: &Maps) -> &'static CudaSource {
    SOURCES.get(maps.are_volumes || window.dilation != [1; 3] || window.winner_dtype() != DType::U8)
}

fn source_of_mean(window: Window, x: &Array, y: &Array, maps: &Maps) -> &'static CudaSource {
    assert!(window.dilation == [1; 3], "a mean has no dilation: {window:?}");
    let ([_, _, inputs @ ..], [_, _, outputs @ ..]) = (x.shape.as_volume(), y.shape.as_volume());
    let all_count = |axis: usize| {
        let end = outputs[axis].saturating_sub(1) * window.stride[axis] + window.size[axis];
        (window.counts_padding || window.padding[axis] == 0) && end <= inputs[axis] + 2 * window.padding[axis]
    };
    SOURCES.get(maps.are_volumes || !(0..3).all(all_count))
}

#[track_caller]
fn winners_address(winners: &Array, pooled: &Array, window: Window) -> u64 {
    check::laid_out_like(winners, window.winner_dtype(), pooled);
    assert!(winners.count() == 0 || winners.address.is_multiple_of(8), "the winners {winners:?} are not aligned");
    winners.address
}

pub(crate) fn max_pool(&MaxPool(window): &MaxPool, call: &CudaCall) -> Result<()> {
    let [x] = check::exactly(call.inputs);
    let (y, winners) = match call.outputs {
        [y] => (y, 0),
        [y, winners] => (y, winners_address(winners, y, window)),
        outputs => panic!("max pooling has one or two outputs, got {outputs:?}"),
    };
    let (maps, fields) = (Maps::new(x, y), window_fields(window, x, y));
    let arguments = [x.into(), y.into(), winners.into(), words(&maps.fields), words(&fields)];
    // SAFETY: each thread writes its own pack, and clips its window to `x`.
    unsafe { call.launch(source_of_max(window, &maps), packed!("max_pool", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn max_pool_backward(&MaxPoolBackward(window): &MaxPoolBackward, call: &CudaCall) -> Result<()> {
    let ([dy, winners], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let winners = winners_address(winners, dy, window);
    let (maps, fields) = (Maps::new(dy, dx), window_fields(window, dx, dy));
    let arguments = [dy.into(), winners.into(), dx.into(), words(&maps.fields), words(&fields)];
    // SAFETY: each thread writes its own pack, and clips its reads to `dy`. A winner is compared, never followed.
    unsafe { call.launch(source_of_max(window, &maps), packed!("max_pool_backward", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn avg_pool(&AvgPool(window): &AvgPool, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (maps, fields) = (Maps::new(x, y), window_fields(window, x, y));
    let arguments = [x.into(), y.into(), words(&maps.fields), words(&fields)];
    // SAFETY: each thread writes its own pack, and clips its window to `x`.
    unsafe { call.launch(source_of_mean(window, x, y, &maps), packed!("avg_pool", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn avg_pool_backward(&AvgPoolBackward(window): &AvgPoolBackward, call: &CudaCall) -> Result<()> {
    let ([dy], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (maps, fields) = (Maps::new(dy, dx), window_fields(window, dx, dy));
    let arguments = [dy.into(), dx.into(), words(&maps.fields), words(&fields)];
    // SAFETY: each thread writes its own pack, and clips its reads to `dy`.
    unsafe {
        call.launch(
            source_of_mean(window, dx, dy, &maps),
            packed!("avg_pool_backward", maps.pack),
            maps.grid,
            &arguments,
        )
    }
}

pub(crate) fn upsample(_: &UpsampleNearest, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let maps = Maps::new(x, y);
    assert!(x.count() > 0 || y.count() == 0, "upsampling cannot make {:?} from the empty {:?}", y.shape, x.shape);
    // SAFETY: each thread writes its own pack, and a position scaled to the sides of `x` lies within them.
    unsafe {
        call.launch(
            SOURCES.get(maps.are_volumes),
            packed!("upsample", maps.pack),
            maps.grid,
            &[x.into(), y.into(), words(&maps.fields)],
        )
    }
}

pub(crate) fn upsample_backward(kernel: &UpsampleNearestBackward, call: &CudaCall) -> Result<()> {
    let ([dy], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let maps = Maps::new(dy, dx);
    let arguments = [dy.into(), dx.into(), words(&maps.fields), kernel.accumulate.into()];
    // SAFETY: each thread writes its own pack, and the blocks that they read partition `dy`.
    unsafe {
        call.launch(SOURCES.get(maps.are_volumes), packed!("upsample_backward", maps.pack), maps.grid, &arguments)
    }
}
