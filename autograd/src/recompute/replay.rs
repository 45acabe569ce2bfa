use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use ebbtide_device::Error;

use super::{
    keeper::{Dropped, Keeper, State, hand_out},
    recipe::{Recipe, SMALL_OPERAND_RATIO, Source},
    region::shared_depth,
};
use crate::storage::{Storage, Target, View};

/// A recipe's sequence number and one of its outputs.
pub(super) type ValueId = (u64, usize);

enum Operand {
    Present(Arc<Storage>),
    Remade(ValueId),
}

struct Step {
    recipe: Arc<Recipe>,
    inputs: Vec<(Operand, View)>,
    outputs: Vec<(Target<Operand>, View)>,
}

/// The calls that one value needs, and how many of them read each value in between.
#[derive(Default)]
struct Plan {
    steps: BTreeMap<u64, Step>,
    unvisited: Vec<Arc<Recipe>>,
    readers: HashMap<ValueId, usize>,
}

/// Makes a saved value again.
pub(super) fn replay(keeper: &Keeper) -> Arc<Storage> {
    let storage = try_replay(keeper);
    // A plan holds the values that it starts from. Planning anew from the fewest makes the outcome the same whatever
    // was evicted before, so a larger budget cannot fail where a smaller one passes.
    if matches!(storage.buffer, Err(Error::OutOfMemory(_))) {
        storage.device.reclaim(usize::MAX, Some(f64::INFINITY));
        return try_replay(keeper);
    }
    storage
}

/// Replays from the nearest values that still have their bytes. Each call runs at most once.
///
/// What comes up on the way is freed after its last reader, unless it was evicted, or saved in the region that backward
/// has now reached or in one around it.
fn try_replay(keeper: &Keeper) -> Arc<Storage> {
    let Dropped { recipe, output, depth, holds } = match keeper.state() {
        State::Held(storage) => return storage,
        State::Dropped(dropped) => dropped,
    };
    let reached = recipe.path[..depth].to_vec();
    let mut plan = Plan::default();
    let wanted = plan.need(&recipe, output);
    plan.visit_all();
    let stays_evictable = recipe.device.memory_stats().budget.is_some() && plan.recipes_pin_little();
    drop((recipe, holds));

    let mut remade = HashMap::new();
    for Step { recipe, inputs, outputs } in plan.steps.into_values() {
        let mut fetch = |operand| fetch(operand, &mut remade, &mut plan.readers);
        let inputs = inputs.into_iter().map(|(operand, view)| (fetch(operand), view)).collect();
        let outputs = outputs.into_iter().map(|(target, view)| match target {
            Target::New { bytes } => (Target::New { bytes }, view),
            Target::Update(operand) => (Target::Update(fetch(operand)), view),
        });
        let storages = recipe.place_of_replay().enter(|| recipe.run(inputs, outputs.collect()));
        let with_recipe = stays_evictable && !recipe.path.is_empty();
        for (output, storage) in storages.into_iter().enumerate() {
            if storage.buffer.is_err() {
                return storage;
            }
            hand_out(&recipe, output, &storage, shared_depth(&reached, &recipe.path), with_recipe);
            if plan.readers.contains_key(&(recipe.sequence, output)) {
                remade.insert((recipe.sequence, output), storage);
            }
        }
    }
    fetch(wanted, &mut remade, &mut plan.readers)
}

/// The last reader of a remade value takes the last handle, and so may overwrite it.
fn fetch(
    operand: Operand,
    remade: &mut HashMap<ValueId, Arc<Storage>>,
    readers: &mut HashMap<ValueId, usize>,
) -> Arc<Storage> {
    match operand {
        Operand::Present(storage) => storage,
        Operand::Remade(id) => {
            let left = readers.get_mut(&id).expect("the plan counted this reader");
            *left -= 1;
            let storage = if *left == 0 { remade.remove(&id) } else { remade.get(&id).cloned() };
            storage.expect("operands are made before their readers")
        }
    }
}

impl Plan {
    fn need(&mut self, recipe: &Arc<Recipe>, output: usize) -> Operand {
        if let Some(storage) = recipe.products[output].lock().live.upgrade() {
            return Operand::Present(storage);
        }
        *self.readers.entry((recipe.sequence, output)).or_default() += 1;
        self.unvisited.push(recipe.clone());
        Operand::Remade((recipe.sequence, output))
    }

    fn resolve(&mut self, source: &Source) -> Operand {
        match source {
            Source::Inside(recipe, output) => self.need(recipe, *output),
            Source::Kept(keeper) => match keeper.state() {
                State::Held(storage) => Operand::Present(storage),
                State::Dropped(Dropped { recipe, output, .. }) => self.need(&recipe, output),
            },
            Source::Loose(storage, origin) => match origin.to_remake(storage) {
                Some((recipe, output)) => self.need(&recipe, output),
                None => Operand::Present(storage.upgrade().expect("an evicted value holds what its replay needs")),
            },
        }
    }

    /// Whether the operands that live for these recipes alone are small.
    fn recipes_pin_little(&self) -> bool {
        let mut kept = HashMap::new();
        for source in self.steps.values().flat_map(|step| step.recipe.sources()) {
            if let Source::Kept(keeper) = source
                && let State::Held(storage) = keeper.state()
            {
                kept.entry(Arc::as_ptr(&storage)).or_insert((storage, 0)).1 += 1;
            }
        }
        // Each reading is a keeper and an operand of this plan, and the map has one more handle.
        let pinned = kept.values().filter(|(storage, readings)| Arc::strong_count(storage) == 2 * readings + 1);
        let outputs = self.steps.values().flat_map(|step| &step.outputs).map(|(_, view)| view.bytes());
        pinned.map(|(storage, _)| storage.bytes()).sum::<usize>() <= outputs.max().unwrap_or(0) / SMALL_OPERAND_RATIO
    }

    fn visit_all(&mut self) {
        while let Some(recipe) = self.unvisited.pop() {
            if self.steps.contains_key(&recipe.sequence) {
                continue;
            }
            let inputs = recipe.inputs.iter().map(|(source, view)| (self.resolve(source), *view)).collect();
            let outputs = recipe.outputs.iter().map(|(target, view)| (target.map(|old| self.resolve(old)), *view));
            let outputs = outputs.collect();
            self.steps.insert(recipe.sequence, Step { recipe, inputs, outputs });
        }
    }
}
