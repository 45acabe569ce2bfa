//! A ResNet's convolution with its norm, and the shortcuts that a frozen norm allows.

use ebbtide_autograd::{ConvEpilogue, ConvOptions, Tensor, fold_norm};
use ebbtide_device::DeviceKind;
use ebbtide_nn::{BatchNorm2d, Conv2d, Epilogue};

use crate::{
    casts::Casts,
    ops::features::{can_space_to_depth, space_to_depth},
};

/// What a ResNet's norms add to the variance, and the frozen ones of torchvision's detectors, whatever the backbone.
pub(crate) const EPS: f32 = 1e-5;

pub(super) struct NormedConv<'a> {
    pub conv: &'a Conv2d,
    pub norm: &'a BatchNorm2d,
    pub stride: usize,
    /// Only if the norm is frozen.
    pub casts: Option<&'a Casts>,
}

impl NormedConv<'_> {
    #[track_caller]
    pub fn forward(&self, x: Tensor, residual: Option<Tensor>, relu: bool) -> Tensor {
        let Some(casts) = self.casts else {
            let epilogue = residual.into_iter().fold(Epilogue::new().norm(self.norm), Epilogue::add);
            return self.conv.forward_with(x, if relu { epilogue.relu() } else { epilogue });
        };
        let shape = self.conv.weight.tensor().dims();
        let (weight, bias) = casts.get(&self.conv.weight, shape, x.dtype(), || self.fold());
        let options = ConvOptions::new().stride(self.stride).padding(shape[2] / 2);
        x.conv2d_fused(weight, options, ConvEpilogue { scale: None, bias, residual, relu })
    }

    /// With a ReLU, for the 7×7 convolution of the images and a frozen norm.
    #[track_caller]
    pub fn forward_as_stem(&self, images: Tensor) -> Tensor {
        // Blocks take a third more bytes than the images, which a weight that trains would save. They only slow a CPU.
        let pays = !self.conv.weight.is_trainable() && images.device().kind() != DeviceKind::Cpu;
        if !(pays && can_space_to_depth(&images)) {
            return self.forward(images, None, true);
        }
        let ([blocks, weight], (scale, bias)) = (space_to_depth(images, self.conv.weight.tensor()), self.fold());
        let epilogue = ConvEpilogue { scale: Some(scale), bias, residual: None, relu: true };
        blocks.conv2d_fused(weight, ConvOptions::new(), epilogue)
    }

    /// The scale and the shift.
    fn fold(&self) -> (Tensor, Option<Tensor>) {
        let BatchNorm2d { weight, bias, running_mean, running_var, .. } = self.norm;
        let [scale, shift] =
            fold_norm(weight.tensor(), bias.tensor(), running_mean.tensor(), running_var.tensor(), EPS);
        (scale, Some(shift))
    }
}
