//! Running one kernel of a recipe, to make a deferred value or to make a dropped one again.

use std::sync::Arc;

use ebbtide_device::{Buffer, Device, Error, Phase, Place, Result, Work, kernels::Source};
use smallvec::SmallVec;

use super::{
    Handle, KernelCall, View,
    defer::Ids,
    fuse::{Draft, Fused},
    graph::Graph,
    records::{State, ValueId},
    run::{Buffers, launch},
    store::{announce, with_graph},
};

/// While blocks go to the host, a kernel of several ops may need only this share of the card at once.
const OFFLOADING_DIVISOR: usize = 2;

/// Its handles keep each operand from its making to its last reader, which may overwrite it.
pub(super) struct Step {
    call: Arc<KernelCall>,
    fused: Option<Fused>,
    operands: SmallVec<[Handle; 4]>,
    outputs: Ids,
}

impl Step {
    pub fn claim(device: &Device, graph: &mut Graph, Draft { call, fused, operands, outputs, .. }: Draft) -> Self {
        graph.values.get_mut(outputs[0]).into_iter().for_each(|value| value.is_claimed = true);
        Self {
            call,
            fused,
            operands: operands.into_iter().map(|id| Handle::claim(device, graph, id)).collect(),
            outputs,
        }
    }

    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.operands.iter().map(|operand| operand.id)
    }

    pub fn is_fused(&self) -> bool {
        self.fused.as_ref().is_some_and(Fused::is_several)
    }

    /// Whether its operands and outputs may be too many for the card, where those of each op alone are not.
    pub fn is_too_wide(&self, device: &Device) -> bool {
        let bytes = || self.operands.iter().map(Handle::bytes).sum::<usize>() + self.call.outputs[0].bytes;
        self.is_fused() && device.is_offloading() && bytes() > device.memory_limit().0 / OFFLOADING_DIVISOR
    }

    /// After an error, each output is absent again, or carries the error if its recipe is gone.
    pub fn run(mut self, device: &Device) -> Result<()> {
        // Another thread may be making an operand from one of the outputs, so those are not taken over before this.
        self.operands.iter().try_for_each(|operand| operand.buffer().map(drop))?;
        let (mut making, is_again) = with_graph(device, |graph| {
            let is_again = graph.values.get(self.outputs[0]).is_none_or(|value| !value.is_deferred);
            let ids = self.outputs.iter().copied().filter(|&id| graph.start_making(id)).collect();
            (Making { device, ids, error: None }, is_again)
        });
        if making.ids.is_empty() {
            return Ok(());
        }
        let mut place = self.call.place.clone();
        if is_again || (place.phase == Phase::Forward && Place::current().phase != Phase::Forward) {
            place.phase = Phase::Recompute;
        }
        let buffers = place.enter(|| match &mut self.fused {
            Some(fused) => launch_chain(device, fused, &mut self.operands),
            None => launch(device, &self.call, &mut self.operands),
        });
        let buffers = buffers.inspect_err(|error| making.error = Some(error.clone()))?;
        with_graph(device, |graph| {
            self.fused.iter().filter(|fused| fused.is_several()).for_each(|fused| reprice(graph, fused, &self.outputs));
            // When it runs for the sake of another output, one that still has its bytes keeps those.
            for (&id, buffer) in self.outputs.iter().zip(buffers) {
                let is_lost = graph.values.get(id).is_some_and(|value| value.is_absent() && value.recipe.is_some());
                if making.ids.contains(&id) || is_lost {
                    graph.give_bytes(id, buffer);
                }
            }
            making.ids.drain(..).for_each(|id| graph.drop_handle(id));
        });
        Ok(())
    }
}

/// The outputs that a thread is making. It has a handle's claim on each.
struct Making<'a> {
    device: &'a Device,
    ids: Ids,
    error: Option<Error>,
}

impl Drop for Making<'_> {
    fn drop(&mut self) {
        for id in self.ids.drain(..) {
            with_graph(self.device, |graph| {
                match graph.values[id].recipe {
                    Some(_) => graph.change(id, |value| value.state = State::Absent),
                    None => graph.fail(id, self.error.clone().unwrap_or_else(|| Error::invalid("a kernel panicked"))),
                }
                graph.drop_handle(id);
            });
        }
        announce(self.device);
    }
}

impl Graph {
    /// Its recipe is no longer due then, so the kernel may overwrite operands that nothing else wants.
    fn start_making(&mut self, id: ValueId) -> bool {
        let can_start = self.values.get(id).is_some_and(|value| value.is_absent() && value.recipe.is_some());
        if can_start {
            self.change(id, |value| (value.state, value.handles) = (State::Making, value.handles + 1));
        }
        can_start
    }

    fn give_bytes(&mut self, id: ValueId, buffer: Buffer) {
        self.change(id, |value| (value.state, value.is_deferred) = (State::Ready(Arc::new(buffer)), false));
        if self.values.get(id).and_then(|value| value.recipe).is_some_and(|recipe| self.recipes[recipe].is_transient) {
            self.forget_recipe_of(id);
        }
    }
}

/// A replay will run this kernel too, and not each op's own.
fn reprice(graph: &mut Graph, fused: &Fused, outputs: &[ValueId]) {
    let bytes_of = |(_, view): &(_, View)| view.layout.shape.count().min(view.layout.span()) * view.dtype.size();
    let read: usize = fused.reads.iter().map(bytes_of).sum();
    fused.passed.iter().for_each(|&id| graph.set_cost(id, 0, 0));
    for &id in outputs {
        let bytes = graph.values.get(id).map_or(0, |value| value.bytes);
        graph.set_cost(id, (Work::of_bytes(read + bytes).cost() * 1e9) as u64, bytes);
    }
}

/// Each output takes over an operand that lies as it does, if nothing else needs that.
fn launch_chain(device: &Device, fused: &mut Fused, operands: &mut [Handle]) -> Result<Buffers> {
    let (chain, reads, layout) = (&mut fused.chain, &fused.reads, fused.layout);
    let name = ebbtide_device::Kernel::name(chain);
    let views: SmallVec<[_; 4]> =
        chain.results.iter().map(|&result| View { dtype: chain.terms[usize::from(result)].dtype, layout }).collect();
    let fits = |operand: usize, handle: &Handle, output: &View| {
        let is_alike =
            |view: &View| view.dtype == output.dtype && view.layout.offset == 0 && view.layout.matches(&layout);
        handle.bytes() == output.bytes() && reads.iter().all(|(read, view)| *read != operand || is_alike(view))
    };
    // Which output has each operand's buffer.
    let mut taken = SmallVec::<[Option<usize>; 8]>::from_elem(None, operands.len());
    let mut outputs: SmallVec<[Option<Buffer>; 4]> = views.iter().map(|_| None).collect();
    // What can fail comes first, since an overwritten operand may be gone for good.
    if views.len() > 1 {
        let mut spare: SmallVec<[_; 8]> = (0..operands.len()).filter(|&index| operands[index].is_spare()).collect();
        for (output, view) in outputs.iter_mut().zip(&views) {
            match spare.iter().position(|&index| fits(index, &operands[index], view)) {
                Some(found) => drop(spare.remove(found)),
                None => *output = Some(device.allocate(view.bytes(), name)?),
            }
        }
    }
    for (index, (output, view)) in outputs.iter_mut().zip(&views).enumerate().filter(|(_, (it, _))| it.is_none()) {
        let mut take = |is_short| {
            let mut fitting = operands.iter_mut().enumerate().filter(|(operand, handle)| fits(*operand, handle, view));
            let (operand, buffer) =
                fitting.find_map(|(operand, handle)| Some((operand, handle.take_spare(is_short)?)))?;
            taken[operand] = Some(index);
            Some(buffer.reuse())
        };
        *output = Some(match take(false).map_or_else(|| device.allocate(view.bytes(), name), Ok) {
            Err(error @ Error::OutOfMemory(_)) => take(true).ok_or(error)?,
            buffer => buffer?,
        });
    }

    let mut inputs = SmallVec::<[_; 4]>::new();
    for term in &mut chain.terms {
        let Source::Input(read) = term.source else { continue };
        let (operand, view) = &reads[read];
        term.source = taken[*operand].map_or(Source::Input(inputs.len()), Source::Output);
        if taken[*operand].is_none() {
            inputs.push((view, operands[*operand].buffer()?));
        }
    }
    let mut outputs: Buffers = outputs.into_iter().flatten().collect();
    let inputs: SmallVec<[_; 4]> = inputs.iter().map(|(view, buffer)| view.of(&**buffer)).collect();
    let mut writes: SmallVec<[_; 2]> = views.iter().zip(&mut outputs).map(|(view, buffer)| view.of(buffer)).collect();
    device.launch(chain, &inputs, &mut writes)?;
    drop(writes);
    Ok(outputs)
}
