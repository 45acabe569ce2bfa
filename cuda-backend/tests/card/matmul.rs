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
