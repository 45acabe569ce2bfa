use ebbtide_device::Axis;

use crate::Tensor;

impl Tensor {
    /// Moves each element `shift` positions on along `axis`, or back if that is negative. Those that pass one end
    /// come in at the other. Saves nothing.
    #[track_caller]
    pub fn roll(self, axis: impl Axis, shift: isize) -> Self {
        let axis = self.axis("roll", axis);
        let size = self.shape()[axis];
        let wrapped = shift.rem_euclid(size.max(1) as isize) as usize;
        if wrapped == 0 {
            return self.unchanged();
        }
        Self::cat(self.split(axis, [size - wrapped, wrapped]).into_iter().rev(), axis)
    }
}
