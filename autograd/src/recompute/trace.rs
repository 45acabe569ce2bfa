//! Reading deferred values as one chain that will overwrite what they are computed from. Unlike [`fuse`](super::fuse),
//! it joins every op that it can, and leaves the running to its caller.

use ebbtide_device::{
    Layout,
    kernels::{Chain, Source, Term},
};
use smallvec::SmallVec;

use super::{Handle, View, graph::Graph, records::ValueId, store::with_graph};

const MAX_TERMS: usize = 128;

/// Its first terms are the outputs' old contents, in their order. It has room for one more input.
pub(crate) struct Trace {
    pub chain: Chain,
    /// Some may be deferred still.
    pub inputs: Vec<(Handle, View)>,
}

/// The chain that writes each of `results` over its target. `None` if that is too large, or would read an element of a
/// target at another place, where it may have been overwritten.
pub(crate) fn trace(targets: &[(&Handle, View)], results: &[(&Handle, View)]) -> Option<Trace> {
    let device = targets[0].0.device();
    with_graph(device, |graph| {
        let (chain, terms, inputs) = Default::default();
        let mut tracer = Tracer { graph, targets, chain, terms, inputs };
        for (output, &(target, view)) in targets.iter().enumerate() {
            tracer.push(Source::Output(output), target.id, view)?;
        }
        for &(result, view) in results {
            let term = tracer.term(result.id, view)?;
            tracer.chain.results.push(term);
        }
        let Tracer { chain, inputs, .. } = tracer;
        let fits = 2 * targets.len() + inputs.len() + chain.positions.len() < Chain::MAX_ARRAYS;
        let claim = |(id, view)| (Handle::claim(device, graph, id), view);
        fits.then(|| Trace { chain, inputs: inputs.into_iter().map(claim).collect() })
    })
}

struct Tracer<'a> {
    graph: &'a Graph,
    targets: &'a [(&'a Handle, View)],
    chain: Chain,
    /// What each term stands for.
    terms: Vec<(ValueId, Layout)>,
    inputs: Vec<(ValueId, View)>,
}

impl Tracer<'_> {
    fn term(&mut self, id: ValueId, view: View) -> Option<u8> {
        let is_same = |(other, seen): &(_, Layout)| {
            *other == id && seen.offset == view.layout.offset && seen.matches(&view.layout)
        };
        if let Some(known) = self.terms.iter().position(is_same) {
            return Some(known as u8);
        } else if self.targets.iter().any(|(target, _)| target.id == id) {
            return None;
        }
        let Some((op, reads)) = self.graph.op_of(id).and_then(|op| Some((op, self.reads_of(id, &view.layout)?))) else {
            self.inputs.push((id, view));
            return self.push(Source::Input(self.inputs.len() - 1), id, view);
        };
        let mut operands = [0; 3];
        for (term, (operand, view)) in operands.iter_mut().zip(reads) {
            *term = self.term(operand, view)?;
        }
        self.chain.positions.extend(op.is_positional().then_some(view.layout));
        self.push(Source::Op(op, operands), id, view)
    }

    /// The operands of a deferred value as a view of it reaches them, if strides can express that.
    fn reads_of(&self, id: ValueId, view: &Layout) -> Option<SmallVec<[(ValueId, View); 3]>> {
        let recipe = (view.shape.count() > 0).then(|| self.graph.recipe_of(id))?;
        let whole = recipe.call.outputs[0].view.layout;
        let follow = |(&operand, input): (&ValueId, &View)| {
            Some((operand, View { layout: view.through(&whole, &input.layout).ok()?, ..*input }))
        };
        recipe.operands.iter().zip(&recipe.call.inputs).map(follow).collect()
    }

    fn push(&mut self, source: Source, id: ValueId, view: View) -> Option<u8> {
        self.chain.terms.push(Term { source, dtype: view.dtype });
        self.terms.push((id, view.layout));
        (self.terms.len() <= MAX_TERMS).then(|| (self.terms.len() - 1) as u8)
    }
}
