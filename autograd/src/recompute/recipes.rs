//! Writing recipes into a graph.

use std::sync::Arc;

use ebbtide_device::kernels::MapOp;

use super::{
    KernelCall,
    graph::Graph,
    records::{Recipe, RecipeId, Urgency, ValueId},
    region::Region,
};

impl Graph {
    /// Gives new values their recipe, unless an operand is gone for good.
    pub fn record(
        &mut self,
        call: KernelCall,
        operands: &[ValueId],
        outputs: &[ValueId],
        region: Option<&Arc<Region>>,
    ) {
        if operands.iter().any(|&id| self.values[id].is_absent() && self.values[id].recipe.is_none()) {
            self.advance(call.cost());
            return self.dropped_calls.push(Arc::new(call));
        }
        self.insert(call, operands, outputs, Some(region));
        self.settle();
    }

    /// Gives a deferred value its recipe. `on_tape` has the region, and is `None` off the tape.
    pub fn record_deferred(
        &mut self,
        call: KernelCall,
        op: Option<MapOp>,
        operands: &[ValueId],
        output: ValueId,
        on_tape: Option<Option<&Arc<Region>>>,
    ) {
        let recipe = self.insert(call, operands, &[output], on_tape);
        self.recipes[recipe].op = op;
        self.change(output, |_| ());
        // An open checkpoint may yet save any of its values.
        if matches!(on_tape, Some(None)) {
            self.prune_if_due();
        }
    }

    pub fn replace_call(&mut self, id: ValueId, call: KernelCall) {
        let recipe = &mut self.recipes[self.values[id].recipe.expect("it is deferred")];
        self.dropped_calls.push(std::mem::replace(&mut recipe.call, Arc::new(call)));
    }

    /// Gives a deferred value's recipe one more operand, as if the value were computed only now.
    pub fn add_operand(&mut self, id: ValueId, operand: ValueId, region: Option<&Arc<Region>>) {
        let recipe = self.values[id].recipe.expect("it is deferred");
        self.set_urgency(recipe, Urgency::None);
        self.serial += 1;
        let (changed, bytes) = (&mut self.recipes[recipe], self.values[operand].bytes);
        changed.operands.push(operand);
        changed.serial = self.serial;
        changed.working_set += if changed.call.outputs[0].is_update { 0 } else { bytes };
        let on_tape = (!changed.is_transient).then_some(region);
        self.add_reader(operand, recipe, on_tape);
        self.set_urgency(recipe, Urgency::Pending);
        self.change(id, |value| value.region = on_tape.flatten().cloned());
    }

    /// Says what a replay of a value takes, and how many bytes it writes.
    pub fn set_cost(&mut self, id: ValueId, cost: u64, bytes: usize) {
        if let Some(recipe) = self.values.get(id).and_then(|value| value.recipe) {
            self.leave_stretch(recipe);
            (self.recipes[recipe].cost, self.recipes[recipe].bytes) = (cost, bytes);
        }
    }

    fn advance(&mut self, cost: u64) {
        self.clock += cost;
        self.now = self.clock;
    }

    fn insert(
        &mut self,
        call: KernelCall,
        operands: &[ValueId],
        outputs: &[ValueId],
        on_tape: Option<Option<&Arc<Region>>>,
    ) -> RecipeId {
        let cost = on_tape.map_or(0, |_| call.cost());
        on_tape.inspect(|_| self.advance(cost));
        self.serial += 1;
        let inputs = operands[..call.inputs.len()].iter().map(|&id| &self.values[id]);
        let (mut read, mut lasting) = (0, 0);
        inputs.for_each(|input| *if input.recipe.is_some() { &mut read } else { &mut lasting } += input.bytes);
        let bytes = call.outputs.iter().map(|output| output.bytes).sum();
        let recipe = self.recipes.insert(Recipe {
            call: Arc::new(call),
            operands: operands.into(),
            outputs: outputs.into(),
            live_outputs: outputs.len(),
            missing_outputs: 0,
            urgency: Urgency::None,
            op: None,
            is_transient: on_tape.is_none(),
            serial: self.serial,
            bytes,
            cost,
            working_set: read + bytes,
            lasting,
            time: self.clock,
            visit: 0,
            stretch: None,
        });
        operands.iter().for_each(|&id| self.add_reader(id, recipe, on_tape));
        for &id in outputs {
            let output = &mut self.values[id];
            (output.recipe, output.region, output.last_use) = (Some(recipe), on_tape.flatten().cloned(), self.clock);
        }
        recipe
    }

    fn add_reader(&mut self, id: ValueId, reader: RecipeId, on_tape: Option<Option<&Arc<Region>>>) {
        let operand = &mut self.values[id];
        if operand.readers.len() > 2 * operand.live_readers {
            operand.readers.retain(|reader| self.recipes.contains_key(*reader));
        }
        operand.readers.push(reader);
        operand.live_readers += 1;
        if let Some(region) = on_tape {
            operand.last_use = self.clock;
            // A use outside its region makes the tape keep it.
            self.unsettled.extend(operand.region.is_some().then_some(id));
            operand.note_use_in(region);
        }
    }
}
