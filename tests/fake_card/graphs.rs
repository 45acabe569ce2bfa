use ebbtide::prelude::*;
use ebbtide_testing::FakeCuda;

fn counts() -> [usize; 2] {
    ["captured", "a graph"].map(FakeCuda::count)
}

fn multiply_by_each(x: &Tensor, weights: &[Tensor], times: usize) {
    for weight in weights.iter().cycle().take(times * weights.len()) {
        x.clone().matmul(weight.clone()).check().unwrap();
    }
}

fn squares(count: usize, side: usize, device: &Device) -> Vec<Tensor> {
    let squares = Vec::from_iter((0..count).map(|_| Tensor::ones([side, side], DType::BF16, device)));
    squares.iter().for_each(|square| square.check().unwrap());
    squares
}

#[test]
fn a_short_call_is_captured_on_its_third_run_and_a_long_one_never() {
    FakeCuda::default().run(|| {
        let device = Device::best().unwrap();
        let [long, short] = [2048, 64].map(|side| squares(1, side, &device));
        multiply_by_each(&long[0], &long, 10);
        assert_eq!(counts(), [0, 0]);
        // The first run makes the plan.
        multiply_by_each(&short[0], &short, 1 + 10);
        assert_eq!(counts(), [1, 8]);

        let map = short[0].clone().reshape([8, 8, 8, 8]).channels_last();
        (0..=10).for_each(|_| map.clone().conv2d(map.clone(), None, ConvOptions::new()).check().unwrap());
        assert_eq!(counts(), [2, 16]);
    });
}

#[test]
fn graphs_are_bounded_and_unused_ones_make_way() {
    FakeCuda::default().run(|| {
        let weights = squares(301, 8, &Device::best().unwrap());
        multiply_by_each(&weights[0], &weights[1..], 20);
        assert_eq!(counts()[0], 256);
        multiply_by_each(&weights[0], &weights[..1], 4100);
        assert_eq!(counts()[0], 257);
    });
}

#[test]
fn graphs_keep_their_stack_and_go_with_their_memory() {
    FakeCuda::default().run(|| {
        let device = Device::best().unwrap();
        let weights = squares(1, 8, &device);
        multiply_by_each(&weights[0], &weights, 5);
        let _second = ebbtide_cuda::device(0).unwrap();
        assert_eq!((FakeCuda::count("a limit"), counts()[0]), (1, 1));
        device.empty_cache().unwrap();
        multiply_by_each(&weights[0], &weights, 2);
        assert_eq!(counts(), [1, 2]);
    });
}
