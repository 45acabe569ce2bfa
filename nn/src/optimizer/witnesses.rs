//! Keeps a gradient that is not finite from its weight, in a step that sees one gradient at a time.
//!
//! Each update reads a *witness* of its own gradient and of the witness before it. So the first bad gradient stops all
//! later updates, and one number tells the host which were taken.

use std::{
    collections::HashMap,
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::{Category, Checks, DType, Device, Error, Place, Result, kernels::FindNotFinite};

use super::states::{LastStep, State};

/// One chain for each device that the weights lie on.
#[derive(Debug, Default)]
pub(super) struct Witnesses(Vec<Chain>);

/// Its tensors last from step to step: small blocks that were made within backward would split the arena's gaps.
#[derive(Debug)]
struct Chain {
    witnesses: Vec<Tensor>,
    /// The id and the name of the weight for each witness that this step has used.
    weights: Vec<(u64, String)>,
    /// How many updates were skipped.
    skipped: Tensor,
    check: Checks,
}

impl Witnesses {
    /// Gives the last step's failure, unless the user has had it.
    pub fn report(&self) -> Result<()> {
        self.0.iter().try_for_each(Chain::report)
    }

    /// Like `report`, for the devices on which a step waits.
    pub fn report_if_waiting(&self) -> Result<()> {
        self.0.iter().filter(|chain| chain.device().steps_wait()).try_for_each(Chain::report)
    }

    /// Makes room for a witness of each.
    pub fn prepare<'a>(&mut self, weights: impl Iterator<Item = &'a Param>) -> Result<()> {
        let devices: Vec<_> = weights.map(|weight| weight.tensor().device().clone()).collect();
        for device in &devices {
            if !self.0.iter().any(|chain| chain.device() == device) {
                let (witnesses, weights, check) = Default::default();
                self.0.push(Chain { witnesses, weights, skipped: number(DType::I32, device)?, check });
            }
        }
        for chain in &mut self.0 {
            chain.weights.clear();
            for _ in chain.witnesses.len()..devices.iter().filter(|&device| device == chain.device()).count() {
                chain.witnesses.push(number(DType::F32, chain.device())?);
            }
        }
        Ok(())
    }

    /// Runs the `update` of the weight `id` with its witness.
    pub fn inspect(
        &mut self,
        id: u64,
        name: String,
        gradient: &Tensor,
        update: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        let chain = self.0.iter_mut().find(|chain| chain.device() == gradient.device()).expect("it was prepared");
        let (earlier, [witness, ..]) = chain.witnesses.split_at_mut(chain.weights.len()) else {
            unreachable!("each weight has a witness")
        };
        let inputs = Vec::from_iter(earlier.last().into_iter().chain([gradient]));
        Tensor::overwrite(&FindNotFinite, &inputs, [&mut *witness])?;
        update(witness).map(|()| chain.weights.push((id, name)))
    }

    /// Starts a check of each chain, and hands it to the states of its weights.
    pub fn conclude(&mut self, states: &mut HashMap<u64, State>) -> Result<()> {
        for chain in self.0.iter_mut().filter(|chain| !chain.weights.is_empty()) {
            let (ids, names): (Vec<_>, Vec<_>) = mem::take(&mut chain.weights).into_iter().unzip();
            let newest_first = Vec::from_iter(chain.witnesses[..ids.len()].iter().rev());
            Tensor::overwrite(&FindNotFinite, &newest_first, [&mut chain.skipped])?;
            let taken = Arc::new(AtomicUsize::new(0));
            chain.check = chain.skipped.start_check(judge(names, taken.clone()))?;
            chain.device().defer_step_checks(&chain.check);
            for (position, id) in ids.iter().enumerate() {
                let last_step = LastStep { check: chain.check.clone(), position, taken: taken.clone() };
                states.get_mut(id).expect("an update leaves a state").last_step = last_step;
            }
        }
        Ok(())
    }
}

impl Chain {
    fn device(&self) -> &Device {
        self.skipped.device()
    }

    fn report(&self) -> Result<()> {
        self.device().verify(&self.check.unreported())
    }
}

fn number(dtype: DType, device: &Device) -> Result<Tensor> {
    let number = Tensor::zeros([], dtype, device).reported_as(Category::OptimizerState);
    number.check().map(|()| number)
}

/// Turns the count of skipped updates into the error, and stores how many were `taken`.
fn judge(names: Vec<String>, taken: Arc<AtomicUsize>) -> impl FnOnce(i32) -> Result<()> + Send + 'static {
    let place = Place::current();
    move |skipped| {
        let (all, first_skipped) = (names.len(), names.len() - skipped as usize);
        let Some(name) = names.get(first_skipped) else { return Ok(()) };
        taken.store(first_skipped, Ordering::Relaxed);
        let weight = if name.is_empty() { "the weight".into() } else { format!("`{name}`") };
        Err(Error::NotFinite(format!(
            "the step at {place} stopped after {first_skipped} of its {all} weights, because the gradient of {weight} \
             is not finite. The others and their optimiser state have not changed"
        )))
    }
}
