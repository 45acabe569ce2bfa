//! Cast weights, made once for all the micro-batches of a step.

use std::{cell::RefCell, collections::HashMap};

use ebbtide_autograd::{Param, Saved, Tensor, off_the_tape};

use crate::ops::weights::Weights;

/// They are saved and not held, so a budget can still drop them. No weight may change while this lives.
#[derive(Default)]
pub(crate) struct Casts(RefCell<HashMap<u64, Vec<Saved>>>);

impl Casts {
    /// [`Weights::cast`], unless `casts` has the result. Weights go by the `first` of their parameters.
    #[track_caller]
    pub fn of(casts: Option<&Self>, first: &Param, weights: &Weights) -> Vec<Tensor> {
        let Some(mut casts) = casts.map(|casts| casts.0.borrow_mut()) else { return weights.cast() };
        let made = match casts.remove(&first.id()) {
            // Taking a save sets the budget's clock back to its time, so the last that is taken must be a new one.
            Some(saved) => off_the_tape(|| saved.into_iter().map(|saved| saved.take().save().take()).collect()),
            None => weights.cast(),
        };
        // Outside any checkpoint, which would drop them.
        casts.insert(first.id(), off_the_tape(|| made.iter().map(Tensor::save).collect()));
        made
    }
}
