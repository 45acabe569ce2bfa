//! Conversions to and from Burn's data.

use burn_tensor::{BoolStore, DType as BurnDType, TensorData, flex32};
use ebbtide::{DType, Device, Tensor, burn};
use ebbtide_testing::{Case, cases, random_values};

use crate::{
    check::assert_exactly,
    input::{FLOATS, Lie},
    masks::{INTEGERS, assert_integers},
};

pub fn cases() -> Vec<Case> {
    cases![every_dtype_goes_there_and_back, other_dtypes_come_in_unharmed, what_has_no_twin_is_an_error]
}

fn every_dtype_goes_there_and_back(device: &Device) {
    for dtype in FLOATS.into_iter().chain([DType::I32, DType::U8]) {
        for shape in [&[][..], &[0, 3], &[2, 3, 4, 5], &[1, 2, 1, 2, 1, 2]] {
            let values = random_values(shape.iter().product(), 1);
            let values: Vec<_> = values.iter().map(|x| (x * 99.0).abs().round()).collect();
            let data = burn::to_data(&Lie::ChannelsLast.upload(&values, 0.0, shape, device).cast(dtype)).unwrap();
            assert_eq!((data.shape().as_slice(), data.dtype().name()), (shape, &dtype.to_string()[..]));
            assert_eq!(data.try_to_vec_as::<f32>().unwrap(), values);
            let back = burn::from_data(&data, device).unwrap();
            assert_eq!((&back.shape()[..], back.dtype()), (shape, dtype));
            assert_exactly("the way back", &back, &values);
        }
    }
    let data = burn::to_data(&Tensor::from_slice(&INTEGERS, [9], device)).unwrap();
    assert_eq!(data.as_slice::<i32>().unwrap(), INTEGERS);
}

fn other_dtypes_come_in_unharmed(device: &Device) {
    let convert = |data: TensorData| burn::from_data(&data, device).unwrap();
    assert_integers(&convert(INTEGERS.map(i64::from).into()), &INTEGERS);
    for dtype in [BurnDType::I8, BurnDType::I16, BurnDType::U16, BurnDType::U32, BurnDType::U64] {
        assert_integers(&convert(TensorData::from([0, 5, 127]).convert_dtype(dtype)), &[0, 5, 127]);
    }
    for store in [BoolStore::Native, BoolStore::U8, BoolStore::U32] {
        let mask = convert(TensorData::from([true, false, true]).convert_dtype(BurnDType::Bool(store)));
        assert_eq!((mask.dtype(), mask.to_vec::<u8>().unwrap()), (DType::U8, vec![1, 0, 1]));
        assert_eq!(burn::to_data(&mask).unwrap().convert::<bool>(), TensorData::from([true, false, true]));
    }
    assert_exactly("flex32", &convert([flex32::from_f32(0.1)].into()), &[0.1]);
}

fn what_has_no_twin_is_an_error(device: &Device) {
    let expect_error = |data: TensorData, words: &str| {
        let message = burn::from_data(&data, device).unwrap_err().to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    };
    expect_error([0.5_f64].into(), "no f64");
    expect_error([0, i64::from(i32::MIN) - 1].into(), "element 1 of Burn's data, -2147483649");
    expect_error([u64::MAX].into(), "18446744073709551615");
    expect_error([1_u32 << 31].into(), "2147483648");
    expect_error(TensorData::zeros::<f32, _>([1; 7]), "at most 6 axes");
}
