//! Overwriting values that must outlive a failure, as an optimiser's step does. A [`Call`](crate::Call) would not do:
//! it copies a shared buffer as it runs, and if that fails, the old value is gone.

use ebbtide_device::{Checks, Kernel, Place, Result, Secured};

use crate::{Tensor, recompute::Handle};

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
        let place = Place::here();
        Handle::lend(&mut values, |buffers| {
            let mut writes: Vec<_> = views.iter().zip(buffers).map(|(view, buffer)| view.of(buffer)).collect();
            place.enter(|| inputs[0].device().launch(kernel, &reads, &mut writes))
        })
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
