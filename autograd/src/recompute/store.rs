//! The lock around a device's graph. It is never held while a kernel runs or memory is allocated.

use std::mem;

use ebbtide_device::{Device, Need, Reclaim};
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::{evict::Evictor, graph::Graph};

#[derive(Default)]
struct Store {
    graph: Mutex<Graph>,
    /// Locked only with the graph.
    evictor: Mutex<Evictor>,
    replaying: ReentrantMutex<()>,
}

pub(super) fn with_graph<R>(device: &Device, work: impl FnOnce(&mut Graph) -> R) -> R {
    device.reclaimer::<Store>().with_graph(work)
}

/// One thread replays at a time, so that no other runs the calls that it has planned.
pub(super) fn lock_replays(device: &Device) -> ReentrantMutexGuard<'_, ()> {
    device.reclaimer::<Store>().replaying.lock()
}

impl Store {
    fn with_graph<R>(&self, work: impl FnOnce(&mut Graph) -> R) -> R {
        let mut graph = self.graph.lock();
        let result = work(&mut graph);
        let dropped_calls = (!graph.dropped_calls.is_empty()).then(|| mem::take(&mut graph.dropped_calls));
        drop(graph);
        drop(dropped_calls);
        result
    }
}

impl Reclaim for Store {
    fn reclaim(&self, bytes: usize, need: Need) -> usize {
        self.with_graph(|graph| self.evictor.lock().evict(graph, bytes, need))
    }
}
