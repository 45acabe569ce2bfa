//! How an op gets on the tape.

use std::sync::{Arc, atomic::Ordering};

use ebbtide_device::{Phase, Place};

use super::{
    Slots,
    from_gradient::ReadingGradient,
    is_grad_enabled,
    node::{Edge, Entry, Gate, Input, Leaf, Pending, Renewal, Rule},
    version::Version,
};
use crate::{Tensor, ops::SavedRelu, recompute::EntrySpan};

/// Puts an op on the tape. Make it from the op's inputs, [`save`](Tensor::save) the least that the wanted gradients
/// need, compute the result with a [`Call`](crate::Call), and then `record` the backward rule.
///
/// ```
/// use ebbtide_autograd::{TapeEntry, Tensor};
///
/// /// y = x², so dx = 2·x·dy. Saves x.
/// fn square(x: Tensor) -> Tensor {
///     let entry = TapeEntry::new([&x]);
///     let saved = entry.save_for(0, &x);
///     let x = x.detach();
///     entry.record(x.clone() * x, move |dy, slots| {
///         if let Some(x) = saved {
///             slots.add(0, dy * x.take() * 2.0);
///         }
///     })
/// }
/// ```
#[must_use]
pub struct TapeEntry {
    /// Empty if no gradient is wanted.
    inputs: Vec<Option<Input>>,
    opened: Option<(EntrySpan, Place)>,
    reading_gradient: Option<ReadingGradient>,
    pub(super) retained: Option<Leaf>,
    /// Whether its rule is one elementwise op.
    pub(crate) is_elementwise: bool,
    gate: Option<Gate>,
    pub(super) second_order: Option<Renewal>,
}

impl TapeEntry {
    /// An entry for an op of these inputs, which are numbered from 0. An optional input may be `None`.
    #[track_caller]
    pub fn new<'a>(inputs: impl IntoIterator<Item = impl Into<Option<&'a Tensor>>>) -> Self {
        let mut entry = Self {
            inputs: Vec::new(),
            opened: None,
            reading_gradient: None,
            retained: None,
            is_elementwise: false,
            gate: None,
            second_order: None,
        };
        if !is_grad_enabled() {
            return entry;
        }
        let mut input = |tensor: Option<&Tensor>| {
            let tensor = tensor?;
            if tensor.is_from_gradient {
                entry.reading_gradient.get_or_insert_with(ReadingGradient::start);
            }
            let edge = tensor.edge.clone()?;
            let is_outdated = edge.version().is_some_and(Version::is_outdated);
            Some(Input::new(tensor, edge, is_outdated))
        };
        let inputs: Vec<_> = inputs.into_iter().map(|tensor| input(tensor.into())).collect();
        if inputs.iter().all(Option::is_none) {
            return entry;
        }
        entry.open(inputs)
    }

    /// An entry for a further op of what was an earlier op's input.
    pub(super) fn of_input(input: Input) -> Self {
        let entry = Self::new([None::<&Tensor>]);
        if is_grad_enabled() { entry.open(vec![Some(input)]) } else { entry }
    }

    #[track_caller]
    fn open(self, inputs: Vec<Option<Input>>) -> Self {
        Self { inputs, opened: Some((EntrySpan::open(), Place { phase: Phase::Backward, ..Place::here() })), ..self }
    }

    /// Whether backward will want this input's gradient.
    pub fn wants(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    /// Whether it will want any.
    pub fn wants_any(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Saves `tensor` only if the gradient of `input` is wanted.
    pub fn save_for(&self, input: usize, tensor: &Tensor) -> Option<crate::Saved> {
        self.wants(input).then(|| tensor.save())
    }

    /// Gives `output` its place on the tape. Backward calls `rule` at most once, with the output's gradient in the
    /// output's shape and dtype and in any layout. If no gradient is wanted, the rule is dropped now.
    pub fn record(self, output: Tensor, rule: impl FnOnce(Tensor, &mut Slots<'_>) + Send + 'static) -> Tensor {
        let output = self.unrecorded(output);
        if !self.wants_any() {
            return output;
        }
        let rule = |mut gradients: Vec<Option<Tensor>>, slots: &mut Slots<'_>| {
            rule(gradients[0].take().expect("an entry runs only with a gradient"), slots);
        };
        Tensor { edge: Some(Edge::Output(self.into_entry(1, Box::new(rule), None), 0)), ..output }
    }

    /// Like `record`, for an op that ends in a ReLU if `relu`. It then keeps a [`SavedRelu`], and `rule` gets the gradient
    /// from before the ReLU. That takes no pass of its own if the output's last reader [gates](Slots::can_gate) it.
    #[track_caller]
    pub(crate) fn record_with_relu(
        mut self,
        output: Tensor,
        relu: bool,
        rule: impl FnOnce(Tensor, &mut Slots<'_>) + Send + 'static,
    ) -> Tensor {
        if !relu || !self.wants_any() {
            return self.record(output, rule);
        }
        let (saved, is_gated) = (SavedRelu::new(&output), self.gate.insert(Gate::default()).clone());
        if let Some(before_relu) = self.second_order.take() {
            let saved = saved.clone();
            self = self.with_second_order(move |dy: Tensor, slots: &mut Slots<'_>| {
                before_relu()(vec![Some(saved.pass_back(dy))], slots);
            });
        }
        self.record(output, move |dy, slots| {
            let saved = (!is_gated.load(Ordering::Relaxed)).then_some(saved);
            let dy = saved.into_iter().fold(dy, |dy, saved| saved.pass_back(dy));
            rule(dy, slots);
        })
    }

    /// Like `record`, for several outputs. An output that did not reach the loss has no gradient.
    pub fn record_many(
        self,
        outputs: Vec<Tensor>,
        rule: impl FnOnce(Vec<Option<Tensor>>, &mut Slots<'_>) + Send + 'static,
    ) -> Vec<Tensor> {
        self.record_outputs(outputs, Box::new(rule), None)
    }

    /// Like `record`, for a view or a copy of one input. Its rule saves nothing, so it serves any number of passes.
    pub(crate) fn record_view(
        self,
        view: Tensor,
        rule: impl Fn(Tensor, &mut Slots<'_>) + Clone + Send + Sync + 'static,
    ) -> Tensor {
        if !self.wants_any() {
            return self.unrecorded(view);
        }
        let rule = move |mut gradients: Vec<Option<Tensor>>, slots: &mut Slots<'_>| {
            rule(gradients[0].take().expect("an entry runs only with a gradient"), slots);
        };
        let (view, renewal) = (self.unrecorded(view), renewal_of(rule));
        let entry = self.into_entry(1, renewal(), Some(renewal));
        Tensor { edge: view.dtype().is_float().then_some(Edge::Output(entry, 0)), ..view }
    }

    /// Like `record_many`, for a rule that saves nothing. Each output may then have a backward pass of its own.
    pub(crate) fn record_views(
        self,
        views: Vec<Tensor>,
        rule: impl Fn(Vec<Option<Tensor>>, &mut Slots<'_>) + Clone + Send + Sync + 'static,
    ) -> Vec<Tensor> {
        let renewal = renewal_of(rule);
        self.record_outputs(views, renewal(), Some(renewal))
    }

    fn record_outputs(self, outputs: Vec<Tensor>, rule: Rule, renewal: Option<Renewal>) -> Vec<Tensor> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| self.unrecorded(output)).collect();
        let entry = self.wants_any().then(|| self.into_entry(outputs.len(), rule, renewal));
        let place = |(index, output): (usize, Tensor)| {
            let entry = entry.clone().filter(|_| output.dtype().is_float());
            Tensor { edge: entry.map(|entry| Edge::Output(entry, index)), ..output }
        };
        outputs.into_iter().enumerate().map(place).collect()
    }

    /// An output as it is if no gradient is wanted.
    fn unrecorded(&self, output: Tensor) -> Tensor {
        let is_from_gradient = self.reading_gradient.is_some() && output.dtype().is_float();
        Tensor { edge: None, is_from_gradient, ..output }
    }

    fn into_entry(self, outputs: usize, rule: Rule, renewal: Option<Renewal>) -> Arc<Entry> {
        let (span, place) = self.opened.expect("a gradient is wanted");
        let small_operands = span.take_small_operands();
        let Self { inputs, retained, is_elementwise, gate, second_order, .. } = self;
        Entry::new(
            outputs,
            retained,
            gate,
            Pending { inputs, rule, place, small_operands, renewal, second_order, is_elementwise },
        )
    }
}

fn renewal_of(rule: impl Fn(Vec<Option<Tensor>>, &mut Slots<'_>) + Clone + Send + Sync + 'static) -> Renewal {
    Arc::new(move || Box::new(rule.clone()))
}
