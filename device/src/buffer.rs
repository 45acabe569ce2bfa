//! Owned device memory, and the only paths by which its addresses reach a back end.

use std::{cell::Cell, ptr, slice};

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use crate::{
    Array, Category, DType, Device, DeviceKind, Error, Kernel, Launch, Layout, Result, Secured, Stream, Work,
    arena::{Arena, BlockId},
};

/// Bytes on a device, freed on drop.
pub struct Buffer {
    device: Device,
    /// An empty buffer has no block.
    block: Option<BlockId>,
    bytes: usize,
}

/// A buffer as a kernel should see it.
pub struct Operand<B> {
    pub buffer: B,
    pub dtype: DType,
    pub layout: Layout,
}

/// A block that a call reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub block: BlockId,
    pub writes: bool,
}

/// Keeps blocks in place while a back end uses their addresses without the device's lock.
struct Pins<'a> {
    device: &'a Device,
    accesses: &'a [Access],
}

thread_local! {
    static PINS_HELD: Cell<usize> = const { Cell::new(0) };
}

/// How many calls to a back end this thread is within. A CPU kernel that uses ops makes one within another.
pub(crate) fn calls_under_way() -> usize {
    PINS_HELD.get()
}

impl<'a> Pins<'a> {
    /// Pins blocks that are on the card, and gives their addresses. The kernels from here on follow their copies.
    fn new(
        device: &'a Device,
        mut arena: MutexGuard<'_, Arena>,
        accesses: &'a [Access],
    ) -> Result<(Self, SmallVec<[u64; 8]>)> {
        PINS_HELD.set(PINS_HELD.get() + 1);
        let base = device.0.backend.base();
        let addresses = accesses.iter().map(|access| base + arena.pin(access.block) as u64).collect();
        if let Some(offload) = &mut arena.offload {
            accesses.iter().filter(|access| access.writes).for_each(|access| offload.outdate_host(access.block));
        }
        let must_wait = arena.offload.is_some()
            && accesses.iter().any(|access| arena.streams.has_conflict(&arena.range_of(access.block), access.writes));
        drop(arena);
        let pins = Self { device, accesses };
        if must_wait {
            device.observe_stall(|| {
                let mut arena = device.0.arena.lock();
                accesses.iter().try_for_each(|access| {
                    let range = arena.range_of(access.block);
                    arena.streams.wait_for_range(Stream::Kernels, &range, access.writes)
                })
            })?;
        }
        Ok((pins, addresses))
    }
}

impl Drop for Pins<'_> {
    fn drop(&mut self) {
        PINS_HELD.set(PINS_HELD.get() - 1);
        let mut arena = self.device.0.arena.lock();
        self.accesses.iter().for_each(|access| arena.unpin(access.block));
        if !arena.has_pins() {
            self.device.0.unpinned.notify_all();
        }
    }
}

impl Buffer {
    pub(crate) fn new(device: &Device, block: Option<BlockId>, bytes: usize) -> Self {
        Self { device: device.clone(), block, bytes }
    }

    /// Says what it is for, in reports.
    pub fn assign(&self, category: Category) {
        self.block.inspect(|block| self.device.0.arena.lock().ledger.assign(block.0, category));
    }

    /// Says what the tape keeps it as, in reports.
    pub fn hold_as(&self, category: Option<Category>) {
        self.block.inspect(|block| self.device.0.arena.lock().ledger.hold_as(block.0, category));
    }

    /// Counts it towards the op that is about to overwrite it, in reports.
    pub fn reuse(self) -> Self {
        self.block.inspect(|block| self.device.0.arena.lock().ledger.reuse(block.0));
        self
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn block(&self) -> Option<BlockId> {
        self.block
    }

    /// Whether freeing it would free none of the device's own memory.
    pub fn is_on_host(&self) -> bool {
        self.block.is_some_and(|block| !self.device.0.arena.lock().is_on_card(block))
    }

    /// Fills it from the host.
    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        assert_eq!(data.len(), self.bytes);
        if data.is_empty() {
            return Ok(());
        }
        self.pinned(true, |address| {
            // SAFETY: the block is pinned, as long as `data`, and borrowed exclusively.
            let upload = || unsafe { self.device.0.backend.upload(address, data) };
            self.device.observe("a copy from the host", || Work::of_bytes(data.len()), upload)
        })
    }

    /// Pins it while `work` reads at the address of its first `bytes`.
    pub(crate) fn with_address(&self, bytes: usize, work: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        assert!(0 < bytes && bytes <= self.bytes);
        self.pinned(false, work)
    }

    fn pinned(&self, writes: bool, work: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let access = [Access { block: self.block.expect("it is not empty"), writes }];
        let mut arena = self.device.0.arena.lock();
        self.device.bring_in(&mut arena, &access)?;
        let (_pins, addresses) = Pins::new(&self.device, arena, &access)?;
        work(addresses[0])
    }

    /// Copies to the host, from `offset` bytes in.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let Some(block) = self.block.filter(|_| !data.is_empty()) else { return Ok(()) };
        let end = offset.saturating_add(data.len());
        let mut arena = self.device.0.arena.lock();
        let on_host = arena.only_on_host(block).map(|it| (it, Secured::new(&self.device, &mut arena, &[block], true)));
        drop(arena);
        let Some(((host, wait), _secured)) = on_host else {
            return self.with_address(end, |address| {
                // SAFETY: the range lies in the pinned block, and a writer would need it exclusively.
                self.device.observe_wait(|| unsafe { self.device.0.backend.download(address + offset as u64, data) })
            });
        };
        assert!(end <= host.bytes);
        if self.device.kind() == DeviceKind::Dry {
            return Err(Error::NoData);
        }
        self.device.observe_wait(wait)?;
        let start = ptr::with_exposed_provenance(host.address as usize + offset);
        // SAFETY: the range lies in the block's memory on the host, which it keeps while it is secured. The work on that
        // has ended, and it stays current, since a writer would need the buffer exclusively.
        data.copy_from_slice(unsafe { slice::from_raw_parts(start, data.len()) });
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(block) = self.block {
            self.device.0.arena.lock().free(block);
        }
    }
}

impl Device {
    /// Runs or enqueues a kernel.
    #[doc(hidden)]
    pub fn launch(
        &self,
        kernel: &dyn Kernel,
        inputs: &[Operand<&Buffer>],
        outputs: &mut [Operand<&mut Buffer>],
    ) -> Result<()> {
        if outputs.iter().all(|output| output.layout.shape.count() == 0) {
            return Ok(());
        }
        let name = kernel.name();
        assert!(outputs.iter().all(|output| output.layout.is_writable()), "{name}: an output overlaps itself");
        let operands = || {
            let outputs = outputs.iter().map(|output| (&*output.buffer, output.dtype, &output.layout));
            inputs.iter().map(|input| (input.buffer, input.dtype, &input.layout)).chain(outputs)
        };
        for (buffer, dtype, layout) in operands() {
            assert!(buffer.device == *self, "{name}: operands on {self:?} and on {:?}", buffer.device);
            let span = layout.span();
            let inside = span == 0 || (layout.offset + span) * dtype.size() <= buffer.bytes;
            assert!(inside, "{name}: an operand reaches past its buffer");
        }

        let workspace_bytes = if self.kind() == DeviceKind::Cpu { 0 } else { kernel.workspace_bytes() };
        let workspace = self.allocate(workspace_bytes, name)?;
        workspace.assign(Category::Workspace);
        let buffers = || operands().map(|(buffer, ..)| buffer).chain([&workspace]);
        let access =
            |(index, buffer): (usize, &Buffer)| Some(Access { block: buffer.block?, writes: index >= inputs.len() });
        let accesses: SmallVec<[_; 8]> = buffers().enumerate().filter_map(access).collect();
        // For now each address counts from the start of its block.
        let array = |(_, dtype, layout): (_, DType, &Layout)| Array {
            address: (layout.offset * dtype.size()) as u64,
            dtype,
            shape: layout.shape,
            strides: layout.strides,
        };
        let mut arrays: Vec<_> = operands().map(array).collect();
        let work = || Work::of(kernel, operands().map(|(_, dtype, &layout)| (dtype, layout)), inputs.len());

        let mut arena = self.0.arena.lock();
        let seconds = arena.offload.is_some().then(|| work().cost());
        if let Some(seconds) = seconds
            && self.place_call(&mut arena, kernel, (&accesses, &arrays), seconds)?
        {
            return Ok(());
        }
        let (pins, addresses) = Pins::new(self, arena, &accesses)?;
        let mut addresses = addresses.into_iter();
        let mut starts = buffers().map(|it| it.block.and_then(|_| addresses.next()).unwrap_or(self.0.backend.base()));
        arrays.iter_mut().zip(&mut starts).for_each(|(array, start)| array.address += start);
        let (inputs, outputs) = arrays.split_at(inputs.len());
        let launch = Launch { inputs, outputs, workspace: starts.next().expect("the workspace comes last") };
        // SAFETY: each array was checked to lie in its buffer, all are pinned, and outputs are borrowed exclusively.
        self.observe(name, work, || unsafe { self.0.backend.launch(kernel, launch) })?;
        drop(pins);
        seconds.map_or(Ok(()), |seconds| self.end_call(&accesses, seconds))
    }
}
