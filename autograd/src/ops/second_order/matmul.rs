use crate::{Saved, Slots, Tensor, ops::SavedRelu, tape::Repeatable};

/// For `[B, M, K]` and `[B, K, N]`, each of which is saved for the other.
pub(crate) fn matmul(for_a: Option<Saved>, for_b: Option<Saved>) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        if let Some(a) = for_b.filter(|_| slots.wants(1)) {
            slots.add(1, slots.input(0, a).transpose(1, 2).matmul(dy.clone()));
        }
        if let Some(b) = for_a.filter(|_| slots.wants(0)) {
            slots.add(0, dy.matmul(slots.input(1, b).transpose(1, 2)));
        }
    }
}

/// For an entry of the input, the weight and a bias, whose output is `[1, rows, N]`. It is `activated` after a ReLU.
pub(crate) fn linear(for_x: Option<Saved>, for_weight: Option<Saved>, activated: Option<SavedRelu>) -> impl Repeatable {
    move |dy: Tensor, slots: &mut Slots<'_>| {
        let dy = activated.into_iter().fold(dy, |dy, relu| relu.pass_back(dy));
        slots.add(2, dy.clone());
        if let Some(x) = for_weight.filter(|_| slots.wants(1)) {
            slots.add_reshaped(1, dy.clone().transpose(1, 2).matmul(slots.input(0, x)));
        }
        if let Some(weight) = for_x.filter(|_| slots.wants(0)) {
            let weight = slots.input(1, weight).cast(dy.dtype());
            slots.add_reshaped(0, dy.matmul(weight));
        }
    }
}
