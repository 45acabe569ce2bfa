//! How threads share the rows of a matrix: a team for each row. It depends on the shape alone.

use ebbtide_device::{Array, CudaArg, CudaGrid};

use super::{check, pack::Pack};

/// Four packs of eight, which a thread has in flight together.
const COLUMNS_WORTH_A_THREAD: usize = 32;
/// A team that outgrows a block waits longer for its sums, so each of its threads wants more.
const MIN_COLUMNS_PAST_A_BLOCK: usize = 128;
/// A block of this many threads can launch whatever registers they use.
const BLOCK_THREADS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct RowTeams {
    pub rows: usize,
    pub width: usize,
    pub pack: Pack,
    max_lanes: usize,
}

impl RowTeams {
    /// For row-major matrices of one shape and float dtype.
    #[track_caller]
    pub fn new(matrices: &[&Array]) -> Self {
        let [rows, width] = check::floats(matrices[0]);
        for matrix in &matrices[1..] {
            check::laid_out_like(matrix, matrices[0].dtype, matrices[0]);
        }
        // A sweep finds the aligned packs within each row, so any width will do.
        Self { rows, width, pack: Pack::widest(8, matrices), max_lanes: BLOCK_THREADS }
    }

    /// For a `LONG_ROW_KERNEL`: more threads for a long row, so that fewer rows compete for the caches.
    pub fn wide(self) -> Self {
        Self {
            max_lanes: (self.width / MIN_COLUMNS_PAST_A_BLOCK).next_power_of_two().clamp(BLOCK_THREADS, 1024),
            ..self
        }
    }

    fn lanes(&self) -> usize {
        // Two lanes fill a 32-byte sector.
        self.width.div_ceil(COLUMNS_WORTH_A_THREAD).next_power_of_two().clamp(2, self.max_lanes)
    }

    pub fn grid(&self) -> CudaGrid {
        let threads = self.lanes().max(BLOCK_THREADS);
        CudaGrid::new([self.rows.div_ceil(threads / self.lanes()), 1, 1], threads)
    }

    /// A kernel's own arguments, followed by those of its `RowTeam`.
    pub fn after<'a>(&self, own: &[CudaArg<'a>]) -> Vec<CudaArg<'a>> {
        [own, &[self.rows.into(), self.width.into(), self.lanes().ilog2().cast_signed().into()]].concat()
    }
}
