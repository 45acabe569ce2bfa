//! Running a kernel call on values.

use ebbtide_device::{
    Buffer, DType, Device, Error, Layout, Operand, Result,
    kernels::{Map, MapOp},
};
use smallvec::SmallVec;

use super::{
    Handle, KernelCall,
    defer::{Also, Ids, make_before},
    recording,
    store::with_graph,
};

pub(super) type Buffers = SmallVec<[Buffer; 4]>;

/// Runs a call for the first time, and leaves its recipe. If it fails, each output carries the error.
pub(crate) fn run(device: &Device, call: KernelCall, mut operands: Vec<Handle>) -> Vec<Handle> {
    let is_recorded = recording::save_operands(&call, &operands);
    let ids = |handles: &[Handle]| handles.iter().map(|handle| handle.id).collect::<Ids>();
    make_before(device, &ids(&operands), Also::HeavyAndProduct);
    let buffers = match call.place.clone().enter(|| launch(device, &call, &mut operands)) {
        Ok(buffers) => buffers,
        Err(error) => return call.outputs.iter().map(|_| Handle::new(device, Err(error.clone()))).collect(),
    };
    if !is_recorded || buffers.is_empty() {
        return buffers.into_iter().map(|buffer| Handle::new(device, Ok(buffer))).collect();
    }
    let region = recording::region();
    with_graph(device, |graph| {
        let outputs: Vec<_> = buffers.into_iter().map(|buffer| Handle::insert(device, graph, Ok(buffer))).collect();
        graph.record(call, &ids(&operands), &ids(&outputs), region.as_ref());
        // An open checkpoint may yet save any of its values.
        if region.is_none() {
            graph.prune_if_due();
        }
        outputs
    })
}

/// Gives the bytes of the outputs, or the error of the kernel or of an operand.
pub(super) fn launch(device: &Device, call: &KernelCall, operands: &mut [Handle]) -> Result<Buffers> {
    let (inputs, updated) = operands.split_at_mut(call.inputs.len());
    let inputs = inputs.iter().map(Handle::buffer).collect::<Result<SmallVec<[_; 4]>>>()?;
    let (name, mut updated) = (call.kernel.name(), updated.iter_mut());
    let outputs = call.outputs.iter().map(|output| match output.is_update {
        true => own_buffer(updated.next().expect("an operand for each update"), output.view.dtype, name),
        false => device.allocate(output.bytes, name),
    });
    let mut outputs = outputs.collect::<Result<Buffers>>()?;
    let reads: SmallVec<[_; 4]> = call.inputs.iter().zip(&inputs).map(|(view, buffer)| view.of(&**buffer)).collect();
    let mut writes: SmallVec<[_; 2]> =
        call.outputs.iter().zip(&mut outputs).map(|(output, buffer)| output.view.of(buffer)).collect();
    device.launch(&*call.kernel, &reads, &mut writes)?;
    drop(writes);
    Ok(outputs)
}

/// The value's own buffer if nothing else needs it, or else a copy.
fn own_buffer(handle: &mut Handle, dtype: DType, op: &'static str) -> Result<Buffer> {
    if let Some(buffer) = handle.take_buffer(false) {
        return Ok(buffer.reuse());
    }
    match copy(handle, dtype, op) {
        Err(error @ Error::OutOfMemory(_)) => handle.take_buffer(true).map(Buffer::reuse).ok_or(error),
        copy => copy,
    }
}

fn copy(handle: &Handle, dtype: DType, op: &'static str) -> Result<Buffer> {
    let source = handle.buffer()?;
    let mut copy = handle.device.allocate(source.bytes(), op)?;
    let layout = Layout::contiguous([source.bytes() / dtype.size()].into());
    let (input, output) = (Operand { buffer: &*source, dtype, layout }, Operand { buffer: &mut copy, dtype, layout });
    handle.device.launch(&Map { op: MapOp::Copy, in_place: None }, &[input], &mut [output])?;
    Ok(copy)
}
