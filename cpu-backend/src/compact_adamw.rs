//! AdamW on moments of one byte. `CompactAdamWStep` describes the format.

use ebbtide_device::{
    DType, HostInput, HostOutput, bf16,
    kernels::{CompactAdamWStep, random_bits},
};
use pulp::{Arch, Simd, WithSimd};

use crate::{
    check::{dense, exactly_mut},
    number::Number,
    optimizer::adamw_element,
    parallel::{self, TASK},
};

const BLOCK: usize = CompactAdamWStep::BLOCK;
/// The bits of an `f32` that each kind of number drops.
const BF16_DROPS: u32 = 16;
const M_DROPS: u32 = 20;
const V_DROPS: u32 = 19;
const M_ZERO: u32 = 127;
/// The work of one element.
const WORK: usize = 4;

pub fn step(kernel: &CompactAdamWStep, gradient: &HostInput, outputs: &mut [HostOutput]) {
    match (gradient.dtype, outputs[0].dtype) {
        (DType::F32, DType::F32) => update::<f32, f32>(kernel, gradient, outputs),
        (DType::F32, _) => update::<f32, bf16>(kernel, gradient, outputs),
        (_, DType::F32) => update::<bf16, f32>(kernel, gradient, outputs),
        _ => update::<bf16, bf16>(kernel, gradient, outputs),
    }
}

fn update<G: Number, W: Weight>(&kernel: &CompactAdamWStep, gradient: &HostInput, outputs: &mut [HostOutput]) {
    let ([weight, m, v, largest], count) = (exactly_mut(outputs), dense(gradient));
    assert!(weight.layout().matches(&gradient.layout()), "a step got {:?} for {:?}", **weight, **gradient);
    assert_eq!([dense(m), dense(v), dense(largest)], [count, count, 2 * count.div_ceil(BLOCK)]);
    let moments = m.slice::<u8>().chunks_mut(TASK).zip(v.slice::<u8>().chunks_mut(TASK));
    let largest = largest.slice::<bf16>().as_chunks_mut().0.chunks_mut(TASK / BLOCK);
    let tasks = gradient.slice::<G>().chunks(TASK).zip(weight.slice::<W>().chunks_mut(TASK)).zip(moments).zip(largest);
    parallel::for_each(tasks.enumerate(), WORK * count, |(task, (((gradient, weight), (m, v)), largest))| {
        Arch::new().dispatch(Task { kernel, first_block: task * (TASK / BLOCK), gradient, weight, m, v, largest });
    });
}

/// Not a closure: one this long is not inlined into the code for AVX2 and AVX-512, and so does not use them.
struct Task<'a, G, W> {
    kernel: CompactAdamWStep,
    first_block: usize,
    gradient: &'a [G],
    weight: &'a mut [W],
    m: &'a mut [u8],
    v: &'a mut [u8],
    largest: &'a mut [[bf16; 2]],
}

impl<G: Number, W: Weight> WithSimd for Task<'_, G, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { kernel, first_block, gradient, weight, m, v, largest } = self;
        for (block, largest) in largest.iter_mut().enumerate() {
            let (random, at) = (random_bits(kernel.seed, (first_block + block) as u64), block * BLOCK);
            let (gradient, weight, m, v) = (&gradient[at..], &mut weight[at..], &mut m[at..], &mut v[at..]);
            // Twice, so that a whole block's loops have a known length.
            if gradient.len() >= BLOCK {
                update_block(kernel, random, &gradient[..BLOCK], weight, m, v, largest);
            } else {
                update_block(kernel, random, gradient, weight, m, v, largest);
            }
        }
    }
}

/// Updates as many elements as `gradient` has.
#[inline(always)]
fn update_block<G: Number, W: Weight>(
    kernel: CompactAdamWStep,
    random: u64,
    gradient: &[G],
    weight: &mut [W],
    m: &mut [u8],
    v: &mut [u8],
    largest: &mut [bf16; 2],
) {
    let len = gradient.len().min(BLOCK);
    let (weight, m, v) = (&mut weight[..len], &mut m[..len], &mut v[..len]);
    let (m_top, v_top) = (level(largest[0].widen(), M_DROPS, 0), level(largest[1].widen(), V_DROPS, 0));
    let first_noises = [0, 21, 42].map(|turn| (random.rotate_left(turn) >> 32) as u32);
    let (mut signs, mut m_levels, mut v_levels) = ([0; BLOCK], [0; BLOCK], [0; BLOCK]);
    let (mut new_m_top, mut new_v_top) = (0, 0);
    for j in 0..len {
        let (sign, down) = (u32::from(m[j]) & 128, u32::from(m[j]) & 127);
        let m_level = if down == M_ZERO { 0 } else { m_top.saturating_sub(down) };
        let old_m = f32::from_bits(sign << 24 | m_level << M_DROPS);
        let old_v = f32::from_bits(v_top.saturating_sub(v[j].into()) << V_DROPS);
        let [w, m, v] = adamw_element(&kernel.step, gradient[j].widen(), [weight[j].widen(), old_m, old_v]);
        let noise = |k: usize| first_noises[k].wrapping_add((j as u32).wrapping_mul(CompactAdamWStep::NOISE_STRIDE));
        weight[j] = W::round(w, noise(0));
        signs[j] = m.to_bits() >> 24 & 128;
        (m_levels[j], v_levels[j]) = (level(m, M_DROPS, noise(1)), level(v, V_DROPS, noise(2)));
        (new_m_top, new_v_top) = (new_m_top.max(m_levels[j]), new_v_top.max(v_levels[j]));
    }
    for j in 0..len {
        m[j] = (signs[j] | (new_m_top - m_levels[j]).min(M_ZERO)) as u8;
        v[j] = (new_v_top - v_levels[j]).min(255) as u8;
    }
    *largest = [new_m_top << M_DROPS, new_v_top << V_DROPS].map(|bits| bf16::from_bits((bits >> BF16_DROPS) as u16));
}

#[inline(always)]
fn level(value: f32, drops: u32, noise: u32) -> u32 {
    (value.abs().to_bits() + (noise >> (32 - drops))) >> drops
}

trait Weight: Number {
    fn round(value: f32, noise: u32) -> Self;
}

impl Weight for f32 {
    #[inline(always)]
    fn round(value: f32, _: u32) -> Self {
        value
    }
}

impl Weight for bf16 {
    #[inline(always)]
    fn round(value: f32, noise: u32) -> Self {
        // Noise could carry a NaN's bits into the sign.
        let noise = if value.is_nan() { 0 } else { noise >> (32 - BF16_DROPS) };
        Self::from_bits(((value.to_bits() + noise) >> BF16_DROPS) as u16)
    }
}
