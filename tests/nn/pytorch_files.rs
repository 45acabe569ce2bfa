//! Files of `torch.save`, which scripts/weight_fixtures.py writes.

use std::fs;

use ebbtide::{Result, nn::Weights, prelude::*};
use ebbtide_testing::{Case, cases};
use tempfile::NamedTempFile;

use crate::support::read;

const FILES: [&[u8]; 2] = [include_bytes!("fixtures/zip.pth"), include_bytes!("fixtures/legacy.pth")];

pub fn cases() -> Vec<Case> {
    cases![both_pth_formats_load, a_truncated_pth_names_the_file, a_damaged_pth_never_panics]
}

#[derive(Module)]
struct Model {
    channels_last: Param,
    view: Param,
    half: Param,
    bfloat: Param,
}

fn load(file: &NamedTempFile, bytes: &[u8], device: &Device) -> Result<Model> {
    let zeros = |shape: &[usize]| Param::new(Tensor::zeros(shape, DType::F32, device));
    let model =
        Model { channels_last: zeros(&[2, 3, 2, 2]), view: zeros(&[3, 2]), half: zeros(&[2]), bfloat: zeros(&[2]) };
    fs::write(file, bytes).unwrap();
    Weights::open(file)?.rename(|name| name.replace("model.", "")).load_part_into(&model).map(|()| model)
}

fn both_pth_formats_load(device: &Device) {
    let file = NamedTempFile::new().unwrap();
    for bytes in FILES {
        let model = load(&file, bytes, device).unwrap();
        assert_eq!(read(&model.channels_last.tensor()), Vec::from_iter((0..24).map(|value| value as f32)));
        assert_eq!(read(&model.view.tensor()), [4., 7., 5., 8., 6., 9.]);
        assert_eq!([&model.half, &model.bfloat].map(|param| read(&param.tensor())), [[0., 1.]; 2]);

        let weights = Weights::open(&file).unwrap();
        assert_eq!(weights.shape("model.view"), Some(&[3, 2][..]));
        let refusal = |name| weights.floats(name).unwrap_err().to_string();
        assert!(refusal("model.count").contains("holds I64") && refusal("absent").contains("is missing"));
        assert!(refusal("huge").contains("past the limit"));
    }
}

fn a_truncated_pth_names_the_file(device: &Device) {
    let file = NamedTempFile::new().unwrap();
    for bytes in FILES {
        for length in (1..bytes.len()).step_by(7) {
            let message = load(&file, &bytes[..length], device).err().expect("it fails").to_string();
            assert!(message.contains(file.path().to_str().unwrap()) && message.contains("truncated"), "{message}");
        }
    }
}

fn a_damaged_pth_never_panics(device: &Device) {
    let file = NamedTempFile::new().unwrap();
    for bytes in FILES {
        let mut refused = 0;
        for at in (0..bytes.len()).step_by(3) {
            let mut damaged = bytes.to_vec();
            damaged[at] ^= 0x55;
            if let Err(error) = load(&file, &damaged, device) {
                assert!(error.to_string().contains(file.path().to_str().unwrap()), "{error}");
                refused += 1;
            }
        }
        assert!(refused > 100, "only {refused} were refused");
    }
}
