//! The arguments that name labelled photos.

use std::{path::PathBuf, sync::Arc};

use clap::Args;
use ebbtide::{
    Result,
    vision::data::{CocoDataset, Dataset},
};

#[derive(Args)]
pub struct DataArgs {
    /// A COCO annotation file, or a folder of labelled photos
    pub data: PathBuf,
    /// The folder of the photos, if they are not in a usual place
    #[arg(long, value_name = "DIR")]
    pub images: Option<PathBuf>,
}

impl DataArgs {
    /// Checks the data, and gives the training and validation sets.
    pub fn open_for_training(&self, _seed: u64) -> Result<(Arc<dyn Dataset>, Arc<dyn Dataset>)> {
        let train = CocoDataset::open(self.data.join("train"))?;
        let valid = CocoDataset::open_like(self.data.join("valid"), &train)?;
        train.problems().iter().chain(valid.problems()).for_each(|problem| eprintln!("warning: {problem}"));
        Ok((Arc::new(train), Arc::new(valid)))
    }
}
