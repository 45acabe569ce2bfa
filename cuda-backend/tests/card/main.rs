//! Memory, launches, convolutions and matrix products on a real card. Without one, the tests are reported as ignored.

mod attention;
mod collective;
mod compare;
mod conv;
mod launch;
mod matmul;
mod memory;

use ebbtide_cuda::CudaSetup;
use ebbtide_device::{Device, Error};
use libtest_mimic::{Arguments, Trial};

fn card() -> Device {
    ebbtide_cuda::device(0).unwrap()
}

fn main() {
    let setup = CudaSetup::find();
    // Behind a broken driver they run, and fail with its error.
    let has_card = !matches!(ebbtide_cuda::device_count(), Ok(0));
    let has_ampere = has_card && setup.cards.iter().take(1).all(|card| card.arch >= 80);
    let has_nccl = has_card && setup.nccl.version.is_ok();
    macro_rules! trials {
        ($($can_run:expr => $test:path,)*) => {
            vec![$(Trial::test(stringify!($test), || Ok($test())).with_ignored_flag(!$can_run)),*]
        };
    }
    let trials = trials![
        true => a_card_that_is_not_there_is_unavailable,
        has_ampere => attention::tensor_cores_take_the_ordinary_shapes,
        has_nccl => collective::a_collective_waits_for_moves_though_its_block_has_the_same_address,
        has_card => conv::convolutions_match_the_cpu,
        has_ampere => conv::whole_tiles_of_channels_match_the_cpu,
        has_card => conv::a_batch_that_is_split_to_fit_the_workspace_matches_the_cpu,
        has_card => conv::an_image_that_is_cut_into_bands_matches_the_cpu,
        has_card => conv::volumes_and_sequences_that_are_cut_into_bands_match_the_cpu,
        has_card => launch::a_kernel_gets_the_shared_memory_that_the_card_has,
        has_card => launch::sums_by_swapping_words_lose_no_term,
        has_card => matmul::products_match_the_cpu,
        has_ampere => matmul::products_of_low_rank_match_the_cpu,
        has_ampere => matmul::products_with_an_adapter_match_the_cpu,
        has_card => memory::a_block_keeps_its_bytes_however_far_it_slides,
        has_card => memory::uploads_of_any_size_arrive_from_any_thread,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn a_card_that_is_not_there_is_unavailable() {
    let error = ebbtide_cuda::device(ebbtide_cuda::device_count().unwrap()).unwrap_err();
    assert!(matches!(&error, Error::Unavailable(message) if message.contains("driver")), "{error}");
}
