use ebbtide_autograd::Tensor;

use super::{BatchNormNd, add_then_relu, batch_norm::Norm};

/// What follows a layer within its `forward_with`: a norm, an addition and a ReLU. Each is optional, and they apply in
/// that order whatever the order of the calls.
///
/// ```
/// # use ebbtide_device::Device;
/// # use ebbtide_nn::*;
/// # let mut init = Init::new(&Device::dry(), 0);
/// # let x = init.normal([2, 8, 5, 5], 1.0);
/// let conv = Conv2d::new(8, 8, 3, &mut init).padding(1).without_bias();
/// let norm = BatchNorm2d::new(8, &mut init).frozen();
/// let y = conv.forward_with(x.clone(), Epilogue::new().norm(&norm).add(x).relu());
/// assert_eq!(y.dims(), [2, 8, 5, 5]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Epilogue<'a> {
    pub(super) norm: Option<&'a dyn Norm>,
    pub(super) residual: Option<Tensor>,
    pub(super) relu: bool,
}

impl<'a> Epilogue<'a> {
    /// Nothing so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Normalises the layer's output. A norm that is frozen or in evaluation folds into the convolution's weight.
    #[track_caller]
    pub fn norm<const N: usize>(self, norm: &'a BatchNormNd<N>) -> Self {
        assert!(self.norm.is_none(), "an Epilogue takes one norm");
        Self { norm: Some(norm), ..self }
    }

    /// Adds a tensor of the output's shape and dtype, such as a skip connection.
    #[expect(clippy::should_implement_trait, reason = "a step of a builder, not a sum of epilogues")]
    #[track_caller]
    pub fn add(self, residual: Tensor) -> Self {
        assert!(self.residual.is_none(), "an Epilogue adds one tensor: sum them first");
        Self { residual: Some(residual), ..self }
    }

    /// Ends with a ReLU.
    pub fn relu(self) -> Self {
        Self { relu: true, ..self }
    }

    /// Runs the parts after a layer that cannot take them into its own kernel.
    #[track_caller]
    pub(super) fn apply(self, y: Tensor) -> Tensor {
        if let Some(residual) = &self.residual {
            // `+` would broadcast, and then the fused form would accept less than this one.
            let fits = residual.shape() == y.shape() && residual.dtype() == y.dtype();
            assert!(fits, "Epilogue: cannot add {residual:?} to {y:?}");
        }
        match self.norm {
            Some(norm) => norm.forward_then(y, self.residual, self.relu),
            None => add_then_relu(y, self.residual, self.relu),
        }
    }
}
