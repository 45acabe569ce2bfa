use ebbtide_device::{DType, Layout, kernels::MatMul};

use crate::compare::{Comparison, PRECISIONS};

pub fn products_match_the_cpu() {
    let mut comparison = Comparison::new();
    let sizes = [
        [1, 128, 256, 64],
        [1, 37, 1024, 91],
        [1, 8, 20_000, 16],
        [1, 1, 9, 5],
        [1, 5, 9, 1],
        [1, 7, 1, 3],
        [1, 1, 1, 1],
        [1, 4, 0, 3],
        [3, 5, 7, 9],
        [70_000, 2, 3, 2],
    ];
    let orders = [[0, 1, 2], [0, 2, 1]];
    for [batch, m, k, n] in sizes {
        for (dtype, tf32, tolerance) in PRECISIONS {
            for (a_order, b_order) in orders.iter().flat_map(|a| orders.iter().map(move |b| (a, b))) {
                let a = (dtype, Layout::in_order([batch, m, k].into(), a_order));
                let b = (dtype, Layout::in_order([batch, k, n].into(), b_order));
                let (biases, output) = (Layout::contiguous([n].into()), Layout::contiguous([batch, m, n].into()));
                let plain = MatMul::plain(tf32);
                for (wide, accumulate) in [(dtype, false), (dtype, true), (DType::F32, false), (DType::F32, true)] {
                    comparison.check(MatMul { accumulate, ..plain }, &[a, b, (wide, output)], accumulate, tolerance);
                    let arrays = [a, b, (wide, output), (wide, output)];
                    let scale = if accumulate { -0.3 } else { 1.0 };
                    comparison.check(MatMul { addend: true, scale, ..plain }, &arrays, false, tolerance);
                }
                if batch == 1 {
                    comparison.check(MatMul { relu: true, ..plain }, &[a, b, (dtype, output)], false, tolerance);
                    for relu in [false, true] {
                        let arrays = [a, b, (dtype, biases), (dtype, output)];
                        comparison.check(MatMul { bias: true, relu, ..plain }, &arrays, false, tolerance);
                    }
                    let biased = MatMul { bias: true, ..plain };
                    let arrays = [a, b, (dtype, biases), (dtype, output), (dtype, output)];
                    comparison.check(MatMul { addend: true, ..biased }, &arrays, false, tolerance);
                    comparison.check(MatMul { accumulate: true, ..biased }, &arrays[..4], true, tolerance);
                }
            }
        }
    }
    comparison.finish();
}

/// Each 16-bit dtype, with the error to accept.
const HALVES: [(DType, f32); 2] = [(DType::BF16, 1.2e-2), (DType::F16, 1.5e-3)];

fn matrix(dtype: DType, [rows, columns]: [usize; 2], is_transposed: bool) -> (DType, Layout) {
    (dtype, Layout::in_order([1, rows, columns].into(), if is_transposed { &[0, 2, 1] } else { &[0, 1, 2] }))
}

pub fn products_of_low_rank_match_the_cpu() {
    let (mut comparison, plain) = (Comparison::new(), MatMul::plain(false));
    let sizes =
        [[1, 32, 8], [333, 72, 5], [1000, 200, 24], [4099, 576, 16], [9000, 136, 32], [70, 9000, 8], [90, 260, 64]];
    for ([rows, width, rank], (dtype, tolerance)) in sizes.into_iter().flat_map(|size| HALVES.map(|half| (size, half)))
    {
        let [x, low] = [width, rank].map(|side| matrix(dtype, [rows, side], false));
        for (wide, is_transposed) in [(dtype, false), (dtype, true), (DType::F32, false), (DType::F32, true)] {
            let [down, up] = [[width, rank], [rank, width]].map(|shape| matrix(wide, shape, is_transposed));
            comparison.check(plain, &[x, down, low], false, tolerance);
            comparison.check(MatMul { scale: -0.3, addend: true, ..plain }, &[x, down, low, low], false, tolerance);
            comparison.check(MatMul { accumulate: true, ..plain }, &[low, up, x], true, tolerance);

            let [m, n] = if is_transposed { [width, rank] } else { [rank, width] };
            let arrays = [matrix(dtype, [m, rows], true), matrix(dtype, [rows, n], false), matrix(wide, [m, n], false)];
            let tolerance = if wide == DType::F32 { 1e-4 } else { tolerance };
            for accumulate in [false, true] {
                comparison.check(MatMul { accumulate, ..plain }, &arrays, accumulate, tolerance);
            }
        }
    }
    comparison.finish();
}

pub fn products_with_an_adapter_match_the_cpu() {
    let mut comparison = Comparison::new();
    // Among them: more tiles than the card takes at once, columns that change within a block, and what cuBLASLt takes.
    let sizes = [
        [1, 8, 32, 8],
        [256, 64, 192, 16],
        [1000, 200, 104, 24],
        [9000, 392, 1000, 16],
        [40_000, 72, 264, 64],
        [300, 2056, 200, 16],
        [37, 21, 50, 3],
    ];
    for ([m, k, n, rank], (dtype, tolerance)) in sizes.into_iter().flat_map(|size| HALVES.map(|half| (size, half))) {
        let ([a, low, y], bias) =
            ([k, rank, n].map(|side| matrix(dtype, [m, side], false)), Layout::contiguous([n].into()));
        for (wide, is_transposed) in [(dtype, false), (DType::F32, true)] {
            let (b, small) = (matrix(dtype, [k, n], is_transposed), matrix(wide, [rank, n], is_transposed));
            let adapted = |scale| MatMul { adapter: Some(scale), ..MatMul::plain(false) };
            comparison.check(adapted(1.0), &[a, b, low, small, y], false, tolerance);
            comparison.check(MatMul { accumulate: true, ..adapted(1e-30) }, &[a, b, low, small, y], true, tolerance);
            comparison.check(MatMul { accumulate: true, ..adapted(2.0) }, &[a, b, low, small, y], true, tolerance);
            let whole = MatMul { bias: true, addend: true, ..adapted(-0.3) };
            comparison.check(whole, &[a, b, (dtype, bias), low, small, y, y], false, tolerance);
        }
    }
    comparison.finish();
}
