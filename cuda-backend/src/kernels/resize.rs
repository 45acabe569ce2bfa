use ebbtide_device::{
    Array, CudaCall, DType, Result,
    kernels::{AdaptiveMaxPool, AdaptiveMaxPoolBackward, Filter, Line, Resize, ResizeBackward},
};

use super::{
    check,
    divisor::divisor,
    maps::{Maps, Sources, sources},
    pack::{Pack, packed},
    words,
};

static SOURCES: Sources = sources!("resize.cu");

#[track_caller]
fn maps(read: &Array, written: &Array) -> Maps {
    let maps = Maps::new(read, written);
    assert!(read.count() > 0 || written.count() == 0, "resizing cannot make {written:?} from the empty {read:?}");
    maps
}

fn blend(filter: Filter, backward: bool, call: &CudaCall) -> Result<()> {
    let ([from], [to]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let (maps, [x, y]) = (maps(from, to), if backward { [to, from] } else { [from, to] });
    let lines = [2, 3, 4].map(|axis| {
        let (old, new) = (x.shape.as_volume()[axis], y.shape.as_volume()[axis]);
        let Line { step, offset, scale } = filter.line(old, new);
        [divisor(step as usize), divisor(scale as usize), [offset as u64, old as u64, new as u64]]
    });
    let function = match filter {
        Filter::Mean => packed!("resize_mean", maps.pack),
        Filter::Linear { .. } => packed!("resize_linear", maps.pack),
    };
    let lines = words(lines.as_flattened().as_flattened());
    let arguments = [from.into(), to.into(), words(&maps.fields), lines, backward.into()];
    // SAFETY: each thread writes its own pack, and its spans end within the sides of the map that it reads.
    unsafe { call.launch(SOURCES.get(maps.are_volumes), function, maps.grid, &arguments) }
}

pub(crate) fn forward(&Resize(filter): &Resize, call: &CudaCall) -> Result<()> {
    blend(filter, false, call)
}

pub(crate) fn backward(&ResizeBackward(filter): &ResizeBackward, call: &CudaCall) -> Result<()> {
    blend(filter, true, call)
}

#[track_caller]
fn winners_address(winners: &Array, x: &Array, y: &Array) -> u64 {
    check::laid_out_like(winners, DType::I32, y);
    assert!(x.shape[2..].iter().product::<usize>() <= i32::MAX as usize, "an i32 cannot name each position of {x:?}");
    winners.address
}

pub(crate) fn max_pool(_: &AdaptiveMaxPool, call: &CudaCall) -> Result<()> {
    let [x] = check::exactly(call.inputs);
    let (y, winners) = match call.outputs {
        [y] => (y, 0),
        [y, winners] => (y, winners_address(winners, x, y)),
        outputs => panic!("max pooling has one or two outputs, got {outputs:?}"),
    };
    let maps = maps(x, y);
    let arguments = [x.into(), y.into(), winners.into(), words(&maps.fields)];
    // SAFETY: each thread writes its own pack, and its bin lies within `x`.
    unsafe {
        call.launch(SOURCES.get(maps.are_volumes), packed!("adaptive_max_pool", maps.pack), maps.grid, &arguments)
    }
}

pub(crate) fn max_pool_backward(_: &AdaptiveMaxPoolBackward, call: &CudaCall) -> Result<()> {
    let ([dy, winners], [dx]) = (check::exactly(call.inputs), check::exactly(call.outputs));
    let maps = maps(dy, dx);
    let arguments = [dy.into(), winners_address(winners, dx, dy).into(), dx.into(), words(&maps.fields)];
    // SAFETY: each thread writes its own pack, and reads bins within `dy`. A winner is compared, never followed.
    unsafe {
        call.launch(
            SOURCES.get(maps.are_volumes),
            packed!("adaptive_max_pool_backward", maps.pack),
            maps.grid,
            &arguments,
        )
    }
}
