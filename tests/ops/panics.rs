//! A mistake of shape or dtype panics at the caller's line, and names the op and the shapes.

use ebbtide::{op::grad_check, prelude::*};
use ebbtide_testing::{Case, cases};

use crate::failure::{Failure, catch};

pub fn cases() -> Vec<Case> {
    cases![
        losses_that_cannot_be_taken,
        shapes_that_do_not_fit,
        wrong_dtypes,
        settings_out_of_range,
        operands_on_two_devices
    ]
}

#[track_caller]
fn expect_panic<R>(words: &[&str], mistake: impl FnOnce() -> R) {
    let Some(Failure { message, file }) = catch(mistake) else { panic!("no panic about {words:?}") };
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
    assert_eq!(file, file!(), "{message}");
}

fn losses_that_cannot_be_taken(device: &Device) {
    let [x, ints] = [DType::F32, DType::I32].map(|dtype| move |shape: &[usize]| Tensor::zeros(shape, dtype, device));
    let (logits, labels, plain) = (|| x(&[2, 5, 7]), || ints(&[2, 5]), CrossEntropyOptions::new);
    expect_panic(&["[2, 5, 7]", "cross_entropy_with"], || logits().cross_entropy(labels()));
    expect_panic(&["axis 1", "labels [2, 7]", "i32[2, 5]"], || logits().cross_entropy_with(1, labels(), plain()));
    expect_panic(&["probabilities [2, 5, 7]", "f32[2, 5]"], || logits().cross_entropy_with(2, x(&[2, 5]), plain()));
    expect_panic(&["[2, 5, 7]", "no axis -4"], || logits().cross_entropy_with(-4, labels(), plain()));
    expect_panic(&["no classes"], || x(&[2, 5, 0]).cross_entropy_with(2, labels(), plain()));
    expect_panic(&["7 classes", "[5]"], || logits().cross_entropy_with(2, labels(), plain().weight(x(&[5]))));
    expect_panic(&["detach"], || logits().cross_entropy_with(2, labels(), plain().weight(x(&[7]).tracked())));
    expect_panic(&["ignore_index"], || logits().cross_entropy_with(2, logits(), plain().ignore_index(255)));
    expect_panic(&["label_smoothing", "1.5"], || plain().label_smoothing(1.5));
    expect_panic(&["integer labels", "f32[2, 5]"], || {
        logits().linear_cross_entropy_with(x(&[3, 7]), x(&[2, 5]), plain())
    });
    let options = BceOptions::new().pos_weight(x(&[5]));
    expect_panic(&["pos_weight", "[5]", "[2, 5, 7]"], || logits().bce_with_logits_with(logits(), options));
    expect_panic(&["kl_div", "[2, 5, 7]", "[7]"], || logits().kl_div(x(&[7]), KlDivOptions::new()));
    let ctc = |targets, blank| logits().ctc_loss(targets, ints(&[5]), ints(&[5]), CtcOptions::new().blank(blank));
    expect_panic(&["ctc_loss", "padded", "i32[9]"], || ctc(ints(&[9]), 0));
    expect_panic(&["ctc_loss", "blank 7"], || ctc(ints(&[5, 1]), 7));
}

fn shapes_that_do_not_fit(device: &Device) {
    let x = |shape: &[usize]| Tensor::zeros(shape, DType::F32, device);
    let (map, plain) = (|| x(&[1, 3, 4, 5]), ConvOptions::new());
    expect_panic(&["+", "[2, 3]", "[4]"], || x(&[2, 3]) + x(&[4]));
    expect_panic(&["-", "[2, 3]", "[4]"], || x(&[2, 3]) - x(&[4]));
    expect_panic(&["*", "[2, 3]", "[4]"], || x(&[2, 3]) * x(&[4]));
    expect_panic(&["/", "[2, 3]", "[4]"], || x(&[2, 3]) / x(&[4]));
    expect_panic(&["matmul", "[2, 3]", "[4, 5]"], || x(&[2, 3]).matmul(x(&[4, 5])));
    expect_panic(&["matmul", "[2, 1, 1]", "[3, 1, 1]"], || x(&[2, 1, 1]).matmul(x(&[3, 1, 1])));
    expect_panic(&["linear", "[2, 3]", "[3, 5]"], || x(&[2, 3]).linear(x(&[3, 5]), None));
    expect_panic(&["layer_norm", "[2, 3]", "[4]"], || x(&[2, 3]).layer_norm(x(&[3]), Some(x(&[4])), 0.0));
    expect_panic(&["rms_norm", "[2, 3]", "[2]"], || x(&[2, 3]).rms_norm(x(&[2]), 0.0));
    expect_panic(&["group_norm", "[1, 3, 4, 5]", "2 groups"], || map().group_norm(2, x(&[3]), None, 0.0));
    let labels = Tensor::zeros([7], DType::I32, device);
    expect_panic(&["linear_cross_entropy", "[2, 3]", "[7]"], || x(&[2, 3]).linear_cross_entropy(x(&[5, 3]), labels));
    expect_panic(&["linear", "[5, 3]", "[4]"], || x(&[2, 3]).linear(x(&[5, 3]), Some(x(&[4]))));
    let (all_keys, lengths) = (AttentionOptions::new, Tensor::zeros([7], DType::I32, device));
    expect_panic(&["attention", "[1, 3, 4, 5]", "[4, 5]"], || map().attention(x(&[4, 5]), map(), all_keys()));
    expect_panic(&["attention", "[1, 2, 4, 5]"], || map().attention(x(&[1, 2, 4, 5]), x(&[1, 2, 4, 5]), all_keys()));
    expect_panic(&["attention", "[7]"], || map().attention(map(), map(), all_keys().key_lengths(lengths)));
    expect_panic(&["conv2d", "[1, 3, 4, 5]", "[8, 2, 3, 3]"], || map().conv2d(x(&[8, 2, 3, 3]), None, plain));
    expect_panic(&["conv2d", "[1, 3, 4, 5]", "[8, 3, 5, 5]"], || map().conv2d(x(&[8, 3, 5, 5]), None, plain));
    expect_panic(&["conv2d", "groups: 3"], || map().conv2d(x(&[8, 1, 3, 3]), None, plain.groups(3)));
    expect_panic(&["conv2d", "groups: 0"], || map().conv2d(x(&[8, 3, 3, 3]), None, plain.groups(0)));
    expect_panic(&["conv2d", "dilation: [2, 2]"], || map().conv2d(x(&[8, 3, 3, 3]), None, plain.dilation(2)));
    expect_panic(&["adaptive_avg_pool2d", "[1, 3, 4, 5]", "0×2"], || map().adaptive_avg_pool2d([0, 2]));
    expect_panic(&["conv2d", "[7]", "8"], || map().conv2d(x(&[8, 3, 1, 1]), Some(x(&[7])), plain));
    expect_panic(&["conv2d", "[3, 4, 5]"], || x(&[3, 4, 5]).conv2d(x(&[8, 3, 1, 1]), None, plain));
    expect_panic(&["conv_transpose2d", "[8, 3, 1, 1]"], || map().conv_transpose2d(x(&[8, 3, 1, 1]), None, plain));
    expect_panic(&["max_pool2d", "[1, 3, 4, 5]"], || map().max_pool2d(PoolOptions::new(5)));
    expect_panic(&["avg_pool2d", "[4, 5]"], || x(&[4, 5]).avg_pool2d(PoolOptions::new(2)));
    expect_panic(&["upsample_nearest", "[1, 3, 4, 5]"], || map().upsample_nearest([0, 2]));
    let volume = || x(&[1, 3, 2, 4, 5]);
    expect_panic(&["conv3d", "[N, C, D, H, W]", "[1, 3, 4, 5]"], || map().conv3d(volume(), None, ConvOptions::new()));
    expect_panic(&["conv1d", "[1, 3, 2]", "[8, 3, 3]"], || {
        x(&[1, 3, 2]).conv1d(x(&[8, 3, 3]), None, ConvOptions::new())
    });
    expect_panic(&["conv2d", "output padding"], || map().conv2d(map(), None, plain.output_padding(1)));
    expect_panic(&["conv_transpose2d", "output padding", "stride"], || {
        map().conv_transpose2d(x(&[3, 1, 1, 1]), None, plain.output_padding(1))
    });
    expect_panic(&["max_pool3d", "[1, 3, 2, 4, 5]"], || volume().max_pool3d(PoolOptions::new(3)));
    expect_panic(&["avg_pool3d", "dilation"], || volume().avg_pool3d(PoolOptions::new(1).dilation(2)));
    expect_panic(&["upsample_trilinear", "2×0×2"], || volume().upsample_trilinear([2, 0, 2], false));
    expect_panic(&["instance_norm", "more than one", "[2, 3, 1]"], || x(&[2, 3, 1]).instance_norm(None, None, 0.1));
    expect_panic(&["instance_norm", "[4]"], || volume().instance_norm(Some(x(&[4])), None, 0.1));
    expect_panic(&["group_norm", "[N, C, …]", "[4]"], || x(&[4]).group_norm(2, x(&[4]), None, 0.1));
    expect_panic(&["pad_reflect", "less than", "[(3, 0)]"], || x(&[3]).pad_reflect([(3, 0)]));
    expect_panic(&["pad_replicate", "empty axis"], || x(&[0]).pad_replicate([(1, 0)]));
    expect_panic(&["batch norm", "[4]", "[1, 3, 4, 5]"], || {
        map().normalize_batch([x(&[4]), x(&[3])], 0.1, None, false)
    });
    expect_panic(&["reshape", "[2, 3]", "[4]"], || x(&[2, 3]).reshape([4]));
    expect_panic(&["flatten", "[2, 3]"], || x(&[2, 3]).flatten(2));
    expect_panic(&["permute", "[1, 1]", "[2, 3]"], || x(&[2, 3]).permute([1, 1]));
    expect_panic(&["transpose", "[2, 3]"], || x(&[2, 3]).transpose(2, 0));
    expect_panic(&["broadcast", "[2, 3]", "[3]"], || x(&[2, 3]).broadcast_to([3]));
    expect_panic(&["narrow", "[2, 3]"], || x(&[2, 3]).narrow(1, 2, usize::MAX));
    expect_panic(&["BatchNorm2d", "[2, 3]"], || BatchNorm2d::new(3, &mut Init::new(device, 0)).forward(x(&[2, 3])));
    expect_panic(&["Upsample", "[2, 3]"], || Upsample::new(2).forward(x(&[2, 3])));
    expect_panic(&["channels_last", "3 axes", "[2, 3]"], || x(&[2, 3]).channels_last());
    expect_panic(&["cat", "[2, 3]", "[2, 4]"], || Tensor::cat([x(&[2, 3]), x(&[2, 4])], 0));
    expect_panic(&["cat", "[2, 3]", "[2]"], || Tensor::cat([x(&[2, 3]), x(&[2])], 1));
    expect_panic(&["stack", "[2, 3]", "[2, 4]"], || Tensor::stack([x(&[2, 3]), x(&[2, 4])], 0));
    expect_panic(&["stack", "[2, 3]"], || Tensor::stack([x(&[2, 3])], 3));
    expect_panic(&["unsqueeze", "6 axes"], || x(&[1; 6]).unsqueeze(0));
    expect_panic(&["squeeze", "[2, 3]"], || x(&[2, 3]).squeeze(1));
    expect_panic(&["slice", "1..=3", "[2, 3]"], || x(&[2, 3]).slice(1, 1..=3));
    expect_panic(&["slice", "4..", "[2, 3]"], || x(&[2, 3]).slice(1, 4..));
    expect_panic(&["split", "[1, 1]", "[2, 3]"], || x(&[2, 3]).split(1, [1, 1]));
    expect_panic(&["split", "[2, 3]"], || x(&[2, 3]).split(1, [usize::MAX, 4]));
    expect_panic(&["chunk", "[2, 3]"], || x(&[2, 3]).chunk(1, 0));
    expect_panic(&["pad", "[(1, 1)]", "[2, 3]"], || x(&[2, 3]).pad([(1, 1)], 0.0));
    expect_panic(&["more elements"], || x(&[2]).pad([(usize::MAX, 1)], 0.0));
    expect_panic(&["index_select", "[2, 3]"], || x(&[2, 3]).index_select(2, x(&[1]).cast(DType::I32)));
    expect_panic(&["sum_keep_axes", "[2, 3]"], || x(&[2, 3]).sum_keep_axes([2]));
    expect_panic(&["sum", "[2, 3]"], || x(&[2, 3]).sum([2]));
    expect_panic(&["mean", "twice"], || x(&[2, 3]).mean([1, 1]));
    expect_panic(&["eq", "[2, 3]", "[4]"], || x(&[2, 3]).eq(x(&[4])));
    expect_panic(&["if_else", "[2, 3]", "[4]"], || x(&[2, 3]).eq(0).if_else(0.0, x(&[4])));
    expect_panic(&["masked_fill", "[2, 3]", "[3]"], || x(&[3]).masked_fill(x(&[2, 3]).eq(0), 0.0));
    expect_panic(&["max", "[2, 0]"], || x(&[2, 0]).max([1]));
    expect_panic(&["argmin", "[2, 0]"], || x(&[2, 0]).argmin(1));
    expect_panic(&["gather", "[2, 3]", "[3, 3]"], || x(&[2, 3]).gather(1, x(&[3, 3]).cast(DType::I32)));
    expect_panic(&["scatter_add", "[2]", "[4]"], || x(&[3]).scatter_add(0, x(&[2]).cast(DType::I32), x(&[4])));
    expect_panic(&["top_k", "[2, 3]", "4"], || x(&[2, 3]).top_k(1, 4));
    expect_panic(&["softmax", "[2, 3]"], || x(&[2, 3]).softmax(2));
    expect_panic(&["cross_entropy", "[2, 3]", "[3]"], || x(&[2, 3]).cross_entropy(x(&[3]).cast(DType::I32)));
    expect_panic(&["bce_with_logits", "[2, 1]", "[2]"], || x(&[2, 1]).bce_with_logits(x(&[2])));
    expect_panic(&["smooth_l1", "[2, 1]", "[2]"], || x(&[2, 1]).smooth_l1(x(&[2]), 1.0));
    expect_panic(&["mse", "[2, 1]", "[2]"], || x(&[2, 1]).mse(x(&[2])));
    expect_panic(&["from_slice", "[2, 3]"], || Tensor::from_slice(&[0_u8; 5], [2, 3], device));
    expect_panic(&["item", "[2]"], || x(&[2]).item::<f32>());
    expect_panic(&["backward", "[2]"], || x(&[2]).tracked().backward());
    expect_panic(&["backward_from", "[2]", "[3]"], || x(&[2]).tracked().backward_from(x(&[3])));
    expect_panic(&["insert", "[2]", "[3]"], || Gradients::default().insert(&Param::new(x(&[2])), x(&[3])));
    expect_panic(&["Param::set", "[2]", "[3]"], || Param::new(x(&[2])).set(x(&[3])));
}

fn wrong_dtypes(device: &Device) {
    let [float, half, int] = [DType::F32, DType::BF16, DType::I32].map(|dtype| Tensor::zeros([2, 2], dtype, device));
    expect_panic(&["+", "f32[2, 2]", "bf16[2, 2]"], || float.clone() + half.clone());
    expect_panic(&["*", "i32[2, 2]", "f32[2, 2]"], || int.clone() * float.clone());
    expect_panic(&["lt", "i32[2, 2]", "f32[2, 2]"], || int.clone().lt(float.clone()));
    expect_panic(&["maximum", "i32", "0.5"], || int.clone().maximum(0.5));
    expect_panic(&["+", "u8", "256"], || int.clone().eq(0) + 256);
    expect_panic(&["&", "u8", "i32[2, 2]"], || int.clone() & int.clone());
    expect_panic(&["if_else", "u8", "f32[2, 2]"], || float.clone().if_else(1, 0));
    expect_panic(&["gather", "i32", "f32[2, 2]"], || float.clone().gather(0, float.clone()));
    expect_panic(&["scatter_add", "bf16[2, 2]"], || float.clone().scatter_add(0, int.clone(), half.clone()));
    expect_panic(&["i32[2, 2]"], || int.clone() * 2.0);
    expect_panic(&["Relu", "i32[2, 2]"], || int.clone().relu());
    expect_panic(&["variance", "i32[2, 2]"], || int.clone().variance([0], 1));
    expect_panic(&["matmul", "f32[2, 2]", "bf16[2, 2]"], || float.clone().matmul(half.clone()));
    expect_panic(&["cat", "f32[2, 2]", "bf16[2, 2]"], || Tensor::cat([float.clone(), half.clone()], 0));
    expect_panic(&["select_rows", "f32[4]"], || float.clone().select_rows(float.clone().flatten(0)));
    expect_panic(&["index_select", "f32[4]"], || float.clone().index_select(1, float.clone().flatten(0)));
    expect_panic(&["/", "i32[2, 2]"], || 1.0 / int.clone());
    expect_panic(&["grad_check", "bf16[2, 2]"], || grad_check(&[float.clone(), half.clone()], |x| x[0].clone()));
    expect_panic(&["cross_entropy", "f32[2]"], || float.clone().cross_entropy(float.clone().sum([0])));
    expect_panic(&["tracked", "i32[2, 2]"], || int.clone().tracked());
    expect_panic(&["insert", "bf16[2, 2]"], || Gradients::default().insert(&Param::new(float.clone()), half.clone()));
    expect_panic(&["Param::new", "i32[2, 2]"], || Param::new(int.clone()));
}

fn settings_out_of_range(device: &Device) {
    let x = || Tensor::zeros([1, 1, 20, 20], DType::F32, device);
    expect_panic(&["clamp"], || x().clamp(1.0, 0.0));
    expect_panic(&["dropout", "NaN"], || x().dropout(f32::NAN, &mut Generator::new(0)));
    expect_panic(&["smooth_l1", "-1"], || x().smooth_l1(x(), -1.0));
    expect_panic(&["random_integers", "3..3"], || Tensor::random_integers([1], 3..3, &mut Generator::new(0), device));
    expect_panic(&["step_by"], || x().step_by(0, 0));
    expect_panic(&["cat"], || Tensor::cat([], 0));
    expect_panic(&["conv2d", "stride"], || x().conv2d(x(), None, ConvOptions::new().stride(0)));
    expect_panic(&["max_pool2d", "2³⁰"], || x().max_pool2d(PoolOptions::new(1 << 16)));
    expect_panic(&["avg_pool2d", "padding"], || x().avg_pool2d(PoolOptions::new(2).padding(2)));
    expect_panic(&["6 axes"], || x().reshape([1, 1, 1, 1, 1, 20, 20]));
    expect_panic(&["more elements"], || Tensor::zeros([1 << 40, 1 << 40], DType::U8, device));
}

fn operands_on_two_devices(device: &Device) {
    let [here, there] = [device, &Device::dry()].map(|device| Tensor::zeros([1, 1, 2, 2], DType::F32, device));
    let (words, plain) = (["another device", "on dry"], ConvOptions::new());
    expect_panic(&["insert", "on dry"], || Gradients::default().insert(&Param::new(here.clone()), there.clone()));
    expect_panic(&words, || here.clone() + there.clone());
    expect_panic(&words, || here.clone().matmul(there.clone()));
    expect_panic(&words, || here.clone().linear(there.clone().reshape([2, 2]), None));
    expect_panic(&words, || here.clone().conv2d(there.clone(), None, plain));
    expect_panic(&words, || here.clone().conv_transpose2d(there.clone(), None, plain));
    expect_panic(&words, || Tensor::cat([here.clone(), there.clone()], 0));
}
