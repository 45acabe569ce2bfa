//! Making tensors, reading them, and moving them between dtypes and devices.

use ebbtide::{DType, Device, Error, OpenDevice, Tensor, bf16};
use ebbtide_testing::{Case, cases, new_device_like};

use crate::{
    check::{Check, assert_exactly, only},
    input::{Lie, activation},
};

pub fn cases() -> Vec<Case> {
    cases![
        every_bit_comes_back,
        fills,
        floats_round_to_the_nearest_even_bf16,
        floats_truncate_and_saturate_into_integers,
        integers_become_floats,
        to_device_and_back,
        the_dry_device_has_shapes_and_no_values,
    ]
}

fn every_bit_comes_back(device: &Device) {
    for lie in Lie::ALL {
        let shape = [4, 16, 32, 32];
        let words: Vec<_> = (0..1 << 16).map(|i: i32| i.wrapping_mul(0x3779_b9f1)).collect();
        assert!(lie.upload(&words, 0, &shape, device).to_vec::<i32>().unwrap() == words, "i32, {lie:?}");
        let bytes: Vec<_> = words.iter().map(|word| (word >> 9) as u8).collect();
        assert!(lie.upload(&bytes, 0, &shape, device).to_vec::<u8>().unwrap() == bytes, "u8, {lie:?}");

        let floats: Vec<_> = words.iter().map(|word| f32::from_bits(word.cast_unsigned())).collect();
        let read = lie.upload(&floats, 0.0, &shape, device).to_vec::<f32>().unwrap();
        assert!(read.iter().map(|x| x.to_bits().cast_signed()).eq(words), "f32, {lie:?}");
        let halves: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
        let read = lie.upload(&halves, bf16::ZERO, &shape, device).to_vec::<bf16>().unwrap();
        assert!(read.iter().map(|x| x.to_bits()).eq(0..=u16::MAX), "bf16, {lie:?}");
    }
}

fn fills(device: &Device) {
    for dtype in [DType::F32, DType::BF16, DType::I32, DType::U8] {
        for count in [0, 1, 7, 64, 70_001] {
            let full = Tensor::full([count], 3.0, dtype, device);
            assert_exactly("full", &full, &vec![3.0; count]);
            assert_exactly("zeros_like", &full.zeros_like(), &vec![0.0; count]);
            assert_eq!((full.dims(), full.zeros_like().dtype()), ([count], dtype));
            drop(full);
            assert_exactly("zeros", &Tensor::zeros([count], dtype, device), &vec![0.0; count]);
        }
        assert_exactly("zeros_channels_last", &Tensor::zeros_channels_last([2, 3, 4, 5], dtype, device), &[0.0; 120]);
    }
    for value in [i32::MAX, i32::MIN, 16_777_217, -1] {
        assert_eq!(Tensor::full([], value.into(), DType::I32, device).item::<i32>().unwrap(), value);
        assert_eq!(Tensor::full([16], value.into(), DType::I32, device).to_vec::<i32>().unwrap(), [value; 16]);
    }
}

fn floats_round_to_the_nearest_even_bf16(device: &Device) {
    // Between 256 and 512, `bf16` holds the even numbers.
    let (values, rounded) = ([257.0, 259.0, 257.01, -258.99, f32::MAX], [256.0, 260.0, 258.0, -258.0, f32::INFINITY]);
    for repeats in [1, 8] {
        let x = Tensor::from_slice(&values.repeat(repeats), [5 * repeats], device);
        assert_exactly("cast", &x.cast(DType::BF16), &rounded.repeat(repeats));
    }
}

fn floats_truncate_and_saturate_into_integers(device: &Device) {
    let values = [1.75, -1.75, 0.5, 300.0, 1e20, -1e20, 255.0, 0.0];
    for dtype in [DType::F32, DType::BF16] {
        let x = Lie::RowMajor.floats(&values, &[8], dtype, device).tracked();
        let words = x.clone().cast(DType::I32);
        assert!(!words.is_tracked());
        assert_eq!(words.to_vec::<i32>().unwrap(), [1, -1, 0, 300, i32::MAX, i32::MIN, 255, 0], "{dtype}");
        assert_eq!(x.to_vec::<u8>().unwrap(), [1, 0, 0, 255, 255, 0, 255, 0], "{dtype}");
    }
}

fn integers_become_floats(device: &Device) {
    let bytes: Vec<_> = (0..=255).collect();
    let expected: Vec<_> = bytes.iter().copied().map(f32::from).collect();
    for (lie, dtype) in Lie::ALL.into_iter().flat_map(|lie| [DType::F32, DType::BF16, DType::I32].map(|to| (lie, to))) {
        assert_exactly(
            &format!("u8, {lie:?}"),
            &lie.upload::<u8>(&bytes, 0, &[2, 8, 16], device).cast(dtype),
            &expected,
        );
    }
    assert_exactly("i32", &Tensor::from_slice(&[-7, 1 << 30], [2], device).cast(DType::BF16), &[-7.0, 2_f32.powi(30)]);
}

fn to_device_and_back(device: &Device) {
    for other in [new_device_like(device), Device::cpu().unwrap()] {
        for shape in [&[2, 3, 4, 5][..], &[], &[0, 2]] {
            let op = |x| {
                let moved = only(x).to_device(&other);
                assert_eq!(*moved.device(), other);
                moved.exp().to_device(device)
            };
            Check::new(format!("exp on {other:?}"), [activation(shape)]).run(device, op, |x| x[0].map(|x| x.exp()));
        }
        let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], device).tracked();
        let gradients = x.clone().to_device(&other).sum_all().backward().unwrap();
        assert_eq!(gradients.of(&x).unwrap().device(), device);
        assert_eq!(Tensor::from_slice(&[i32::MAX], [], device).to_device(&other).item::<i32>().unwrap(), i32::MAX);
    }
}

fn the_dry_device_has_shapes_and_no_values(device: &Device) {
    let x = Tensor::zeros([2, 3], DType::BF16, device).to_device(&Device::dry()).relu().sum([0]);
    assert_eq!((x.dims(), x.dtype()), ([3], DType::BF16));
    assert!(matches!(x.to_vec::<f32>(), Err(Error::NoData)));
    assert!(matches!(x.to_device(device).check(), Err(Error::NoData)));
}
