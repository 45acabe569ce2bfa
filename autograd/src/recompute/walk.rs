//! Walks over the recipes of a graph.

use std::mem;

use smallvec::SmallVec;

use super::{
    graph::Graph,
    records::{Recipe, RecipeId, Value},
};

impl Graph {
    /// Calls `visit` once with each of `starts`. Where it says so, the walk goes on to the recipes of the operands that
    /// `follow` picks.
    pub fn walk_back(
        &mut self,
        starts: impl IntoIterator<Item = RecipeId>,
        follow: impl Fn(&Value) -> bool,
        mut visit: impl FnMut(RecipeId, &Recipe) -> bool,
    ) {
        self.visits += 1;
        let mut unvisited = SmallVec::<[_; 16]>::from_iter(starts);
        while let Some(id) = unvisited.pop() {
            let recipe = &mut self.recipes[id];
            if mem::replace(&mut recipe.visit, self.visits) != self.visits && visit(id, recipe) {
                let operands = recipe.operands.iter().map(|&operand| &self.values[operand]);
                unvisited.extend(operands.filter(|operand| follow(operand)).filter_map(|operand| operand.recipe));
            }
        }
    }

    /// The root of a due recipe's stretch.
    pub fn stretch_of(&mut self, recipe: RecipeId) -> usize {
        let known = self.recipes[recipe].stretch.and_then(|node| self.stretches.root(node));
        known.unwrap_or_else(|| self.join_stretch(recipe))
    }

    /// Makes one stretch of a due recipe and all the due ones that absent values link it to, and gives its root.
    pub fn join_stretch(&mut self, start: RecipeId) -> usize {
        let root = self.stretches.add();
        let (mut unvisited, mut is_start) = (vec![start], true);
        while let Some(id) = unvisited.pop() {
            let Some(recipe) = self.recipes.get_mut(id).filter(|recipe| recipe.is_due()) else { continue };
            let known = recipe.stretch.and_then(|node| self.stretches.root(node));
            match known {
                Some(other) => self.stretches.join(root, other),
                None => {
                    recipe.stretch = Some(root);
                    self.stretches.totals(root).add(recipe.totals());
                }
            }
            // The start may be due for another output already, and have new neighbours all the same.
            if mem::take(&mut is_start) || known.is_none() {
                let absent = |&id| self.values.get(id).filter(|value: &&Value| value.is_absent());
                unvisited.extend(recipe.operands.iter().filter_map(absent).filter_map(|operand| operand.recipe));
                unvisited.extend(recipe.outputs.iter().filter_map(absent).flat_map(|output| &output.readers));
            }
        }
        root
    }
}
