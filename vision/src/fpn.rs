use ebbtide_autograd::Tensor;
use ebbtide_nn::{Conv2d, Epilogue, Init, Module};

use crate::init::WeightInit;

/// A feature pyramid: each level adds the coarser ones to its own, and all come out with the same channels.
#[derive(Module)]
pub struct Fpn {
    inner_blocks: Vec<[Conv2d; 1]>,
    layer_blocks: Vec<[Conv2d; 1]>,
}

impl Fpn {
    /// For maps with these channels, the finest first.
    pub fn new(inputs: &[usize], channels: usize, init: &mut Init) -> Self {
        Self {
            inner_blocks: inputs.iter().map(|&inputs| [WeightInit::FanIn.conv(inputs, channels, 1, init)]).collect(),
            layer_blocks: inputs.iter().map(|_| [WeightInit::FanIn.conv(channels, channels, 3, init)]).collect(),
        }
    }

    /// Maps `[N, inputs[i], H, W]` → maps `[N, channels, H, W]`, the finest first.
    #[track_caller]
    pub fn forward(&self, maps: impl IntoIterator<Item = Tensor>) -> Vec<Tensor> {
        let maps: Vec<_> = maps.into_iter().collect();
        assert!(maps.len() == self.inner_blocks.len(), "this FPN has {} levels, got {maps:?}", self.inner_blocks.len());
        let (mut levels, mut coarser) = (Vec::new(), None::<Tensor>);
        for (map, ([lateral], [smooth])) in maps.into_iter().zip(self.inner_blocks.iter().zip(&self.layer_blocks)).rev()
        {
            let [_, _, height, width] = map.dims();
            let merged = match coarser.take() {
                Some(coarser) => {
                    lateral.forward_with(map, Epilogue::new().add(coarser.upsample_nearest([height, width])))
                }
                None => lateral.forward(map),
            };
            levels.push(smooth.forward(coarser.insert(merged).clone()));
        }
        levels.reverse();
        levels
    }
}
