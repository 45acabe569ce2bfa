use ebbtide_device::{
    DType, Layout,
    kernels::{ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad},
};

use crate::compare::{Comparison, PRECISIONS};

/// The shapes of `x` and `w`, the stride and the padding.
type Case<const RANK: usize, const SIDES: usize> = ([usize; RANK], [usize; RANK], [usize; SIDES], [usize; SIDES]);

/// Each epilogue is a bit for the bias, the residual and the ReLU.
fn check<const RANK: usize, const SIDES: usize>(
    comparison: &mut Comparison,
    case: Case<RANK, SIDES>,
    precision: (DType, bool, f32),
    epilogues: &[u8],
) {
    check_dilated(comparison, case, [1; SIDES], precision, epilogues);
}

fn check_dilated<const RANK: usize, const SIDES: usize>(
    comparison: &mut Comparison,
    (x, w, stride, padding): Case<RANK, SIDES>,
    dilation: [usize; SIDES],
    (dtype, tf32, tolerance): (DType, bool, f32),
    epilogues: &[u8],
) {
    let size =
        |axis: usize| (x[2 + axis] + 2 * padding[axis] - (w[2 + axis] - 1) * dilation[axis] - 1) / stride[axis] + 1;
    let biases = (dtype, Layout::contiguous([w[0]].into()));
    let y = [x[0], w[0]].into_iter().chain((0..SIDES).map(size)).collect();
    let [x, w, y] = [x.into(), w.into(), y].map(|shape| (dtype, Layout::channels_last(shape)));
    let triple = |sides: [usize; SIDES], absent| [&[absent; 3][SIDES..], &sides[..]].concat().try_into().unwrap();
    let settings = ConvSettings {
        stride: triple(stride, 1),
        padding: triple(padding, 0),
        dilation: triple(dilation, 1),
        groups: 1,
        tf32,
    };
    for epilogue in epilogues {
        let [bias, residual, relu] = [1, 2, 4].map(|bit| epilogue & bit != 0);
        let arrays = [Some(x), Some(w), bias.then_some(biases), residual.then_some(y), Some(y)];
        let arrays: Vec<_> = arrays.into_iter().flatten().collect();
        comparison.check(ConvForward { settings, bias, residual, relu }, &arrays, false, tolerance);
    }
    if let [images, channels, height, width] = y.1.shape[..]
        && height % 2 == 0
        && width % 2 == 0
    {
        let halved = (dtype, Layout::channels_last([images, channels, height / 2, width / 2].into()));
        let kernel = ConvForward { settings, bias: true, residual: true, relu: true };
        comparison.check(kernel, &[x, w, biases, halved, y], false, tolerance);
    }
    for accumulate in [false, true] {
        comparison.check(ConvDataGrad { settings, accumulate, gated: false }, &[y, w, x], accumulate, tolerance);
        comparison.check(ConvDataGrad { settings, accumulate, gated: true }, &[y, w, x, x], accumulate, tolerance);
    }
    comparison.check(ConvWeightGrad { settings }, &[y, x, w], false, tolerance);
}

pub fn convolutions_match_the_cpu() {
    let mut comparison = Comparison::new();
    let cases = [
        ([4, 64, 20, 24], [128, 64, 3, 3], [1, 1], [1, 1]),
        ([4, 64, 20, 24], [128, 64, 1, 1], [2, 2], [0, 0]),
        ([3, 32, 14, 14], [16, 32, 2, 2], [2, 2], [0, 0]),
        ([2, 3, 17, 12], [91, 3, 7, 3], [2, 1], [3, 0]),
        ([2, 1, 6, 5], [4, 1, 3, 3], [1, 1], [1, 1]),
        ([2, 5, 6, 5], [1, 5, 3, 3], [1, 1], [1, 1]),
        ([2, 4, 3, 3], [2, 4, 1, 1], [3, 3], [2, 2]),
        ([1, 8, 1, 1], [8, 8, 3, 3], [1, 1], [1, 1]),
        ([0, 8, 4, 4], [8, 8, 3, 3], [1, 1], [1, 1]),
        ([2, 0, 4, 4], [8, 0, 3, 3], [1, 1], [1, 1]),
    ];
    for case in cases {
        for precision in PRECISIONS {
            check(&mut comparison, case, precision, &[0, 1, 2, 3, 4, 5, 6, 7]);
        }
    }
    comparison.finish();
}

pub fn whole_tiles_of_channels_match_the_cpu() {
    let mut comparison = Comparison::new();
    let cases = [
        ([1, 64, 1, 1], [64, 64, 3, 3], [2, 2], [1, 1]),
        ([3, 128, 9, 13], [192, 128, 3, 3], [2, 2], [1, 1]),
        ([2, 192, 11, 7], [64, 192, 1, 1], [2, 2], [0, 0]),
        ([2, 64, 12, 10], [64, 64, 4, 4], [2, 2], [1, 1]),
        ([2, 64, 7, 9], [128, 64, 5, 2], [1, 2], [3, 0]),
        ([2, 128, 9, 13], [128, 128, 3, 2], [2, 2], [1, 0]),
        // Enough pixels for the wide tiles.
        ([2, 256, 130, 134], [256, 256, 1, 1], [2, 2], [0, 0]),
        ([3, 256, 54, 58], [256, 256, 1, 1], [1, 1], [0, 0]),
        ([2, 128, 94, 92], [128, 128, 3, 3], [1, 1], [1, 1]),
    ];
    for case in cases {
        check(&mut comparison, case, PRECISIONS[2], &[0, 5, 7]);
    }
    check(&mut comparison, cases[7], (DType::F16, true, 2e-3), &[7]);
    check_dilated(&mut comparison, ([2, 128, 12, 10], [128, 128, 3, 3], [1, 1], [2, 1]), [2, 3], PRECISIONS[2], &[7]);
    comparison.finish();
}

pub fn a_batch_that_is_split_to_fit_the_workspace_matches_the_cpu() {
    let mut comparison = Comparison::new();
    // Tensor cores need the 91 channels padded, and that copy is larger than the workspace.
    for precision in [PRECISIONS[1], PRECISIONS[2]] {
        check(&mut comparison, ([500, 64, 27, 27], [91, 64, 1, 1], [1, 1], [0, 0]), precision, &[6]);
    }
    comparison.finish();
}

pub fn an_image_that_is_cut_into_bands_matches_the_cpu() {
    let mut comparison = Comparison::new();
    // With these channels even Hopper's TF32 engines copy their inputs, and one image is larger than the workspace.
    for case in
        [([1, 3, 2401, 2400], [7, 3, 3, 3], [1, 1], [1, 1]), ([2, 3, 2400, 2400], [16, 3, 7, 7], [2, 2], [3, 3])]
    {
        check(&mut comparison, case, PRECISIONS[1], &[0, 7]);
    }
    comparison.finish();
}

pub fn volumes_and_sequences_that_are_cut_into_bands_match_the_cpu() {
    let mut comparison = Comparison::new();
    // Tensor cores need these channels padded, and that copy of one volume is larger than the workspace.
    for precision in [PRECISIONS[1], PRECISIONS[2]] {
        check(&mut comparison, ([1, 3, 181, 180, 179], [7, 3, 3, 3, 3], [1; 3], [1; 3]), precision, &[0, 7]);
        check(&mut comparison, ([2, 4, 180, 180, 180], [32, 4, 3, 3, 3], [2; 3], [1; 3]), precision, &[1]);
        check(&mut comparison, ([1, 3, 6_000_001], [7, 3, 5], [1], [2]), precision, &[1]);
    }
    comparison.finish();
}
