use ebbtide::{DType, Device, Error, Tensor};
use ebbtide_testing::{Case, cases};

pub fn cases() -> Vec<Case> {
    cases![numbers, rows_and_blocks, a_large_tensor_shows_its_edges, tensors_without_values]
}

#[track_caller]
fn assert_prints(x: &Tensor, values: &str) {
    assert_eq!(x.to_string(), format!("tensor({values}, {x:?})"));
}

fn numbers(device: &Device) {
    let floats = |values: &[f32]| Tensor::from_slice(values, [values.len()], device);
    assert_prints(&floats(&[0.5, -12.25]), "[  0.5000, -12.2500]");
    assert_prints(&floats(&[1.0, -20.0]).cast(DType::BF16), "[  1., -20.]");
    assert_prints(&floats(&[1.5e-7, 2.0]), "[1.5000e-7,  2.0000e0]");
    assert_prints(&floats(&[f32::NAN, f32::NEG_INFINITY, 0.0]), "[ NaN, -inf,   0.]");
    assert_prints(&Tensor::from_slice(&[i32::MAX, -1], [2], device), "[2147483647,         -1]");
    assert_prints(&Tensor::from_slice(&[255_u8, 0], [2], device), "[255,   0]");
    let scalar = floats(&[2.0]).squeeze(0).tracked();
    assert_eq!(format!("{scalar:.2}"), format!("tensor(2.00, f32[] on {}, tracked)", device.name()));
}

fn rows_and_blocks(device: &Device) {
    let blocks = Tensor::arange(0..8, DType::I32, device).reshape([2, 2, 2]).transpose(1, 2);
    assert_prints(&blocks, "[[[0, 2],\n         [1, 3]],\n\n        [[4, 6],\n         [5, 7]]]");
    let long = Tensor::arange(0..1000, DType::I32, device).to_string();
    assert!(!long.contains("...") && long.lines().rev().skip(1).all(|line| (70..=80).contains(&line.len())), "{long}");
}

fn a_large_tensor_shows_its_edges(device: &Device) {
    assert_prints(&Tensor::arange(0..1001, DType::I32, device), "[   0,    1,    2, ...,  998,  999, 1000]");
    let x = Tensor::arange(0..700_000, DType::I32, device).reshape([7, 100_000]);
    let rows = [
        "[[     0,      1,      2, ...,  99997,  99998,  99999]",
        "[100000, 100001, 100002, ..., 199997, 199998, 199999]",
        "[200000, 200001, 200002, ..., 299997, 299998, 299999]",
        "...",
        "[400000, 400001, 400002, ..., 499997, 499998, 499999]",
        "[500000, 500001, 500002, ..., 599997, 599998, 599999]",
        "[600000, 600001, 600002, ..., 699997, 699998, 699999]]",
    ];
    device.reset_peak();
    assert_prints(&x, &rows.join(",\n        "));
    let stats = device.memory_stats();
    assert!(stats.peak_allocated.0 - stats.allocated.0 <= 4096, "{stats}");

    // No machine could hold all of these.
    let vast = Tensor::ones([], DType::F32, device).broadcast_to([1 << 25, 1 << 25]);
    assert_eq!(vast.to_string().matches("1.").count(), 36);
}

fn tensors_without_values(device: &Device) {
    assert_prints(&Tensor::zeros([2, 0], DType::F32, device), "[]");
    let dry = Tensor::zeros([50, 50], DType::BF16, &Device::dry());
    assert_eq!(dry.to_string(), "tensor(<no values>, bf16[50, 50] on dry)");
    assert_eq!(dry.device().memory_stats().allocations, 1);

    device.fail_allocations(0..1);
    let text = Tensor::zeros([2, 3], DType::F32, device).to_string();
    assert!(text.starts_with("tensor(<failed: out of memory") && text.contains("f32[2, 3]"), "{text}");
    assert_eq!(text.lines().count(), 1, "{text}");
    assert!(matches!(device.sync(), Err(Error::OutOfMemory(_))), "printing does not count as handling the error");
}
