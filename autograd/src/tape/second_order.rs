//! Gradients that are on the tape themselves.
//!
//! An op opts in with a *second-order rule*: a backward rule that is written in tracked ops, and can run any number of
//! times. It shares the saves of the plain rule, and [`Slots::input`] and [`Slots::output`] give them their edges back.
//! Backward drops it before the plain rule runs, so it costs a plain step no memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    slice,
    sync::Arc,
};

use ebbtide_device::{Error, Place, Result};

use super::{
    Saved, Slots, TapeEntry, no_grad,
    node::{Edge, Entry, Input, Leaf, Renewal},
    slots::{Frontier, key},
};
use crate::Tensor;

/// A backward rule that can run again.
pub(crate) trait Repeatable: FnOnce(Tensor, &mut Slots<'_>) + Clone + Send + Sync + 'static {}
impl<T: FnOnce(Tensor, &mut Slots<'_>) + Clone + Send + Sync + 'static> Repeatable for T {}

/// An entry that `grads` runs.
pub(super) struct Step {
    entry: Arc<Entry>,
    /// Also those that lead to no wanted gradient.
    inputs: Vec<Option<Input>>,
    rule: Option<Renewal>,
    /// Whether that is a view's plain rule. Most are tracked ops, and one that is not shows in its result.
    is_plain: bool,
    place: Place,
}

/// What a second-order rule runs within.
pub(super) struct Taped<'a> {
    step: &'a Step,
    /// Whether a result that is off the tape means that the rule has lost the graph.
    needs_graph: bool,
}

impl Tensor {
    /// The gradient of this value, which has one element, by a tracked tensor that it was computed from. It is PyTorch's
    /// `autograd.grad` with `create_graph=True`: the graph stays, and the gradient is on the tape, so a loss may use it.
    ///
    /// Every op between the two must have a gradient of its gradient, or it is an [`Error::NoSecondOrder`]. Those that do
    /// are arithmetic, activations, views, sums, matrix products, convolutions, norms and average pooling.
    ///
    /// ```
    /// # use ebbtide_autograd::*;
    /// # use ebbtide_device::{DType, Device};
    /// # let device = Device::dry();
    /// let weight = Param::new(Tensor::ones([1, 4], DType::F32, &device));
    /// let x = Tensor::ones([8, 4], DType::F32, &device).tracked();
    /// let slope = x.clone().linear(weight.tensor(), None).tanh().sum_all().grad(&x)?;
    /// let penalty = ((slope.powf(2.0).sum([1]) + 1e-12).sqrt() - 1.0).powf(2.0).mean_all();
    /// assert!(penalty.backward()?.get(&weight).is_some());
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    #[doc(alias = "create_graph")]
    #[track_caller]
    pub fn grad(&self, input: &Tensor) -> Result<Tensor> {
        Ok(self.grads(slice::from_ref(input))?.remove(0))
    }

    /// [`grad`](Self::grad) by several tensors, in one pass.
    #[track_caller]
    pub fn grads(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        assert!(self.count() == 1, "grad needs a value of one element, got {self:?}: sum it first");
        self.check()?;
        if self.is_from_gradient {
            return Err(Error::GradientInLoss);
        }
        let root = self.edge.as_ref().ok_or(Error::NotTracked)?;
        let untracked =
            |input| Error::invalid(format!("grad: {input:?} is not tracked: call `tracked()` before using it"));
        let targets = inputs.iter().map(|input| input.edge.as_ref().map(key).ok_or_else(|| untracked(input)));
        let targets = targets.collect::<Result<Vec<_>>>()?;

        let (mut frontier, mut found) = (Frontier::default(), BTreeMap::new());
        let steps = steps_between(root, &targets)?;
        let one = Self::ones(self.shape(), self.dtype(), self.device());
        *frontier.slot(root) = Some(Self { checks: self.checks.clone(), ..one });
        let leads_on = |edge: &Edge| targets.contains(&key(edge)) || steps.contains_key(&key(edge).0);
        while let Some((sequence, (_, gradients))) = frontier.entries.pop_last() {
            let outputs = gradients.iter().enumerate().filter(|(output, _)| targets.contains(&(sequence, *output)));
            found.extend(outputs.map(|(output, gradient)| ((sequence, output), gradient.clone())));
            if let Some(step) = steps.get(&sequence) {
                step.run(gradients, leads_on, &mut frontier)?;
            }
        }
        found.extend(frontier.leaves.into_iter().map(|(leaf, gradient)| ((leaf.id, 0), gradient)));
        let unused = |input| Error::invalid(format!("grad: {self:?} was not computed from {input:?} on the tape"));
        let of = |(target, input)| found.get(target).cloned().flatten().ok_or_else(|| unused(input));
        targets.iter().zip(inputs).map(of).collect()
    }
}

/// The entries on the ways from `root` to `targets`, by their numbers.
fn steps_between(root: &Edge, targets: &[(u64, usize)]) -> Result<BTreeMap<u64, Step>> {
    let oldest = targets.iter().map(|target| target.0).min().unwrap_or(u64::MAX);
    let (mut steps, mut unvisited) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(edge) = unvisited.pop() {
        let Edge::Output(entry, _) = edge else { continue };
        if entry.sequence <= oldest || steps.contains_key(&entry.sequence) {
            continue;
        }
        let step = Step::of(entry).ok_or(Error::GraphConsumed)?;
        unvisited.extend(step.inputs.iter().flatten().map(|input| input.edge.clone()));
        steps.insert(step.entry.sequence, step);
    }
    // Oldest first, so each entry comes after its inputs.
    let mut leading = BTreeSet::new();
    steps.retain(|&sequence, step| {
        let mut keys = step.inputs.iter().flatten().map(|input| key(&input.edge));
        keys.any(|key| targets.contains(&key) || leading.contains(&key.0)) && leading.insert(sequence)
    });
    Ok(steps)
}

impl Step {
    /// `None` if backward has used the entry up.
    fn of(entry: Arc<Entry>) -> Option<Self> {
        let slot = entry.pending.lock();
        let pending = slot.as_ref()?;
        let (rule, is_plain) =
            (pending.second_order.clone().or(pending.renewal.clone()), pending.second_order.is_none());
        Some(Self {
            entry: entry.clone(),
            inputs: pending.inputs.clone(),
            rule,
            is_plain,
            place: pending.place.clone(),
        })
    }

    fn run(
        &self,
        gradients: Vec<Option<Tensor>>,
        leads_on: impl Fn(&Edge) -> bool,
        frontier: &mut Frontier,
    ) -> Result<()> {
        let rule = self.rule.as_ref().ok_or_else(|| self.refusal())?();
        let wanted =
            Vec::from_iter(self.inputs.iter().map(|input| input.clone().filter(|input| leads_on(&input.edge))));
        let taped =
            Taped { step: self, needs_graph: self.is_plain && gradients.iter().flatten().any(Tensor::is_tracked) };
        self.place.clone().enter(|| rule(gradients, &mut Slots { inputs: &wanted, frontier, taped: Some(&taped) }));
        frontier.error.take().map_or(Ok(()), Err)
    }

    fn refusal(&self) -> Error {
        Error::NoSecondOrder(self.place.to_string())
    }
}

impl Slots<'_> {
    /// A saved input, or a saved cast or reshape of it. In a second-order rule, its gradient goes to that input.
    pub(crate) fn input(&self, input: usize, saved: Saved) -> Tensor {
        let Some(input) = self.taped.and_then(|taped| taped.step.inputs[input].clone()) else { return saved.take() };
        let (value, shape) = (saved.take(), input.shape);
        TapeEntry::of_input(input).record_view(value, move |dy, slots| slots.add(0, dy.reshape(shape)))
    }

    /// The saved output, as it was recorded. In a second-order rule, it is on the tape.
    pub(crate) fn output(&self, saved: Saved) -> Tensor {
        Tensor { edge: self.taped.map(|taped| Edge::Output(taped.step.entry.clone(), 0)), ..saved.take() }
    }

    /// Like `add`, for a gradient that has the input's elements in another shape.
    pub(crate) fn add_reshaped(&mut self, input: usize, gradient: Tensor) {
        if let Some(Some(Input { shape, .. })) = self.inputs.get(input) {
            self.add(input, gradient.reshape(*shape));
        }
    }

    /// For a second-order rule that does not cover this case of its op.
    pub(crate) fn refuse(&mut self) {
        self.frontier.error = self.taped.map(|taped| taped.step.refusal());
    }

    /// `add`, in tracked ops.
    pub(super) fn add_on_tape(&mut self, input: usize, gradient: Tensor) {
        let Some(Some(input)) = self.inputs.get(input) else { return };
        if self.taped.is_some_and(|taped| taped.needs_graph) && !gradient.is_tracked() {
            return self.refuse();
        }
        if input.is_outdated {
            self.frontier.error.get_or_insert(Error::OutdatedWeight);
        }
        let (gradient, slot) = (gradient.unbroadcast(input.shape).cast(input.dtype), self.frontier.slot(&input.edge));
        *slot = Some(match slot.take() {
            Some(partial) => partial + gradient,
            None => gradient,
        });
    }
}

impl TapeEntry {
    /// Gives the op a second-order rule.
    pub(crate) fn with_second_order(self, rule: impl Repeatable) -> Self {
        self.with_second_order_of_many(move |mut gradients, slots| {
            rule(gradients[0].take().expect("an entry runs only with a gradient"), slots);
        })
    }

    /// The same for an op of several outputs.
    pub(crate) fn with_second_order_of_many(
        mut self,
        rule: impl FnOnce(Vec<Option<Tensor>>, &mut Slots<'_>) + Clone + Send + Sync + 'static,
    ) -> Self {
        if self.wants_any() {
            self.second_order = Some(Arc::new(move || Box::new(rule.clone())));
        }
        self
    }

    /// Like `record`, for a rule that is its own second-order rule.
    pub(crate) fn record_differentiable(
        self,
        output: Tensor,
        rule: impl FnOnce(Tensor, &mut Slots<'_>) + Clone + Send + Sync + 'static,
    ) -> Tensor {
        self.with_second_order(rule.clone()).record(output, rule)
    }

    /// Like `record`, for a linear `op` of one input. Its rule is that op's transpose, so the rule's own gradient is `op`.
    pub(crate) fn record_linear(
        self,
        output: Tensor,
        op: impl FnOnce(Tensor) -> Tensor + Clone + Send + Sync + 'static,
        rule: impl FnOnce(Tensor, &mut Slots<'_>) + Clone + Send + Sync + 'static,
    ) -> Tensor {
        self.with_second_order(transposed(op, rule.clone())).record(output, rule)
    }

    /// Both `record_linear` and `record_view`.
    pub(crate) fn record_linear_view(
        self,
        view: Tensor,
        op: impl FnOnce(Tensor) -> Tensor + Clone + Send + Sync + 'static,
        rule: impl Fn(Tensor, &mut Slots<'_>) + Clone + Send + Sync + 'static,
    ) -> Tensor {
        self.with_second_order(transposed(op, rule.clone())).record_view(view, rule)
    }
}

fn transposed(
    op: impl FnOnce(Tensor) -> Tensor + Clone + Send + Sync + 'static,
    rule: impl Repeatable,
) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let Some(input) = slots.inputs[0].clone() else { return };
        let (entry, edge, mut apart) = (TapeEntry::new([&dy]), Edge::Leaf(Leaf::new(false), None), Frontier::default());
        let inputs = [Some(Input { edge: edge.clone(), ..input })];
        no_grad(|| rule(dy.detach(), &mut Slots { inputs: &inputs, frontier: &mut apart, taped: None }));
        let dx = apart.slot(&edge).take().expect("a linear op gives its input a gradient");
        slots.add(0, entry.record_differentiable(dx, move |gradient, slots| slots.add(0, op(gradient))));
    }
}
