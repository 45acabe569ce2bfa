use std::f64::consts::PI;

/// A learning rate for each step. It holds no state: call `optimizer.set_lr(schedule.at(step))`.
///
/// ```
/// let schedule = ebbtide_nn::Schedule::cosine(0.4, 100).warm_up(10);
/// assert_eq!([0, 50, 100].map(|step| schedule.at(step)), [0.04, 0.2, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    lr: f32,
    decay: Decay,
    warm_up: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    None,
    Cosine { total_steps: usize },
    Step { every: usize, factor: f32 },
}

impl Schedule {
    /// `lr` throughout.
    pub fn constant(lr: f32) -> Self {
        Self { lr, decay: Decay::None, warm_up: 0 }
    }

    /// `lr * (1 + cos(π * step / total_steps)) / 2`, and 0 from `total_steps` on.
    pub fn cosine(lr: f32, total_steps: usize) -> Self {
        Self { decay: Decay::Cosine { total_steps }, ..Self::constant(lr) }
    }

    /// `lr`, multiplied by `factor` after each `every` steps.
    #[track_caller]
    pub fn step(lr: f32, every: usize, factor: f32) -> Self {
        assert!(every > 0, "Schedule::step needs at least one step between drops");
        Self { decay: Decay::Step { every, factor }, ..Self::constant(lr) }
    }

    /// Multiplies the rate by `min(1, (step + 1) / steps)`. The decay still starts at step 0.
    pub fn warm_up(self, steps: usize) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The rate of a step, counted from 0.
    pub fn at(&self, step: usize) -> f32 {
        let warmth = if step < self.warm_up { (step + 1) as f64 / self.warm_up as f64 } else { 1.0 };
        let decay = match self.decay {
            Decay::None => 1.0,
            Decay::Cosine { total_steps } if step >= total_steps => 0.0,
            Decay::Cosine { total_steps } => (1.0 + (PI * step as f64 / total_steps as f64).cos()) / 2.0,
            Decay::Step { every, factor } => f64::from(factor).powf((step / every) as f64),
        };
        (f64::from(self.lr) * warmth * decay) as f32
    }
}
