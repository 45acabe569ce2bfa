//! A device's values and recipes, and the rules for which of them keep their bytes and their records.

use std::{mem, sync::Arc};

use ebbtide_device::{Buffer, Category};
use slotmap::{DenseSlotMap, SlotMap};
use smallvec::SmallVec;

use super::{
    KernelCall,
    forms::Forms,
    listed::Listed,
    records::{Recipe, RecipeId, State, Urgency, Value, ValueId},
    stretch::Stretches,
};

#[derive(Default)]
pub(super) struct Graph {
    pub listed: Listed,
    pub forms: Forms,
    /// How many recipes there have been.
    pub serial: u64,
    pub values: SlotMap<ValueId, Value>,
    pub recipes: DenseSlotMap<RecipeId, Recipe>,
    /// The sum of the costs of all calls recorded so far. It orders them, and says how far apart they lie.
    pub clock: u64,
    /// The clock's reading that the program is at. Backward winds it back.
    pub now: u64,
    /// Of all values together.
    pub saves: usize,
    /// Values that have bytes and a recipe, and no handle.
    pub evictable: Vec<ValueId>,
    pub evictable_bytes: usize,
    /// Those that became evictable since the evictor last looked, once it has had to evict.
    pub newly_evictable: Option<Vec<ValueId>>,
    pub stretches: Stretches,
    /// Whether the allocator last offered the host in place of evicting.
    pub is_offloading: bool,
    /// While a replay is under way, the values whose going would take recipes along. They wait for its end.
    pub postponed: Option<Vec<ValueId>>,
    /// How many recipes the last pruning left, and the last one after a backward pass.
    pub recipes_after_pruning: usize,
    pub recipes_after_backward: usize,
    pub visits: u64,
    /// To be dropped without the lock, since a user's kernel may hold a tensor.
    pub dropped_calls: SmallVec<[Arc<KernelCall>; 4]>,
    pub unsettled: Vec<ValueId>,
}

impl Graph {
    /// Changes a value's claims or its state, and draws the consequences.
    pub fn change(&mut self, id: ValueId, change: impl FnOnce(&mut Value)) {
        change(&mut self.values[id]);
        self.unsettled.push(id);
        self.settle();
    }

    /// Only a value's first handle and its last have consequences.
    pub fn add_handle(&mut self, id: ValueId) {
        match &mut self.values[id].handles {
            0 => self.change(id, |value| value.handles = 1),
            handles => *handles += 1,
        }
    }

    pub fn drop_handle(&mut self, id: ValueId) {
        match &mut self.values[id].handles {
            1 => self.change(id, |value| value.handles = 0),
            handles => *handles -= 1,
        }
    }

    pub fn recipe_of(&self, id: ValueId) -> &Recipe {
        &self.recipes[self.values[id].recipe.expect("the value has a recipe")]
    }

    /// Whether it has had to evict since it last held no save.
    pub fn is_under_pressure(&self) -> bool {
        self.newly_evictable.is_some()
    }

    /// Whether a value would keep its bytes without a handle.
    pub fn keeps_bytes(&self, value: &Value) -> bool {
        match (value.recipe, &value.region) {
            (None, _) => value.is_wanted() || (value.live_readers > 0 && self.postponed.is_some()),
            (Some(recipe), Some(region)) => value.is_wanted() && !region.drops(self.recipes[recipe].time),
            (Some(_), None) => value.is_wanted(),
        }
    }

    /// Takes a value's bytes. It has a recipe or is not wanted, and no launch is reading it.
    pub fn take_buffer(&mut self, id: ValueId) -> Buffer {
        let value = &mut self.values[id];
        let State::Ready(buffer) = mem::replace(&mut value.state, State::Absent) else { panic!("it has no bytes") };
        if value.held_as.take().is_some() {
            buffer.hold_as(None);
        }
        self.change(id, |_| ());
        Arc::into_inner(buffer).expect("only a launch with a handle shares a buffer")
    }

    /// Makes a value with bytes one that cannot be made again.
    pub fn forget_recipe_of(&mut self, id: ValueId) {
        if let Some(recipe) = self.values[id].recipe.take() {
            self.lose_output(recipe);
            self.change(id, |_| ());
        }
    }

    /// Forgets recipes that are not due, and with them all that cannot be run without them.
    pub fn forget(&mut self, recipes: impl IntoIterator<Item = RecipeId>) {
        recipes.into_iter().for_each(|recipe| self.remove_recipe(recipe));
        self.settle();
    }

    /// A loop and not a recursion, since one change can run along a chain of a million values.
    pub fn settle(&mut self) {
        while let Some(id) = self.unsettled.pop() {
            if self.values.contains_key(id) {
                self.settle_bytes(id);
                self.settle_recipes(id);
            }
        }
    }

    /// Drops the bytes if nothing keeps them, and tells the evictor and the reports.
    fn settle_bytes(&mut self, id: ValueId) {
        let is_kept = self.keeps_bytes(&self.values[id]);
        let value = &mut self.values[id];
        if let State::Ready(buffer) = &value.state {
            let category =
                if value.saves > value.saves_as_input { Category::SavedActivations } else { Category::KeptInputs };
            let held_as = is_kept.then_some(category);
            if value.handles + value.pending_readers == 0 && !is_kept {
                value.state = State::Absent;
            } else if mem::replace(&mut value.held_as, held_as) != held_as {
                buffer.hold_as(held_as);
            }
        }
        if value.is_absent() {
            value.held_as = None;
        } else if let Some(postponed) = self.postponed.as_mut().filter(|_| !value.is_held() && !value.is_wanted()) {
            postponed.push(id);
        }

        let is_evictable = value.is_evictable();
        if is_evictable && value.listed_at.is_none() {
            value.listed_at = Some(self.evictable.len());
            self.evictable.push(id);
            self.evictable_bytes += value.block_size();
            // A list that is too long to be of use must not grow for ever.
            if let Some(new) = self.newly_evictable.as_mut().filter(|new| new.len() <= self.evictable.len()) {
                new.push(id);
            }
        } else if let Some(index) = value.listed_at.take_if(|_| !is_evictable) {
            self.evictable_bytes -= value.block_size();
            self.evictable.swap_remove(index);
            if let Some(&moved) = self.evictable.get(index) {
                self.values[moved].listed_at = Some(index);
            }
        }
    }

    /// Passes the value's state on to its recipe and its readers, and removes a record that has no claim.
    fn settle_recipes(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        let is_awaited = value.pending_readers > 0 || (value.is_deferred && value.handles > 0);
        let is_missing = value.is_absent() && (value.is_wanted() || is_awaited);
        match value.recipe {
            Some(recipe) if value.is_missing != is_missing || value.is_deferred => {
                let was_missing = mem::replace(&mut value.is_missing, is_missing);
                let is_pending = is_missing && is_awaited && value.is_deferred;
                let missing = &mut self.recipes[recipe].missing_outputs;
                *missing = *missing + usize::from(is_missing) - usize::from(was_missing);
                let unless_pending = if *missing > 0 { Urgency::Due } else { Urgency::None };
                self.set_urgency(recipe, if is_pending { Urgency::Pending } else { unless_pending });
            }
            None if value.is_absent() => {
                assert!(!is_missing, "a wanted value has bytes or a recipe");
                mem::take(&mut value.readers).into_iter().for_each(|reader| self.remove_recipe(reader));
            }
            _ => {}
        }
        let value = &self.values[id];
        if value.handles + value.saves + value.live_readers == 0
            && let Some(recipe) = self.values.remove(id).and_then(|value| value.recipe)
        {
            self.lose_output(recipe);
        }
    }

    pub fn set_urgency(&mut self, id: RecipeId, urgency: Urgency) {
        let recipe = &mut self.recipes[id];
        let before = mem::replace(&mut recipe.urgency, urgency);
        if before == urgency {
            return;
        }
        let recount = |count: &mut usize, of| *count = *count + usize::from(urgency == of) - usize::from(before == of);
        for &id in &recipe.operands {
            let operand = &mut self.values[id];
            recount(&mut operand.due_readers, Urgency::Due);
            recount(&mut operand.pending_readers, Urgency::Pending);
            self.unsettled.push(id);
        }
        self.leave_stretch(id);
    }

    pub fn leave_stretch(&mut self, id: RecipeId) {
        let recipe = &mut self.recipes[id];
        if let Some(root) = recipe.stretch.take().and_then(|node| self.stretches.root(node)) {
            let totals = self.stretches.totals(root);
            totals.cost -= recipe.cost;
            totals.lasting -= recipe.lasting;
            totals.bytes -= recipe.bytes;
        }
    }

    fn lose_output(&mut self, id: RecipeId) {
        self.recipes[id].live_outputs -= 1;
        if self.recipes[id].live_outputs == 0 {
            self.remove_recipe(id);
        }
    }

    fn remove_recipe(&mut self, id: RecipeId) {
        let Some(recipe) = self.recipes.remove(id) else { return };
        assert!(!recipe.is_due(), "a due recipe keeps its operands");
        for &output in &recipe.outputs {
            if let Some(value) = self.values.get_mut(output) {
                value.recipe = None;
                self.unsettled.push(output);
            }
        }
        for &operand in &recipe.operands {
            self.values[operand].live_readers -= 1;
            self.unsettled.push(operand);
        }
        self.dropped_calls.push(recipe.call);
    }
}
