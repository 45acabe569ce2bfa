//! Settings that differ from one parameter to another.

use std::fmt;

use super::non_negative;

/// Other settings for the parameters whose names a predicate picks, for an optimiser's `group`, such as
/// [`AdamW::group`](crate::AdamW::group).
///
/// Groups may overlap: each setting comes from the last group that picks the parameter and gives that setting. A tied
/// weight goes by its first name. Groups are settings, so a saved state does not hold them.
///
/// ```
/// use ebbtide_nn::{AdamW, ParamGroup};
///
/// // A bias in the backbone learns slowly and does not decay.
/// let optimizer = AdamW::new(1e-3)
///     .group(ParamGroup::new(|name| name.starts_with("backbone.")).lr_factor(0.1))
///     .group(ParamGroup::new(|name| name.ends_with("bias")).weight_decay(0.0));
/// ```
#[must_use]
pub struct ParamGroup {
    picks: Box<dyn Fn(&str) -> bool + Send + Sync>,
    lr_factor: Option<f32>,
    weight_decay: Option<f32>,
}

impl ParamGroup {
    /// `picks` gets the names that [`Module::parameters`](crate::Module::parameters) gives for the model of each step.
    pub fn new(picks: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { picks: Box::new(picks), lr_factor: None, weight_decay: None }
    }

    /// Multiplies the optimiser's learning rate, whatever that is set to later.
    #[track_caller]
    pub fn lr_factor(self, factor: f32) -> Self {
        Self { lr_factor: Some(non_negative("a learning-rate factor", factor)), ..self }
    }

    /// Replaces the optimiser's weight decay.
    #[track_caller]
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay: Some(non_negative("weight decay", weight_decay)), ..self }
    }
}

impl fmt::Debug for ParamGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lr_factor, weight_decay, .. } = self;
        f.debug_struct("ParamGroup")
            .field("lr_factor", lr_factor)
            .field("weight_decay", weight_decay)
            .finish_non_exhaustive()
    }
}

/// The learning rate and the weight decay of the parameter `name`, given the optimiser's own.
pub(super) fn settings_of(name: &str, groups: &[ParamGroup], lr: f32, weight_decay: f32) -> (f32, f32) {
    groups.iter().filter(|group| (group.picks)(name)).fold((lr, weight_decay), |earlier, group| {
        (group.lr_factor.map_or(earlier.0, |factor| lr * factor), group.weight_decay.unwrap_or(earlier.1))
    })
}
