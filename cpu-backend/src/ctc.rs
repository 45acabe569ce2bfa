//! Connectionist temporal classification.

use ebbtide_device::{
    HostInput, HostOutput,
    kernels::{CtcGradient, CtcPaths},
};

use crate::{
    check::{exactly, exactly_mut, row_major},
    number::Number,
    parallel::{TRANSCENDENTAL, edit_rows},
};

struct Batch<'a, T> {
    log_probs: &'a [T],
    labels: &'a [i32],
    lengths: [&'a [i32]; 2],
    shape: [usize; 3],
    longest: usize,
    blank: usize,
}

impl<'a, T: Number> Batch<'a, T> {
    fn new(inputs: &[HostInput<'a>], blank: usize) -> Self {
        let [log_probs, labels, frames, counts] = exactly(&inputs[..4]);
        let (shape @ [texts, _, _], [rows, longest]) = (row_major(log_probs), row_major(labels));
        assert_eq!([[rows], row_major(frames), row_major(counts)], [[texts]; 3]);
        let lengths = [frames.slice(), counts.slice()];
        Self { log_probs: log_probs.slice(), labels: labels.slice(), lengths, shape, longest, blank }
    }

    fn table_shape(&self) -> [usize; 3] {
        [self.shape[0], self.shape[1], 2 * self.longest + 1]
    }

    /// A text's own frames and states.
    fn size(&self, text: usize) -> [usize; 2] {
        let [frames, labels] = self.lengths.map(|lengths| lengths[text].max(0) as usize);
        [frames.min(self.shape[1]), 2 * labels.min(self.longest) + 1]
    }

    fn class(&self, text: usize, state: usize) -> usize {
        match state % 2 {
            0 => self.blank,
            _ => (self.labels[text * self.longest + state / 2].max(0) as usize).min(self.shape[2] - 1),
        }
    }

    fn log_prob(&self, text: usize, frame: usize, class: usize) -> f32 {
        self.log_probs[(text * self.shape[1] + frame) * self.shape[2] + class].widen()
    }
}

fn log_sum_exp(terms: &[f32]) -> f32 {
    match terms.iter().copied().fold(f32::NEG_INFINITY, f32::max) {
        // The sum keeps a NaN.
        f32::NEG_INFINITY => terms.iter().sum(),
        largest => terms.iter().map(|term| (term - largest).exp()).sum::<f32>().ln() + largest,
    }
}

pub fn paths<T: Number>(kernel: &CtcPaths, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (batch, [table, losses]) = (Batch::<T>::new(inputs, kernel.blank), exactly_mut(outputs));
    let shape @ [texts, height, width] = batch.table_shape();
    assert_eq!((row_major(table), row_major(losses)), (shape, [texts]));
    let table = table.slice::<f32>();
    let turn = |at: usize, count: usize| if kernel.reversed { count - 1 - at } else { at };
    edit_rows(table, height * width, height * width * 4 * TRANSCENDENTAL, |text, table| {
        let [frames, states] = batch.size(text);
        let class = |state| batch.class(text, turn(state, states));
        for (frame, state) in (0..frames).flat_map(|frame| (0..states).map(move |state| (frame, state))) {
            // A path may skip a blank, unless that parts two equal labels.
            let reach = if state >= 2 && class(state) != class(state - 2) { 2 } else { state.min(1) };
            let before = match frame {
                0 if state < 2 => 0.0,
                0 => f32::NEG_INFINITY,
                _ => log_sum_exp(&table[(frame - 1) * width..][state - reach..=state]),
            };
            table[frame * width + state] = before + batch.log_prob(text, turn(frame, frames), class(state));
        }
    });
    for (text, loss) in losses.slice::<f32>().iter_mut().enumerate() {
        *loss = match batch.size(text) {
            [0, 1] => 0.0,
            [0, _] => f32::INFINITY,
            [frames, states] => {
                -log_sum_exp(&table[(text * height + frames - 1) * width..][states.saturating_sub(2)..states])
            }
        };
    }
}

pub fn gradient<T: Number>(kernel: &CtcGradient, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (batch, [gradient]) = (Batch::<T>::new(inputs, kernel.blank), exactly_mut(outputs));
    let (results @ [onward, back, losses, dlosses], shape @ [texts, height, width]) =
        (exactly(&inputs[4..]), batch.table_shape());
    assert_eq!([row_major(onward), row_major(back), row_major(gradient)], [shape, shape, batch.shape]);
    assert_eq!([row_major(losses), row_major(dlosses)], [[texts]; 2]);
    let [onward, back, losses, dlosses] = results.each_ref().map(|input| input.slice::<f32>());
    edit_rows(gradient.slice::<f32>(), batch.shape[2], width * TRANSCENDENTAL, |row, gradient| {
        let (text, frame) = (row / height, row % height);
        let [frames, states] = batch.size(text);
        if frame >= frames || dlosses[text] == 0.0 {
            return;
        }
        let (onward, back) = (&onward[row * width..][..states], &back[(text * height + frames - 1 - frame) * width..]);
        for (state, (onward, back)) in onward.iter().zip(back[..states].iter().rev()).enumerate() {
            let class = batch.class(text, state);
            let log_prob = batch.log_prob(text, frame, class);
            if log_prob != f32::NEG_INFINITY {
                // Both tables count this frame.
                gradient[class] -= (onward + back - log_prob + losses[text]).exp() * dlosses[text];
            }
        }
    });
}
