//! The guards that count a value's handles and saves.

use std::{mem, sync::Arc};

use ebbtide_device::{Buffer, Device, Error, Result};

use super::{
    defer::{Also, Ids, make_before},
    graph::Graph,
    listed::is_aside,
    records::{State, Urgency, Value, ValueId},
    region::Region,
    replay::make_again,
    store::{when_made, with_graph},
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

    /// Of a new value that has yet to get its recipe.
    pub(super) fn deferred(device: &Device, graph: &mut Graph, bytes: usize) -> Self {
        let value = Value { is_deferred: true, ..Value::new(State::Absent, bytes) };
        Self { device: device.clone(), id: graph.values.insert(value), bytes }
    }

    /// One more handle. If the value is absent, it keeps the bytes that a replay will give it.
    pub(super) fn claim(device: &Device, graph: &mut Graph, id: ValueId) -> Self {
        graph.add_handle(id);
        Self { device: device.clone(), id, bytes: graph.values[id].bytes }
    }

    /// Hands a new value to the program. Until someone reads its error, if it has one, the device's `sync` reports that.
    pub fn publish(self) -> Self {
        if let Some(error) = (self.bytes == 0).then(|| self.error()).flatten() {
            self.device.defer_error(&error);
        }
        self
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether both claim the same value.
    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id && self.device == other.device
    }

    /// It means nothing if the value has failed.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its error so far. A deferred value may yet get one.
    pub fn error(&self) -> Option<Error> {
        with_graph(&self.device, |graph| graph.values[self.id].error())
    }

    /// Makes the value if it is deferred. Drop the result before this handle.
    pub fn buffer(&self) -> Result<Arc<Buffer>> {
        loop {
            let found = when_made(&self.device, self.id, |value| match &value.state {
                State::Ready(buffer) => Ok(Ok(buffer.clone())),
                State::Failed(error) => Ok(Err(error.clone())),
                _ => Err(value.recipe.map(|_| value.is_deferred)),
            });
            match found {
                Ok(buffer) => return buffer,
                Err(Some(true)) => make_before(&self.device, &[self.id], Also::Heavy),
                // A replay on another thread has failed.
                Err(Some(false)) => make_again(&self.device, self.id)?,
                Err(None) => panic!("a panic in a kernel lost this tensor"),
            }
        }
    }

    /// Whether an op should write its result over it. No eviction changes the answer, so a recipe takes the same memory
    /// under every budget.
    pub fn is_only_claim(&self) -> bool {
        with_graph(&self.device, |graph| {
            let value = &graph.values[self.id];
            value.is_held_once() && value.saves == 0 && !(value.is_region_input && graph.keeps_bytes(value))
        })
    }

    /// Its bytes for a kernel to overwrite, if no other claim keeps them. If `is_short`, it also takes bytes that could
    /// be evicted. The handle is then good for nothing but to record that kernel's recipe.
    pub(super) fn take_buffer(&mut self, is_short: bool) -> Option<Buffer> {
        with_graph(&self.device, |graph| self.can_take(graph, is_short).then(|| graph.take_buffer(self.id)))
    }

    /// Like `take_buffer`, for a kernel that can as well write elsewhere. So it leaves a value that is saved.
    pub(super) fn take_spare(&mut self, is_short: bool) -> Option<Buffer> {
        with_graph(&self.device, |graph| self.can_spare(graph, is_short).then(|| graph.take_buffer(self.id)))
    }

    pub(super) fn is_spare(&self) -> bool {
        with_graph(&self.device, |graph| self.can_spare(graph, false))
    }

    fn can_spare(&self, graph: &Graph, is_short: bool) -> bool {
        let value = &graph.values[self.id];
        (is_short || value.saves == 0 || !graph.keeps_bytes(value)) && self.can_take(graph, is_short)
    }

    fn can_take(&self, graph: &Graph, is_short: bool) -> bool {
        let value = &graph.values[self.id];
        let is_tight = graph.is_under_pressure() && graph.evictable_bytes < MIN_ROOM_TO_COPY * value.bytes;
        let is_spare = !graph.keeps_bytes(value) || (value.recipe.is_some() && (is_short || is_tight));
        value.is_held_once() && is_spare && matches!(value.state, State::Ready(_))
    }

    /// Makes the value one that is never made again, so that it keeps no recipes.
    pub fn forget_recipe(&self) {
        drop(self.buffer());
        with_graph(&self.device, |graph| graph.forget_recipe_of(self.id));
    }

    /// Makes this handle the only way to the value, by running the deferred ops that read it, and forgetting the recipes
    /// that make or read it. False if it has another claim that must stay.
    pub fn isolate(&mut self) -> bool {
        let waiting = with_graph(&self.device, |graph| {
            let value = &graph.values[self.id];
            let is_in_the_way = value.pending_readers > 0 && value.handles == 1;
            let readers = value.readers.iter().filter(|_| is_in_the_way).filter_map(|&id| graph.recipes.get(id));
            let pending = readers.filter(|reader| reader.urgency == Urgency::Pending).map(|reader| reader.outputs[0]);
            let may_take_a_sum = |id| graph.op_of(id).is_none() && graph.values[id].readers.is_empty();
            let pending = pending.filter(|&id| !(is_aside() && may_take_a_sum(id)));
            pending.chain(value.is_deferred.then_some(self.id)).collect::<Ids>()
        });
        if !waiting.is_empty() {
            make_before(&self.device, &waiting, Also::Heavy);
            drop(self.buffer());
        }
        with_graph(&self.device, |graph| {
            graph.forget_recipe_of(self.id);
            let value = &graph.values[self.id];
            let is_only_claim = value.is_held_once() && !graph.keeps_bytes(value);
            if is_only_claim {
                let readers = mem::take(&mut graph.values[self.id].readers);
                graph.forget(readers);
            }
            is_only_claim
        })
    }

    /// Lets `work` change the bytes of isolated values where they lie.
    pub fn lend<R>(handles: &mut [&mut Self], work: impl FnOnce(&mut [Buffer]) -> Result<R>) -> Result<R> {
        if let Some(error) = handles.iter().find_map(|handle| handle.buffer().err()) {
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
        with_graph(&self.device, |graph| graph.add_handle(self.id));
        Self { device: self.device.clone(), ..*self }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        with_graph(&self.device, |graph| graph.drop_handle(self.id));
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

    /// A save of a value that serves the same rule. Taking it tells the graph the same about where backward is.
    pub(super) fn for_stand_in(&self, stand_in: &Handle) -> Self {
        let mut save = Self::new(stand_in, self.purpose, self.region.clone());
        save.time = self.time;
        save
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
