//! Layer and RMS norm.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{RowNorm, RowNormBackward, RowNormParamGrads},
};

use crate::{
    check::{exactly, exactly_mut, per_channel, row_major},
    number::Number,
    parallel::edit_rows,
    sum::{sum_rows, sum_slice},
};

/// Each row's mean and gain.
fn statistics_of<'a>(input: &HostInput<'a>, rows: usize) -> &'a [[f32; 2]] {
    assert_eq!(row_major(input), [rows, 2]);
    input.slice().as_chunks().0
}

pub fn forward<T: Number>(kernel: &RowNorm, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let ([x, weight], [y, statistics]) = (exactly(&inputs[..2]), exactly_mut(outputs));
    let [rows, width] = row_major(x);
    assert_eq!((row_major(y), row_major(statistics)), ([rows, width], [rows, 2]));
    let (x, weight) = (x.slice::<T>(), per_channel(weight, width));
    let bias = inputs.get(2).map(|bias| per_channel(bias, width));

    let statistics = statistics.slice::<f32>();
    edit_rows(statistics, 2, 2 * width, |row, statistics| {
        let x = &x[row * width..][..width];
        let mean = if kernel.centred { sum_slice(x, &|x: T| x.widen().into()) / width as f64 } else { 0.0 };
        let variance = sum_slice(x, &|x: T| (f64::from(x.widen()) - mean).powi(2)) / width as f64;
        statistics.copy_from_slice(&[mean as f32, (variance + f64::from(kernel.eps)).sqrt().recip() as f32]);
    });
    edit_rows(y.slice::<T>(), width, 2 * width, |row, y| {
        let (mean, gain) = (statistics[2 * row], statistics[2 * row + 1]);
        for ((y, x), weight) in y.iter_mut().zip(&x[row * width..]).zip(weight) {
            *y = (x.widen() - mean) * gain * weight;
        }
        y.iter_mut().zip(bias.unwrap_or_default()).for_each(|(y, bias)| *y += bias);
    });
}

pub fn backward<T: Number>(kernel: &RowNormBackward, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (first, parameters) = outputs.split_at_mut(1);
    let ([dy, x, statistics, weight], [dx]) = (exactly(inputs), exactly_mut(first));
    if kernel.parameters > 0 {
        param_grads::<T>(&RowNormParamGrads, &inputs[..3], parameters);
    }
    let [rows, width] = row_major(x);
    assert_eq!([row_major(dy), row_major(dx)], [[rows, width]; 2]);
    let (dy, x) = (dy.slice::<T>(), x.slice::<T>());
    let (statistics, weight) = (statistics_of(statistics, rows), per_channel(weight, width));

    edit_rows(dx.slice::<T>(), width, 4 * width, |row, dx| {
        let [mean, gain] = statistics[row];
        let columns = dy[row * width..].iter().zip(&x[row * width..]).zip(weight);
        let terms = columns.map(|((dy, x), weight)| (dy.widen() * weight, (x.widen() - mean) * gain));
        let add = |[plain, products]: [f64; 2], (g, x): (f32, f32)| [plain + f64::from(g), products + f64::from(g * x)];
        let [level, slope] = terms.clone().fold([0.0; 2], add).map(|total| (total / width as f64) as f32);
        let level = if kernel.centred { level } else { 0.0 };
        for (dx, (g, x)) in dx.iter_mut().zip(terms) {
            *dx = gain * (g - level - x * slope) + if kernel.accumulate { *dx } else { 0.0 };
        }
    });
}

pub fn param_grads<T: Number>(_: &RowNormParamGrads, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [dy, x, statistics] = exactly(inputs);
    let [rows, width] = row_major(x);
    assert_eq!(row_major(dy), [rows, width]);
    let (dy, x, statistics) = (dy.slice::<T>(), x.slice::<T>(), statistics_of(statistics, rows));

    let totals = sum_rows(rows, 2 * width, |row, totals| {
        let ([mean, gain], (products, sums)) = (statistics[row], totals.split_at_mut(width));
        let values = dy[row * width..].iter().zip(&x[row * width..]);
        for ((product, sum), (dy, x)) in products.iter_mut().zip(sums).zip(values) {
            *product += f64::from(dy.widen() * (x.widen() - mean) * gain);
            *sum += f64::from(dy.widen());
        }
    });
    for (index, output) in outputs.iter_mut().enumerate() {
        assert_eq!(row_major(output), [width]);
        output
            .slice::<f32>()
            .iter_mut()
            .zip(&totals[index * width..])
            .for_each(|(value, total)| *value = *total as f32);
    }
}
