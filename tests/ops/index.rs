use ebbtide::{DType, Device, Tensor};
use ebbtide_testing::{Case, cases};

use crate::{
    check::{Check, assert_exactly, only},
    input::{FLOATS, Lie, activation},
    reference::{Array, Real},
};

pub fn cases() -> Vec<Case> {
    cases![
        cat,
        select_rows,
        integers_are_joined_and_selected_exactly,
        single_picks_add_into_one_gradient,
        rows_are_cast_as_they_are_selected
    ]
}

fn cat_reference(parts: &[Array], axis: usize) -> Array {
    let sources: Vec<_> = parts.iter().flat_map(|part| (0..part.shape[axis]).map(move |i| (part, i))).collect();
    let mut shape = parts[0].shape.clone();
    shape[axis] = sources.len();
    Array::from_fn(&shape, |index| {
        let ((part, position), mut index) = (sources[index[axis]], index.to_vec());
        index[axis] = position;
        part.at(&index)
    })
}

fn cat(device: &Device) {
    let joins: [(usize, &[&[usize]]); 7] = [
        (0, &[&[5]]),
        (0, &[&[3], &[8], &[1]]),
        (0, &[&[0, 8], &[2, 8], &[0, 8], &[3, 8]]),
        (1, &[&[2, 8, 3, 4], &[2, 16, 3, 4]]),
        (1, &[&[2, 1, 3, 4], &[2, 3, 3, 4], &[2, 8, 3, 4]]),
        (3, &[&[2, 8, 3, 1], &[2, 8, 3, 5]]),
        (1, &[&[0, 2], &[0, 3]]),
    ];
    for (axis, shapes) in joins {
        let check = Check::new(format!("cat on axis {axis}"), shapes.iter().copied().map(activation));
        check.run(device, |parts| Tensor::cat(parts, axis), |parts| cat_reference(parts, axis));
    }
}

fn select_rows(device: &Device) {
    let many: Vec<_> = (0..3000).map(|i| i * 7 % 12 - 1).collect();
    let picks: [(&[usize], &[i32]); 12] = [
        (&[5, 3], &[2]),
        (&[5, 3], &[-1]),
        (&[4, 8, 3, 2], &[3]),
        (&[5], &[4, 0, 4, 2]),
        (&[5, 3], &[1, -1, 1, 4, 3, i32::MIN]),
        (&[4, 16], &[3, 3, 3, -1, 0]),
        (&[4, 8, 3, 2], &[2, 0, 2]),
        (&[3, 1000], &[2, 1]),
        (&[11, 8], &many),
        (&[4, 8], &[]),
        (&[0, 8], &[-2, -1]),
        (&[3, 0], &[1]),
    ];
    for (shape, indices) in picks {
        let reference = |x: &[Array]| {
            Array::from_fn(&[&[indices.len()], &shape[1..]].concat(), |index| {
                match usize::try_from(indices[index[0]]) {
                    Ok(row) => x[0].at(&[&[row], &index[1..]].concat()),
                    _ => Real::new(0.0),
                }
            })
        };
        let on_device = Lie::Strided.upload(indices, 0, &[indices.len()], device);
        let check = Check::new(format!("select_rows at {} indices", indices.len()), [activation(shape)]);
        check.run(device, |x| only(x).select_rows(on_device.clone()), reference);
    }
}

fn integers_are_joined_and_selected_exactly(device: &Device) {
    let indices = Tensor::from_slice(&[2, -1, 0], [3], device);
    for width in [1, 3, 4, 16] {
        // Too long for an `f32` to hold, and among them the bits of NaNs.
        let words: Vec<_> = (0..3 * width as i32).map(|i| i32::MAX - i * 3).collect();
        let table = Tensor::from_slice(&words, [3, width], device);
        let picked = table.clone().select_rows(indices.clone()).to_vec::<i32>().unwrap();
        assert_eq!(picked, [&words[2 * width..], &vec![0; width], &words[..width]].concat(), "i32 [3, {width}]");
        assert_eq!(Tensor::cat([table.clone(), table], 0).to_vec::<i32>().unwrap(), words.repeat(2), "[3, {width}]");

        let bytes: Vec<_> = (0..3 * width as u8).map(|i| 255 - i).collect();
        let table = Tensor::from_slice(&bytes, [3, width], device);
        let picked = table.clone().select_rows(indices.clone()).to_vec::<u8>().unwrap();
        assert_eq!(picked, [&bytes[2 * width..], &vec![0; width], &bytes[..width]].concat(), "u8 [3, {width}]");
        assert_eq!(Tensor::cat([table.clone(), table], 0).to_vec::<u8>().unwrap(), bytes.repeat(2), "[3, {width}]");
    }
}

/// Otherwise each pick would pass over the whole table, and backward would take quadratic time.
fn single_picks_add_into_one_gradient(device: &Device) {
    const SHAPE: [usize; 4] = [64, 8, 4, 4];
    for (dtype, lie) in FLOATS.into_iter().flat_map(|dtype| [(dtype, Lie::RowMajor), (dtype, Lie::ChannelsLast)]) {
        let count = SHAPE.iter().product();
        let x = lie.floats(&vec![0.0; count], &SHAPE, dtype, device).tracked();
        let pick = |row: i32| {
            let picked = x.clone().transpose(1, 1).index_select(0, Tensor::from_slice(&[row % 64], [1], device));
            picked.cast(DType::F32).sum_all()
        };
        let loss = (0..128).map(pick).reduce(|a, b| a + b).unwrap();
        let (gradients, profile) = device.profile(|| loss.backward()).unwrap();
        assert_exactly("the gradient", gradients.of(&x).unwrap(), &vec![2.0; count]);
        // A kernel that updates the table is charged for all of it, though it touches one row.
        let others = profile.by_op.iter().filter(|row| !["a lookup's gradient", "scatter_add"].contains(&&*row.name));
        let bytes: usize = others.map(|row| row.bytes.0).sum();
        assert!(bytes < 16 * count * size_of::<f32>(), "{dtype}, {lie:?}: {profile}");
    }
}

fn rows_are_cast_as_they_are_selected(device: &Device) {
    let all = Tensor::from_slice(&Vec::from_iter((0..900).map(|i| i * 5 % 12 - 1)), [900], device);
    for (from, to) in FLOATS.into_iter().flat_map(|from| FLOATS.map(|to| (from, to))) {
        for (width, picks) in [(1, 900), (37, 900), (64, 1), (8, 0)] {
            let indices = all.clone().slice(0, 900 - picks..);
            let table = (Tensor::arange(0..11 * width as i32, DType::F32, device) / 7.0).reshape([11, width]);
            let table = table.cast(from).tracked();
            let [fused, plain] = [
                ebbtide_autograd::embed(table.clone(), indices.clone(), to),
                table.clone().select_rows(indices).cast(to),
            ];
            assert_eq!(fused.dtype(), to);
            assert_exactly(&format!("{from} to {to}"), &fused, &plain.to_vec().unwrap());
            let [fused, plain] = [fused, plain].map(|y| y.sum_all().backward().unwrap().of(&table).unwrap().clone());
            assert_exactly(&format!("the gradient of {from} to {to}"), &fused, &plain.to_vec().unwrap());
        }
    }
}
