//! Following a view of an elementwise op's output back to one of its operands, so that the two ops can be one.

use smallvec::SmallVec;

use crate::{Layout, Shape};

/// Why strides cannot follow a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// They may once this axis of the view is [split](Layout::split).
    Crosses {
        axis: usize,
        inner: usize,
    },
    Irregular,
}

/// Neighbouring axes that both the output and the operand cross in even steps.
struct Run {
    size: usize,
    in_output: usize,
    in_operand: usize,
    /// The last position along it that the view reaches.
    reach: usize,
}

impl Layout {
    /// With `axis` as two axes, of which the second has `inner` positions. `None` if there would be too many.
    pub fn split(&self, axis: usize, inner: usize) -> Option<Self> {
        let with = |values: &Shape, pair: [usize; 2]| [&values[..axis], &pair, &values[axis + 1..]].concat().into();
        let (size, stride) = (self.shape[axis], self.strides[axis]);
        (self.shape.len() < Shape::MAX_RANK).then(|| Self {
            shape: with(&self.shape, [size / inner, inner]),
            strides: with(&self.strides, [stride * inner, stride]),
            offset: self.offset,
        })
    }

    /// For this view of a dense `output`, which is not empty, the view of `operand` that each element comes from.
    pub fn through(&self, output: &Self, operand: &Self) -> Result<Self, Obstacle> {
        if operand.matches(output) {
            return Ok(Self { offset: self.offset + operand.offset, ..*self });
        } else if self.offset == 0 && self.matches(output) {
            return Ok(*operand);
        }
        let mut runs = SmallVec::<[Run; Shape::MAX_RANK]>::new();
        for &axis in output.order().iter().rev().filter(|&&axis| output.shape[axis] > 1) {
            let (size, in_output, in_operand) = (output.shape[axis], output.strides[axis], operand.strides[axis]);
            match runs.last_mut() {
                Some(inner) if inner.in_operand * inner.size == in_operand => inner.size *= size,
                _ => runs.push(Run { size, in_output, in_operand, reach: 0 }),
            }
        }
        let mut view = Self { offset: operand.offset, ..*self };
        for run in &mut runs {
            run.reach = self.offset / run.in_output % run.size;
            view.offset += run.reach * run.in_operand;
        }
        for axis in (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1 && self.strides[axis] > 0) {
            let (size, stride) = (self.shape[axis], self.strides[axis]);
            let run = runs.iter_mut().rfind(|run| run.in_output <= stride && stride.is_multiple_of(run.in_output));
            let run = run.ok_or(Obstacle::Irregular)?;
            let step = stride / run.in_output;
            run.reach += (size - 1) * step;
            if run.reach >= run.size {
                let inner = run.size / step;
                let is_even = inner > 1 && inner < size && inner * step == run.size && size.is_multiple_of(inner);
                return Err(if is_even { Obstacle::Crosses { axis, inner } } else { Obstacle::Irregular });
            }
            view.strides[axis] = step * run.in_operand;
        }
        Ok(view)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::{RngExt, SeedableRng, seq::SliceRandom};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::layout::tests::positions;

    fn shuffled(shape: Shape, rng: &mut ChaCha8Rng) -> Layout {
        let mut order = Shape::from_iter(0..shape.len());
        order.shuffle(rng);
        Layout::in_order(shape, &order)
    }

    #[test]
    fn a_view_through_an_op_reads_what_the_op_would_have() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let (mut followed, mut splits) = (0, 0);
        for _ in 0..5000 {
            let shape: Shape = (0..3).map(|_| rng.random_range(1..7)).collect();
            let (output, mut operand) = (shuffled(shape, &mut rng), shuffled(shape, &mut rng));
            operand.strides[rng.random_range(0..3)] *= rng.random_range(0..3);
            operand.offset = rng.random_range(0..3);
            let sources: HashMap<_, _> = positions(&output).into_iter().zip(positions(&operand)).collect();

            let [a, b, c] = shape[..] else { unreachable!() };
            let seen = [shape, [a * b, c].into(), [c, b * a].into(), [a * b * c].into()][rng.random_range(0..4)];
            let (whole, axis) = (shuffled(seen, &mut rng), rng.random_range(0..seen.len()));
            let (start, step) = (rng.random_range(0..seen[axis]) * rng.random_range(0..2), rng.random_range(1..3));
            let mut view = whole.slice(axis, start, (seen[axis] - start).div_ceil(step), step);
            let expected = Vec::from_iter(positions(&view).iter().map(|position| sources[position]));
            while let Err(Obstacle::Crosses { axis, inner }) = view.through(&output, &operand) {
                view = view.split(axis, inner).unwrap();
                splits += 1;
            }
            if let Ok(found) = view.through(&output, &operand) {
                assert_eq!(positions(&found), expected, "{view:?} of {output:?} from {operand:?}");
                followed += 1;
            }
        }
        assert!(followed > 2500 && splits > 250, "{followed} and {splits}");
    }
}
