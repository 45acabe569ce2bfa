//! Cross entropy along any axis, with class weights, smoothing and soft targets.

use ebbtide_device::{
    Array, DType, HostInput, HostOutput, bf16, f16,
    kernels::{ClassTargets, WeightedCrossEntropy, WeightedCrossEntropyToGradient},
};

use crate::{
    check::{exactly_mut, per_channel, row_major},
    number::{Number, with_float},
    parallel::{TRANSCENDENTAL, edit_rows, for_each, items_per_task, pieces},
};

/// What a position's logits are measured against.
#[derive(Clone, Copy)]
enum Target {
    Label(usize),
    /// The index of the first class's probability.
    Probabilities(usize),
}

struct Problem<'a> {
    settings: ClassTargets,
    width: usize,
    inner: usize,
    positions: usize,
    targets: Values<'a>,
    weights: Option<&'a [f32]>,
}

enum Values<'a> {
    I32(&'a [i32]),
    U8(&'a [u8]),
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

/// The sums over one position's classes.
struct Sums {
    largest: f32,
    /// Of the exponentials, once the largest logit is subtracted.
    total: f64,
    /// Of the factors.
    mass: f64,
    loss: f64,
}

impl<'a> Problem<'a> {
    /// `rest` is the targets and any weights.
    fn new(settings: ClassTargets, logits: &Array, rest: &[HostInput<'a>]) -> Self {
        let ([outer, width, inner], targets) = (row_major(logits), &rest[0]);
        match targets.dtype.is_float() {
            true => assert_eq!(row_major(targets), [outer, width, inner]),
            false => assert_eq!(row_major(targets), [outer * inner]),
        }
        let targets = match targets.dtype {
            DType::I32 => Values::I32(targets.slice()),
            DType::U8 => Values::U8(targets.slice()),
            DType::BF16 => Values::Bf16(targets.slice()),
            DType::F16 => Values::F16(targets.slice()),
            _ => Values::F32(targets.slice()),
        };
        let weights = rest.get(1).map(|weights| per_channel(weights, settings.classes));
        Self { settings, width, inner, positions: outer * inner, targets, weights }
    }

    fn work(&self) -> usize {
        self.settings.classes * TRANSCENDENTAL
    }

    fn first_index(&self, position: usize) -> usize {
        position / self.inner * self.width * self.inner + position % self.inner
    }

    /// Or else the value that stands in for the position's results.
    fn target(&self, position: usize) -> Result<Target, f32> {
        let label = match self.targets {
            Values::I32(labels) => labels[position],
            Values::U8(labels) => labels[position].into(),
            _ => return Ok(Target::Probabilities(self.first_index(position))),
        };
        match usize::try_from(label).ok().filter(|_| label != self.settings.ignored) {
            Some(class) if class < self.settings.classes => Ok(Target::Label(class)),
            Some(_) => Err(f32::NAN),
            None => Err(0.0),
        }
    }

    /// What a class's negative log-probability is multiplied by.
    fn factor(&self, target: Target, class: usize) -> f64 {
        let wanted = match (target, &self.targets) {
            (Target::Label(label), _) => f32::from(label == class),
            (Target::Probabilities(first), Values::F32(all)) => all[first + class * self.inner],
            (Target::Probabilities(first), Values::Bf16(all)) => all[first + class * self.inner].widen(),
            (Target::Probabilities(first), Values::F16(all)) => all[first + class * self.inner].widen(),
            (Target::Probabilities(_), _) => unreachable!("probabilities are floats"),
        };
        let ClassTargets { classes, smoothing, .. } = self.settings;
        let smoothed = (1.0 - smoothing) * wanted + smoothing / classes as f32;
        (smoothed * self.weights.map_or(1.0, |weights| weights[class])).into()
    }

    fn sums(&self, target: Target, logit: impl Fn(usize) -> f32) -> Sums {
        let classes = 0..self.settings.classes;
        let largest = classes.clone().map(&logit).fold(f32::NEG_INFINITY, f32::max);
        let (mut total, mut mass, mut shortfall) = (0.0_f64, 0.0, 0.0);
        for class in classes {
            let (below, factor) = (logit(class) - largest, self.factor(target, class));
            total += f64::from(below.exp());
            mass += factor;
            shortfall -= if factor == 0.0 { 0.0 } else { factor * f64::from(below) };
        }
        Sums { largest, total, mass, loss: mass * total.ln() + shortfall }
    }

    fn write_losses<T: Number>(&self, logits: &[T], losses: &mut HostOutput) {
        assert_eq!(row_major(losses), [self.positions]);
        edit_rows(losses.slice::<f32>(), 1, self.work(), |position, loss| {
            let first = self.first_index(position);
            loss[0] = match self.target(position) {
                Ok(target) => self.sums(target, |class| logits[first + class * self.inner].widen()).loss as f32,
                Err(value) => value,
            };
        });
    }

    /// Turns one position's logits into `scale` times the gradient of its loss.
    fn make_gradient(&self, position: usize, row: &mut [f32], scale: f32) {
        let (logits, padding) = row.split_at_mut(self.settings.classes);
        padding.fill(0.0);
        let target = match self.target(position) {
            Ok(target) => target,
            Err(value) => return logits.fill(value),
        };
        let Sums { largest, total, mass, .. } = self.sums(target, |class| logits[class]);
        for (class, logit) in logits.iter_mut().enumerate() {
            *logit = (f64::from((*logit - largest).exp()) * mass / total - self.factor(target, class)) as f32 * scale;
        }
    }

    /// Calls `edit` with each position and its logits, side by side.
    fn edit_positions<T: Number>(&self, logits: &mut [T], edit: impl Fn(usize, &mut [f32]) + Sync) {
        let Self { width, inner, .. } = *self;
        if inner == 1 || logits.is_empty() {
            return edit_rows(logits, width, self.work(), edit);
        }
        let run = items_per_task(self.work());
        for (outer, planes) in logits.chunks_mut(width * inner).enumerate() {
            let mut planes: Vec<_> = planes.chunks_mut(inner).map(|plane| plane.chunks_mut(run)).collect();
            let tasks = pieces(outer * inner..(outer + 1) * inner, run)
                .map(|positions| (positions, Vec::from_iter(planes.iter_mut().filter_map(Iterator::next))));
            for_each(tasks, inner * self.work(), |(positions, mut runs)| {
                let mut row = vec![0.0; width];
                for (at, position) in positions.enumerate() {
                    row.iter_mut().zip(&runs).for_each(|(logit, run)| *logit = run[at].widen());
                    edit(position, &mut row);
                    row.iter().zip(&mut runs).for_each(|(&slope, run)| run[at] = T::narrow(slope));
                }
            });
        }
    }
}

pub fn losses<T: Number>(kernel: &WeightedCrossEntropy, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [losses] = exactly_mut(outputs);
    Problem::new(kernel.0, &inputs[0], &inputs[1..]).write_losses(inputs[0].slice::<T>(), losses);
}

pub fn to_gradient(kernel: &WeightedCrossEntropyToGradient, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let (logits, losses) = outputs.split_first_mut().expect("the logits are an output");
    let (problem, dlosses) = (Problem::new(kernel.0, logits, &inputs[1..]), inputs[0].slice::<f32>());
    assert!([[1], [problem.positions]].contains(&row_major(&inputs[0])));
    let stride = usize::from(dlosses.len() > 1);
    with_float!(logits.dtype, T => {
        if let [losses] = losses {
            problem.write_losses(logits.slice::<T>(), losses);
        }
        problem.edit_positions(logits.slice::<T>(), |position, row| {
            problem.make_gradient(position, row, dlosses[position * stride]);
        });
    });
}
