//! A kernel call apart from its operands' bytes, so that it can run again.

use ebbtide_device::{DType, Kernel, Layout, Operand, Place, Work};

/// How a kernel or a tensor sees a value.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub dtype: DType,
    pub layout: Layout,
}

#[derive(Clone, Copy)]
pub(crate) struct Output {
    /// The part that the kernel sees.
    pub view: View,
    pub bytes: usize,
    /// Whether it starts with an operand's values.
    pub is_update: bool,
}

/// Its *operands* are the inputs, and then the old value of each output that it updates.
pub(crate) struct KernelCall {
    pub kernel: Box<dyn Kernel>,
    pub place: Place,
    pub inputs: Vec<View>,
    pub outputs: Vec<Output>,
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

impl KernelCall {
    /// Estimated nanoseconds. Whole numbers add up alike in any order, so every step makes the same choices.
    pub(super) fn cost(&self) -> u64 {
        let views = self.inputs.iter().chain(self.outputs.iter().map(|output| &output.view));
        (Work::of(&*self.kernel, views.map(|view| (view.dtype, view.layout)), self.inputs.len()).cost() * 1e9) as u64
    }
}
