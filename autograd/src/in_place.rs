//! Overwriting values that must outlive a failure, as an optimiser's step does. A [`Call`](crate::Call) would not do:
//! it copies a shared buffer as it runs, and if that fails, the old value is gone.

use std::sync::Arc;

use ebbtide_device::{Checks, Kernel, Place, Result};

use crate::{Tensor, off_the_tape, recompute::Origin, storage::Storage};

impl Tensor {
    /// The same values in a storage that nothing else can reach, not even a recipe. After an error they are as before.
    #[track_caller]
    pub(crate) fn into_exclusive(self) -> (Self, Result<()>) {
        match Arc::try_unwrap(self.storage) {
            Ok(Storage { device, buffer, .. }) => {
                let own = Self { storage: Storage::new(&device, buffer, Origin::Unknown), ..self };
                let outcome = own.check();
                (own, outcome)
            }
            Err(storage) => {
                let shared = Self { storage, ..self };
                let copy = || shared.clone().copy_as(shared.dtype(), shared.layout());
                let copy = Place::here().enter(|| off_the_tape(copy));
                match copy.check() {
                    Ok(()) => (copy, Ok(())),
                    Err(error) => (shared, Err(error)),
                }
            }
        }
    }

    /// Runs a kernel that updates `outputs` where they lie, and allocates nothing. Nothing else may reach their storages:
    /// each is exclusive, or was made off the tape and never shared.
    #[doc(hidden)]
    #[track_caller]
    pub fn overwrite<'a>(
        kernel: &dyn Kernel,
        inputs: &[&Self],
        outputs: impl IntoIterator<Item = &'a mut Self>,
    ) -> Result<()> {
        let operands = inputs.iter().map(|input| Ok(input.view.of(input.storage.buffer()?)));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let outputs = outputs.into_iter().map(|output| {
            let storage = Arc::get_mut(&mut output.storage).expect("nothing else reaches what is overwritten");
            Ok(output.view.of(storage.buffer.as_mut().map_err(|error| error.clone())?))
        });
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        Place::here().enter(|| inputs[0].device().launch(kernel, &operands, &mut outputs))
    }

    /// The checks of the values that it was made from.
    #[doc(hidden)]
    pub fn checks(&self) -> &Checks {
        &self.checks
    }
}
