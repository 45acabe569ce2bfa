use std::path::Path;

use ebbtide_autograd::{Gradients, Tensor};
use ebbtide_device::{
    Result,
    kernels::{AdamWStep, CompactAdamWStep, WeightStep, random_bits},
};

use super::{
    Optimizer, ParamGroup,
    format::{Buffer, Format},
    groups::settings_of,
    non_negative,
    states::{Rule, States, Step},
};
use crate::{Module, Weights};

const EXACT: Format = Format { kind: "AdamW", buffers: &[Buffer::Floats("mean"), Buffer::Floats("mean_square")] };
const COMPACT: Format = Format {
    kind: "compact AdamW",
    buffers: &[Buffer::Bytes("mean"), Buffer::Bytes("mean_square"), Buffer::BlockPairs("largest")],
};

/// Adam with decoupled weight decay, with PyTorch's arithmetic. It keeps two `f32` tensors for each weight, unless it
/// is [`compact`](Self::compact).
/// A gradient past ±1.8e19, whose square would overflow, counts as that much.
///
/// ```
/// # use ebbtide_nn::*;
/// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
/// # let (mut model, x, y) = (Linear::new(8, 1, init), init.normal([4, 8], 1.0), init.normal([4, 1], 1.0));
/// let mut optimizer = AdamW::new(3e-4).betas(0.9, 0.95).weight_decay(0.1);
/// let mut gradients = model.forward(x).mse(y).backward()?;
/// gradients.clip_norm(1.0);
/// optimizer.step(&mut model, gradients)?;
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct AdamW {
    lr: f32,
    betas: [f64; 2],
    eps: f32,
    weight_decay: f32,
    groups: Vec<ParamGroup>,
    is_compact: bool,
    states: States,
}

impl AdamW {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of 0.01.
    #[track_caller]
    pub fn new(lr: f32) -> Self {
        let lr = non_negative("a learning rate", lr);
        let (groups, states) = Default::default();
        Self { lr, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01, groups, is_compact: false, states }
    }

    /// The shares of the mean gradient and of the mean square that last to the next step. They are `f64` because
    /// `1 - 0.999` keeps only five digits in `f32`.
    #[track_caller]
    pub fn betas(self, first: f64, second: f64) -> Self {
        let betas = [first, second];
        assert!(betas.iter().all(|beta| (0.0..1.0).contains(beta)), "betas must be from 0 to under 1, got {betas:?}");
        Self { betas, ..self }
    }

    /// What is added to the root of the mean square.
    #[track_caller]
    pub fn eps(self, eps: f32) -> Self {
        Self { eps: non_negative("eps", eps), ..self }
    }

    /// Each step multiplies each weight by `1 - lr * weight_decay`.
    #[track_caller]
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay: non_negative("weight decay", weight_decay), ..self }
    }

    /// Gives some parameters another learning rate or weight decay.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Keeps each moment in one byte, and trains `bf16` weights as they are, with no `f32` copy. A `bf16` weight and
    /// its state then take 4.06 bytes an element, in place of 12. Weights that are `f32` stay so. Any state that it
    /// had is forgotten.
    ///
    /// It gives up PyTorch's arithmetic, so its losses are close to the exact ones and not equal to them:
    /// - A `bf16` weight has 8 significant bits, and most steps are smaller than the last. So it is rounded up or down
    ///   at random, with odds that make it right on average. The noise does not shrink as fast as the learning rate.
    /// - The moments keep 4 and 5 significant bits, and are rounded in the same way.
    /// - Each 64 neighbours share a range. An element whose gradients are under 1/256 of their largest takes shorter
    ///   steps than it should.
    ///
    /// The draws depend on the weight's name and its count of steps alone. So the CPU and a card give the same bits,
    /// ranks stay equal, and a run resumes bit for bit. Its files are not those of the exact optimiser.
    ///
    /// ```
    /// # use ebbtide_device::DType;
    /// # use ebbtide_nn::*;
    /// # let init = &mut Init::new(&ebbtide_device::Device::dry(), 0);
    /// # let (mut model, x, y) = (Linear::new(8, 1, init), init.normal([4, 8], 1.0), init.normal([4, 1], 1.0));
    /// model.freeze_as(DType::BF16)?;
    /// model.unfreeze();
    /// let mut optimizer = AdamW::new(3e-4).compact();
    /// let gradients = model.forward(x.cast(DType::BF16)).mse(y).backward()?;
    /// optimizer.step(&mut model, gradients)?;
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    pub fn compact(self) -> Self {
        Self { is_compact: true, states: States::default(), ..self }
    }

    fn format(&self) -> Format<'static> {
        if self.is_compact { COMPACT } else { EXACT }
    }

    fn parts(&mut self) -> (&mut States, Rule<'_>) {
        let Self { lr, betas, weight_decay, is_compact, ref groups, .. } = *self;
        let format = self.format();
        // With an `eps` of 0, a gradient that has always been 0 would give 0 / 0.
        let eps = self.eps.max(f32::MIN_POSITIVE);
        let rates = betas.map(|beta| (1.0 - beta) as f32);
        let step = move |name: &str, step: u64| {
            let (lr, weight_decay) = settings_of(name, groups, lr, weight_decay);
            let corrections = betas.map(|beta| (1.0 - beta.powf(step as f64)) as f32);
            let exact = AdamWStep { lr, rates, corrections, eps, weight_decay };
            if !is_compact {
                return WeightStep::AdamW(exact);
            }
            let seed = random_bits(crc32fast::hash(name.as_bytes()).into(), step);
            WeightStep::CompactAdamW(CompactAdamWStep { step: exact, seed })
        };
        (&mut self.states, Rule { format, step: Step::BuiltIn(Box::new(step)) })
    }
}

impl Optimizer for AdamW {
    #[track_caller]
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()> {
        let (states, rule) = self.parts();
        states.step(model, gradients, &rule)
    }

    #[track_caller]
    fn step_during_backward(&mut self, model: &mut dyn Module, loss: Tensor) -> Result<Gradients> {
        let (states, rule) = self.parts();
        states.step_during_backward(model, loss, &rule)
    }

    fn lr(&self) -> f32 {
        self.lr
    }

    #[track_caller]
    fn set_lr(&mut self, lr: f32) {
        self.lr = non_negative("a learning rate", lr);
    }

    fn save_to(&self, model: &dyn Module, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
        self.states.save(self.format(), model, path, metadata)
    }

    fn load(&mut self, model: &dyn Module, file: &Weights) -> Result<()> {
        States::load(self.format(), model, file).map(|states| self.states = states)
    }
}
