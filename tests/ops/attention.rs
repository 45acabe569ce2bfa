use ebbtide::{AttentionOptions, DType, Device, Tensor};
use ebbtide_testing::{Case, assert_close, cases, random_values, tolerance};

use crate::{
    check::{Check, split},
    failure::named,
    input::{FLOATS, activation},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        small_shapes_in_every_layout,
        key_lengths_hide_the_padding,
        empty_axes,
        long_sequences_agree_with_matmul_and_softmax,
        head_sizes_agree_with_matmul_and_softmax,
        large_scores_do_not_overflow,
        scores_far_below_zero_keep_a_partial_tile_finite,
        broadcast_keys_gather_their_gradient,
        heads_of_64_in_every_shape,
        parts_of_one_projection_agree_with_matmul_and_softmax,
    ]
}

#[derive(Clone, Copy, Debug)]
struct Scene {
    batch: usize,
    /// Of the queries and of the keys.
    heads: [usize; 2],
    lengths: [usize; 2],
    size: usize,
    causal: bool,
    scale: Option<f32>,
    key_lengths: Option<&'static [i32]>,
    /// Added to every dot product of a query and a key, through their first elements.
    shift: Option<f32>,
    /// Whether the inputs are views of one tensor.
    joined: bool,
}

fn scene(batch: usize, heads: [usize; 2], lengths: [usize; 2], size: usize, causal: bool) -> Scene {
    Scene { batch, heads, lengths, size, causal, scale: None, key_lengths: None, shift: None, joined: false }
}

impl Scene {
    fn shapes(&self) -> [[usize; 4]; 3] {
        [0, 1, 1].map(|side| [self.batch, self.heads[side], self.lengths[side], self.size])
    }

    fn factor(&self) -> f32 {
        self.scale.unwrap_or(1.0 / (self.size as f32).sqrt())
    }

    fn sees(&self, sample: usize, query: usize, key: usize) -> bool {
        (!self.causal || key <= query) && self.key_lengths.is_none_or(|lengths| (key as i32) < lengths[sample])
    }

    fn fused(&self, [q, k, v]: [Tensor; 3]) -> Tensor {
        let mut options = if self.causal { AttentionOptions::new().causal() } else { AttentionOptions::new() };
        if let Some(scale) = self.scale {
            options = options.scale(scale);
        }
        if let Some(lengths) = self.key_lengths {
            options = options.key_lengths(Tensor::from_slice(lengths, [self.batch], q.device()));
        }
        q.attention(k, v, options)
    }

    fn check_against_the_formula(self, device: &Device) {
        let reference = |x: &[Array]| {
            Array::from_fn(&self.shapes()[0], |i| {
                let (b, h, g) = (i[0], i[1], i[1] / (self.heads[0] / self.heads[1]));
                let products = |key| (0..self.size).map(move |d| x[0].at(&[b, h, i[2], d]) * x[1].at(&[b, g, key, d]));
                let weight = |key| (products(key).sum::<Real>() * f64::from(self.factor())).exp();
                let keys = (0..self.lengths[1]).filter(|&key| self.sees(b, i[2], key));
                let terms: Vec<_> = keys.map(|key| (weight(key), x[2].at(&[b, g, key, i[3]]))).collect();
                let total: Real = terms.iter().map(|&(weight, _)| weight).sum();
                terms.iter().map(|&(weight, value)| weight / total * value).sum()
            })
        };
        let check = Check::new(format!("{self:?}"), self.shapes().map(|shape| activation(&shape)));
        check.run(device, |x| self.fused(split(x)), reference);
    }

    /// With the whole score matrix, in `f32`.
    fn composed(&self, [q, k, v]: [Tensor; 3]) -> Tensor {
        let (Self { batch, heads: [heads, groups], lengths: [queries, keys], size, .. }, device) = (*self, q.device());
        let spread = |x: Tensor| {
            x.unsqueeze(2).broadcast_to([batch, groups, heads / groups, keys, size]).reshape([batch, heads, keys, size])
        };
        let seen = (0..batch * queries * keys).map(|i| self.sees(i / keys / queries, i / keys % queries, i % keys));
        let seen = Tensor::from_slice(&Vec::from_iter(seen.map(f32::from)), [batch, 1, queries, keys], device);
        let scores = q.matmul(spread(k).transpose(2, 3)) * self.factor() + (seen.clone() - 1.0) * 1e9;
        (scores.softmax(3) * seen).matmul(spread(v))
    }

    fn check_against_composed_ops(self, dtypes: &[DType], device: &Device) {
        let random = |shape: [usize; 4], seed| {
            let mut values = random_values(shape.iter().product(), seed);
            if let (Some(shift), 0 | 1) = (self.shift, seed) {
                values.iter_mut().step_by(self.size).for_each(|first| *first = if seed == 0 { shift } else { 1.0 });
            }
            Tensor::from_slice(&values, shape, device)
        };
        let run = |dtype: DType, op: fn(&Self, [Tensor; 3]) -> Tensor| {
            let inputs = [0, 1, 2].map(|i| random(self.shapes()[i], i as u64).cast(dtype).tracked());
            let whole = self.joined.then(|| Tensor::cat(inputs.clone().map(|x| x.transpose(1, 2).contiguous()), 2));
            let parts = whole.map(|whole| whole.transpose(1, 2).split(1, self.shapes().map(|shape| shape[1])));
            let y = op(&self, parts.map_or(inputs.clone(), split));
            let gradients = y.clone().backward_from(random(self.shapes()[0], 3)).unwrap();
            let [dq, dk, dv] = inputs.map(|input| gradients.of(&input).unwrap().clone());
            [("y", y), ("dq", dq), ("dk", dk), ("dv", dv)]
        };
        let expected = run(DType::F32, Self::composed).map(|(_, tensor)| tensor.to_vec::<f32>().unwrap());
        for &dtype in dtypes {
            for ((name, actual), expected) in run(dtype, Self::fused).iter().zip(&expected) {
                named(format!("{name} in {dtype} of {self:?}"), || assert_close(actual, expected, tolerance(dtype)));
            }
        }
        assert_eq!(ebbtide_cuda::attention_refusal(), None, "after {self:?}");
    }
}

fn small_shapes_in_every_layout(device: &Device) {
    scene(2, [2, 2], [5, 5], 8, true).check_against_the_formula(device);
    Scene { scale: Some(-0.75), ..scene(1, [4, 2], [3, 6], 3, false) }.check_against_the_formula(device);
    scene(3, [2, 1], [7, 4], 1, true).check_against_the_formula(device);
}

fn key_lengths_hide_the_padding(device: &Device) {
    let key_lengths = Some(&[3, 0, 9, -1, 1][..]);
    Scene { key_lengths, ..scene(5, [1, 1], [4, 5], 2, true) }.check_against_the_formula(device);
    for causal in [false, true] {
        let key_lengths = Some(&[70, 0, 200, 1][..]);
        Scene { key_lengths, ..scene(4, [2, 2], [100, 131], 16, causal) }.check_against_composed_ops(&FLOATS, device);
    }
}

fn empty_axes(device: &Device) {
    scene(0, [2, 2], [3, 3], 8, true).check_against_the_formula(device);
    scene(2, [0, 0], [3, 3], 8, true).check_against_the_formula(device);
    scene(2, [0, 1], [3, 3], 8, true).check_against_the_formula(device);
    scene(2, [2, 2], [0, 3], 8, true).check_against_the_formula(device);
    scene(2, [2, 2], [3, 0], 8, false).check_against_the_formula(device);
    scene(2, [2, 2], [3, 3], 0, false).check_against_the_formula(device);
}

fn long_sequences_agree_with_matmul_and_softmax(device: &Device) {
    for scene in [
        scene(2, [2, 2], [256, 256], 64, true),
        scene(1, [4, 2], [197, 197], 32, false),
        scene(1, [2, 1], [67, 150], 16, true),
        scene(1, [1, 1], [150, 67], 16, true),
        scene(2, [2, 2], [1, 77], 64, false),
        scene(1, [2, 2], [1024, 77], 64, false),
    ] {
        scene.check_against_composed_ops(&FLOATS, device);
    }
}

fn head_sizes_agree_with_matmul_and_softmax(device: &Device) {
    for size in [20, 40, 128, 136, 300] {
        scene(1, [2, 2], [70, 70], size, true).check_against_composed_ops(&FLOATS[..2], device);
    }
}

fn large_scores_do_not_overflow(device: &Device) {
    Scene { scale: Some(32.0), ..scene(1, [2, 2], [90, 90], 16, false) }
        .check_against_composed_ops(&FLOATS[..1], device);
}

/// The scores are near -128, so a key past the end that scored 0 would weigh more than `f32` holds.
fn scores_far_below_zero_keep_a_partial_tile_finite(device: &Device) {
    for (lengths, size) in [([1024, 77], 64), ([128, 192], 64), ([192, 192], 64), ([77, 128], 64), ([128, 192], 72)] {
        Scene { shift: Some(-1024.0), scale: Some(0.125), ..scene(1, [2, 2], lengths, size, false) }
            .check_against_composed_ops(&[DType::BF16, DType::F16], device);
    }
}

/// Hopper has kernels of its own for these.
fn heads_of_64_in_every_shape(device: &Device) {
    for causal in [false, true] {
        for scene in [
            scene(1, [1, 1], [2, 3], 64, causal),
            scene(2, [6, 2], [330, 330], 64, causal),
            scene(1, [2, 1], [65, 300], 64, causal),
            scene(1, [3, 1], [300, 65], 64, causal),
            scene(67, [1, 1], [9, 9], 64, causal),
            Scene { key_lengths: Some(&[70, 0, 900, 1, 128, -1]), ..scene(6, [2, 1], [200, 257], 64, causal) },
            Scene { scale: Some(0.5), ..scene(1, [1, 1], [129, 129], 64, causal) },
        ] {
            scene.check_against_composed_ops(&[DType::BF16, DType::F16], device);
        }
    }
}

fn parts_of_one_projection_agree_with_matmul_and_softmax(device: &Device) {
    for (heads, size, key_lengths) in [([4, 2], 32, Some(&[70, 0, 100][..])), ([2, 2], 32, None), ([4, 2], 64, None)] {
        Scene { joined: true, key_lengths, ..scene(3, heads, [100, 100], size, true) }
            .check_against_composed_ops(&FLOATS[..2], device);
    }
}

fn broadcast_keys_gather_their_gradient(device: &Device) {
    let scene = scene(3, [2, 2], [4, 4], 8, true);
    let run = |op: fn(&Scene, [Tensor; 3]) -> Tensor| {
        let q = Tensor::from_slice(&random_values(192, 0), [3, 2, 4, 8], device);
        let memory = Tensor::from_slice(&random_values(32, 1), [4, 8], device).tracked();
        let spread = memory.clone().broadcast_to(q.shape());
        op(&scene, [q.clone(), spread.clone(), spread]).backward_from(q).unwrap().of(&memory).unwrap().clone()
    };
    assert_close(&run(Scene::fused), &run(Scene::composed).to_vec().unwrap(), tolerance(DType::F32));
}
