//! LSTMs and GRUs against what `scripts/recurrent_fixtures.py` recorded from PyTorch, and against cells written out.

use ebbtide::{nn::Weights, prelude::*};
use ebbtide_testing::{Case, assert_close, cases, tolerance};

use crate::{
    recurrent_net::{FLOATS, KINDS, Kind, loss_of},
    support::{random, read},
};

pub fn cases() -> Vec<Case> {
    cases![
        one_layer_matches_pytorch,
        a_stack_with_a_state_matches_pytorch,
        both_directions_with_lengths_match_pytorch,
        an_encoder_without_biases_matches_pytorch,
        tied_inputs_match_pytorch,
        other_sizes_match_the_cell_written_out,
    ]
}

fn one_layer_matches_pytorch(device: &Device) {
    check("plain", RecurrentOptions::new(), device);
}

fn a_stack_with_a_state_matches_pytorch(device: &Device) {
    check("stacked", RecurrentOptions::new().layers(3), device);
}

fn both_directions_with_lengths_match_pytorch(device: &Device) {
    check("padded", RecurrentOptions::new().layers(2).bidirectional(), device);
}

fn an_encoder_without_biases_matches_pytorch(device: &Device) {
    check("encoder", RecurrentOptions::new().bidirectional().without_bias().batch_first(), device);
}

fn tied_inputs_match_pytorch(device: &Device) {
    check("tied", RecurrentOptions::new().layers(2), device);
}

/// The same values with gaps between them, from an odd offset.
fn strided(x: Tensor) -> Tensor {
    Tensor::stack([x.zeros_like(), x], -1).slice(-1, 1..).squeeze(-1)
}

fn check(case: &str, options: RecurrentOptions, device: &Device) {
    let file = Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nn/fixtures/recurrent.safetensors")).unwrap();
    for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
        for lie in [|x| x, strided] {
            let key = |part: &str| format!("{kind:?} {case}/{part}");
            let upload = |part: &str, dtype| {
                let shape = file.shape(&key(part))?;
                Some(lie(Tensor::from_slice(&file.floats(&key(part)).unwrap(), shape, device).cast(dtype)))
            };
            let compare = |part: &str, actual: &Tensor, stored| {
                assert_eq!((Some(&actual.shape()[..]), actual.dtype()), (file.shape(&key(part)), stored), "{part}");
                assert_close(actual, &file.floats(&key(part)).unwrap(), tolerance(dtype));
            };
            let leaves = ["x", "h0", "c0"].map(|part| Some((part, upload(part, dtype)?.tracked())));
            let leaves = Vec::from_iter(leaves.into_iter().flatten());
            let (x, mut first) = (leaves[0].1.clone(), Vec::from_iter(leaves[1..].iter().map(|(_, x)| x.clone())));
            let net = kind.build([x.size(-1), 3], options, device);
            let parameters = net.parameters();
            let recorded = file.names().filter(|name| name.starts_with(&key("")) && name.contains("_l"));
            assert_eq!(recorded.count(), 2 * parameters.len(), "PyTorch has other parameters");
            parameters.iter().for_each(|(name, param)| param.set(upload(name, DType::F32).unwrap()).unwrap());
            if case == "tied" {
                first = vec![x.clone(); kind.states()];
            }

            let results = ["y", "h", "c"].into_iter().zip(net.run(x, &first, upload("lengths", DType::I32)));
            let terms = results.filter_map(|(part, result)| {
                compare(part, &result, dtype);
                Some((result * upload(&format!("d{part}"), dtype)?).sum_all())
            });
            let gradients = terms.reduce(|a, b| a + b).unwrap().backward().unwrap();
            leaves.iter().for_each(|(part, leaf)| compare(&format!("d{part}"), gradients.of(leaf).unwrap(), dtype));
            for (name, param) in &parameters {
                compare(&format!("d{name}"), gradients.get(param).unwrap(), DType::F32);
            }
        }
    }
}

/// One layer in plain ops, from states of 0.
fn written_out(kind: Kind, x: Tensor, weights: &[Tensor]) -> Vec<Tensor> {
    let [weight_ih, weight_hh, bias_ih, bias_hh] = weights else { panic!("one layer has four parameters") };
    let mut h = Tensor::zeros([x.size(1), weight_hh.size(1)], x.dtype(), x.device());
    let (steps, mut c, mut outputs) = (x.size(0), h.clone(), Vec::new());
    for input in x.linear(weight_ih.clone(), Some(bias_ih.clone())).chunk(0, steps) {
        let (input, recurrent) = (input.squeeze(0), h.clone().linear(weight_hh.clone(), Some(bias_hh.clone())));
        if kind == Kind::Lstm {
            let [i, f, g, o] = (input + recurrent).chunk(1, 4).try_into().unwrap();
            c = f.sigmoid() * c + i.sigmoid() * g.tanh();
            h = o.sigmoid() * c.clone().tanh();
        } else {
            let [[xr, xz, xn], [hr, hz, hn]] = [input, recurrent].map(|gates| gates.chunk(1, 3).try_into().unwrap());
            let n = (xn + (xr + hr).sigmoid() * hn).tanh();
            h = (xz + hz).sigmoid() * (h - &n) + n;
        }
        outputs.push(h.clone());
    }
    [Tensor::stack(outputs, 0), h, c][..=kind.states()].into()
}

/// One unit, one sample, one step, several blocks of threads, and sizes that suit the tensor cores.
fn other_sizes_match_the_cell_written_out(device: &Device) {
    for [steps, batch, inputs, hidden] in [[3, 2, 2, 1], [4, 1, 3, 7], [1, 3, 1, 2], [5, 19, 6, 37], [20, 16, 32, 64]] {
        for kind in KINDS {
            let net = kind.build([inputs, hidden], RecurrentOptions::new(), device);
            // Weights that 16 bits hold, so that one reference serves every dtype.
            for (_, param) in net.parameters() {
                param.set(param.tensor().detach().cast(DType::BF16).cast(DType::F32)).unwrap();
            }
            let x = random([steps, batch, inputs], 1, device).tracked();
            let with_gradients = |mut results: Vec<Tensor>| {
                let gradients = loss_of(&results).backward().unwrap();
                results.push(gradients.of(&x).unwrap().clone());
                results.extend(net.parameters().iter().map(|(_, param)| gradients.get(param).unwrap().clone()));
                results
            };
            let expected = with_gradients(written_out(kind, x.clone(), &net.weights()));
            for dtype in FLOATS {
                for (actual, expected) in
                    with_gradients(net.run(x.clone().cast(dtype), &[], None)).iter().zip(&expected)
                {
                    assert_close(actual, &read(expected), tolerance(dtype));
                }
            }
        }
    }
}
