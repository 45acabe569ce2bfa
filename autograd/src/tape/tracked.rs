use super::{Edge, Leaf, TapeEntry, is_grad_enabled};
use crate::Tensor;

impl Tensor {
    /// The same values, with their gradient wanted. Keep a clone, and pass it to
    /// [`Gradients::of`](crate::Gradients::of).
    ///
    /// An activation stays on the tape, so the layers before it still get their gradients. To start a new graph from
    /// one, [`detach`](Self::detach) it first.
    #[track_caller]
    pub fn tracked(self) -> Self {
        self.expect_float("tracked");
        let leaf = Leaf::new(false);
        let input = Self { edge: Some(Edge::Leaf(leaf, None)), ..self.clone().detach() };
        match &self.edge {
            Some(Edge::Leaf(..)) if is_grad_enabled() => self,
            Some(Edge::Output(..)) if is_grad_enabled() => {
                let mut entry = TapeEntry::new([&self, &input]);
                entry.retained = Some(leaf);
                entry.record_view(input, |dy, slots| {
                    slots.add(1, dy.clone());
                    slots.add(0, dy);
                })
            }
            _ => input,
        }
    }
}
