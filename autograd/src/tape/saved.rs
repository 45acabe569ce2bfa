use std::sync::Arc;

use ebbtide_device::DType;

use crate::{
    Tensor,
    recompute::{self, Save, View},
};

/// A tensor that a backward rule will need. A checkpoint or a budget can take its bytes away until then. Its clones
/// share one claim on them.
#[derive(Clone)]
pub struct Saved {
    save: Arc<Save>,
    view: View,
    dtype: DType,
}

impl Tensor {
    /// Keeps it for a backward rule. A rule that captured the tensor itself would defeat checkpoints and budgets.
    pub fn save(&self) -> Saved {
        Saved { save: Arc::new(recompute::save(&self.value)), view: self.view, dtype: self.dtype }
    }
}

impl Saved {
    /// The tensor, off the tape, made again if need be. Drop it as soon as the rule is done with it.
    pub fn take(self) -> Tensor {
        Tensor::new(recompute::restore(&self.save), self.view).standing_for(self.dtype)
    }

    /// Like `take`, but an adapter's product goes on waiting for the one that this is a factor of.
    pub(crate) fn take_factor(self) -> Tensor {
        Tensor::new(recompute::restore_factor(&self.save), self.view).standing_for(self.dtype)
    }
}
