//! Early stopping. It is judged from the log alone, so a resumed run stops where an unbroken one does.

use std::{num::NonZero, str::FromStr};

use serde::{Deserialize, Serialize};

use super::defaults;
use crate::run_folder::History;

/// How long a run goes on after its best score. Older runs' settings lack it, and they never stopped early.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Patience {
    #[default]
    Off,
    /// It follows the steps.
    Auto,
    #[serde(untagged)]
    Steps(NonZero<usize>),
}

impl Patience {
    /// Whether this step has been scored, and the best score is too long ago for a run of so many steps.
    pub fn has_run_out(self, history: &History, [step, steps]: [usize; 2]) -> bool {
        let most = match self {
            Self::Off => return false,
            Self::Auto => (steps * defaults::PATIENCE / 10).max(defaults::LEAST_PATIENCE),
            Self::Steps(most) => most.get(),
        };
        step < steps
            && history.ends_with_score()
            && history.best().is_some_and(|best| step.saturating_sub(best.step) >= most)
    }
}

impl FromStr for Patience {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => text.parse().map(Self::Steps).map_err(|_| "not `auto`, `off` or a number of steps from 1 up"),
        }
    }
}
