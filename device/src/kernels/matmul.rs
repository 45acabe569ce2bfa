/// What cuBLASLt asks for on recent cards.
pub const MATMUL_WORKSPACE: usize = 32 << 20;
/// The most that counts as a low rank.
pub const MAX_LOW_RANK: usize = 64;
/// The most elements of a right factor that a product rounds by itself.
pub const MAX_UNROUNDED: usize = 1 << 20;

/// Whether a right factor `[K, N]` has a side of low rank, as both of LoRA's have. Its product is then bound by memory.
pub fn has_low_rank(k: usize, n: usize) -> bool {
    (1..=MAX_LOW_RANK).contains(&k.min(n)) && 4 * k.min(n) <= k.max(n)
}

/// `a [B, M, K]`, `b [B, K, N]`, then `bias [N]`, `low [1, M, R]` with `small [1, R, N]`, and `addend` if present →
/// `relu?(scale * a · b + adapter * low · small + addend + bias) [B, M, N]`.
///
/// Each factor is dense, and either row-major or has its last two axes swapped in memory. The output has the dtype of
/// `a`, or is `f32`, and the addend is like the output. With `accumulate`, the output's contents are the addend.
/// With a bias, a ReLU or an adapter, `B` is 1 and all share one dtype.
///
/// A right factor [of low rank](has_low_rank) and at most [`MAX_UNROUNDED`] elements may be `f32` instead, and is then
/// rounded to the dtype of `a` first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatMul {
    /// A normal number.
    pub scale: f32,
    pub bias: bool,
    /// The scale of a second product, of low rank.
    pub adapter: Option<f32>,
    pub addend: bool,
    pub relu: bool,
    pub accumulate: bool,
    /// Whether a GPU may round `f32` operands to TF32.
    pub tf32: bool,
}

/// The inputs of a [`MatMul`] by name.
pub struct MatMulInputs<'a, T> {
    pub factors: &'a [T; 2],
    pub bias: Option<&'a T>,
    /// Its scale and its factors.
    pub adapter: Option<(f32, &'a [T; 2])>,
    pub addend: Option<&'a T>,
}

impl MatMul {
    /// `a · b` and no more.
    pub const fn plain(tf32: bool) -> Self {
        Self { scale: 1.0, bias: false, adapter: None, addend: false, relu: false, accumulate: false, tf32 }
    }

    pub fn name_inputs<'a, T>(&self, mut inputs: &'a [T]) -> MatMulInputs<'a, T> {
        let mut take = |count: usize| inputs.split_off(..count).expect("a matrix product has all its inputs");
        let pair = |both: &'a [T]| both.try_into().expect("there are two");
        MatMulInputs {
            factors: pair(take(2)),
            bias: take(self.bias.into()).first(),
            adapter: self.adapter.map(|scale| (scale, pair(take(2)))),
            addend: take(self.addend.into()).first(),
        }
    }
}

super::built_in!(
    MatMul,
    "a matrix product",
    workspace = MATMUL_WORKSPACE,
    operations = |i, o| 2 * o[0].count() as u64 * i[0][2] as u64
);
