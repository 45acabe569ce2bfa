/// What cuBLASLt asks for on recent cards.
pub const MATMUL_WORKSPACE: usize = 32 << 20;

/// `a [B, M, K]`, `b [B, K, N]`, then `bias [N]` if present → `relu?(a · b + bias) [B, M, N]`.
///
/// Each of `a` and `b` is dense, and either row-major or has its last two axes swapped in memory. The output has
/// their dtype, or is `f32`. With a bias or a ReLU, `B` is 1, all share one dtype, and `accumulate` is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatMul {
    pub bias: bool,
    pub relu: bool,
    pub accumulate: bool,
    /// Whether a GPU may round `f32` operands to TF32.
    pub tf32: bool,
}

super::built_in!(
    MatMul,
    "a matrix product",
    workspace = MATMUL_WORKSPACE,
    operations = |i, o| 2 * o[0].count() as u64 * i[0][2] as u64
);
