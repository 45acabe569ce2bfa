use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{DeviceKind, Kernel, Launch};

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
                let id = arena.allocate(bytes, &backend).unwrap();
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
