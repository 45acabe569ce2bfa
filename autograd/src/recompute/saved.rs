use std::sync::Arc;

use ebbtide_device::{Category, DType};

use super::{
    keeper::{Keeper, State},
    replay::replay,
};
use crate::{Tensor, storage::View};

/// A tensor that a backward rule will need. A checkpoint or a budget can take its bytes away until then.
pub struct Saved {
    keeper: Arc<Keeper>,
    view: View,
    dtype: DType,
}

impl Tensor {
    /// Keeps it for a backward rule. A rule that captured the tensor itself would defeat checkpoints and budgets.
    pub fn save(&self) -> Saved {
        Saved { keeper: Keeper::new(&self.storage, Category::SavedActivations), view: self.view, dtype: self.dtype }
    }
}

impl Saved {
    /// The tensor, off the tape, made again if need be. Drop it as soon as the rule is done with it.
    pub fn take(self) -> Tensor {
        let storage = match self.keeper.state() {
            State::Held(storage) => storage,
            State::Dropped(_) => replay(&self.keeper),
        };
        Tensor::new(storage, self.view).standing_for(self.dtype)
    }
}
