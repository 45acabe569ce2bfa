//! Forgetting recipes that no save can need. A tensor keeps its recipe in case it is saved later, and that recipe keeps
//! its operands' recipes. So without this, a running total or a generated text would remember every call.

use super::graph::Graph;

/// A value that is saved more than this many calls after its making may have lost its recipe by then.
const RECENT_CALLS: usize = 2048;

impl Graph {
    /// After the last save has gone, as at the end of a step. The next one then starts as this one did.
    pub fn forget_all(&mut self) {
        if self.postponed.is_none() {
            self.forget(self.recipes.keys().collect::<Vec<_>>());
            (self.recipes_after_pruning, self.newly_evictable) = (0, None);
            self.stretches.clear();
        }
    }

    /// Once the recipes have doubled, keeps only the recent ones and those that lead to a save.
    pub fn prune_if_due(&mut self) {
        if self.recipes.len() < 2 * self.recipes_after_pruning.max(RECENT_CALLS) {
            return;
        }
        let is_saved = |&id| self.values.get(id).is_some_and(|value| value.saves > 0);
        let of_saves = self.recipes.iter().filter(|(_, recipe)| recipe.outputs.iter().any(is_saved));
        self.walk_back(of_saves.map(|(id, _)| id).collect::<Vec<_>>(), |_| true, |_, _| true);

        let unneeded = self.recipes.iter().filter(|(_, recipe)| recipe.visit != self.visits);
        let mut unneeded: Vec<_> = unneeded.map(|(id, recipe)| (recipe.time, id)).collect();
        unneeded.sort_unstable();
        unneeded.truncate(unneeded.len().saturating_sub(RECENT_CALLS));
        self.forget(unneeded.into_iter().map(|(_, id)| id));
        self.recipes_after_pruning = self.recipes.len();
    }
}
