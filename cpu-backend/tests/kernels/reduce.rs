use ebbtide_device::{
    Kernel, Layout,
    kernels::{AddRows, ChannelMoments, ConvSettings, ConvWeightGrad, Distribution, MatMul, Sum, random_bits},
};
use rayon::ThreadPoolBuilder;

use crate::{Data, assert_same, launch, row_major, whole_numbers};

const PRODUCT: MatMul = MatMul::plain(false);

fn normal(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u64)
        .map(|index| Distribution::Normal { mean: 0.5, std: 1.0 }.sample(random_bits(seed, index)))
        .collect()
}

#[test]
fn sums_across_the_edges_of_tasks() {
    let device = ebbtide_cpu::device().unwrap();
    for [outer, reduced, inner] in
        [[1, 300_001, 1], [9001, 37, 1], [3, 41, 2500], [700, 50, 7], [2, 50_001, 3], [2, 0, 3]]
    {
        let (x, mut expected) = (whole_numbers(0, outer * reduced * inner), whole_numbers(1, outer * inner));
        let mut y = Data::new(&device, &expected, row_major([outer * inner]));
        for (index, x) in x.iter().enumerate() {
            expected[index / (reduced * inner) * inner + index % inner] += 0.5 * x;
        }
        let x = Data::new(&device, &x, row_major([outer, reduced, inner]));
        launch(&device, Sum { divisor: 2, squares: false, accumulate: true }, &[&x], [&mut y]);
        assert_same(&y.read(), &expected, &format!("{:?}", x.layout.shape));
    }
}

#[test]
fn rows_are_added_across_the_edges_of_tasks() {
    let device = ebbtide_cpu::device().unwrap();
    let (count, entries, width) = (9000, 37, 33);
    let indices: Vec<_> = (0..count as u64).map(|index| (random_bits(0, index) % 41) as i32 - 2).collect();
    let (rows, mut expected) = (whole_numbers(1, count * width), whole_numbers(2, entries * width));
    let mut table = Data::new(&device, &expected, row_major([entries, width]));
    for (place, value) in rows.iter().enumerate() {
        if let index @ 0..37 = indices[place / width] {
            expected[index as usize * width + place % width] += value;
        }
    }
    let rows = Data::new(&device, &rows, row_major([count, width]));
    launch(&device, AddRows, &[&rows, &Data::new(&device, &indices, row_major([count]))], [&mut table]);
    assert_same(&table.read(), &expected, "the table");
}

#[test]
fn long_sums_stay_accurate() {
    let device = ebbtide_cpu::device().unwrap();
    let count = 1 << 20;
    let tenths = |shape: [usize; 3]| Data::new(&device, &vec![0.1_f32; shape.iter().product()], row_major(shape));
    let mut y = tenths([1, 1, 2]);
    launch(&device, Sum { divisor: 1, squares: false, accumulate: false }, &[&tenths([1, count, 2])], [&mut y]);
    assert_eq!(y.read::<f32>(), [0.1 * count as f32; 2]);
    // Added one by one, this is off by more than one part in a hundred.
    launch(&device, PRODUCT, &[&tenths([1, 1, count]), &tenths([1, count, 2])], [&mut y]);
    assert!((y.read::<f32>()[0] / (0.01 * count as f32) - 1.0).abs() < 1e-4);

    let x: Vec<_> = (0..count).map(|index| 1e7 + (index % 2) as f32 * 2.0).collect();
    let x = Data::new(&device, &x, Layout::channels_last([1, 1, 1024, 1024].into()));
    let [mut mean, mut variance] = [(); 2].map(|()| Data::new(&device, &[0.0_f32], row_major([1])));
    launch(&device, ChannelMoments, &[&x], [&mut mean, &mut variance]);
    assert_eq!((mean.read::<f32>()[0], variance.read::<f32>()[0]), (1e7 + 1.0, 1.0));
}

/// Runs a kernel at several alignments, on many threads and on one.
fn assert_repeats(kernel: impl Kernel + Copy, inputs: &[Layout], output: Layout) {
    let device = ebbtide_cpu::device().unwrap();
    let run = |offset: usize| {
        let data = |layout: &Layout, seed| {
            let values = [vec![0.0; offset], normal(seed, layout.span())].concat();
            Data::new(&device, &values, Layout { offset, ..*layout })
        };
        let inputs: Vec<_> = inputs.iter().zip(1..).map(|(layout, seed)| data(layout, seed)).collect();
        let mut y = data(&output, 0);
        launch(&device, kernel, &inputs.iter().collect::<Vec<_>>(), [&mut y]);
        y.read::<i32>().split_off(offset)
    };
    let first = run(0);
    assert_same(&run(4), &first, kernel.name());
    // A kernel stays on a thread that belongs to another pool.
    let alone = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    assert_same(&alone.install(|| run(12)), &first, kernel.name());
}

#[test]
fn bits_depend_on_neither_addresses_nor_threads() {
    for [m, k, n] in [[1, 999, 301], [301, 999, 1], [5, 3001, 7], [70, 601, 530]] {
        for order in [[0, 1, 2], [0, 2, 1]] {
            let b = Layout::in_order([1, k, n].into(), &order);
            assert_repeats(PRODUCT, &[row_major([1, m, k]), b], row_major([1, m, n]));
        }
    }
    assert_repeats(Sum { divisor: 1, squares: true, accumulate: false }, &[row_major([1, 99_999, 3])], row_major([3]));
    let [dy, x, dw] = [[4, 9, 50, 50], [4, 8, 50, 50], [9, 8, 3, 3]].map(|shape| Layout::channels_last(shape.into()));
    let settings = ConvSettings { stride: [1; 3], padding: [0, 1, 1], dilation: [1; 3], groups: 1, tf32: false };
    assert_repeats(ConvWeightGrad { settings }, &[dy, x], dw);
}
