//! Endless shuffled batches of detection samples, from a [`DataLoader`].

mod augment;
mod cache;
mod color;
mod crops;
mod jitter;
mod options;
mod paste;
mod view;

use std::sync::Arc;

use augment::{Augmentation, Source};
use crops::Crops;
use ebbtide_data::{DataLoader, Endless};
pub use options::LoaderOptions;
use rayon::prelude::*;

use crate::{Dataset, Error, Result, Sample};

/// Aspect ratios fall into this many groups for each doubling, from 1:2 to 2:1.
const GROUPS_IN_A_DOUBLING: f64 = 3.0;

/// An endless iterator of full batches. Each epoch holds every sample once, in a new order; batches span epochs.
/// With [`LoaderOptions::crops`] it holds several crops of each, at new places.
///
/// The batches depend on the data set and the options alone, whatever the number of threads. A sample that cannot be
/// read, or fails [`Target::check`](crate::Target::check), makes its batch an error, and the next batch follows as
/// usual. Dropping the loader waits only for the samples that are being read.
pub struct Loader(Endless<(usize, Sample), Augmentation>);

impl Loader {
    /// Starts loading the first batches at once.
    pub fn new(dataset: Arc<dyn Dataset>, options: LoaderOptions) -> Result<Self> {
        if dataset.is_empty() {
            return Err(Error::Loader("the data set has no photos".into()));
        }
        options.check().map_err(Error::Loader)?;
        let is_grouped = options.group_by_aspect && options.crops.is_none();
        let groups = is_grouped.then(|| aspect_groups(&*dataset)).transpose()?;
        let source = match options.crops {
            Some(tiling) => Source::Crops(Arc::new(Crops::new(dataset, tiling, &options)?)),
            None => Source::Photos(dataset),
        };
        let own = source.clone();
        let mut loader = DataLoader::new(source.len(), options.batch, move |index| Ok((index, own.load(index)?)));
        if let Some(threads) = options.threads {
            loader = loader.threads(threads);
        }
        // Crops come in an order of their own, which spares decoding.
        loader = if options.crops.is_some() { loader.in_order(options.seed) } else { loader.shuffle(options.seed) };
        let LoaderOptions { shard: [rank, ranks], first_batch, .. } = options;
        loader.shard(rank, ranks).endless(first_batch, groups, Augmentation { source, options }).map(Self)
    }
}

impl Iterator for Loader {
    type Item = Result<Vec<Sample>>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map(|batch| batch.into_iter().map(|(_, sample)| sample).collect()))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

/// The check comes before any resizing, which would hide a mask of the wrong size.
fn checked_sample(dataset: &dyn Dataset, index: usize) -> Result<Sample> {
    let sample = dataset.get(index)?;
    sample.target.check(sample.photo.name(), sample.photo.size(), dataset.classes().len() + 1)?;
    Ok(sample)
}

fn aspect_groups(dataset: &dyn Dataset) -> Result<Vec<i8>> {
    let group = |index| {
        let [width, height] = dataset.truth(index)?.image_size;
        Ok(((width as f64 / height as f64).log2().clamp(-1.0, 1.0) * GROUPS_IN_A_DOUBLING).round() as i8)
    };
    (0..dataset.len()).into_par_iter().map(group).collect()
}
