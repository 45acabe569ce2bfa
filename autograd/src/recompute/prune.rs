//! Forgetting recipes that no save can need. A tensor keeps its recipe in case it is saved later, and that recipe keeps
//! its operands' recipes. So without this, a running total or a generated text would remember every call.

use ebbtide_device::Device;

use super::{graph::Graph, store::with_graph};

/// A value that is saved more than this many calls after its making may have lost its recipe by then.
const RECENT_CALLS: usize = 2048;

pub(crate) fn end_backward(device: &Device) {
    with_graph(device, Graph::prune_after_backward);
    device.end_step();
}

impl Graph {
    /// After the last save has gone, as at the end of a step. The next one then starts as this one did.
    pub fn forget_all(&mut self) {
        if self.postponed.is_none() {
            // Only those of deferred values can be due.
            let idle = self.recipes.iter().filter(|(_, recipe)| !recipe.is_due());
            self.forget(idle.map(|(id, _)| id).collect::<Vec<_>>());
            (self.recipes_after_pruning, self.recipes_after_backward, self.newly_evictable) = (0, 0, None);
            self.stretches.clear();
        }
    }

    /// Once the recipes have doubled.
    pub fn prune_if_due(&mut self) {
        if self.recipes.len() >= 2 * self.recipes_after_pruning.max(RECENT_CALLS) {
            self.prune();
        }
    }

    /// While an older graph keeps its saves, only now does a state that one step hands to the next lead to no save.
    fn prune_after_backward(&mut self) {
        if self.recipes.len() >= 2 * self.recipes_after_backward.max(RECENT_CALLS) {
            self.prune();
            self.recipes_after_backward = self.recipes.len();
        }
    }

    /// Keeps only the recent recipes and those that lead to a save.
    fn prune(&mut self) {
        let is_saved = |&id| self.values.get(id).is_some_and(|value| value.saves > 0);
        let of_saves = self.recipes.iter().filter(|(_, recipe)| recipe.outputs.iter().any(is_saved));
        self.walk_back(of_saves.map(|(id, _)| id).collect::<Vec<_>>(), |_| true, |_, _| true);

        let unneeded = self.recipes.iter().filter(|(_, recipe)| recipe.visit != self.visits && !recipe.is_due());
        let mut unneeded: Vec<_> = unneeded.map(|(id, recipe)| (recipe.serial, id)).collect();
        unneeded.sort_unstable();
        unneeded.truncate(unneeded.len().saturating_sub(RECENT_CALLS));
        self.forget(unneeded.into_iter().map(|(_, id)| id));
        self.recipes_after_pruning = self.recipes.len();
    }
}
