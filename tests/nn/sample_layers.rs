//! Embeddings, and the norms that look at one sample.

use ebbtide::{
    nn::{Weights, save_weights},
    prelude::*,
};
use ebbtide_testing::{Case, assert_close, cases, check_gradients, tolerance};

use crate::support::{names, random, read, snapshot};

pub fn cases() -> Vec<Case> {
    cases![
        norms_start_plain,
        an_embedding_looks_up_rows,
        a_tied_table_gets_both_gradients,
        a_tied_table_is_saved_and_loaded,
        an_embedding_needs_only_its_output_and_sums_in_f32
    ]
}

#[derive(Module)]
struct Tied {
    table: Embedding,
    head: Linear,
}

fn tied(seed: u64, device: &Device) -> Tied {
    let table = Embedding::new(5, 3, &mut Init::new(device, seed));
    Tied { head: table.tied_output(), table }
}

fn norms_start_plain(device: &Device) {
    let (init, close) = (&mut Init::new(device, 0), tolerance(DType::F32));
    let x = Tensor::from_slice(&[1.0_f32, 7.0, 4.0, 0.0], [2, 2], device);
    let (layer, rms, group) = (LayerNorm::new(2, init), RmsNorm::new(2, init), GroupNorm::new(2, 4, init));
    assert_eq!([names(&layer), names(&group)], [["weight", "bias"]; 2]);
    let layer = layer.without_bias().eps(0.0);
    assert_eq!([names(&layer), names(&rms)], [["weight"]; 2]);
    assert_close(&layer.forward(x.clone()), &[-1.0, 1.0, 1.0, -1.0], close);
    assert_close(&rms.eps(0.0).forward(x.clone()), &[0.2, 1.4, 2_f32.sqrt(), 0.0], close);
    assert_close(&group.eps(0.0).forward(x.reshape([1, 4, 1, 1])), &[-1.0, 1.0, 1.0, -1.0], close);
}

fn an_embedding_looks_up_rows(device: &Device) {
    let table = Embedding::new(4, 2, &mut Init::new(device, 0));
    table.weight.set(random([4, 2], 1, device)).unwrap();
    let vectors = table.forward(Tensor::from_slice(&[3, -1, 0, 3], [2, 2], device), DType::BF16);
    assert_eq!((vectors.dims(), vectors.dtype()), ([2, 2, 2], DType::BF16));
    let rows = read(&table.weight.tensor());
    assert_eq!(read(&vectors), [&rows[6..], &[0.0; 2], &rows[..2], &rows[6..]].concat());
    let gradients = vectors.sum_all().backward().unwrap();
    assert_eq!(read(gradients.get(&table.weight).unwrap()), [1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 2.0, 2.0]);
}

fn an_embedding_needs_only_its_output_and_sums_in_f32(device: &Device) {
    // Neither 16-bit float holds this count.
    const PICKS: usize = 4097;
    let table = Embedding::new(2, 256, &mut Init::new(device, 0));
    for dtype in [DType::BF16, DType::F16] {
        let indices = Tensor::ones([PICKS], DType::I32, device);
        let before = device.memory_stats().allocated.0;
        device.reset_peak();
        let vectors = table.forward(indices, dtype);
        assert!(device.memory_stats().peak_allocated.0 - before < vectors.count() * dtype.size() * 11 / 10);
        let gradients = vectors.sum_all().backward().unwrap();
        assert_eq!(read(gradients.get(&table.weight).unwrap()), [[0.0; 256], [PICKS as f32; 256]].concat());
    }
}

fn a_tied_table_gets_both_gradients(device: &Device) {
    let (model, indices) = (tied(0, device), Tensor::from_slice(&[4, 1, 4], [3], device));
    let table = model.table.weight.tensor().detach().tracked();
    let by_hand = |table: &Tensor| table.clone().select_rows(indices.clone()).matmul(table.clone().transpose(0, 1));
    check_gradients(std::slice::from_ref(&table), |inputs| by_hand(&inputs[0]));
    let expected = read(by_hand(&table).sum_all().backward().unwrap().of(&table).unwrap());
    let gradients = model.head.forward(model.table.forward(indices, DType::F32)).sum_all().backward().unwrap();
    assert_eq!(gradients.len(), 1);
    assert_close(gradients.get(&model.head.weight).unwrap(), &expected, tolerance(DType::F32));
}

fn a_tied_table_is_saved_and_loaded(device: &Device) {
    let (model, folder) = (tied(0, device), tempfile::tempdir().unwrap());
    let path = folder.path().join("tied.safetensors");
    save_weights(&model, &path, &[]).unwrap();
    for left_out in ["", "head.weight", "table.weight"] {
        let other = tied(1, device);
        Weights::open(&path).unwrap().filter(|name| name != left_out).load_into(&other).unwrap();
        assert_eq!(snapshot(&other), snapshot(&model));
    }
}
