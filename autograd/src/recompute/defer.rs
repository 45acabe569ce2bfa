//! Putting off elementwise ops and matrix products, so that the ops after them can join their kernel.
//!
//! Such an op leaves a *deferred* value: a recipe, and no bytes so far. While a handle waits for it, the recipe is
//! *pending*, and holds its operands as handles would. A kernel or a read that needs the bytes *makes* the value.
//!
//! Waiting must not cost memory. So before any other kernel allocates, each value that holds more bytes than it would
//! take is made too. One that only a save wants, and that is cheap to compute from fewer bytes, is never made.

use std::any::Any;

use ebbtide_device::{
    Device, Error, Result,
    kernels::{Map, MapOp},
};
use smallvec::SmallVec;

use super::{
    Handle, KernelCall,
    fuse::{Draft, Fusing},
    graph::Graph,
    listed::{is_aside, is_lazy},
    product::ProductKind,
    recording,
    records::{State, Value, ValueId},
    region::Region,
    signs::pack_signs,
    step::Step,
    store::with_graph,
};

/// A chain ends at this many ops, counting one again for each time that it is read.
const MAX_OPS: usize = 24;
/// The same within [`lazily`](super::lazily).
const MAX_LAZY_OPS: usize = 256;
/// The most that backward computes again in place of a saved value.
const MAX_OPS_FOR_A_SAVE: usize = 4;
/// Small operands, such as biases, may add this share to the bytes that a value holds.
const SLACK_DIVISOR: usize = 16;
/// The most values that wait across other kernels.
const MAX_WAITING: usize = 32;

pub(super) type Ids = SmallVec<[ValueId; 8]>;

/// Which of a thread's deferred values are made, beside those that are needed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Also {
    /// The elementwise ones that hold more than they would take.
    Heavy,
    /// The matrix products. Only the program's own steps may ask for one, since the sum that it takes in changes its bits.
    Product,
    /// The same but for an adapter, which the product to come may take in.
    ProductButAdapter,
    /// For a new product. A layer and its adapter wait for each other, so a full product and one of low rank both may.
    HeavyAndProductLike(ProductKind),
    HeavyAndProduct,
    AllThatAreHeld,
}

impl Also {
    fn includes(self, product: ProductKind) -> bool {
        match self {
            Self::Heavy => false,
            Self::ProductButAdapter => product != ProductKind::Widening,
            Self::HeavyAndProductLike(new) => (new == ProductKind::Full) == (product == ProductKind::Full),
            Self::Product | Self::HeavyAndProduct | Self::AllThatAreHeld => true,
        }
    }
}

/// Leaves a deferred value for an elementwise op or a matrix product with one new output.
pub(crate) fn defer(device: &Device, call: KernelCall, operands: Vec<Handle>) -> Handle {
    let kernel: &dyn Any = &*call.kernel;
    let op = kernel.downcast_ref::<Map>().map(|map| map.op);
    let is_recorded = recording::save_operands(&call, &operands);
    let ids: Ids = operands.iter().map(|operand| operand.id).collect();
    if op.is_none() {
        make_before(device, &ids, Also::HeavyAndProductLike(ProductKind::of(&call)));
    }
    let region = recording::region();
    let deferred = with_graph(device, |graph| {
        ids.iter().try_for_each(|&id| graph.values[id].error().map_or(Ok(()), Err))?;
        let value = Handle::deferred(device, graph, call.outputs[0].bytes);
        let ops = op.map_or(0, |_| 1 + graph.ops_behind(&ids));
        graph.values[value.id].ops = ops;
        graph.record_deferred(call, op, &ids, value.id, is_recorded.then_some(region.as_ref()));
        if is_lazy() {
            return Ok((value, ops >= MAX_LAZY_OPS, false));
        }
        graph.listed.push(value.id);
        Ok((value, ops >= MAX_OPS || !device.fuses(), graph.listed.is_crowded()))
    });
    drop(operands);
    let (value, is_at_once, is_crowded) = match deferred {
        Ok(deferred) => deferred,
        Err(error) => return Handle::new(device, Err(error)).publish(),
    };
    if is_at_once || is_crowded {
        make_before(device, is_at_once.then_some(value.id).as_slice(), Also::Heavy);
    }
    value
}

/// Makes this thread's deferred values that should not wait while something else is allocated.
pub(crate) fn make_room(device: &Device) {
    make_before(device, &[], Also::HeavyAndProduct);
}

/// Makes those of `needed` that are deferred, and `also` others. A value that cannot be made carries the error.
pub(super) fn make_before(device: &Device, needed: &[ValueId], also: Also) {
    let (product, chosen) = with_graph(device, |graph| choose(graph, needed, also));
    // Newest first, since a chain can give the older ones on its way.
    for &id in product.iter().chain(chosen.iter().rev()) {
        make(device, id, Fusing::With(&chosen));
    }
    // The others may be asked for in the middle of a step or a replay.
    if matches!(also, Also::HeavyAndProductLike(_) | Also::HeavyAndProduct | Also::AllThatAreHeld) {
        pack_signs(device);
    }
}

/// The products and the elementwise values to make.
fn choose(graph: &mut Graph, needed: &[ValueId], also: Also) -> (Ids, Ids) {
    let (mut products, mut chosen, mut waiting) = (Ids::new(), Ids::new(), Ids::new());
    let is_product = |graph: &Graph, id: ValueId| graph.op_of(id).is_none();
    for &id in needed.iter().filter(|&&id| graph.is_to_be_made(id)) {
        if is_product(graph, id) { &mut products } else { &mut chosen }.push(id);
    }
    let mut own = graph.listed.take();
    own.retain(|id| graph.is_to_be_made(*id) && !needed.contains(id));
    let is_for_products = matches!(also, Also::Product | Also::ProductButAdapter);
    for (index, &id) in own.iter().enumerate() {
        let value = &graph.values[id];
        let is_overdue = also == Also::AllThatAreHeld || own.len() - index > MAX_WAITING;
        if is_product(graph, id) {
            let is_due = !is_aside() && also.includes(ProductKind::of(&graph.recipe_of(id).call));
            if is_due { &mut products } else { &mut waiting }.push(id);
        } else if !is_for_products && ((value.handles > 0 && is_overdue) || is_heavy(graph, id, &chosen)) {
            chosen.push(id);
        } else if (value.is_held() && own.len() - index <= MAX_WAITING) || is_for_products {
            waiting.push(id);
        }
    }
    waiting.into_iter().for_each(|id| graph.listed.push(id));
    chosen.sort_unstable_by_key(|&id| graph.recipe_of(id).serial);
    (products, chosen)
}

/// Whether a deferred value is better made now, given that `chosen` are.
fn is_heavy(graph: &Graph, id: ValueId, chosen: &[ValueId]) -> bool {
    let value = &graph.values[id];
    let is_saved = value.saves > 0 && graph.keeps_bytes(value);
    if value.handles == 0 && !is_saved {
        return false;
    }
    let (mut ops, mut leaves, mut unvisited) = (0, Ids::new(), Ids::from_slice(&[id]));
    while let Some(id) = unvisited.pop() {
        ops += 1;
        for &operand in &graph.recipe_of(id).operands {
            if graph.op_of(operand).is_some() && !chosen.contains(&operand) && ops < MAX_OPS {
                unvisited.push(operand);
            } else if !leaves.contains(&operand) {
                leaves.push(operand);
            }
        }
    }
    let leaves = || leaves.iter().map(|&leaf| &graph.values[leaf]);
    if leaves().any(|leaf| leaf.is_absent() && !leaf.is_deferred) {
        // Making it would take a replay, which can as well wait for backward.
        return false;
    }
    let outweighs = |bytes: usize| bytes > value.bytes + value.bytes / SLACK_DIVISOR;
    let unsaved = leaves().filter(|leaf| leaf.saves == leaf.saves_as_input);
    // Once memory is short, the value would likely be written only to be evicted. Its operands can be evicted as well.
    let could_go = |leaf: &Value| graph.is_under_pressure() && leaf.recipe.is_some();
    // Backward must not have to enter a checkpoint for a value that was saved outside it.
    let lasts = |region: &_| value.region.as_ref().is_some_and(|own| Region::encloses(region, own));
    let is_worth_keeping = || {
        ops > MAX_OPS_FOR_A_SAVE
            || outweighs(unsaved.filter(|leaf| !could_go(leaf)).map(|leaf| leaf.bytes).sum())
            || !leaves().filter(|leaf| leaf.recipe.is_some()).flat_map(|leaf| &leaf.region).all(lasts)
    };
    (value.handles > 0 && outweighs(leaves().map(|leaf| leaf.bytes).sum())) || (is_saved && is_worth_keeping())
}

/// Gives a deferred value its bytes or an error, if anything still wants it.
fn make(device: &Device, id: ValueId, fusing: Fusing) {
    let outcome = match try_to_make(device, id, fusing) {
        // Op by op, fewer operands and results are needed at once.
        Err((Error::OutOfMemory(_), true)) => try_to_make(device, id, Fusing::Off),
        outcome => outcome,
    };
    if let Err((error, _)) = outcome {
        device.defer_error(&error);
        with_graph(device, |graph| graph.fail_if_wanted(id, error));
    }
}

/// An error comes with whether the kernel was of several ops, and the value can still be made.
fn try_to_make(device: &Device, id: ValueId, fusing: Fusing) -> Result<(), (Error, bool)> {
    let planned = with_graph(device, |graph| {
        let recipe = graph.values.get(id)?.recipe.filter(|_| graph.is_to_be_made(id))?;
        let draft = Draft::of(graph, recipe, fusing);
        let step = Step::claim(device, graph, draft);
        Some((step.operands().filter(|&id| graph.is_to_be_made(id)).collect::<Ids>(), step))
    });
    let Some((absent, step)) = planned else { return Ok(()) };
    if step.is_too_wide(device) {
        drop(step);
        return try_to_make(device, id, Fusing::Off);
    }
    absent.into_iter().for_each(|operand| make(device, operand, fusing));
    // An operand's error is reported where it arose, and the program may have dealt with it since.
    if let Some(error) = with_graph(device, |graph| step.operands().find_map(|id| graph.values[id].error())) {
        with_graph(device, |graph| graph.fail_if_wanted(id, error));
        return Ok(());
    }
    let is_fused = step.is_fused();
    step.run(device).map_err(|error| (error, is_fused && with_graph(device, |graph| graph.is_to_be_made(id))))
}

impl Graph {
    /// The op of a deferred elementwise value.
    pub fn op_of(&self, id: ValueId) -> Option<MapOp> {
        let value = &self.values[id];
        self.recipes[value.recipe.filter(|_| value.is_deferred && value.is_absent())?].op
    }

    /// Whether it is deferred, and something wants it.
    pub fn is_to_be_made(&self, id: ValueId) -> bool {
        self.values.get(id).is_some_and(|value| value.is_deferred && value.is_missing)
    }

    fn ops_behind(&self, operands: &[ValueId]) -> usize {
        operands.iter().map(|&id| &self.values[id]).filter(|value| value.is_deferred).map(|value| value.ops).sum()
    }

    fn fail_if_wanted(&mut self, id: ValueId, error: Error) {
        if self.is_to_be_made(id) {
            self.fail(id, error);
        }
    }

    /// Lets a value without bytes carry an error.
    pub fn fail(&mut self, id: ValueId, error: Error) {
        self.change(id, |value| {
            value.state = State::Failed(error);
            value.is_deferred = false;
        });
        self.forget_recipe_of(id);
    }
}
