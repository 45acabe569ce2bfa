//! Joining an elementwise recipe with the deferred ones behind it, into one kernel.

use std::sync::Arc;

use ebbtide_device::{
    DType, Layout, Obstacle,
    kernels::{Chain, MapOp, Source, Term},
};
use smallvec::SmallVec;

use super::{
    KernelCall, View,
    defer::Ids,
    graph::Graph,
    records::{RecipeId, State, ValueId},
};

/// The last op that joins may pass these by its own operands.
const MAX_READS: usize = 10;
const MAX_TERMS: usize = 64;
const MAX_OUTPUTS: usize = 4;
/// An op whose result is broadcast further is better run once, on its own.
const MAX_REPEATS: usize = 2;
/// Kernels take this many neighbouring elements at a time.
const PACK: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Fusing<'a> {
    Off,
    /// These deferred values are to be made too. The kernel gives those that it can.
    With(&'a [ValueId]),
}

/// A kernel that gives a recipe's outputs. It claims nothing yet.
pub(super) struct Draft {
    pub recipe: RecipeId,
    pub call: Arc<KernelCall>,
    /// It stands in for the call, if that is elementwise.
    pub fused: Option<Fused>,
    pub operands: Ids,
    pub outputs: Ids,
}

pub(super) struct Fused {
    pub chain: Chain,
    /// Each input of the chain: which operand it sees, and how.
    pub reads: Vec<(usize, View)>,
    /// The shape of the kernel, and the order of its outputs.
    pub layout: Layout,
    /// The values that it computes and does not store.
    pub passed: Ids,
}

impl Draft {
    pub fn of(graph: &mut Graph, id: RecipeId, fusing: Fusing) -> Self {
        let recipe = &graph.recipes[id];
        let call = recipe.call.clone();
        if recipe.op.is_none() {
            let (operands, outputs) = (Ids::from_slice(&recipe.operands), Ids::from_slice(&recipe.outputs));
            return Self { recipe: id, call, fused: None, operands, outputs };
        }
        let (root, mut layout) = (recipe.outputs[0], call.outputs[0].view.layout);
        let fusing = if layout.shape.count() == 0 { Fusing::Off } else { fusing };
        let (fused, operands, outputs) = loop {
            match Builder::build(graph, root, layout, fusing) {
                Ok(builder) => break (builder.fused, builder.operands, builder.outputs),
                Err(finer) => layout = finer,
            }
        };
        if fused.is_several() && !graph.forms.admit(&fused.chain) {
            return Self::of(graph, id, Fusing::Off);
        }
        Self { recipe: id, call, fused: Some(fused), operands, outputs }
    }
}

impl Fused {
    pub fn is_several(&self) -> bool {
        self.chain.ops().nth(1).is_some()
    }
}

struct Builder<'a> {
    graph: &'a Graph,
    fusing: Fusing<'a>,
    fused: Fused,
    operands: Ids,
    outputs: Ids,
    /// What each term stands for.
    terms: Vec<(ValueId, Layout)>,
    /// The layout to start again with, whose axes are cut so that one more op can join.
    finer: Option<Layout>,
}

impl<'a> Builder<'a> {
    fn build(graph: &'a Graph, root: ValueId, layout: Layout, fusing: Fusing<'a>) -> Result<Self, Layout> {
        let fused = Fused { chain: Chain::default(), reads: Vec::new(), layout, passed: Ids::new() };
        let (operands, outputs, terms) = (Ids::new(), Ids::from_slice(&[root]), Vec::with_capacity(8));
        let mut builder = Self { graph, fusing, fused, operands, outputs, terms, finer: None };
        builder.fused.chain.results.push(0);
        builder.fused.chain.results[0] = builder.compute(root, &layout).expect("a recipe's own axes fit its operands");
        if let Fusing::With(others) = fusing {
            others.iter().rev().for_each(|&other| builder.add_sibling(other));
        }
        builder.finer.map_or(Ok(builder), Err)
    }

    /// Adds an output that reads some of the same bytes, as the gradients of a product's two factors do.
    fn add_sibling(&mut self, id: ValueId) {
        let is_new = !self.outputs.contains(&id) && !self.operands.contains(&id) && self.graph.is_to_be_made(id);
        if !is_new || self.graph.op_of(id).is_none() || self.finer.is_some() {
            return;
        }
        let (mark, layout) = (self.mark(), self.fused.layout);
        let whole = self.graph.recipe_of(id).call.outputs[0].view;
        let is_in = whole.layout.shape.count() == layout.shape.count() && self.join(id, &layout).is_some();
        let shares = self.fused.chain.terms[mark[0]..].iter().any(|term| match term.source {
            Source::Op(op, operands) => operands[..op.arity()]
                .iter()
                .map(|&it| usize::from(it))
                .any(|operand| operand < mark[0] && !self.terms[operand].1.is_broadcast()),
            _ => false,
        });
        // A sibling must not bring the kernel an operand that has yet to be made, or a slower shape.
        let is_ready =
            self.operands[mark[2]..].iter().all(|&id| matches!(self.graph.values[id].state, State::Ready(_)));
        if self.finer.take().is_some() || !(is_in && shares && is_ready) {
            self.roll_back(mark);
        }
    }

    /// The term for a view of a value.
    fn term(&mut self, id: ValueId, dtype: DType, view: &Layout) -> u8 {
        let is_same = |(other, seen): &(_, Layout)| *other == id && seen.offset == view.offset && seen.matches(view);
        if let Some(known) = self.terms.iter().position(is_same) {
            return known as u8;
        }
        self.join(id, view).unwrap_or_else(|| {
            let operand = self.operands.iter().position(|&operand| operand == id).unwrap_or_else(|| {
                self.operands.push(id);
                self.operands.len() - 1
            });
            self.fused.reads.push((operand, View { dtype, layout: *view }));
            self.push(Term { source: Source::Input(self.fused.reads.len() - 1), dtype }, id, view)
        })
    }

    /// Computes a deferred value within the kernel, if that is possible and pays.
    fn join(&mut self, id: ValueId, view: &Layout) -> Option<u8> {
        let Fusing::With(wanted) = self.fusing else { return None };
        let (op, call) = (self.graph.op_of(id)?, &self.graph.recipe_of(id).call);
        let is_free = match op {
            MapOp::Fill(_) | MapOp::Count { .. } => true,
            MapOp::Copy => call.inputs[0].layout.matches(&call.outputs[0].view.layout),
            _ => false,
        };
        let repeats = view.shape.iter().zip(view.strides.iter()).filter(|(_, stride)| **stride == 0);
        let is_output = wanted.contains(&id);
        let can_store = view.offset == 0 && view.matches(&self.fused.layout) && self.outputs.len() < MAX_OUTPUTS;
        let is_whole = view.shape.count() == call.outputs[0].view.layout.shape.count();
        if (!is_free && repeats.map(|(size, _)| size).product::<usize>() > MAX_REPEATS)
            || (is_output && !(can_store && is_whole))
            || self.is_full()
        {
            return None;
        }
        let mark = self.mark();
        if is_output {
            self.outputs.push(id);
            self.fused.chain.results.push(0);
        } else {
            self.fused.passed.push(id);
        }
        let term = self.compute(id, view).filter(|_| !self.is_full());
        match term {
            Some(term) if is_output => self.fused.chain.results[mark[3]] = term,
            Some(_) => {}
            None => self.roll_back(mark),
        }
        term
    }

    /// `None` if strides cannot follow the view to the operands of the value's recipe.
    fn compute(&mut self, id: ValueId, view: &Layout) -> Option<u8> {
        let recipe = self.graph.recipe_of(id);
        let (op, whole) = (recipe.op.expect("it is elementwise"), recipe.call.outputs[0].view);
        let mut views = SmallVec::<[_; 3]>::new();
        for input in &recipe.call.inputs {
            match view.through(&whole.layout, &input.layout) {
                Ok(view) => views.push((input.dtype, view)),
                Err(Obstacle::Crosses { axis, inner })
                    if (inner * self.fused.layout.strides[axis]).is_multiple_of(PACK) =>
                {
                    self.finer = self.finer.or(self.fused.layout.split(axis, inner));
                    return None;
                }
                Err(_) => return None,
            }
        }
        let mut operands = [0; 3];
        for ((term, &operand), (dtype, view)) in operands.iter_mut().zip(&recipe.operands).zip(&views) {
            *term = self.term(operand, *dtype, view);
        }
        self.fused.chain.positions.extend(op.is_positional().then_some(*view));
        Some(self.push(Term { source: Source::Op(op, operands), dtype: whole.dtype }, id, view))
    }

    fn push(&mut self, term: Term, id: ValueId, view: &Layout) -> u8 {
        self.fused.chain.terms.push(term);
        self.terms.push((id, *view));
        (self.terms.len() - 1) as u8
    }

    fn is_full(&self) -> bool {
        self.fused.reads.len() + self.fused.chain.positions.len() > MAX_READS || self.terms.len() > MAX_TERMS
    }

    fn mark(&self) -> [usize; 6] {
        let Fused { chain, reads, passed, .. } = &self.fused;
        [self.terms.len(), reads.len(), self.operands.len(), self.outputs.len(), chain.positions.len(), passed.len()]
    }

    fn roll_back(&mut self, [terms, reads, operands, outputs, positions, passed]: [usize; 6]) {
        let fused = &mut self.fused;
        self.terms.truncate(terms);
        fused.chain.terms.truncate(terms);
        fused.reads.truncate(reads);
        self.operands.truncate(operands);
        self.outputs.truncate(outputs);
        fused.chain.results.truncate(outputs);
        fused.chain.positions.truncate(positions);
        fused.passed.truncate(passed);
    }
}
