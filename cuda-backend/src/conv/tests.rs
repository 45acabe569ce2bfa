//! cuDNN plans for a card that is only described to it, so these need the library and no GPU.

use super::*;

const FIRST_CUDNN_WITHOUT_A_CARD: usize = 91400;

const H100: &str = concat!(
    r#"{"deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
    "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800, "totalGlobalMem": 85000000000}"#,
    "\0"
);

const PASSES: [Pass; 9] = [
    Pass::Forward,
    Pass::Fused { residual: false, relu: false },
    Pass::Fused { residual: false, relu: true },
    Pass::Fused { residual: true, relu: false },
    Pass::Fused { residual: true, relu: true },
    Pass::DataGrad { accumulate: false },
    Pass::DataGrad { accumulate: true },
    Pass::WeightGrad { accumulate: false },
    Pass::WeightGrad { accumulate: true },
];

fn h100() -> Option<Descriptor> {
    if !libraries::cudnn().is_ok_and(|version| version >= FIRST_CUDNN_WITHOUT_A_CARD) {
        eprintln!("skipped: it needs cuDNN 9.14 or later");
        return None;
    }
    let card = Descriptor::new(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR).unwrap();
    let card = card.with_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, H100.as_bytes()).unwrap();
    Some(card.finalize("the card").unwrap())
}

fn problem(x: [usize; 4], filters: usize, size: usize, stride: usize, padding: usize) -> Problem {
    let output = |input: usize| (input + 2 * padding - size) / stride + 1;
    Problem {
        pass: Pass::Forward,
        settings: ConvSettings { stride: [stride; 2], padding: [padding; 2], tf32: true },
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
            Ok(Choice::Nothing(reasons)) => panic!("{problem:?}: {reasons}"),
            Err(failure) => panic!("{problem:?}: {failure}"),
        }
    }
}

#[test]
fn every_pass_has_a_precompiled_plan_for_the_whole_batch() {
    let Some(card) = h100() else { return };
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
            for pass in PASSES {
                assert_eq!(images_per_run(Problem { pass, ..problem }, &card), problem.x[0], "{pass:?} {problem:?}");
            }
        }
    }
}

#[test]
fn a_piece_that_starts_off_a_16_byte_boundary_has_a_plan() {
    let Some(card) = h100() else { return };
    for pass in PASSES {
        assert_eq!(images_per_run(Problem { pass, alignment: 2, ..problem([1, 3, 9, 9], 5, 3, 1, 1) }, &card), 1);
    }
}

#[test]
fn the_batch_is_split_for_tensor_cores_and_for_32_bit_indices() {
    let Some(card) = h100() else { return };
    for pass in PASSES {
        let padded_channels = Problem { pass, ..problem([1024, 256, 28, 28], 91, 1, 1, 0) };
        assert!((256..1024).contains(&images_per_run(padded_channels, &card)), "{pass:?}");
        assert_eq!(images_per_run(Problem { pass, ..problem([64, 256, 512, 512], 64, 1, 1, 0) }, &card), 31);
    }
}
