use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{DeviceKind, Kernel, Launch, Place};

const MIB: usize = 1 << 20;

/// Keeps one number for each 256 bytes, so that moves can be followed.
struct Model {
    cells: Mutex<Vec<u32>>,
    physical: usize,
}

fn model(physical: usize) -> Model {
    Model { cells: Mutex::default(), physical }
}

// SAFETY: addresses are only indices into `cells`.
unsafe impl Backend for Model {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Dry
    }
    fn name(&self) -> String {
        "model".into()
    }
    fn base(&self) -> u64 {
        0
    }
    fn capacity(&self) -> usize {
        1 << 40
    }
    fn map(&self, address: u64, bytes: usize) -> Result<bool> {
        let (mut cells, end) = (self.cells.lock(), address as usize + bytes);
        assert_eq!(cells.len() * ALIGNMENT, address as usize);
        if end <= self.physical {
            cells.resize(end / ALIGNMENT, 0);
        }
        Ok(end <= self.physical)
    }
    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        let mut cells = self.cells.lock();
        assert_eq!(cells.len() * ALIGNMENT, address as usize + bytes);
        cells.truncate(address as usize / ALIGNMENT);
        Ok(())
    }
    unsafe fn move_bytes(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        assert!(to < from || to >= from + bytes as u64);
        let from = from as usize / ALIGNMENT;
        self.cells.lock().copy_within(from..from + bytes / ALIGNMENT, to as usize / ALIGNMENT);
        Ok(())
    }
    unsafe fn upload(&self, _: u64, _: &[u8]) -> Result<()> {
        unreachable!()
    }
    unsafe fn download(&self, _: u64, _: &mut [u8]) -> Result<()> {
        unreachable!()
    }
    unsafe fn launch(&self, _: &dyn Kernel, _: Launch<'_>) -> Result<()> {
        unreachable!()
    }
}

fn cells_of(arena: &Arena, id: BlockId) -> std::ops::Range<usize> {
    let Block { offset, size, .. } = arena.blocks[id.0];
    offset / ALIGNMENT..(offset + size) / ALIGNMENT
}

fn in_phase<R>(phase: Phase, work: impl FnOnce() -> R) -> R {
    Place { phase, ..Place::default() }.enter(work)
}

/// A full arena with blocks of these MiB, and gaps where they are negative. Each block holds its id plus one.
fn laid_out(layout: &[isize]) -> (Model, Arena, Vec<BlockId>) {
    let sizes = layout.iter().map(|mib| mib.unsigned_abs() * MIB);
    let (backend, mut arena) = (model(sizes.clone().sum()), Arena::default());
    let ids: Vec<_> = sizes.map(|size| arena.allocate(size, &backend).unwrap().unwrap()).collect();
    ids.iter().for_each(|&id| backend.cells.lock()[cells_of(&arena, id)].fill(id.0 as u32 + 1));
    ids.iter().zip(layout).filter(|(_, mib)| **mib < 0).for_each(|(&id, _)| arena.free(id));
    (backend, arena, ids)
}

/// The MiB that it moved, or `None` if it failed.
fn moved_to_allocate(mib: usize, arena: &mut Arena, backend: &Model) -> Option<usize> {
    let others: Vec<_> = arena.ids_on_card().collect();
    let id = arena.allocate(mib * MIB, backend).unwrap()?;
    backend.cells.lock()[cells_of(arena, id)].fill(0);
    for id in others {
        assert!(backend.cells.lock()[cells_of(arena, id)].iter().all(|&cell| cell == id.0 as u32 + 1));
    }
    Some(arena.stats.moved.0 / MIB)
}

#[test]
fn random_use_keeps_contents_and_exact_statistics_and_never_fails_from_fragmentation() {
    for seed in 0..8 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (backend, mut arena) = (model(if seed % 2 == 0 { 128 * MIB } else { usize::MAX }), Arena::default());
        arena.set_budget((seed % 2 == 1).then_some(Bytes(128 * MIB)), &backend);
        let (mut live, mut allocated, mut refusals) = (Vec::new(), 0, 0);
        for tag in 1..1500 {
            if rng.random_bool(0.6) {
                let most = if rng.random_bool(0.5) { 4000 } else { 20 * MIB };
                let bytes = rng.random_range(1..most);
                let size = bytes.next_multiple_of(ALIGNMENT);
                let phase = if tag % 100 < 50 { Phase::Forward } else { Phase::Backward };
                let id = in_phase(phase, || arena.allocate(bytes, &backend).unwrap());
                assert_eq!(id.is_some(), allocated + size <= 128 * MIB);
                refusals += usize::from(id.is_none());
                if let Some(id) = id {
                    backend.cells.lock()[cells_of(&arena, id)].fill(tag);
                    live.push((id, tag, size));
                    allocated += size;
                }
            } else if !live.is_empty() {
                let (id, tag, size) = live.swap_remove(rng.random_range(0..live.len()));
                assert!(backend.cells.lock()[cells_of(&arena, id)].iter().all(|&cell| cell == tag));
                arena.free(id);
                allocated -= size;
            }
            if tag % 400 == 0 {
                arena.empty_cache(&backend).unwrap();
                assert_eq!(arena.stats.reserved.0, chunk_ceiling(allocated));
            }
            assert_eq!((arena.stats.allocated.0, arena.stats.blocks), (allocated, live.len()));
            assert_eq!(arena.stats.reserved.0, backend.cells.lock().len() * ALIGNMENT);
            assert_eq!(arena.gaps.to_vec().iter().map(|gap| gap.1).sum::<usize>(), arena.stats.reserved.0 - allocated);
        }
        assert!(refusals > 0 && arena.stats.moved.0 > 0 && arena.stats.peak_reserved.0 <= 128 * MIB);
    }
}

#[test]
fn a_repeated_pattern_makes_no_driver_call() {
    let (backend, mut arena) = (model(usize::MAX), Arena::default());
    let mut calls = Vec::new();
    for _ in 0..3 {
        let ids = [5, 70, 1, 33].map(|mib| arena.allocate(mib * MIB, &backend).unwrap().unwrap());
        ids.into_iter().for_each(|id| arena.free(id));
        calls.push(arena.stats.driver_calls);
    }
    assert_eq!(calls, [calls[0]; 3]);
}

#[test]
fn a_block_in_the_way_moves_to_a_distant_gap_and_the_rest_stay() {
    for is_pinned in [false, true] {
        let (backend, mut arena) = (model(128 * MIB), Arena::default());
        let ids = [16, 8, 96, 8].map(|mib| arena.allocate(mib * MIB, &backend).unwrap().unwrap());
        backend.cells.lock()[cells_of(&arena, ids[1])].fill(7);
        [ids[0], ids[3]].into_iter().for_each(|id| arena.free(id));
        if is_pinned {
            arena.pin(ids[1]);
        }
        assert_eq!(arena.allocate(24 * MIB, &backend).unwrap().is_none(), is_pinned);
        assert_eq!(arena.stats.moved.0, if is_pinned { 0 } else { 8 * MIB });
        assert!(backend.cells.lock()[cells_of(&arena, ids[1])].iter().all(|&cell| cell == 7));
    }
}

#[test]
fn a_block_that_fits_no_gap_slides_and_the_one_beyond_it_leaves() {
    for layout in [[-16, 20, 8, 76, -8], [-8, 76, 8, 20, -16]] {
        let (backend, mut arena, _) = laid_out(&layout);
        assert_eq!(moved_to_allocate(24, &mut arena, &backend), Some(20 + 8), "{layout:?}");
    }
}

#[test]
fn blocks_leave_from_both_sides_of_a_gap() {
    let (backend, mut arena, _) = laid_out(&[-4, 50, 4, -12, 4, 50, -4]);
    assert_eq!(moved_to_allocate(20, &mut arena, &backend), Some(4 + 4));
}

#[test]
fn a_gap_that_joins_the_range_takes_no_block_from_it() {
    // The 6 would best fit the gap just beyond the 20, where it frees nothing.
    let (backend, mut arena, _) = laid_out(&[-16, 6, 20, -6, 4, 136, -4]);
    assert_eq!(moved_to_allocate(26, &mut arena, &backend), Some(6 + 20 + 4));
}

#[test]
fn a_range_does_not_reach_past_a_pinned_block() {
    let (backend, mut arena, ids) = laid_out(&[-16, 20, 8, 76, -8]);
    arena.pin(ids[1]);
    assert_eq!((moved_to_allocate(24, &mut arena, &backend), arena.stats.moved), (None, Bytes(0)));
}

#[test]
fn a_range_does_not_reach_past_a_busy_one() {
    let (_, mut arena, ids) = laid_out(&[-8, 92, 8, -4, -16]);
    let plan = |arena: &Arena, busy: &[Range<usize>]| arena.plan_vacating(24 * MIB, busy, 50 * MIB);
    assert_eq!(plan(&arena, &[]), [(ids[2], 0)]);
    assert_eq!(plan(&arena, &[arena.range_of(ids[2])]), []);
    let freed_while_busy = [arena.range_of(ids[3])];
    arena.gaps.withhold(&freed_while_busy);
    assert_eq!(plan(&arena, &freed_while_busy), []);
}

#[test]
fn backward_takes_the_top_of_any_gap_but_the_topmost() {
    for (phase, expected) in [(Phase::Forward, [0, 16]), (Phase::Recompute, [6, 16]), (Phase::Backward, [6, 16])] {
        let (backend, mut arena, _) = laid_out(&[-8, 8, -16]);
        let ids = in_phase(phase, || [2, 10].map(|mib| arena.allocate(mib * MIB, &backend).unwrap().unwrap()));
        assert_eq!(ids.map(|id| arena.range_of(id).start / MIB), expected, "{phase:?}");
    }
}

#[test]
fn a_pinned_block_stays_where_it_is() {
    let (backend, mut arena) = (model(6 * MIB), Arena::default());
    let [low, middle, high] = [(); 3].map(|()| arena.allocate(2 * MIB, &backend).unwrap().unwrap());
    arena.free(low);
    arena.free(high);
    assert_eq!(arena.pin(middle), 2 * MIB);
    assert_eq!(arena.allocate(4 * MIB, &backend).unwrap(), None);
    arena.unpin(middle);
    assert!(arena.allocate(4 * MIB, &backend).unwrap().is_some());
    assert_eq!(arena.pin(middle), 0);
}

#[test]
fn emptying_the_cache_moves_a_block_that_ends_at_the_top() {
    let (backend, mut arena) = (model(usize::MAX), Arena::default());
    let [low, high] = [(); 2].map(|()| arena.allocate(2 * MIB, &backend).unwrap().unwrap());
    arena.free(low);
    arena.empty_cache(&backend).unwrap();
    assert_eq!((arena.pin(high), arena.stats.reserved.0), (0, 2 * MIB));
}
