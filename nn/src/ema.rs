use std::collections::BTreeMap;

use ebbtide_autograd::{Param, PlannedUpdate, Tensor};
use ebbtide_device::{DType, Error, Place, Result};

use crate::{Module, Visitor};

/// An exponential moving average of a model's weights, kept in a second model of the same kind.
///
/// It is a [`Module`] with that model's names, so its file loads into a plain model. To resume a run from one file, keep
/// it in a tuple or a struct with the model, and give that to the optimiser's `save` and `load`.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// # let (x, y, mut optimizer) = (init.normal([4, 8], 1.0), init.normal([4, 1], 1.0), Sgd::new(0.1));
/// let mut net = Linear::new(8, 1, init);
/// let mut ema = Ema::new(Linear::new(8, 1, init), &net, 0.999)?;
/// let gradients = net.forward(x.clone()).mse(y).backward()?;
/// optimizer.step(&mut net, gradients)?;
/// ema.update(&net)?;
/// let predictions = ema.module.forward(x);
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "AveragedModel")]
#[must_use]
pub struct Ema<M> {
    /// The averaged model. It starts frozen and in evaluation.
    pub module: M,
    decay: f64,
}

impl<M: Module> Ema<M> {
    /// Turns `module` into a copy of `model`, whose names, shapes and devices it must have. Its weights become `f32`,
    /// since 16 bits would round each update away. `decay` is the share of the average that lasts through an update.
    ///
    /// To leave out a frozen base, give [`without_frozen`](Module::without_frozen) of both, here and to `update`.
    /// A selection has no mode, so call `set_training(false)` on the second model yourself.
    #[track_caller]
    pub fn new(mut module: M, model: &dyn Module, decay: f64) -> Result<Self> {
        let decay = valid_decay(decay);
        let pairs = pair_up(&module, model)?;
        module.freeze();
        module.set_training(false);
        for (average, _) in pairs.iter().filter(|(average, _)| !average.is_state()) {
            let wide = average.tensor().cast(DType::F32);
            wide.check()?;
            average.update(|_| wide);
        }
        overwrite(&pairs, |_, _, present| present).map(|()| Self { module, decay })
    }

    /// Moves each weight towards `model`'s: `average += (1 - decay) * (weight - average)`. State, such as a running
    /// mean, is copied. It works in place, and after an error nothing has changed.
    #[track_caller]
    pub fn update(&mut self, model: &dyn Module) -> Result<()> {
        let rate = (1.0 - self.decay) as f32;
        overwrite(&pair_up(&self.module, model)?, |param, average, present| {
            if param.is_state() || rate == 1.0 { present } else { (present - &average) * rate + average }
        })
    }

    /// The share of the average that lasts through an update.
    pub fn decay(&self) -> f64 {
        self.decay
    }

    /// Sets that from the next update on, as for a warm-up. Like a learning rate, it is not saved.
    #[track_caller]
    pub fn set_decay(&mut self, decay: f64) {
        self.decay = valid_decay(decay);
    }
}

impl<M: Module> Module for Ema<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.average(&self.module);
    }

    /// The average is never trained, so it does not follow the modules around it.
    fn set_training(&mut self, _: bool) {}
}

#[track_caller]
fn valid_decay(decay: f64) -> f64 {
    assert!((0.0..=1.0).contains(&decay), "an average's decay must be from 0 to 1, got {decay}");
    decay
}

/// Each distinct parameter of `average` with the value that it follows, in the order in which to lock them.
fn pair_up(average: &dyn Module, model: &dyn Module) -> Result<Vec<(Param, Tensor)>> {
    let refuse = |cause: String| Err(Error::invalid(format!("the average does not fit its model: {cause}")));
    let (mut theirs, mut pairs) = (BTreeMap::from_iter(model.parameters()), BTreeMap::new());
    for (name, own) in average.parameters() {
        let Some(followed) = theirs.remove(&name) else { return refuse(format!("the model has no `{name}`")) };
        let (old, present) = (own.tensor(), followed.tensor().detach());
        if (old.shape(), old.device()) != (present.shape(), present.device()) {
            return refuse(format!("its `{name}` is {old:?}, and the model's is {present:?}"));
        } else if own.id() == followed.id() {
            return refuse(format!("both have the very same `{name}`. Build a second model for the average"));
        }
        pairs.entry(own.id()).or_insert((own, present));
    }
    match theirs.keys().next() {
        Some(name) => refuse(format!("it has no `{name}`")),
        None => Ok(pairs.into_values().collect()),
    }
}

/// Sets all the parameters or none, each to `new` of it, its value and the one that it follows.
#[track_caller]
fn overwrite(pairs: &[(Param, Tensor)], new: impl Fn(&Param, Tensor, Tensor) -> Tensor) -> Result<()> {
    let plan = |(param, present): &(Param, Tensor)| {
        let old = [param.tensor().detach()];
        let compute = || vec![new(param, old[0].clone(), present.clone().cast(old[0].dtype()))];
        PlannedUpdate::new("an update of an average", &old, compute)
    };
    Place::here().enter(|| {
        let updates = pairs.iter().map(plan).collect::<Result<Vec<_>>>()?;
        let mut locks = Vec::from_iter(pairs.iter().map(|(param, _)| param.lock()));
        locks.iter_mut().try_for_each(|lock| lock.make_exclusive())?;
        let secured = updates.iter().zip(&locks).map(|(update, lock)| update.secure(&[lock.tensor()]));
        let secured = secured.collect::<Result<Vec<_>>>()?;
        let mut all = updates.iter().zip(&mut locks).zip(secured);
        all.try_for_each(|((update, lock), _secured)| update.run([lock.to_overwrite()]))
    })
}
