//! One rank's share of each batch.

use ebbtide_device::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };

    pub fn check(self, batch: usize) -> Result<()> {
        let Self { rank, ranks } = self;
        if rank >= ranks {
            Err(Error::Loader(format!("there is no rank {rank} among {ranks}")))
        } else if batch < ranks {
            Err(Error::Loader(format!("a batch of {batch} is too small for {ranks} ranks")))
        } else {
            Ok(())
        }
    }

    /// Deals the items out to the ranks in turn, and gives this rank's.
    pub fn select<I: Iterator>(self, items: I) -> impl Iterator<Item = I::Item> {
        items.skip(self.rank).step_by(self.ranks)
    }

    /// How many of so many items it selects.
    pub fn count(self, items: usize) -> usize {
        (items - self.rank).div_ceil(self.ranks)
    }
}
