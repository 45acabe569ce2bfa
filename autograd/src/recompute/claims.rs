//! The guards that count a value's handles and saves.

use std::{mem, sync::Arc};

use ebbtide_device::{Buffer, Device, Error, Result};

use super::{
    graph::Graph,
    records::{State, Value, ValueId},
    region::Region,
    store::with_graph,
};

/// A claim that keeps a value's bytes. Each tensor has one.
pub(crate) struct Handle {
    pub(super) device: Device,
    pub(super) id: ValueId,
    bytes: usize,
}

/// A claim on a value that will be needed later. Until then it can give up its bytes.
pub(crate) struct Save {
    pub(super) device: Device,
    pub(super) id: ValueId,
    /// The innermost region around the saving.
    pub(super) region: Option<Arc<Region>>,
    /// The clock at the saving.
    pub(super) time: u64,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A backward rule will read it.
    Rule,
    /// A replay may start from it.
    Input,
}

/// Copying a value to keep it is not worth evicting for, unless this many times its bytes can be evicted.
const MIN_ROOM_TO_COPY: usize = 4;

impl Handle {
    /// Of a new value without a recipe.
    pub fn new(device: &Device, buffer: Result<Buffer>) -> Self {
        with_graph(device, |graph| Self::insert(device, graph, buffer))
    }

    pub(super) fn insert(device: &Device, graph: &mut Graph, buffer: Result<Buffer>) -> Self {
        let bytes = buffer.as_ref().map_or(0, Buffer::bytes);
        let state = buffer.map_or_else(State::Failed, |buffer| State::Ready(Arc::new(buffer)));
        Self { device: device.clone(), id: graph.values.insert(Value::new(state, bytes)), bytes }
    }

    /// One more handle. If the value is absent, it keeps the bytes that a replay will give it.
    pub(super) fn claim(device: &Device, graph: &mut Graph, id: ValueId) -> Self {
        graph.change(id, |value| value.handles += 1);
        Self { device: device.clone(), id, bytes: graph.values[id].bytes }
    }

    /// Hands it to the program. Until someone reads its error, if it has one, the device's `sync` reports that.
    pub fn publish(self) -> Self {
        if let Some(error) = self.error() {
            self.device.defer_error(&error);
        }
        self
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Zero if it failed.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn error(&self) -> Option<Error> {
        (self.bytes == 0).then(|| self.buffer().err())?
    }

    /// Drop the result before this handle.
    pub fn buffer(&self) -> Result<Arc<Buffer>> {
        with_graph(&self.device, |graph| match &graph.values[self.id].state {
            State::Ready(buffer) => Ok(buffer.clone()),
            State::Failed(error) => Err(error.clone()),
            State::Absent => panic!("a panic in a kernel lost this tensor"),
        })
    }

    /// Whether an op should write its result over it. No eviction changes the answer, so a recipe takes the same memory
    /// under every budget.
    pub fn is_only_claim(&self) -> bool {
        with_graph(&self.device, |graph| {
            let value = &graph.values[self.id];
            value.handles == 1 && value.saves == 0 && !(value.is_region_input && graph.keeps_bytes(value))
        })
    }

    /// Its bytes for a kernel to overwrite, if no other claim keeps them. If `is_short`, it also takes bytes that could
    /// be evicted. The handle is then good for nothing but to record that kernel's recipe.
    pub(super) fn take_buffer(&mut self, is_short: bool) -> Option<Buffer> {
        with_graph(&self.device, |graph| {
            let value = &graph.values[self.id];
            let is_tight = graph.is_under_pressure() && graph.evictable_bytes < MIN_ROOM_TO_COPY * value.bytes;
            let is_spare = !graph.keeps_bytes(value) || (value.recipe.is_some() && (is_short || is_tight));
            let can_take = value.handles == 1 && is_spare && matches!(value.state, State::Ready(_));
            can_take.then(|| graph.take_buffer(self.id))
        })
    }

    /// Makes the value one that is never made again, so that it keeps no recipes.
    pub fn forget_recipe(&self) {
        with_graph(&self.device, |graph| graph.forget_recipe_of(self.id));
    }

    /// Makes this handle the only way to the value, by forgetting the recipes that make or read it. False if it has
    /// another claim that must stay.
    pub fn isolate(&mut self) -> bool {
        with_graph(&self.device, |graph| {
            graph.forget_recipe_of(self.id);
            let value = &graph.values[self.id];
            let is_only_claim = value.handles == 1 && !graph.keeps_bytes(value);
            if is_only_claim {
                let readers = mem::take(&mut graph.values[self.id].readers);
                graph.forget(readers);
            }
            is_only_claim
        })
    }

    /// Lets `work` change the bytes of isolated values where they lie.
    pub fn lend<R>(handles: &mut [&mut Self], work: impl FnOnce(&mut [Buffer]) -> Result<R>) -> Result<R> {
        if let Some(error) = handles.iter().find_map(|handle| handle.error()) {
            return Err(error);
        }
        let take = |handle: &mut &mut Self| {
            assert!(handle.isolate(), "nothing else reaches what is overwritten");
            with_graph(&handle.device, |graph| graph.take_buffer(handle.id))
        };
        let mut buffers: Vec<_> = handles.iter_mut().map(take).collect();
        let result = work(&mut buffers);
        for (handle, buffer) in handles.iter().zip(buffers) {
            with_graph(&handle.device, |graph| graph.values[handle.id].state = State::Ready(Arc::new(buffer)));
        }
        result
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        with_graph(&self.device, |graph| graph.values[self.id].handles += 1);
        Self { device: self.device.clone(), ..*self }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        with_graph(&self.device, |graph| graph.change(self.id, |value| value.handles -= 1));
    }
}

impl Save {
    pub(super) fn new(handle: &Handle, purpose: Purpose, region: Option<Arc<Region>>) -> Self {
        let time = with_graph(&handle.device, |graph| {
            let time = graph.clock;
            graph.saves += 1;
            graph.change(handle.id, |value| {
                value.saves += 1;
                value.saves_as_input += usize::from(purpose == Purpose::Input);
                value.is_region_input |= purpose == Purpose::Input && region.is_some();
                value.last_use = time;
                value.note_use_in(region.as_ref());
            });
            time
        });
        Self { device: handle.device.clone(), id: handle.id, region, time, purpose }
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        with_graph(&self.device, |graph| {
            graph.saves -= 1;
            graph.change(self.id, |value| {
                value.saves -= 1;
                value.saves_as_input -= usize::from(self.purpose == Purpose::Input);
            });
            if graph.saves == 0 {
                graph.forget_all();
            }
        });
    }
}
