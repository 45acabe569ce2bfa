use ebbtide::prelude::*;
use ebbtide_testing::FakeCuda;

fn attend_and_go_back(queries: usize, keys: usize) {
    let device = Device::best().unwrap();
    let [q, k, v] = [queries, keys, keys].map(|length| {
        Tensor::uniform([2, 4, length, 64], -1.0, 1.0, &mut Generator::new(0), &device).cast(DType::BF16).tracked()
    });
    q.attention(k, v, AttentionOptions::new()).sum_all().backward().unwrap();
}

#[test]
fn cudnn_is_told_the_lengths_for_a_partial_tile_of_queries_or_keys() {
    FakeCuda::default().run(|| {
        for (queries, keys, is_told) in [(1024, 128, false), (1024, 77, true), (77, 1024, true), (128, 192, true)] {
            let before = ["cuDNN", "write_lengths"].map(FakeCuda::count);
            attend_and_go_back(queries, keys);
            let expected = [before[0] + 2, before[1] + usize::from(is_told)];
            assert_eq!(["cuDNN", "write_lengths"].map(FakeCuda::count), expected, "{queries} × {keys}");
        }
    });
}

#[test]
fn the_versions_that_nvidia_refuses_run_no_attention() {
    for (version, is_refused) in [(90900, false), (91000, true), (91001, true), (91002, false)] {
        FakeCuda::default().with("CUDNN", version).run(|| {
            attend_and_go_back(128, 128);
            assert_eq!(FakeCuda::count("cuDNN"), if is_refused { 0 } else { 2 });
            assert_eq!(ebbtide_cuda::attention_refusal().is_some_and(|why| why.contains("9.10.2")), is_refused);
        });
    }
}
