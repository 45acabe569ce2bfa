//! The lock around a device's graph. It is never held while a kernel runs or memory is allocated.

use std::mem;

use ebbtide_device::{Device, Need, Reclaim};
use parking_lot::{Condvar, Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::{
    defer::{Also, make_before},
    evict::Evictor,
    graph::Graph,
    records::{State, Value, ValueId},
};

#[derive(Default)]
struct Store {
    graph: Mutex<Graph>,
    /// Locked only with the graph.
    evictor: Mutex<Evictor>,
    /// Rung when a thread has made a value, or has failed to.
    made: Condvar,
    replaying: ReentrantMutex<()>,
}

pub(super) fn with_graph<R>(device: &Device, work: impl FnOnce(&mut Graph) -> R) -> R {
    device.reclaimer::<Store>().with_graph(work)
}

/// Looks at a value that is held, once no other thread is making it.
pub(super) fn when_made<R>(device: &Device, id: ValueId, look: impl FnOnce(&Value) -> R) -> R {
    let store = device.reclaimer::<Store>();
    let mut graph = store.graph.lock();
    store.made.wait_while(&mut graph, |graph| matches!(graph.values[id].state, State::Making));
    look(&graph.values[id])
}

pub(super) fn announce(device: &Device) {
    device.reclaimer::<Store>().made.notify_all();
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

    fn run_deferred(&self, device: &Device) {
        make_before(device, &[], Also::AllThatAreHeld);
    }
}
