//! cuDNN plans for a card that is only described to it, so these need no GPU.

use ebbtide_device::Shape;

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

/// A convolution of images, or of volumes if `x` has five axes.
fn problem<const RANK: usize>(x: [usize; RANK], filters: usize, size: usize, stride: usize, padding: usize) -> Problem {
    let sides = |value: usize, absent: usize| [if RANK == 5 { value } else { absent }, value, value];
    let (size, stride, padding) = (sides(size, 1), sides(stride, 1), sides(padding, 0));
    let x = Shape::from(x).as_volume();
    let output = |side: usize| (x[2 + side] + 2 * padding[side] - size[side]) / stride[side] + 1;
    Problem {
        direction: Direction::Forward,
        settings: ConvSettings { stride, padding, dilation: [1; 3], groups: 1, tf32: true },
        padding: padding.map(|both| [both; 2]),
        dtype: DType::BF16,
        x,
        w: [filters, x[1], size[0], size[1], size[2]],
        y: [x[0], filters, output(0), output(1), output(2)],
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
        problem.settings = ConvSettings { dilation: [1, dilation, dilation], groups, ..problem.settings };
        problem.padding[1..].fill([dilation; 2]);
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

/// The parts that run, with the batch and then the images cut up as chosen, and whether each has tensor cores.
/// Parts that are alike are listed once.
fn parts(mut problem: Problem, card: &Descriptor) -> Vec<(Problem, bool)> {
    match (plan::choose(&problem, Target::Described(card), |_| Ok(())).unwrap(), problem.direction) {
        (Choice::Run(plan), _) => vec![(problem, plan.uses_tensor_cores())],
        (Choice::Split(images), _) => {
            (problem.x[0], problem.y[0]) = (images, images);
            parts(problem, card)
        }
        (Choice::Bands(rows), _) => {
            if let Direction::DataGrad { accumulate } = &mut problem.direction {
                *accumulate = true;
            }
            let mut bands = Vec::from_iter(problem.bands(rows).map(|Band { side, y_rows, x_rows, padding }| {
                (problem.x[2 + side], problem.y[2 + side], problem.padding[side]) =
                    (x_rows.len(), y_rows.len(), padding);
                problem
            }));
            bands.dedup();
            bands.into_iter().flat_map(|band| parts(band, card)).collect()
        }
        (Choice::Nothing(_), Direction::Fused { .. }) => {
            parts(Problem { direction: Direction::Forward, ..problem }, card)
        }
        (Choice::Nothing(reasons), _) => panic!("{problem:?}: {reasons}"),
    }
}

fn has_tensor_cores(problem: Problem, card: &Descriptor) -> bool {
    parts(problem, card).into_iter().all(|(_, tensor_cores)| tensor_cores)
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn small_volumes_and_sequences_have_plans_in_every_precision() {
    let card = DescribedCard::H100.descriptor();
    let mut grouped = problem([2, 6, 5, 6, 7], 4, 3, 1, 1);
    (grouped.w[1], grouped.settings.groups) = (3, 2);
    let mut dilated = problem([1, 8, 5, 6, 7], 8, 3, 1, 1);
    (dilated.settings.dilation, dilated.padding) = ([2; 3], [[2; 2]; 3]);
    let mut sequence = problem([2, 80, 1, 3000], 384, 3, 1, 1);
    (sequence.w[3], sequence.padding[1]) = (1, [0; 2]);
    let plain =
        [problem([2, 3, 5, 4, 6], 5, 3, 2, 1), problem([2, 8, 4, 4, 4], 16, 2, 2, 0), problem([1; 5], 1, 3, 1, 1)];
    for mut problem in plain.into_iter().chain([grouped, dilated, sequence]) {
        for precision in [(DType::BF16, true), (DType::F16, true), (DType::F32, true), (DType::F32, false)] {
            (problem.dtype, problem.settings.tf32) = precision;
            for direction in DIRECTIONS {
                let parts = parts(Problem { direction, ..problem }, &card);
                assert!(matches!(parts[..], [(part, _)] if part.x == problem.x), "{parts:?}");
            }
        }
    }
}

/// The convolutions of the example `unet3d`. A transposed one goes by the convolution whose gradient it is.
fn u_net(batch: usize, side: usize) -> Vec<Problem> {
    let widths = [32, 64, 128, 256, 320, 320];
    let map = |stage: usize, channels: usize| [batch, channels, side >> stage, side >> stage, side >> stage];
    let mut problems = vec![problem(map(0, 1), 32, 3, 1, 1), problem(map(0, 32), 3, 1, 1, 0)];
    for (stage, width) in widths.into_iter().enumerate() {
        problems.push(problem(map(stage, width), width, 3, 1, 1));
        if let Some(&below) = widths.get(stage + 1) {
            let (down, up) = (problem(map(stage, width), below, 3, 2, 1), problem(map(stage, width), below, 2, 2, 0));
            problems.extend([down, up, problem(map(stage, 2 * width), width, 3, 1, 1)]);
        }
    }
    problems
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn a_u_net_keeps_tensor_cores_and_32_bit_indices() {
    let card = DescribedCard::H100.descriptor();
    for problem in [u_net(2, 128), u_net(1, 352)].concat() {
        for direction in [0, 1, 5, 6, 7].map(|index| DIRECTIONS[index]) {
            for (part, tensor_cores) in parts(Problem { direction, ..problem }, &card) {
                // For the stem and the head, cuDNN itself ranks a forward engine without tensor cores first.
                let is_narrow = problem.w[0].min(problem.w[1]) < 8;
                let is_forward = matches!(direction, Direction::Forward | Direction::Fused { .. });
                assert!(tensor_cores || (is_narrow && is_forward), "{part:?} of {problem:?}");
                let is_indexable = [part.x, part.y].iter().all(|map| map.iter().product::<usize>() < 1 << 31);
                assert!(is_indexable, "{part:?} of {problem:?}");
            }
        }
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
            for side in 0..3 {
                let mut whole = problem([1, 1, 1, 1], 1, 1, 1, 0);
                (whole.x[2 + side], whole.w[2 + side], whole.padding[side]) = (height, size, [padding; 2]);
                (whole.settings.stride[side], whole.settings.dilation[side]) = (stride, dilation);
                let window = whole.window_rows();
                let count = |padded_rows: usize| (padded_rows - window) / stride + 1;
                whole.y[2 + side] = count(height + 2 * padding);
                // For each tap of each row of `y`, its row of `x` or the padding.
                let reads = |Band { side: own, y_rows, x_rows, padding: [above, below] }| {
                    assert_eq!((own, count(above + x_rows.len() + below)), (side, y_rows.len()));
                    let taps =
                        (0..y_rows.len()).flat_map(|row| (0..size).map(move |tap| row * stride + tap * dilation));
                    Vec::from_iter(taps.map(|at| x_rows.clone().nth(at.checked_sub(above)?)))
                };
                let all = Band { side, y_rows: 0..whole.y[2 + side], x_rows: 0..height, padding: [padding; 2] };
                assert_eq!(Vec::from_iter(whole.bands(rows).flat_map(reads)), reads(all), "{rows} rows of {whole:?}");
            }
        }
    }
}
