//! What a check finds.

use std::fmt::{self, Write};

use serde::Serialize;

/// One thing wrong with a data set, and what was done about it. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// The photo, mask or annotation file.
    pub file: String,
    /// The annotation's id, or `number N` for the Nth in the file if it has none.
    pub annotation: Option<String>,
    /// What is wrong.
    pub cause: String,
    /// What was done about it.
    pub action: String,
    /// Whether it keeps the data set from being used.
    pub refused: bool,
}

impl Problem {
    pub(super) fn warning(file: impl ToString, cause: impl Into<String>, action: &str) -> Self {
        Self { file: file.to_string(), annotation: None, cause: cause.into(), action: action.into(), refused: false }
    }

    pub(super) fn refusal(file: impl ToString, cause: impl Into<String>) -> Self {
        Self { refused: true, ..Self::warning(file, cause, "refused") }
    }

    pub(super) fn of(self, annotation: String) -> Self {
        Self { annotation: Some(annotation), ..self }
    }
}

/// The refusal of the file that an error names.
impl From<crate::Error> for Problem {
    fn from(error: crate::Error) -> Self {
        use crate::Error::{Annotations, Io, Photo};
        match error {
            Io { path, cause } => Self::refusal(path.display(), cause.to_string()),
            Annotations { path, cause } => Self::refusal(path.display(), cause),
            Photo { name, cause } => Self::refusal(name, cause),
            other => Self::refusal("the data", other.to_string()),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let annotation = self.annotation.as_ref().map_or_else(String::new, |id| format!("annotation {id} of "));
        let action = if self.refused { String::new() } else { format!("; {}", self.action) };
        // Names come from the data, and must not steer a terminal.
        format!("{annotation}{}: {}{action}", self.file, self.cause)
            .chars()
            .try_for_each(|c| if c.is_control() { write!(f, "{}", c.escape_debug()) } else { f.write_char(c) })
    }
}
