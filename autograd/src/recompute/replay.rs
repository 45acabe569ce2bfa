//! Making a saved value again.

use std::sync::Arc;

use ebbtide_device::{Device, Error, Need, Phase, Place, Result};
use smallvec::SmallVec;

use super::{
    Handle, KernelCall, Save,
    graph::Graph,
    records::{RecipeId, State, Value, ValueId},
    run::launch,
    store::{lock_replays, with_graph},
};

/// A call *shrinks* an operand that is this many times larger than its outputs.
const SHRINK_RATIO: usize = 16;

/// One call of a replay. Its handles keep each operand from its making to its last reader, which may overwrite it.
struct Step {
    recipe: RecipeId,
    call: Arc<KernelCall>,
    operands: Vec<Handle>,
    outputs: SmallVec<[ValueId; 2]>,
}

/// The saved value with its bytes. If the replay fails, it is a new value that carries the error.
pub(crate) fn restore(save: &Save) -> Handle {
    let device = &save.device;
    let (handle, is_absent) = with_graph(device, |graph| {
        graph.now = save.time;
        save.region.iter().for_each(|region| region.reach(graph.clock));
        (Handle::claim(device, graph, save.id), graph.values[save.id].is_absent())
    });
    if !is_absent {
        return handle;
    }
    let _alone = lock_replays(device);
    let _postponing = Postponing::start(device);
    let mut outcome = replay(&handle);
    // A replay holds the values that it starts from. Starting from the fewest makes the outcome the same whatever was
    // evicted before.
    if matches!(outcome, Err(Error::OutOfMemory(_))) {
        device.reclaim(usize::MAX, Need::All);
        outcome = replay(&handle);
    }
    outcome.map_or_else(|error| Handle::new(device, Err(error)), |()| handle)
}

/// Runs each call once, from the nearest values that have their bytes. What comes up on the way stays if it is wanted.
fn replay(wanted: &Handle) -> Result<()> {
    let device = &wanted.device;
    let steps = with_graph(device, |graph| plan(graph, wanted));
    steps.into_iter().try_for_each(|step| step.run(device))
}

fn plan(graph: &mut Graph, wanted: &Handle) -> Vec<Step> {
    let value = &graph.values[wanted.id];
    let (last, mut order) = (value.recipe.filter(|_| value.is_absent()), Vec::new());
    graph.walk_back(last, Value::is_absent, |id, recipe| {
        order.push((recipe.time, id));
        true
    });
    order.extend(shrinking_readers(graph, &order));
    order.sort_unstable();
    order.dedup();
    let step = |(_, id): (u64, RecipeId)| {
        let recipe = &graph.recipes[id];
        let (call, operands, outputs) = (recipe.call.clone(), recipe.operands.clone(), recipe.outputs.clone());
        let operands = operands.into_iter().map(|operand| Handle::claim(&wanted.device, graph, operand)).collect();
        Step { recipe: id, call, operands, outputs }
    };
    order.into_iter().map(step).collect()
}

/// The due calls that would keep a value of the replay, only to make something far smaller of it later. Running them
/// now lets that value go. `planned` are the recipes that the last walk met.
fn shrinking_readers(graph: &Graph, planned: &[(u64, RecipeId)]) -> Vec<(u64, RecipeId)> {
    let is_planned = |id: RecipeId| graph.recipes[id].visit == graph.visits;
    let comes_up = |&id: &ValueId| !graph.values[id].is_absent() || graph.values[id].recipe.is_some_and(is_planned);
    let would_stay = |&id: &ValueId| graph.values.get(id).is_some_and(|value| graph.keeps_bytes(value));
    let made = planned.iter().flat_map(|&(_, id)| &graph.recipes[id].outputs).filter_map(|&id| graph.values.get(id));
    let readers =
        made.filter(|value| value.saves == 0).flat_map(|value| value.readers.iter().map(move |&id| (value, id)));
    let shrinking = readers.filter_map(|(value, id)| {
        let reader = graph.recipes.get(id).filter(|reader| reader.is_due && !is_planned(id))?;
        let shrinks = reader.totals().bytes * SHRINK_RATIO <= value.bytes;
        (shrinks && reader.operands.iter().all(comes_up) && reader.outputs.iter().any(would_stay))
            .then_some((reader.time, id))
    });
    shrinking.collect()
}

impl Step {
    fn run(mut self, device: &Device) -> Result<()> {
        struct Running<'a>(&'a Device, RecipeId);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                with_graph(self.0, |graph| graph.set_running(self.1, false));
            }
        }
        with_graph(device, |graph| graph.set_running(self.recipe, true));
        let _running = Running(device, self.recipe);

        let place = Place { phase: Phase::Recompute, ..self.call.place.clone() };
        let buffers = place.enter(|| launch(device, &self.call, &mut self.operands))?;
        with_graph(device, |graph| {
            // When it runs for the sake of another output, one that still has its bytes keeps those.
            for (&id, buffer) in self.outputs.iter().zip(buffers) {
                if graph.values.get(id).is_some_and(|value| value.is_absent() && value.recipe.is_some()) {
                    graph.change(id, |value| value.state = State::Ready(Arc::new(buffer)));
                }
            }
        });
        Ok(())
    }
}

/// Keeps every recipe runnable while a replay is under way, so that it can start again after a failure.
struct Postponing<'a> {
    device: &'a Device,
    is_outermost: bool,
}

impl<'a> Postponing<'a> {
    fn start(device: &'a Device) -> Self {
        let is_outermost = with_graph(device, |graph| {
            let is_outermost = graph.postponed.is_none();
            graph.postponed.get_or_insert_default();
            is_outermost
        });
        Self { device, is_outermost }
    }
}

impl Drop for Postponing<'_> {
    fn drop(&mut self) {
        with_graph(self.device, |graph| {
            for id in graph.postponed.take_if(|_| self.is_outermost).into_iter().flatten() {
                if graph.values.contains_key(id) {
                    graph.change(id, |_| ());
                }
            }
        });
    }
}
