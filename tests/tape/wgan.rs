//! The critic's step of a tiny WGAN-GP. scripts/second_order_fixtures.py writes PyTorch's.

use ebbtide::{Result, nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_close, cases};

use crate::support::{assert_same, checkpoint_if, evicted, peak_of, random, read, within_room};

pub fn cases() -> Vec<Case> {
    cases![the_loss_and_the_gradients_are_pytorchs, a_budget_and_checkpoints_change_no_bit]
}

#[derive(Module)]
struct Critic {
    stem: Conv2d,
    down: Conv2d,
    group_norm: GroupNorm,
    hidden: Linear,
    layer_norm: LayerNorm,
    head: Linear,
}

impl Critic {
    fn new(device: &Device) -> Self {
        let init = &mut Init::new(device, 0);
        Self {
            stem: Conv2d::new(3, 8, 4, init).stride(2).padding(1),
            down: Conv2d::new(8, 8, 3, init).stride(2).padding(1),
            group_norm: GroupNorm::new(2, 8, init),
            hidden: Linear::new(32, 16, init),
            layer_norm: LayerNorm::new(16, init),
            head: Linear::new(16, 1, init).without_bias(),
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let x = self.group_norm.forward(self.down.forward(self.stem.forward(x).leaky_relu(0.2))).leaky_relu(0.2);
        let x = self.hidden.forward(x.avg_pool2d(PoolOptions::new(2)).flatten(1));
        self.head.forward(self.layer_norm.forward(x).gelu()).cast(DType::F32)
    }

    fn loss(&self, [real, fake, share]: [Tensor; 3], is_checkpointed: bool) -> Result<Tensor> {
        let score = |x| checkpoint_if(is_checkpointed, || self.forward(x));
        let distance = score(fake.clone()).mean_all() - score(real.clone()).mean_all();
        let mixed = (real * share.clone() + fake * (1.0 - share)).tracked();
        let slope = score(mixed.clone()).sum_all().grad(&mixed)?.cast(DType::F32);
        Ok(distance + (slope.powf(2.0).sum([1, 2, 3]).sqrt() - 1.0).powf(2.0).mean_all() * 10.0)
    }
}

fn the_loss_and_the_gradients_are_pytorchs(device: &Device) {
    let file = Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tape/fixtures/wgan.safetensors")).unwrap();
    let tensor = |name: &str| Tensor::from_slice(&file.floats(name).unwrap(), file.shape(name).unwrap(), device);
    let critic = Critic::new(device);
    critic.parameters().iter().for_each(|(name, param)| param.set(tensor(name)).unwrap());
    let loss = critic.loss(["real", "fake", "share"].map(tensor), false).unwrap();
    assert_close(&loss, &read(&tensor("loss")), 1e-4);
    let gradients = loss.backward().unwrap();
    for (name, param) in critic.parameters() {
        assert_close(gradients.get(&param).unwrap(), &read(&tensor(&format!("gradient.{name}"))), 1e-4);
    }
}

fn a_budget_and_checkpoints_change_no_bit(device: &Device) {
    let critic = Critic::new(device);
    for dtype in [DType::F32, DType::BF16] {
        let [real, fake] = [1, 2].map(|seed| random([256, 3, 16, 16], seed, device).cast(dtype));
        let batch = [real, fake, random([256, 1, 1, 1], 3, device).abs().cast(dtype)];
        let step = |is_checkpointed| -> Result<Vec<f32>> {
            let gradients = critic.loss(batch.clone(), is_checkpointed)?.backward()?;
            Ok(critic.parameters().iter().flat_map(|(_, param)| read(gradients.get(param).unwrap())).collect())
        };
        let expected = step(false).unwrap();
        assert_same(&step(true).unwrap(), &expected, dtype, device);
        // Ever less room, until the step no longer fits. It is counted in images, since a card's peak is mostly workspace.
        let (peak, images) = (peak_of(device, || step(false)), batch[0].count() * dtype.size());
        let (before, rooms) = (evicted(device), (1..).map_while(|less| peak.checked_sub(less * images)));
        let within_budgets = Vec::from_iter(rooms.map_while(|room| within_room(room, device, || step(false))));
        assert!(within_budgets.len() >= 2 && evicted(device) > before, "{} budgets fit", within_budgets.len());
        within_budgets.iter().for_each(|actual| assert_same(actual, &expected, dtype, device));
    }
}
