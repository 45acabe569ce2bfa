//! Selecting by a mask. The result's size depends on values, so these wait for the device.

use ebbtide_device::{DType, Error, Result};

use crate::{TapeEntry, Tensor};

impl Tensor {
    /// The elements where the `u8` `mask` is true, in row-major order along one axis. Both broadcast, to fewer than 2³¹
    /// elements. Saves four bytes for each that it picks.
    ///
    /// It waits for the device, to learn the result's size: [`masked_fill`](Self::masked_fill) does not. A dry device
    /// has no values, and picks all.
    #[track_caller]
    pub fn masked_select(self, mask: Tensor) -> Result<Self> {
        assert!(mask.dtype() == DType::U8, "masked_select needs a u8 mask, got {mask:?}");
        let Some(shape) = self.shape().broadcast(&mask.shape()) else {
            panic!("masked_select: {self:?} and {mask:?} do not broadcast")
        };
        let positions = mask.broadcast_to(shape).true_positions("masked_select")?;
        let flat = self.broadcast_to(shape).reshape([shape.count()]);
        let entry = TapeEntry::new([&flat]);
        Ok(flat.pick(entry, 0, positions, false))
    }

    /// The `i32` indices `[K, axes]` of the `K` elements that are not 0, in row-major order. It has the limit of
    /// [`masked_select`](Self::masked_select), and waits likewise.
    ///
    /// ```
    /// # use ebbtide_autograd::Tensor;
    /// /// PyTorch's `x[mask]`, for a mask of the first axis.
    /// fn rows_where(x: Tensor, mask: Tensor) -> ebbtide_device::Result<Tensor> {
    ///     Ok(x.select_rows(mask.nonzero()?.squeeze(1)))
    /// }
    /// ```
    #[track_caller]
    pub fn nonzero(self) -> Result<Self> {
        let shape = self.shape();
        let mut rest = self.true_positions("nonzero")?.unsqueeze(1);
        let mut columns = vec![rest.clone().narrow(1, 0, 0)];
        for &size in shape.iter().rev() {
            let size = size.clamp(1, i32::MAX as usize) as i32;
            columns.push(rest.clone().remainder(size));
            rest = rest.floor_divide(size);
        }
        Ok(Self::cat(columns.into_iter().rev(), 1))
    }

    /// The row-major positions of the elements that are not 0.
    #[track_caller]
    fn true_positions(self, op: &str) -> Result<Self> {
        let (all, device) = (self.count(), self.device().clone());
        let Ok(end) = i32::try_from(all) else { panic!("{op}: {self:?} has too many elements for i32 indices") };
        let mask = self.ne(0).reshape([all]);
        let count = match mask.clone().sum_all().item::<i32>() {
            Err(Error::NoData) => all,
            count => count? as usize,
        };
        let places = mask.clone().if_else(mask.cumsum(0) - 1, -1);
        let positions = Self::arange(0..end, DType::I32, &device);
        Ok(Self::zeros([count], DType::I32, &device).add_at(0, &places, &positions))
    }
}
