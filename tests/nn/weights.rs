use std::{collections::HashMap, fs};

use ebbtide::{
    Error, Result, bf16,
    nn::{Weights, save_weights},
    prelude::*,
};
use ebbtide_testing::{Case, cases};
use half::f16;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tempfile::{NamedTempFile, tempdir};

use crate::support::{assert_fails, crowd, random, read, snapshot, unsettle};

pub fn cases() -> Vec<Case> {
    cases![
        a_file_round_trips,
        every_float_type_loads,
        mismatches_are_listed_and_change_nothing,
        parts_and_renamed_tensors_load,
        tied_weights_need_one_value,
        a_load_without_room_changes_nothing,
        a_load_needs_room_for_one_tensor,
        frozen_weights_can_be_left_out,
        bad_files_say_why,
        versions_are_checked,
        a_failed_save_leaves_the_old_file,
    ]
}

#[derive(Module)]
struct Net {
    conv: Conv2d,
    norm: BatchNorm2d,
}

fn new_net(seed: u64, device: &Device) -> Net {
    let init = &mut Init::new(device, seed);
    Net { conv: Conv2d::new(3, 2, [2, 3], init), norm: BatchNorm2d::new(2, init).frozen() }
}

fn vectors<const N: usize>(device: &Device) -> [Param; N] {
    [(); N].map(|()| Param::new(Tensor::zeros([2], DType::F32, device)))
}

/// A file from another writer, of vectors.
fn foreign(tensors: &[(&str, Dtype, Vec<u8>)], metadata: &[(&str, &str)]) -> Result<Weights> {
    let views = tensors.iter().map(|(name, dtype, bytes)| {
        (name, TensorView::new(*dtype, vec![bytes.len() * 8 / dtype.bitsize()], bytes).unwrap())
    });
    let metadata: HashMap<_, _> = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    open_bytes(&safetensors::serialize(views, Some(metadata)).unwrap())
}

fn floats<'a>(name: &'a str, values: &[f32]) -> (&'a str, Dtype, Vec<u8>) {
    (name, Dtype::F32, values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn open_bytes(bytes: &[u8]) -> Result<Weights> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Weights::open(&file)
}

fn a_file_round_trips(device: &Device) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("net.safetensors");
    let net = new_net(1, device);
    let net = Net { norm: unsettle(net.norm), ..net };
    new_net(3, device).save(&path).unwrap();
    save_weights(&net, &path, &[("classes", "7")]).unwrap();
    let other = new_net(2, device);
    other.load(&path).unwrap();
    assert_eq!(snapshot(&other), snapshot(&net));
    assert!(other.conv.weight.is_trainable() && !other.norm.weight.is_trainable());
    assert_eq!(other.conv.weight.tensor().layout().order(), [0, 2, 3, 1]);

    let weights = Weights::open(&path).unwrap();
    let metadata = ["classes", "format", "ebbtide_format_version", "other"].map(|key| weights.metadata(key));
    assert_eq!(metadata, [Some("7"), Some("pt"), Some("1"), None]);
    assert_eq!(weights.names().take(3).collect::<Vec<_>>(), ["conv.bias", "conv.weight", "norm.bias"]);
    let bytes = fs::read(&path).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap().tensor("conv.weight").unwrap();
    assert_eq!(stored.shape(), [2, 3, 2, 3]);
    assert_eq!(stored.data(), floats("", &read(&net.conv.weight.tensor())).2);

    save_weights(&other, &path, &[("classes", "7")]).unwrap();
    assert_eq!(fs::read(&path).unwrap(), bytes, "the same values give the same bytes");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    let plain = fs::File::create(folder.path().join("plain")).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions(), plain.metadata().unwrap().permissions());

    let state = |values: &[f32]| {
        [DType::BF16, DType::I32, DType::U8]
            .map(|dtype| Param::state(Tensor::from_slice(values, [2], device).cast(dtype)))
    };
    state(&[3., 200.]).save(&path).unwrap();
    let other = state(&[0., 0.]);
    other.load(&path).unwrap();
    assert_eq!(snapshot(&other), [[3., 200.]; 3]);
}

fn every_float_type_loads(device: &Device) {
    let values = [1.5, -0.25];
    let tensors = [
        floats("0", &values),
        ("1", Dtype::F64, values.map(|value| f64::from(value).to_le_bytes()).concat()),
        ("2", Dtype::F16, values.map(|value| f16::from_f32(value).to_le_bytes()).concat()),
        ("3", Dtype::BF16, values.map(|value| bf16::from_f32(value).to_le_bytes()).concat()),
    ];
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let model = [(); 4].map(|()| Param::new(Tensor::zeros([2], dtype, device)));
        foreign(&tensors, &[]).unwrap().load_into(&model).unwrap();
        assert_eq!(snapshot(&model), [values; 4]);
    }
}

fn mismatches_are_listed_and_change_nothing(device: &Device) {
    let model = vectors::<14>(device);
    let tensors = [floats("0", &[1., 1.]), floats("1", &[1.]), ("2", Dtype::I64, vec![0; 16]), floats("extra", &[1.])];
    let expected = [
        "misshapen: 1 ([1] in the file, [2] in the module)",
        "of another type: 2 (I64 in the file, f32 in the module)",
        "missing: 3, 4, 5, 6, 7, 8, 9, 10 and 3 more",
        "unexpected: extra",
    ];
    assert_fails(foreign(&tensors, &[]).unwrap().load_into(&model), &expected);
    assert_eq!(snapshot(&model), [[0., 0.]; 14]);
}

fn parts_and_renamed_tensors_load(device: &Device) {
    let norm = BatchNorm2d::new(1, &mut Init::new(device, 0));
    let mut tensors =
        ["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"].map(|at| floats(at, &[7.])).to_vec();
    tensors.push(("bn.num_batches_tracked", Dtype::I64, vec![0; 8]));
    let open = |tensors: &[_]| foreign(tensors, &[]).unwrap().rename(|name| name.replace("bn.", ""));
    open(&tensors).load_into(&norm).unwrap();
    assert_eq!(snapshot(&norm), [[7.]; 4]);

    tensors[0] = floats("bn.weight", &[8.]);
    tensors.push(floats("fc.weight", &[1.]));
    assert_fails(open(&tensors).load_into(&norm), &["unexpected: fc.weight"]);
    assert_fails(open(&tensors[1..]).load_part_into(&norm), &["missing: weight"]);
    assert_fails(open(&tensors).rename(|name| name.replace("fc.", "")).load_part_into(&norm), &["same name: weight"]);
    open(&tensors).load_part_into(&norm).unwrap();
    assert_eq!(snapshot(&norm), [[8.], [7.], [7.], [7.]]);
}

fn tied_weights_need_one_value(device: &Device) {
    let [param] = vectors(device);
    let model = [param.clone(), param];
    let load = |tensors: &[_]| foreign(tensors, &[]).unwrap().load_into(&model);
    load(&[floats("0", &[3., 4.]), floats("1", &[3., 4.])]).unwrap();
    load(&[floats("1", &[1., 2.])]).unwrap();
    assert_fails(load(&[floats("0", &[3., 4.]), floats("1", &[5., 6.])]), &["tied in the module"]);
    assert_eq!(snapshot(&model), [[1., 2.]; 2]);
}

fn a_load_without_room_changes_nothing(device: &Device) {
    let model = [64, 64, 128].map(|count| Param::new(Tensor::zeros([count], DType::F32, device)));
    let weights = foreign(&[floats("0", &[1.; 64]), floats("1", &[2.; 64]), floats("2", &[3.; 128])], &[]).unwrap();
    let before = snapshot(&model);
    // There is room for any but the last, and then for each but with two old values that stay.
    for (room, held) in [(256, 0), (768, 2)] {
        let _held = Vec::from_iter(model[..held].iter().map(Param::tensor));
        let _ballast = crowd(device, room);
        assert!(matches!(weights.load_into(&model), Err(Error::OutOfMemory(_))));
        assert_eq!(snapshot(&model), before);
        device.clear_budget();
    }
}

fn a_load_needs_room_for_one_tensor(device: &Device) {
    let file = NamedTempFile::new().unwrap();
    let build = |seed, dtype| {
        let init = &mut Init::new(device, seed).dtype(dtype);
        [(); 8].map(|()| Linear::new(64, 64, init))
    };
    build(1, DType::F32).save(&file).unwrap();
    for dtype in [DType::F32, DType::BF16] {
        let (model, expected) = (build(2, dtype), snapshot(&build(1, dtype)));
        let ballast = crowd(device, 64 * 64 * dtype.size());
        model.load(&file).unwrap();
        drop(ballast);
        device.clear_budget();
        assert_eq!(snapshot(&model), expected);
    }
}

fn frozen_weights_can_be_left_out(device: &Device) {
    let build = || {
        let init = &mut Init::new(device, 0);
        let model = (Conv2d::new(3, 2, 1, init), BatchNorm2d::new(2, init), Dropout::new(0.5, init));
        model.0.freeze();
        (model, AdamW::new(0.1))
    };
    let step = |(model, optimizer): &mut ((Conv2d, BatchNorm2d, Dropout), AdamW)| {
        let y = model.2.forward(model.1.forward(model.0.forward(random([2, 3, 4, 4], 0, device))));
        optimizer.step(model, y.exp().mean_all().backward().unwrap()).unwrap();
    };
    let (mut run, mut resumed, file) = (build(), build(), NamedTempFile::new().unwrap());
    step(&mut run);
    run.1.save(&run.0.without_frozen(), &file, &[]).unwrap();
    let weights = Weights::open(&file).unwrap();
    let own = Vec::from_iter(weights.names().filter(|name| !name.starts_with("optimizer")));
    assert_eq!(own, ["1.bias", "1.running_mean", "1.running_var", "1.weight"]);
    assert_fails(resumed.1.load(&resumed.0, &weights), &["missing: 0.weight, 0.bias"]);
    resumed.1.load(&resumed.0.without_frozen(), &weights).unwrap();
    step(&mut run);
    step(&mut resumed);
    assert_eq!(snapshot(&resumed.0), snapshot(&run.0));
}

fn bad_files_say_why(device: &Device) {
    let others: [(&[u8], _); 7] = [
        (b"", "empty"),
        (b"PK\x03\x04\x00\x00\x08\x08\x00\x00", "PyTorch .pth"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"plain words in a file", "no safetensors file"),
        (b"\x02\0\0\0\0\0\0\0{]", "invalid JSON"),
    ];
    for (bytes, cause) in others {
        assert_fails(open_bytes(bytes), &[cause]);
    }
    let folder = tempdir().unwrap();
    let path = folder.path().join("net.safetensors");
    assert_fails(Weights::open(&path), &["net.safetensors"]);
    new_net(0, device).save(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    for length in 1..bytes.len() {
        assert_fails(open_bytes(&bytes[..length]), &["truncated"]);
    }

    // A header of 640 bytes makes a valid file start like a pickle.
    let lookalike = [&640u64.to_le_bytes()[..], format!("{:640}", "{}").as_bytes()].concat();
    assert_eq!(open_bytes(&lookalike).unwrap().names().len(), 0);
}

fn versions_are_checked(_: &Device) {
    let open = |version| foreign(&[floats("0", &[1.])], &[("ebbtide_format_version", version)]);
    open("1").unwrap();
    assert_fails(open("2"), &["format version is 2", "upgrade"]);
}

fn a_failed_save_leaves_the_old_file(device: &Device) {
    #[derive(Module)]
    struct Clash(#[module(flatten)] Vec<Param>, #[module(flatten)] Vec<Param>);
    let folder = tempdir().unwrap();
    let path = folder.path().join("old");
    fs::write(&path, "old").unwrap();
    let param = || Param::new(random([2], 0, device));
    assert_fails(Clash(vec![param()], vec![param()]).save(&path), &["two parameters named `0`"]);
    assert_fails(save_weights(&[param()], &path, &[("format", "tf")]), &["`format` is reserved"]);
    assert_fails([param()].save(folder.path().join("absent/new")), &["absent"]);
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
