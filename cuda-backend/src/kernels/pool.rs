use ebbtide_device::{
    Array, CudaCall, CudaSource, DType, Result,
    kernels::{AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, UpsampleNearest, UpsampleNearestBackward, Window},
};

use super::{
    check,
    divisor::divisor,
    maps::{MAX_SIDE, Maps},
    pack::{Pack, packed},
    words,
};

static SOURCE: CudaSource = source!("maps.cuh", "pool.cu");

/// The kernels' `Window`, which makes the map `pooled`.
#[track_caller]
fn window_fields(window: Window, pooled: &Array) -> Vec<u64> {
    let Window { size, stride, padding } = window;
    let fits = |axis: usize| {
        (1..=MAX_SIDE).contains(&size[axis])
            && (1..=MAX_SIDE).contains(&stride[axis])
            && padding[axis] <= size[axis] / 2
            && pooled.shape[2 + axis].saturating_sub(1) * stride[axis] <= MAX_SIDE
    };
    assert!(fits(0) && fits(1) && size[0] * size[1] <= MAX_SIDE, "{window:?} cannot make {pooled:?}");
    let plain = [size, padding].map(|pair| pair.map(|value| value as u64));
    [plain.as_flattened(), stride.map(divisor).as_flattened()].concat()
}

#[track_caller]
fn winners_address(winners: &Array, pooled: &Array, window: Window) -> u64 {
    assert!(window.size[0] * window.size[1] <= 256, "a byte cannot name the winner in {window:?}");
    check::laid_out_like(winners, DType::U8, pooled);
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
    let (maps, window) = (Maps::new(x, y), window_fields(window, y));
    let arguments = [x.into(), y.into(), winners.into(), words(&maps.fields), words(&window)];
    // SAFETY: each thread writes its own pack, and clips its window to `x`.
    unsafe { call.launch(&SOURCE, packed!("max_pool", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn max_pool_backward(&MaxPoolBackward(window): &MaxPoolBackward, call: &CudaCall) -> Result<()> {
    let ([dy, winners], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let winners = winners_address(winners, dy, window);
    let (maps, window) = (Maps::new(dy, dx), window_fields(window, dy));
    let arguments = [dy.into(), winners.into(), dx.into(), words(&maps.fields), words(&window)];
    // SAFETY: each thread writes its own pack, and clips its reads to `dy`. A winner is compared, never followed.
    unsafe { call.launch(&SOURCE, packed!("max_pool_backward", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn avg_pool(&AvgPool(window): &AvgPool, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (maps, window) = (Maps::new(x, y), window_fields(window, y));
    let arguments = [x.into(), y.into(), words(&maps.fields), words(&window)];
    // SAFETY: each thread writes its own pack, and clips its window to `x`.
    unsafe { call.launch(&SOURCE, packed!("avg_pool", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn avg_pool_backward(&AvgPoolBackward(window): &AvgPoolBackward, call: &CudaCall) -> Result<()> {
    let ([dy], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (maps, window) = (Maps::new(dy, dx), window_fields(window, dy));
    let arguments = [dy.into(), dx.into(), words(&maps.fields), words(&window)];
    // SAFETY: each thread writes its own pack, and clips its reads to `dy`.
    unsafe { call.launch(&SOURCE, packed!("avg_pool_backward", maps.pack), maps.grid, &arguments) }
}

pub(crate) fn upsample(_: &UpsampleNearest, call: &CudaCall) -> Result<()> {
    let ([x], [y]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let maps = Maps::new(x, y);
    assert!(x.count() > 0 || y.count() == 0, "upsampling cannot make {:?} from the empty {:?}", y.shape, x.shape);
    // SAFETY: each thread writes its own pack, and a position scaled to the sides of `x` lies within them.
    unsafe {
        call.launch(&SOURCE, packed!("upsample", maps.pack), maps.grid, &[x.into(), y.into(), words(&maps.fields)])
    }
}

pub(crate) fn upsample_backward(kernel: &UpsampleNearestBackward, call: &CudaCall) -> Result<()> {
    let ([dy], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let maps = Maps::new(dy, dx);
    let arguments = [dy.into(), dx.into(), words(&maps.fields), kernel.accumulate.into()];
    // SAFETY: each thread writes its own pack, and the rectangles that they read partition `dy`.
    unsafe { call.launch(&SOURCE, packed!("upsample_backward", maps.pack), maps.grid, &arguments) }
}
