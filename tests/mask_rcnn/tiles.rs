//! Detecting in tiles.

use ebbtide_testing::{Case, cases};

pub fn cases() -> Vec<Case> {
    cases![]
}
