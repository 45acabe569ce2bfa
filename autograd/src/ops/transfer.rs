//! Between the host and devices.

use ebbtide_device::{DType, Device, Element, Layout, Place, Result, Shape};

use crate::{
    TapeEntry, Tensor,
    recompute::{Handle, View, make_room},
};

impl Tensor {
    /// Copies row-major data to a device. It does not wait for the device's earlier work.
    #[track_caller]
    pub fn from_slice<T: Element>(data: &[T], shape: impl Into<Shape>, device: &Device) -> Self {
        let shape = shape.into();
        assert!(data.len() == shape.count(), "from_slice: {} values do not fill the shape {shape:?}", data.len());
        Self::from_bytes(Ok(bytemuck::cast_slice(data)), shape, T::DTYPE, device)
    }

    /// The values in row-major order, cast to `T`. It waits for the device.
    ///
    /// It also reports an index past its axis in any of this thread's earlier ops.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let values = self.download()?;
        self.device().settle(&self.checks).map(|()| values)
    }

    /// Like `to_vec`, with no errors but its own.
    #[doc(hidden)]
    #[track_caller]
    pub fn download<T: Element>(&self) -> Result<Vec<T>> {
        self.check()?;
        let mut values = vec![T::zeroed(); self.count()];
        self.read_into(bytemuck::cast_slice_mut(&mut values), T::DTYPE)?;
        Ok(values)
    }

    /// The value of a tensor with one element, cast to `T`. It waits for the device.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        assert!(self.count() == 1, "item needs a tensor of one element, got {self:?}");
        Ok(self.to_vec()?[0])
    }

    /// The same values on another device, by way of the host. The gradient goes back the same way.
    #[track_caller]
    pub fn to_device(self, device: &Device) -> Self {
        if self.device() == device {
            return self.unchanged();
        }
        let (entry, home) = (TapeEntry::new([&self]), self.device().clone());
        let (mut bytes, stored) = (vec![0; self.view.bytes()], self.view.dtype);
        let read = self.read_into(&mut bytes, stored);
        let moved = Self::from_bytes(read.map(|()| &bytes[..]), self.shape(), stored, device);
        entry.record_view(moved.standing_for(self.dtype()), move |dy, slots| slots.add(0, dy.to_device(&home)))
    }

    #[track_caller]
    fn from_bytes(bytes: Result<&[u8]>, shape: Shape, dtype: DType, device: &Device) -> Self {
        make_room(device);
        let buffer = Place::here().enter(|| {
            let bytes = bytes?;
            let mut buffer = device.allocate(bytes.len(), "a copy from the host")?;
            buffer.write(bytes).map(|()| buffer)
        });
        let view = View { dtype, layout: Layout::contiguous(shape) };
        Self::new(Handle::new(device, buffer).publish(), view)
    }

    #[track_caller]
    fn read_into(&self, bytes: &mut [u8], dtype: DType) -> Result<()> {
        let (mut source, row_major) = (self.clone().unrounded(), Layout::contiguous(self.shape()));
        if source.dtype() != dtype || !source.layout().matches(&row_major) {
            source = source.copy_as(dtype, row_major);
        }
        source.verify()?;
        source.value.buffer()?.read(source.layout().offset * dtype.size(), bytes)
    }
}
