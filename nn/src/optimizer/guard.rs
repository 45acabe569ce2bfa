//! Keeps a gradient that is not finite from the weights, without a wait for the card. One kernel looks at all the
//! gradients, the step's kernels read its verdict on the device, and the host hears of it later.

use ebbtide_autograd::Tensor;
use ebbtide_device::{Category, Checks, DType, Device, Error, Place, Result, kernels::FindNotFinite};

#[derive(Debug, Default)]
pub(super) struct Guard {
    /// One for each device that the weights lie on. They last, so that a steady step allocates nothing.
    verdicts: Vec<Verdict>,
}

#[derive(Debug)]
pub(super) struct Verdict {
    /// See [`FindNotFinite`].
    pub not_finite: Tensor,
    pub check: Checks,
}

impl Guard {
    /// Reports what earlier work has left unread, the last step included, and makes room for the verdicts.
    pub fn prepare(&mut self, gradients: &[&Tensor]) -> Result<()> {
        self.verdicts.iter().try_for_each(|last| last.not_finite.device().verify(&last.check.unreported()))?;
        for device in devices_of(gradients.iter().copied()) {
            let own = gradients.iter().filter(|gradient| gradient.device() == device);
            let carried = own.fold(Checks::default(), |all, it| all.join(it.checks()));
            device.settle(&carried)?;
            if !self.verdicts.iter().any(|verdict| verdict.not_finite.device() == device) {
                let not_finite = Tensor::zeros([], DType::I32, device).reported_as(Category::OptimizerState);
                not_finite.check()?;
                self.verdicts.push(Verdict { not_finite, check: Checks::default() });
            }
        }
        Ok(())
    }

    /// Starts a verdict for each device. Unless it waits for them, `sync` or the next step reports a failure.
    pub fn inspect(&mut self, mut gradients: Vec<(String, &Tensor)>) -> Result<()> {
        // A kernel sees only its own device's verdict, so with several the host has to wait for them.
        let waits = devices_of(gradients.iter().map(|&(_, gradient)| gradient)).len() > 1;
        for Verdict { not_finite, check } in &mut self.verdicts {
            let device = not_finite.device().clone();
            let (mut names, inputs): (Vec<_>, Vec<_>) =
                gradients.extract_if(.., |(_, gradient)| *gradient.device() == device).unzip();
            if inputs.is_empty() {
                continue;
            }
            Tensor::overwrite(&FindNotFinite, &inputs, [&mut *not_finite])?;
            let place = Place::current();
            *check = not_finite.start_check(move |position| {
                let Some(last) = (position as usize).checked_sub(1) else { return Ok(()) };
                let name = Some(names.swap_remove(last)).filter(|name| !name.is_empty());
                let weight = name.map_or("the weight".into(), |name| format!("`{name}`"));
                Err(Error::NotFinite(format!(
                    "the step at {place} was skipped, because the gradient of {weight} is not finite. No weight or \
                     optimiser state has changed"
                )))
            })?;
            device.defer_step_checks(check);
            if waits || device.steps_wait() {
                device.verify(check)?;
            }
        }
        Ok(())
    }

    pub fn verdict_on(&self, device: &Device) -> &Verdict {
        self.verdicts.iter().find(|verdict| verdict.not_finite.device() == device).expect("it was prepared")
    }
}

fn devices_of<'a>(gradients: impl Iterator<Item = &'a Tensor>) -> Vec<&'a Device> {
    let mut devices = Vec::new();
    for gradient in gradients {
        if !devices.contains(&gradient.device()) {
            devices.push(gradient.device());
        }
    }
    devices
}
