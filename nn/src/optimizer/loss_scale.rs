use ebbtide_autograd::{Gradients, Tensor};
use ebbtide_device::{DType, Error, Result};

/// Keeps the small gradients of an `f16` model from rounding to zero: it multiplies the loss before backward, and
/// divides the `f32` gradients afterwards. The factor halves when a gradient overflows, and doubles after 2,000 steps
/// without that. `bf16` and `f32` need none of this.
///
/// ```
/// # use ebbtide_device::{DType, Device};
/// # use ebbtide_nn::*;
/// # let mut init = Init::new(&Device::dry(), 0);
/// # let (mut model, mut optimizer) = (Linear::new(8, 1, &mut init), Sgd::new(0.1));
/// # let [x, y] = [init.normal([4, 8], 1.0), init.normal([4, 1], 1.0)];
/// let mut loss_scale = LossScale::new();
/// let loss = model.forward(x.cast(DType::F16)).mse(y);
/// if let Some(gradients) = loss_scale.unscale(loss_scale.scale(loss).backward()?)? {
///     optimizer.step(&mut model, gradients)?;
/// }
/// # Ok::<(), ebbtide_device::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LossScale {
    factor: f32,
    clean_steps: u64,
}

const STEPS_BEFORE_DOUBLING: u64 = 2000;
/// Powers of two scale exactly. Past these, the loss itself is at fault and not its scale.
const FACTORS: [f32; 2] = [1.0 / 65_536.0, 16_777_216.0];

impl Default for LossScale {
    fn default() -> Self {
        Self::resume(65_536.0, 0)
    }
}

impl LossScale {
    /// With a factor of 65,536.
    pub fn new() -> Self {
        Self::default()
    }

    /// From what [`factor`](Self::factor) and [`clean_steps`](Self::clean_steps) gave earlier.
    #[track_caller]
    pub fn resume(factor: f32, clean_steps: u64) -> Self {
        assert!(factor.is_normal() && factor > 0.0, "a loss scale must be positive and finite, got {factor}");
        Self { factor, clean_steps }
    }

    /// What the loss is multiplied by.
    pub fn factor(&self) -> f32 {
        self.factor
    }

    /// The steps since the factor last changed.
    pub fn clean_steps(&self) -> u64 {
        self.clean_steps
    }

    /// The loss to call `backward` on, in `f32`.
    #[track_caller]
    pub fn scale(&self, loss: Tensor) -> Tensor {
        loss.cast(DType::F32) * self.factor
    }

    /// The true gradients, or `None` if one overflowed: skip that step, or take it again. Call it once a step, before
    /// any clipping. It waits for the device. Once no factor makes them finite, it gives an error and starts anew.
    #[track_caller]
    pub fn unscale(&mut self, mut gradients: Gradients) -> Result<Option<Gradients>> {
        gradients.scale(self.factor.recip());
        if gradients.are_finite()? {
            self.clean_steps += 1;
            if self.clean_steps >= STEPS_BEFORE_DOUBLING {
                *self = Self::resume((self.factor * 2.0).min(FACTORS[1]), 0);
            }
            return Ok(Some(gradients));
        }
        if self.factor <= FACTORS[0] {
            // A run that went on or was saved with this factor would lose every gradient for thousands of steps.
            *self = Self::new();
            return Err(Error::invalid(
                "the gradients are not finite at any loss scale: the model diverged, or an activation passed 65,504 in f16",
            ));
        }
        *self = Self::resume(self.factor / 2.0, 0);
        Ok(None)
    }
}
