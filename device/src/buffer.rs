//! Owned device memory, and the only paths by which its addresses reach a back end.

use std::cell::Cell;

use crate::{Array, Category, DType, Device, DeviceKind, Kernel, Launch, Layout, Result, Work, arena::BlockId};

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

/// Keeps blocks in place while a back end uses their addresses without the device's lock.
struct Pins<'a> {
    device: &'a Device,
    blocks: Vec<BlockId>,
}

thread_local! {
    static PINS_HELD: Cell<usize> = const { Cell::new(0) };
}

/// How many calls to a back end this thread is within. A CPU kernel that uses ops makes one within another.
pub(crate) fn calls_under_way() -> usize {
    PINS_HELD.get()
}

impl<'a> Pins<'a> {
    /// Pins all under one lock, and gives each buffer's address.
    fn new<'b>(device: &'a Device, buffers: impl IntoIterator<Item = &'b Buffer>) -> (Self, Vec<u64>) {
        PINS_HELD.set(PINS_HELD.get() + 1);
        let mut pins = Self { device, blocks: Vec::new() };
        let base = device.0.backend.base();
        let mut arena = device.0.arena.lock();
        let pin = |buffer: &Buffer| {
            pins.blocks.extend(buffer.block);
            base + buffer.block.map_or(0, |block| arena.pin(block)) as u64
        };
        let addresses = buffers.into_iter().map(pin).collect();
        (pins, addresses)
    }
}

impl Drop for Pins<'_> {
    fn drop(&mut self) {
        PINS_HELD.set(PINS_HELD.get() - 1);
        let mut arena = self.device.0.arena.lock();
        self.blocks.iter().for_each(|&block| arena.unpin(block));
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

    /// Fills it from the host.
    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        assert_eq!(data.len(), self.bytes);
        if data.is_empty() {
            return Ok(());
        }
        let (_pins, addresses) = Pins::new(&self.device, [&*self]);
        // SAFETY: the block is pinned, as long as `data`, and borrowed exclusively.
        let upload = || unsafe { self.device.0.backend.upload(addresses[0], data) };
        self.device.observe("a copy from the host", || Work { bytes: data.len(), operations: 0 }, upload)
    }

    /// Pins it while `work` uses the address of its first `bytes`.
    pub(crate) fn with_address<R>(&self, bytes: usize, work: impl FnOnce(u64) -> R) -> R {
        assert!(0 < bytes && bytes <= self.bytes);
        let (_pins, addresses) = Pins::new(&self.device, [self]);
        work(addresses[0])
    }

    /// Copies to the host, from `offset` bytes in.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        self.with_address(offset.saturating_add(data.len()), |address| {
            // SAFETY: the range lies in the pinned block, and a writer would need it exclusively.
            self.device.observe_wait(|| unsafe { self.device.0.backend.download(address + offset as u64, data) })
        })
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
            let inside = layout.span() == 0 || (layout.offset + layout.span()) * dtype.size() <= buffer.bytes;
            assert!(inside, "{name}: an operand reaches past its buffer");
        }

        let workspace_bytes = if self.kind() == DeviceKind::Cpu { 0 } else { kernel.workspace_bytes() };
        let workspace = self.allocate(workspace_bytes, name)?;
        workspace.assign(Category::Workspace);
        let (_pins, addresses) = Pins::new(self, operands().map(|(buffer, ..)| buffer).chain([&workspace]));
        let arrays = operands().zip(&addresses).map(|((_, dtype, layout), address)| Array {
            address: address + (layout.offset * dtype.size()) as u64,
            dtype,
            shape: layout.shape,
            strides: layout.strides,
        });
        let arrays: Vec<_> = arrays.collect();
        let (inputs, outputs) = arrays.split_at(inputs.len());
        let launch = Launch { inputs, outputs, workspace: addresses[arrays.len()] };
        let work = || Work::of(kernel, arrays.iter().map(|array| (array.dtype, array.layout())), inputs.len());
        // SAFETY: each array was checked to lie in its buffer, all are pinned, and outputs are borrowed exclusively.
        self.observe(name, work, || unsafe { self.0.backend.launch(kernel, launch) })
    }
}
