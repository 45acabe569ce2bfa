//! The steps of `--model resnet50` and `--model gpt2`: a batch of inputs, their labels, and one loss.

use ebbtide::{
    Result,
    language::{Gpt2, Gpt2Config},
    prelude::*,
    scope,
    vision::{Depth, ResNet},
};

use super::{Step, Trainer, Workload};

const IMAGENET_CLASSES: usize = 1000;

struct Supervised<M> {
    model: M,
    optimizer: Box<dyn Optimizer>,
    inputs: Tensor,
    labels: Tensor,
    dtype: DType,
    loss: fn(&M, Tensor, Tensor, DType) -> Tensor,
}

/// With batch norms that train, and SGD with momentum.
pub fn resnet50(workload: &Workload, checkpointed: bool, device: &Device) -> impl Trainer + use<> {
    let (&Workload { batch, size, .. }, dtype) = (workload, workload.dtype.into());
    let init = &mut Init::new(device, 0);
    let mut model = ResNet::new(Depth::ResNet50, init).with_classifier(IMAGENET_CLASSES, init);
    model.set_checkpointed(checkpointed);
    Supervised {
        model,
        optimizer: Box::new(Sgd::new(1e-4).momentum(0.9).weight_decay(1e-4)),
        inputs: scope("batch", || init.normal([batch, 3, size, size], 1.0).cast(dtype).channels_last()),
        labels: Tensor::random_integers([batch], 0..IMAGENET_CLASSES as i32, init.generator(), device),
        dtype,
        loss: |model, images, labels, _| model.forward(images).cross_entropy(labels),
    }
}

/// GPT-2 small, with more positions if the texts need them, and AdamW.
pub fn gpt2(workload: &Workload, checkpointed: bool, device: &Device) -> impl Trainer + use<> {
    let (mut config, shape) = (Gpt2Config::small(), [workload.batch, workload.size]);
    config.context = config.context.max(workload.size);
    let init = &mut Init::new(device, 0);
    let mut model = Gpt2::new(config, init);
    model.set_checkpointed(checkpointed);
    let random_tokens = |()| Tensor::random_integers(shape, 0..config.vocabulary as i32, init.generator(), device);
    let [inputs, labels] = [(); 2].map(random_tokens);
    let optimizer = Box::new(AdamW::new(1e-4));
    Supervised { model, optimizer, inputs, labels, dtype: workload.dtype.into(), loss: Gpt2::loss }
}

impl<M: Module> Trainer for Supervised<M> {
    fn step(&mut self, micro_batch: usize) -> Result<Step> {
        let batch = self.inputs.shape()[0];
        let (mut gradients, mut losses) = (Gradients::default(), Vec::new());
        for first in (0..batch).step_by(micro_batch) {
            let count = micro_batch.min(batch - first);
            let [inputs, labels] = [&self.inputs, &self.labels].map(|whole| whole.clone().narrow(0, first, count));
            let loss = (self.loss)(&self.model, inputs, labels, self.dtype) * (count as f32 / batch as f32);
            losses.push(loss.clone().detach());
            gradients = loss.backward_onto(gradients)?;
        }
        self.optimizer.step(&mut self.model, gradients)?;
        Ok(Step { loss: Tensor::stack(losses, 0).sum_all(), mask_rois: None })
    }

    fn forward_only(&mut self) -> Result<()> {
        no_grad(|| (self.loss)(&self.model, self.inputs.clone(), self.labels.clone(), self.dtype).check())
    }
}
