//! How threads share the columns of `[outer, rows, packs]`.
//!
//! A tile is `lanes` neighbouring packs of a row. `depth` threads of one block take turns over each column's rows, and
//! a block holds as many tiles as fit. Where that makes few blocks, the grid's y axis splits the rows further.
//! It depends on the shape alone, so a sum adds in the same order on every card.

use ebbtide_device::CudaGrid;

use super::divisor::divisor;

/// `BLOCK_THREADS` in the kernels.
pub(super) const BLOCK_THREADS: usize = 256;
/// Enough to fill a large card a few times over.
const WANTED_BLOCKS: usize = 2048;
/// Two for each multiprocessor of an H100. Each has enough in flight for any card to reach its bandwidth.
pub(super) const WAVE_BLOCKS: usize = 264;
const ROWS_IN_FLIGHT: usize = 8;
/// With fewer rows than these for each thread, sharing them out costs more than it gains.
const ROWS_WORTH_A_THREAD: usize = 4;
const ROWS_WORTH_A_SPLIT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    shape: [usize; 3],
    lanes: usize,
    depth: usize,
    pub splits: usize,
}

impl Tiling {
    /// With wide tiles, and the rows in at most `max_splits` parts, or else in one.
    pub fn split(shape: [usize; 3], max_splits: usize) -> Self {
        let whole = Self::with_lanes(shape, 32);
        let worthwhile = shape[1] / (whole.depth * ROWS_WORTH_A_SPLIT);
        Self { splits: (WANTED_BLOCKS / whole.blocks().max(1)).min(worthwhile).min(max_splits).max(1), ..whole }
    }

    /// For a `WAVE_KERNEL`: few blocks that all run at once, and so pass over the rows together and in order. That
    /// leaves few partial results, and lets one kernel find what another has left in the cache.
    pub fn wave(shape: [usize; 3], max_lanes: usize, max_splits: usize) -> Self {
        let whole = Self::with_lanes(shape, max_lanes);
        let worthwhile = shape[1] / (whole.depth * ROWS_IN_FLIGHT);
        Self { splits: (WAVE_BLOCKS / whole.blocks().max(1)).min(worthwhile).min(max_splits).max(1), ..whole }
    }

    /// Without splits. Narrow tiles make up for that with more blocks.
    pub fn whole(shape: [usize; 3]) -> Self {
        Self::with_lanes(shape, 2)
    }

    fn with_lanes(shape @ [_, rows, packs]: [usize; 3], max_lanes: usize) -> Self {
        let lanes = packs.next_power_of_two().min(max_lanes);
        let depth = rows.div_ceil(ROWS_WORTH_A_THREAD).next_power_of_two().min(BLOCK_THREADS / lanes);
        Self { shape, lanes, depth, splits: 1 }
    }

    fn tiles_in_a_row(&self) -> usize {
        self.shape[2].div_ceil(self.lanes)
    }

    fn blocks(&self) -> usize {
        (self.shape[0] * self.tiles_in_a_row()).div_ceil(BLOCK_THREADS / (self.lanes * self.depth))
    }

    pub fn grid(&self) -> CudaGrid {
        CudaGrid::new([self.blocks(), self.splits, 1], BLOCK_THREADS)
    }

    /// The kernels' `Tiling`.
    pub fn words(&self) -> [u64; 8] {
        let [outer, rows, packs] = self.shape.map(|size| size as u64);
        let [tiles, multiplier, shift] = divisor(self.tiles_in_a_row());
        [outer, rows, packs, self.lanes.ilog2().into(), self.depth.ilog2().into(), tiles, multiplier, shift]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each pack is read, following `Column` in the kernels.
    fn visits(tiling: &Tiling) -> Vec<u8> {
        let ([outers, rows, packs], Tiling { lanes, depth, splits, .. }) = (tiling.shape, *tiling);
        let mut visits = vec![0; outers * rows * packs];
        for thread in 0..tiling.blocks() * BLOCK_THREADS {
            let (tile, tiles) = (thread / (lanes * depth), tiling.tiles_in_a_row());
            let (outer, pack) = (tile / tiles, tile % tiles * lanes + thread % lanes);
            for split in (0..splits).filter(|_| outer < outers && pack < packs) {
                for row in (split * depth + thread / lanes % depth..rows).step_by(splits * depth) {
                    visits[(outer * rows + row) * packs + pack] += 1;
                }
            }
        }
        visits
    }

    #[test]
    fn every_pack_is_read_once() {
        for shape in [[1, 1, 1], [1, 20_011, 1], [700, 3, 1], [3, 1500, 37], [5, 49, 3], [1, 2, 1000]] {
            for tiling in [Tiling::split(shape, usize::MAX), Tiling::wave(shape, 8, 3), Tiling::whole(shape)] {
                assert!(visits(&tiling).iter().all(|&count| count == 1), "{tiling:?}");
            }
        }
    }

    #[test]
    fn long_columns_are_split_as_far_as_there_is_room() {
        let splits = |shape, room| Tiling::split(shape, room).splits;
        assert_eq!(splits([1, 1 << 21, 32], usize::MAX), WANTED_BLOCKS);
        assert_eq!(splits([1, 1 << 21, 32], 100), 100);
        assert_eq!(splits([1, 1 << 21, 32], 0), 1);
        assert_eq!(splits([1, 100, 32], usize::MAX), 1);
        assert_eq!(splits([1 << 20, 1 << 14, 1], usize::MAX), 1);
    }

    #[test]
    fn a_sum_of_no_rows_still_has_threads_to_write_its_zeros() {
        assert_eq!(Tiling::split([2, 0, 5], 8).grid().blocks, [1, 1, 1]);
    }
}
