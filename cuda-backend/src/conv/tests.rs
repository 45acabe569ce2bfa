//! cuDNN plans for a card that is only described to it, so these need no GPU.

use super::*;
use crate::cudnn::DescribedCard;

const DIRECTIONS: [Direction; 9] = [
    Direction::Forward,
    Direction::Fused { residual: false, relu: false },
    Direction::Fused { residual: false, relu: true },
    Direction::Fused { residual: true, relu: false },
    Direction::Fused { residual: true, relu: true },
    Direction::DataGrad { accumulate: false },
    Direction::DataGrad { accumulate: true },
    Direction::WeightGrad { accumulate: false },
    Direction::WeightGrad { accumulate: true },
];

fn problem(x: [usize; 4], filters: usize, size: usize, stride: usize, padding: usize) -> Problem {
    let output = |input: usize| (input + 2 * padding - size) / stride + 1;
    Problem {
        direction: Direction::Forward,
        settings: ConvSettings { stride: [stride; 2], padding: [padding; 2], dilation: [1, 1], groups: 1, tf32: true },
        row_padding: [padding; 2],
        dtype: DType::BF16,
        x,
        w: [filters, x[1], size, size],
        y: [x[0], filters, output(x[2]), output(x[3])],
        alignment: ALIGNMENT,
        workspace_bytes: CONV_WORKSPACE,
    }
}

/// The images that one plan takes, after any splits.
fn images_per_run(mut problem: Problem, card: &Descriptor) -> usize {
    loop {
        let pack = |_: &Descriptor| variant_pack(&[graph::X, graph::W], &[Pointer(256), Pointer(512)], Pointer(1024));
        match plan::choose(&problem, Target::Described(card), |plan| pack(plan).map(drop)) {
            Ok(Choice::Run(_)) => return problem.x[0],
            Ok(Choice::Split(images)) => {
                assert!((1..problem.x[0]).contains(&images));
                (problem.x[0], problem.y[0]) = (images, images);
            }
            Ok(Choice::Bands(_)) => return 1,
            Ok(Choice::Nothing(reasons)) => panic!("{problem:?}: {reasons}"),
            Err(failure) => panic!("{problem:?}: {failure}"),
        }
    }
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn every_direction_has_a_precompiled_plan_for_the_whole_batch() {
    let card = DescribedCard::H100.descriptor();
    let shapes = [
        problem([36, 256, 200, 200], 256, 3, 1, 1),
        problem([36, 256, 200, 200], 512, 1, 2, 0),
        problem([2, 3, 5, 4], 91, 3, 2, 1),
        problem([2, 1, 6, 5], 4, 3, 1, 1),
        problem([2, 5, 6, 5], 1, 3, 1, 1),
        problem([2, 4, 3, 3], 2, 1, 3, 2),
        problem([1, 8, 1, 1], 8, 3, 1, 1),
        problem([2, 1, 1, 1], 1, 1, 1, 0),
    ];
    for mut problem in shapes {
        for precision in [(DType::BF16, true), (DType::F32, true), (DType::F32, false)] {
            (problem.dtype, problem.settings.tf32) = precision;
            for direction in DIRECTIONS {
                assert_eq!(
                    images_per_run(Problem { direction, ..problem }, &card),
                    problem.x[0],
                    "{direction:?} {problem:?}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn a_piece_that_starts_off_a_16_byte_boundary_has_a_plan() {
    let card = DescribedCard::H100.descriptor();
    for direction in DIRECTIONS {
        assert_eq!(images_per_run(Problem { direction, alignment: 2, ..problem([1, 3, 9, 9], 5, 3, 1, 1) }, &card), 1);
    }
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn the_batch_is_split_for_tensor_cores_and_for_32_bit_indices() {
    let card = DescribedCard::H100.descriptor();
    for direction in DIRECTIONS {
        let padded_channels = Problem { direction, ..problem([1024, 256, 28, 28], 91, 1, 1, 0) };
        assert!((256..1024).contains(&images_per_run(padded_channels, &card)), "{direction:?}");
        assert_eq!(images_per_run(Problem { direction, ..problem([64, 256, 512, 512], 64, 1, 1, 0) }, &card), 31);
    }
}

/// Where the fused form has no plan, the plain one runs instead. A large batch may be split for the workspace.
#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn groups_and_dilation_have_precompiled_plans() {
    let card = DescribedCard::H100.descriptor();
    let shapes = [
        ([32, 128, 56, 56], 128, 32, 1, 1),
        ([32, 256, 56, 56], 256, 32, 2, 1),
        ([2, 16, 4, 5], 16, 2, 1, 1),
        ([2, 9, 7, 6], 6, 3, 2, 2),
        ([2, 6, 3, 4], 2, 2, 1, 1),
        ([2, 8, 5, 6], 16, 8, 1, 1),
        ([8, 512, 64, 64], 256, 1, 1, 12),
        ([1, 3, 11, 12], 2, 1, 2, 3),
    ];
    for (x, filters, groups, stride, dilation) in shapes {
        let mut problem = problem(x, filters, 3, stride, 1);
        problem.w[1] /= groups;
        problem.settings = ConvSettings { padding: [dilation; 2], dilation: [dilation; 2], groups, ..problem.settings };
        problem.row_padding = [dilation; 2];
        for precision in [(DType::BF16, true), (DType::F16, true), (DType::F32, true), (DType::F32, false)] {
            (problem.dtype, problem.settings.tf32) = precision;
            for direction in DIRECTIONS {
                let problem = Problem { direction, ..problem };
                if matches!(direction, Direction::Fused { .. }) {
                    assert!(plan::choose(&problem, Target::Described(&card), |_| Ok(())).is_ok(), "{problem:?}");
                } else {
                    assert!(8 * images_per_run(problem, &card) >= x[0], "{problem:?}");
                }
            }
        }
    }
}

/// Whether every piece runs on tensor cores, with the batch and then the images cut up as chosen.
fn has_tensor_cores(mut problem: Problem, card: &Descriptor) -> bool {
    match plan::choose(&problem, Target::Described(card), |_| Ok(())).unwrap() {
        Choice::Run(plan) => plan.uses_tensor_cores(),
        Choice::Split(images) => {
            (problem.x[0], problem.y[0]) = (images, images);
            has_tensor_cores(problem, card)
        }
        Choice::Bands(rows) => problem.bands(rows).all(|Band { y_rows, x_rows, row_padding }| {
            (problem.x[2], problem.y[2], problem.row_padding) = (x_rows.len(), y_rows.len(), row_padding);
            has_tensor_cores(problem, card)
        }),
        Choice::Nothing(reasons) => panic!("{problem:?}: {reasons}"),
    }
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn large_images_keep_tf32_on_every_card() {
    for card in DescribedCard::WITH_TF32 {
        let descriptor = card.descriptor();
        for x in [[36, 256, 200, 200], [2, 256, 200, 336], [1, 256, 512, 512], [1, 64, 1023, 1025]] {
            for direction in DIRECTIONS {
                let problem = Problem { direction, dtype: DType::F32, ..problem(x, x[1], 3, 1, 1) };
                assert!(has_tensor_cores(problem, &descriptor), "{problem:?} on {card:?}");
            }
        }
    }
}

#[test]
fn bands_are_whole_convolutions_whose_taps_read_the_images_own_rows() {
    for (size, stride, padding, dilation) in [(1, 1, 0, 1), (1, 2, 0, 1), (3, 1, 1, 1), (7, 2, 3, 1), (3, 3, 4, 2)] {
        for (height, rows) in [(20, 1), (20, 4), (21, 3), (23, 30)] {
            let mut whole = problem([1, 1, height, 9], 1, size, stride, padding);
            whole.settings.dilation[0] = dilation;
            let count = |padded_rows: usize| (padded_rows - whole.window_rows()) / stride + 1;
            let whole = Problem { y: [1, 1, count(height + 2 * padding), 1], ..whole };
            // For each tap of each row of `y`, its row of `x` or the padding.
            let reads = |Band { y_rows, x_rows, row_padding: [above, below] }| {
                assert_eq!(count(above + x_rows.len() + below), y_rows.len());
                let taps = (0..y_rows.len()).flat_map(|row| (0..size).map(move |tap| row * stride + tap * dilation));
                Vec::from_iter(taps.map(|at| x_rows.clone().nth(at.checked_sub(above)?)))
            };
            let expected = reads(Band { y_rows: 0..whole.y[2], x_rows: 0..height, row_padding: [padding; 2] });
            assert_eq!(Vec::from_iter(whole.bands(rows).flat_map(reads)), expected, "{rows} rows of {whole:?}");
        }
    }
}
