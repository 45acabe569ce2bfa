/// What cuBLASLt asks for on recent cards.
pub const MATMUL_WORKSPACE: usize = 32 << 20;

/// `a [B, M, K]`, `b [B, K, N]`, then `bias [N]` and `addend` if present → `relu?(scale * a · b + addend + bias) [B, M, N]`.
///
/// Each of `a` and `b` is dense, and either row-major or has its last two axes swapped in memory. The output has
/// their dtype, or is `f32`, and the addend is like the output. With `accumulate`, the output's contents are the addend,
/// to the same bits. With a bias or a ReLU, `B` is 1 and all share one dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatMul {
    /// A normal number.
    pub scale: f32,
    pub bias: bool,
    pub addend: bool,
    pub relu: bool,
    pub accumulate: bool,
    /// Whether a GPU may round `f32` operands to TF32.
    pub tf32: bool,
}

impl MatMul {
    /// `a · b` and no more.
    pub const fn plain(tf32: bool) -> Self {
        Self { scale: 1.0, bias: false, addend: false, relu: false, accumulate: false, tf32 }
    }
}

super::built_in!(
    MatMul,
    "a matrix product",
    workspace = MATMUL_WORKSPACE,
    operations = |i, o| 2 * o[0].count() as u64 * i[0][2] as u64
);
