//! LSTM and GRU layers: a matrix product and a pass over the units for each step.

mod cell;

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{Recurrence, RecurrentBackward, RecurrentForward},
};

use crate::{
    check::row_major,
    matrix::{Matrix, multiply},
    number::Number,
    parallel::{self, TRANSCENDENTAL, items_per_task},
};

const UNIT_WORK: usize = 6 * TRANSCENDENTAL;

pub fn forward<T: Number>(
    &RecurrentForward(sizes): &RecurrentForward,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    assert!(inputs.iter().all(|x| x.is_contiguous()) && outputs.iter().all(|x| x.is_contiguous()));
    let ([projected, weight, bias, first_hidden, first_memory, lengths @ ..], [y, hidden, memory, kept @ ..]) =
        (inputs, outputs)
    else {
        panic!("a recurrence got the wrong number of arrays")
    };
    let (Recurrence { batch, units, .. }, width, gates) = (sizes, sizes.gate_width(), sizes.cell.gates());
    assert_eq!(row_major(projected), sizes.sequence_shape(gates));
    let (projected, weight, bias) = (projected.slice::<T>(), T::wide(weight.slice()), bias.slice::<f32>());
    let (y, hidden, memory) = (y.slice::<T>(), hidden.slice::<T>(), memory.slice::<f32>());
    let mut kept = match kept {
        [sums, memories, hiddens] => Some((sums.slice::<T>(), memories.slice::<f32>(), hiddens.slice::<T>())),
        _ => None,
    };
    hidden.copy_from_slice(first_hidden.slice());
    memory.copy_from_slice(first_memory.slice());

    let (weight, mut product) = (Matrix::row_major(&weight, width, units).transposed(), vec![0.0; batch * width]);
    for step in sizes.order() {
        multiply(&mut product, Matrix::row_major(&T::wide(hidden), batch, units), weight, false);
        let results = each_unit(sizes, |sample, unit| {
            let projected = read(&projected[(step * batch + sample) * width..][..width], unit, units);
            let (product, bias) = (read(&product[sample * width..][..width], unit, units), read(bias, unit, units));
            let recurrent = std::array::from_fn(|gate| product[gate] + bias[gate]);
            cell::forward(sizes.cell, projected, recurrent, memory[sample * units + unit])
        });
        for (sample, results) in results.chunks_exact(units).enumerate() {
            let (row, is_running) = (step * batch + sample, is_running(lengths, sample, step));
            for (unit, result) in results.iter().enumerate() {
                let (state, at) = (sample * units + unit, row * units + unit);
                if let Some((sums, memories, hiddens)) = &mut kept {
                    write(&mut sums[row * Recurrence::SUMS * units..], unit, units, &result.sums);
                    (memories[at], hiddens[at]) = (memory[state], hidden[state]);
                }
                y[at] = T::narrow(if is_running { result.hidden } else { 0.0 });
                if is_running {
                    (hidden[state], memory[state]) = (y[at], result.memory);
                }
            }
        }
    }
}

pub fn backward<T: Number>(
    &RecurrentBackward(sizes): &RecurrentBackward,
    inputs: &[HostInput],
    outputs: &mut [HostOutput],
) {
    assert!(inputs.iter().all(|x| x.is_contiguous()) && outputs.iter().all(|x| x.is_contiguous()));
    let (
        [sums, memories, weight, dy, d_last_hidden, d_last_memory, lengths @ ..],
        [d_hidden, d_memory, d_projected, d_recurrent @ ..],
    ) = (inputs, outputs)
    else {
        panic!("a recurrence's gradient got the wrong number of arrays")
    };
    let (Recurrence { batch, units, .. }, width, gates) = (sizes, sizes.gate_width(), sizes.cell.gates());
    let [.., sums_width] = row_major::<3>(sums);
    assert_eq!(row_major(dy), sizes.sequence_shape(1));
    let (sums, memories, dy) = (sums.slice::<T>(), memories.slice::<f32>(), dy.slice::<T>());
    let (d_hidden, d_memory, d_projected) =
        (d_hidden.slice::<f32>(), d_memory.slice::<f32>(), d_projected.slice::<T>());
    let (weight, mut d_recurrent) = (T::wide(weight.slice()), d_recurrent.first_mut().map(|array| array.slice::<T>()));
    d_hidden.copy_from_slice(d_last_hidden.slice());
    d_memory.copy_from_slice(d_last_memory.slice());

    for step in sizes.order().rev() {
        let results = each_unit(sizes, |sample, unit| {
            if !is_running(lengths, sample, step) {
                return cell::StepGradients::default();
            }
            let (row, state) = (step * batch + sample, sample * units + unit);
            let (sums, at) = (read(&sums[row * sums_width..][..sums_width], unit, units), row * units + unit);
            cell::backward(sizes.cell, sums, memories[at], d_hidden[state] + dy[at].widen(), d_memory[state])
        });
        for (sample, results) in results.chunks_exact(units).enumerate() {
            let (start, is_running) = ((step * batch + sample) * width, is_running(lengths, sample, step));
            for (unit, result) in results.iter().enumerate() {
                write(&mut d_projected[start..], unit, units, &result.projected[..gates]);
                if let Some(d_recurrent) = &mut d_recurrent {
                    write(&mut d_recurrent[start..], unit, units, &result.recurrent[..gates]);
                }
                if is_running {
                    (d_hidden[sample * units + unit], d_memory[sample * units + unit]) = (0.0, result.memory);
                }
            }
        }
        // A sample that is past its length adds zeros, and so hands its gradient on.
        let d_gates = T::wide(&d_recurrent.as_deref().unwrap_or(d_projected)[step * batch * width..][..batch * width]);
        multiply(d_hidden, Matrix::row_major(&d_gates, batch, width), Matrix::row_major(&weight, width, units), true);
    }
}

fn is_running(lengths: &[HostInput], sample: usize, step: usize) -> bool {
    lengths.first().is_none_or(|lengths| (step as i64) < lengths.slice::<i32>()[sample].into())
}

/// What `work` gives for each sample and unit, as `[B, H]`.
fn each_unit<R: Copy + Default + Send>(sizes: Recurrence, work: impl Fn(usize, usize) -> R + Sync) -> Vec<R> {
    let (count, size) = (sizes.batch * sizes.units, items_per_task(UNIT_WORK));
    let mut results = vec![R::default(); count];
    parallel::for_each(results.chunks_mut(size).enumerate(), count * UNIT_WORK, |(task, results)| {
        (task * size..).zip(results).for_each(|(at, result)| *result = work(at / sizes.units, at % sizes.units));
    });
    results
}

/// One unit's value in each gate of a row, and 0 for a gate that the row lacks.
fn read<T: Number>(row: &[T], unit: usize, units: usize) -> [f32; 4] {
    std::array::from_fn(|gate| row.get(gate * units + unit).map_or(0.0, |value| value.widen()))
}

fn write<T: Number>(row: &mut [T], unit: usize, units: usize, gates: &[f32]) {
    gates.iter().enumerate().for_each(|(gate, &value)| row[gate * units + unit] = T::narrow(value));
}
