//! The flag of `predict` and `export` that names a model's classes.

use std::path::Path;

use clap::Args;
use ebbtide::{Error, Result, vision::OpenedMaskRcnn};

use crate::output::tell;

#[derive(Args)]
pub struct ClassNames {
    /// The model's classes in the order of its labels [default: its own names]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    classes: Option<Vec<String>>,
}

impl ClassNames {
    /// For the model that was opened from `weights`.
    pub fn of(&self, opened: &OpenedMaskRcnn, weights: &Path) -> Result<Vec<String>> {
        let (names, own) = (self.classes.as_ref().unwrap_or(&opened.classes), opened.classes.len());
        if names.len() != own {
            return Err(Error::file(weights, format!("it predicts {own} classes, and --classes has {}", names.len())));
        }
        if self.classes.is_none() && !opened.has_class_names {
            tell!("{} does not name its {own} classes: --classes names them", weights.display());
        }
        Ok(names.clone())
    }
}
