//! Kernels that a program is likely to want soon, the likeliest and slowest first. Spare cores compile them ahead.

use ebbtide_device::{
    CudaSource, DType,
    kernels::{Chain, MapOp, Source, Term},
};

use super::{
    is_built_in, lookup, map, optimizer, order,
    pack::{Pack, packed},
    row_norm, softmax, sum, tensor_attention,
};

/// A function and its source.
pub(crate) type Named = (&'static CudaSource, &'static str);

/// Those of most training runs in this dtype. They take about as long as the slowest of them.
pub(crate) fn usual(dtype: DType) -> impl Iterator<Item = Named> {
    let pack = Pack::eight(dtype);
    let fixed = [
        (&order::SOURCE, "reduce"),
        (&optimizer::SOURCE, "adamw"),
        (&sum::SOURCE, "sum_single"),
        (&sum::SOURCE, "sum_f32"),
        (&softmax::SOURCE, packed!("cross_entropy_to_gradient", pack)),
        (&row_norm::SOURCE, packed!("held_forward", pack)),
        (&row_norm::SOURCE, packed!("held_backward", pack)),
        (&row_norm::SOURCE, "finish_param_grads_any"),
        (&lookup::SOURCE, "select_rows"),
    ];
    let of_f32 = [
        (MapOp::Copy, dtype),
        (MapOp::Add, DType::F32),
        (MapOp::Mul { scale: 1.0 }, DType::F32),
        (MapOp::Fill(0.0), DType::F32),
    ];
    fixed.into_iter().chain(of_f32.map(|(op, dtype)| alone(op, dtype)))
}

/// Those that are likely to follow this function.
pub(crate) fn followers((source, function): Named) -> impl Iterator<Item = Named> {
    tensor_attention::followers(function).iter().filter(|_| is_built_in(source)).map(move |&next| (source, next))
}

/// The kernel of one elementwise op on `f32`.
fn alone(op: MapOp, dtype: DType) -> Named {
    let read = |input| Term { source: Source::Input(input), dtype: DType::F32 };
    let terms = (0..op.arity()).map(read).chain([Term { source: Source::Op(op, [0, 1, 2]), dtype }]).collect();
    map::kernel_of(&Chain { terms, results: [op.arity() as u8].into_iter().collect(), ..Chain::default() }, false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{card::FIRST_BF16_ARCH, compile, kernels::only_variant};

    #[test]
    #[ignore = "needs NVRTC"]
    fn each_usual_kernel_exists_and_is_a_module_of_its_own() {
        let mut modules = std::collections::HashSet::new();
        for (source, function) in usual(DType::BF16) {
            let code = only_variant(source, function) + source.code();
            let (cubin, symbol) =
                (compile(source.name(), &code, FIRST_BF16_ARCH).unwrap(), format!(".text.{function}\0"));
            assert!(cubin.windows(symbol.len()).any(|bytes| bytes == symbol.as_bytes()), "there is no {function}");
            assert!(modules.insert(code), "{function} is compiled twice");
        }
    }
}
