//! Overwriting values that must outlive a failure, as an optimiser's step does. A [`Call`](crate::Call) would not do:
//! it copies a shared buffer as it runs, and if that fails, the old value is gone.

use ebbtide_device::{Category, Checks, Kernel, Place, Result, Secured};

use crate::{Tensor, off_the_tape, recompute::Handle};

impl Tensor {
    /// Runs a kernel that updates `outputs` where they lie, and allocates nothing. Nothing else may reach their buffers:
    /// each is exclusive, or was made off the tape and never shared.
    #[doc(hidden)]
    #[track_caller]
    pub fn overwrite<'a>(
        kernel: &dyn Kernel,
        inputs: &[&Self],
        outputs: impl IntoIterator<Item = &'a mut Self>,
    ) -> Result<()> {
        let buffers = inputs.iter().map(|input| input.value.buffer()).collect::<Result<Vec<_>>>()?;
        let reads: Vec<_> = inputs.iter().zip(&buffers).map(|(input, buffer)| input.view.of(&**buffer)).collect();
        let (views, mut values): (Vec<_>, Vec<_>) = outputs.into_iter().map(|it| (it.view, &mut it.value)).unzip();
        let (place, device) = (Place::here(), values[0].device().clone());
        Handle::lend(&mut values, |buffers| {
            let mut writes: Vec<_> = views.iter().zip(buffers).map(|(view, buffer)| view.of(buffer)).collect();
            place.enter(|| device.launch(kernel, &reads, &mut writes))
        })
    }

    /// Gives a tensor that fills its buffer one that nothing else can reach, by a copy if need be. Its values stay, also
    /// on an error.
    #[doc(hidden)]
    #[track_caller]
    pub fn make_exclusive(&mut self, category: Category) -> Result<()> {
        if self.value.isolate() {
            return self.check();
        }
        let copy = Place::here().enter(|| off_the_tape(|| self.clone().copy_as(self.dtype(), self.layout())));
        copy.check().map(|()| *self = copy.reported_as(category))
    }

    /// Makes sure that [`overwrite`](Self::overwrite) will find room for an optimiser's update of these operands.
    #[doc(hidden)]
    pub fn secure(kernel: &dyn Kernel, operands: &[&Self]) -> Result<Secured> {
        let buffers = operands.iter().map(|operand| operand.value.buffer()).collect::<Result<Vec<_>>>()?;
        operands[0].device().secure(&buffers.iter().map(|buffer| &**buffer).collect::<Vec<_>>(), kernel.name())
    }

    /// Keeps its buffer from going to the host, so that a kernel on it alone cannot run out of memory.
    #[doc(hidden)]
    pub fn hold_on_device(&self) -> Result<Secured> {
        self.device().hold(&*self.value.buffer()?)
    }

    /// The checks of the values that it was made from.
    #[doc(hidden)]
    pub fn checks(&self) -> &Checks {
        &self.checks
    }
}
