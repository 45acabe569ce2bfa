//! The bytes behind tensors, and running a kernel on them.

use std::sync::Arc;

use ebbtide_device::{
    Buffer, DType, Device, Kernel, Layout, Operand, Result,
    kernels::{Map, MapOp},
};

use crate::recompute::Origin;

/// A value on a device. It never changes: an op that overwrites it takes the buffer out and makes a new storage.
pub(crate) struct Storage {
    pub device: Device,
    /// The error, if the op that should have made it failed.
    pub buffer: Result<Buffer>,
    /// How to make it again.
    pub origin: Origin,
}

/// How a kernel or a tensor sees a storage.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub dtype: DType,
    pub layout: Layout,
}

/// Where a kernel's output comes from. `S` is a storage, or a way to get one.
pub(crate) enum Target<S> {
    New { bytes: usize },
    Update(S),
}

impl<S> Target<S> {
    pub fn map<'a, T>(&'a self, convert: impl FnOnce(&'a S) -> T) -> Target<T> {
        match self {
            Self::New { bytes } => Target::New { bytes: *bytes },
            Self::Update(storage) => Target::Update(convert(storage)),
        }
    }
}

impl Storage {
    pub fn new(device: &Device, buffer: Result<Buffer>, origin: Origin) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), buffer, origin })
    }

    /// Hands it to the program. Until someone reads its error, if it has one, the device's `sync` reports that.
    pub fn publish(self: Arc<Self>) -> Arc<Self> {
        if let Err(error) = &self.buffer {
            self.device.defer_error(error);
        }
        self
    }

    pub fn bytes(&self) -> usize {
        self.buffer.as_ref().map_or(0, Buffer::bytes)
    }

    pub fn buffer(&self) -> Result<&Buffer> {
        self.buffer.as_ref().map_err(Clone::clone)
    }

    /// Its own buffer if this is the last handle, or else a copy.
    pub fn into_buffer(self: Arc<Self>, dtype: DType, op: &'static str) -> Result<Buffer> {
        let shared = match Arc::try_unwrap(self) {
            Ok(storage) => return storage.buffer.map(Buffer::reuse),
            Err(shared) => shared,
        };
        let source = shared.buffer()?;
        let mut copy = shared.device.allocate(source.bytes(), op)?;
        let layout = Layout::contiguous([source.bytes() / dtype.size()].into());
        let (input, output) = (Operand { buffer: source, dtype, layout }, Operand { buffer: &mut copy, dtype, layout });
        shared.device.launch(&Map { op: MapOp::Copy, in_place: None }, &[input], &mut [output])?;
        Ok(copy)
    }
}

/// Runs a kernel, unless an operand carries an error, and gives one result for each output.
pub(crate) fn execute(
    device: &Device,
    kernel: &dyn Kernel,
    inputs: Vec<(Arc<Storage>, View)>,
    outputs: Vec<(Target<Arc<Storage>>, View)>,
) -> Vec<Result<Buffer>> {
    let views: Vec<_> = outputs.iter().map(|&(_, view)| view).collect();
    let run = || {
        let inputs = inputs.iter().map(|(storage, view)| Ok(view.of(storage.buffer()?)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let buffers = outputs.into_iter().map(|(target, view)| match target {
            Target::New { bytes } => device.allocate(bytes, kernel.name()),
            Target::Update(storage) => storage.into_buffer(view.dtype, kernel.name()),
        });
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let mut outputs: Vec<_> = buffers.iter_mut().zip(&views).map(|(buffer, view)| view.of(buffer)).collect();
        device.launch(kernel, &inputs, &mut outputs).map(|()| buffers)
    };
    match run() {
        Ok(buffers) => buffers.into_iter().map(Ok).collect(),
        Err(error) => views.iter().map(|_| Err(error.clone())).collect(),
    }
}

impl View {
    pub fn of<B>(self, buffer: B) -> Operand<B> {
        Operand { buffer, dtype: self.dtype, layout: self.layout }
    }

    #[track_caller]
    pub fn bytes(&self) -> usize {
        self.layout.shape.count() * self.dtype.size()
    }
}
