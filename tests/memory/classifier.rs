use ebbtide::{Result, prelude::*};

use crate::support::{checkpoint_if, random};

/// Residual blocks with training batch norm and dropout, and a linear head.
#[derive(Module)]
pub struct Classifier {
    blocks: Vec<Block>,
    head: Linear,
}

#[derive(Module)]
struct Block(Conv2d, BatchNorm2d);

const CHANNELS: usize = 8;

/// Two images.
pub fn images(side: usize, device: &Device) -> Tensor {
    random([2, CHANNELS, side, side], 1, device).channels_last()
}

impl Classifier {
    pub fn new(blocks: usize, seed: u64, device: &Device) -> Self {
        let init = &mut Init::new(device, seed);
        let block = |_| {
            Block(Conv2d::new(CHANNELS, CHANNELS, 3, init).padding(1).without_bias(), BatchNorm2d::new(CHANNELS, init))
        };
        Self { blocks: (0..blocks).map(block).collect(), head: Linear::new(CHANNELS, 8, init) }
    }

    pub fn loss(&self, images: &Tensor, checkpointed: bool) -> Tensor {
        let (mut x, mut generator) = (images.clone(), Generator::new(3));
        for Block(conv, norm) in &self.blocks {
            x = checkpoint_if(checkpointed, || {
                (norm.forward(conv.forward(x.clone())).dropout(0.25, &mut generator) + x).tanh()
            });
        }
        self.head.forward(x.mean([2, 3])).cross_entropy(Tensor::from_slice(&[3, 5], [2], images.device()))
    }

    pub fn train(&mut self, images: &Tensor, checkpointed: bool, optimizer: &mut dyn Optimizer) -> Result<()> {
        let mut gradients = self.loss(images, checkpointed).backward()?;
        drop(gradients.clip_norm(1.0));
        optimizer.step(self, gradients)
    }

    /// The trainable values, or else the running statistics, one after another.
    pub fn values(&self, trainable: bool) -> Vec<f32> {
        let params = self.parameters().into_iter().filter(|(_, param)| param.is_trainable() == trainable);
        params.flat_map(|(_, param)| param.tensor().to_vec::<f32>().unwrap()).collect()
    }
}
