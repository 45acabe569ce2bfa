//! Making a saved value again.

use ebbtide_device::{Device, Error, Need, Result};

use super::{
    Handle, Save,
    defer::{Also, Ids, make_before},
    fuse::{Draft, Fusing},
    graph::Graph,
    records::{RecipeId, ValueId},
    step::Step,
    store::{lock_replays, with_graph},
};

/// A call *shrinks* an operand that is this many times larger than its outputs.
const SHRINK_RATIO: usize = 16;

/// The saved value with its bytes. One that was never made stays deferred, and its operands get theirs. If the replay
/// fails, it is a new value that carries the error.
///
/// It first makes the products that wait. What a rule launches next may depend on a checkpoint, and so must not end a wait.
pub(crate) fn restore(save: &Save) -> Handle {
    restore_after(save, Also::Product)
}

/// [`restore`] for the right factor of a product that comes next under any checkpoint, and may take in an adapter.
pub(crate) fn restore_factor(save: &Save) -> Handle {
    restore_after(save, Also::ProductButAdapter)
}

fn restore_after(save: &Save, products: Also) -> Handle {
    let device = &save.device;
    make_before(device, &[], products);
    let (handle, dropped) = with_graph(device, |graph| {
        graph.now = save.time;
        save.region.iter().for_each(|region| region.reach(graph.clock));
        let handle = Handle::claim(device, graph, save.id);
        (handle, dropped_behind(graph, save.id))
    });
    if !dropped.is_empty() {
        make_before(device, &[], Also::Heavy);
    }
    if let Err(error) = dropped.into_iter().try_for_each(|id| make_again(device, id)) {
        return Handle::new(device, Err(error));
    }
    with_graph(device, |graph| graph.values[save.id].is_deferred.then(|| graph.listed.push(save.id)));
    handle
}

/// The value itself if it has lost its bytes, or those that have among what a deferred one is computed from.
pub(super) fn dropped_behind(graph: &Graph, id: ValueId) -> Ids {
    let (mut dropped, mut unvisited) = (Ids::new(), Ids::from_slice(&[id]));
    while let Some(id) = unvisited.pop() {
        if graph.op_of(id).is_some() {
            unvisited.extend_from_slice(&graph.recipe_of(id).operands);
        } else if graph.values[id].is_absent() && !dropped.contains(&id) {
            dropped.push(id);
        }
    }
    dropped
}

/// Replays for a value that is held.
pub(super) fn make_again(device: &Device, id: ValueId) -> Result<()> {
    let _alone = lock_replays(device);
    let _postponing = Postponing::start(device);
    match replay(device, id, Fusing::With(&[])) {
        // A replay holds the values that it starts from. Starting from the fewest makes the outcome the same whatever was
        // evicted before.
        Err(Error::OutOfMemory(_)) => {
            device.reclaim(usize::MAX, Need::All);
            replay(device, id, Fusing::Off)
        }
        outcome => outcome,
    }
}

/// Runs each call once, from the nearest values that have their bytes. What comes up on the way stays if it is wanted.
fn replay(device: &Device, wanted: ValueId, fusing: Fusing) -> Result<()> {
    let steps: Vec<_> = with_graph(device, |graph| {
        plan(graph, wanted, fusing).into_iter().map(|draft| Step::claim(device, graph, draft)).collect()
    });
    steps.into_iter().try_for_each(|step| step.run(device))
}

fn plan(graph: &mut Graph, wanted: ValueId, fusing: Fusing) -> Vec<Draft> {
    graph.visits += 1;
    let (mut drafts, mut unvisited) = (Vec::new(), vec![wanted]);
    while let Some(id) = unvisited.pop() {
        let Some(recipe) = graph.values.get(id).filter(|value| value.is_absent()).and_then(|value| value.recipe) else {
            continue;
        };
        if graph.recipes[recipe].visit != graph.visits {
            graph.recipes[recipe].visit = graph.visits;
            let draft = Draft::of(graph, recipe, fusing);
            unvisited.extend_from_slice(&draft.operands);
            drafts.push(draft);
        }
    }
    let shrinking = shrinking_readers(graph, &drafts);
    drafts.extend(shrinking.into_iter().map(|recipe| Draft::of(graph, recipe, Fusing::Off)));
    drafts.sort_by_cached_key(|draft| graph.recipes[draft.recipe].serial);
    drafts.dedup_by_key(|draft| draft.recipe);
    drafts
}

/// The due calls that would keep a value of the replay, only to make something far smaller of it later. Running them
/// now lets that value go. `planned` are the recipes that the last walk met.
fn shrinking_readers(graph: &Graph, planned: &[Draft]) -> Vec<RecipeId> {
    let is_planned = |id: RecipeId| graph.recipes[id].visit == graph.visits;
    let comes_up = |&id: &ValueId| !graph.values[id].is_absent() || graph.values[id].recipe.is_some_and(is_planned);
    let would_stay = |&id: &ValueId| graph.values.get(id).is_some_and(|value| graph.keeps_bytes(value));
    let made = planned.iter().flat_map(|draft| &draft.outputs).filter_map(|&id| graph.values.get(id));
    let readers =
        made.filter(|value| value.saves == 0).flat_map(|value| value.readers.iter().map(move |&id| (value, id)));
    let shrinking = readers.filter_map(|(value, id)| {
        let reader = graph.recipes.get(id).filter(|reader| reader.is_due() && !is_planned(id))?;
        let shrinks =
            reader.call.outputs.iter().map(|output| output.bytes).sum::<usize>() * SHRINK_RATIO <= value.bytes;
        (shrinks && reader.operands.iter().all(comes_up) && reader.outputs.iter().any(would_stay)).then_some(id)
    });
    shrinking.collect()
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
