//! Visiting a strided array's elements in the order in which the output lies in memory.

use std::ops::Range;

use ebbtide_device::{Layout, Shape};

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: usize,
}

/// Maps *positions*, which count the output's elements in memory order, to offsets in one array.
#[derive(Clone, Copy)]
pub struct Walk {
    /// Innermost first. Axes that continue each other are joined, so a dense array has one.
    axes: [Axis; Shape::MAX_RANK],
    rank: usize,
}

impl Walk {
    /// `order` has the output's axes, outermost first.
    pub fn new(array: &Layout, order: &[usize]) -> Self {
        let mut axes = [Axis { size: 1, stride: 1 }; Shape::MAX_RANK];
        let mut rank = 0;
        for &axis in order.iter().rev().filter(|&&axis| array.shape[axis] > 1) {
            let next = Axis { size: array.shape[axis], stride: array.strides[axis] };
            match axes[..rank].last_mut() {
                Some(inner) if inner.size * inner.stride == next.stride => inner.size *= next.size,
                _ => {
                    axes[rank] = next;
                    rank += 1;
                }
            }
        }
        Self { axes, rank: rank.max(1) }
    }

    pub fn offset(&self, position: usize) -> usize {
        self.locate(position).1
    }

    /// A position's index along each axis, and its offset.
    fn locate(&self, mut position: usize) -> ([usize; Shape::MAX_RANK], usize) {
        let (mut indices, mut offset) = ([0; Shape::MAX_RANK], 0);
        for (index, axis) in indices.iter_mut().zip(&self.axes[..self.rank]) {
            (*index, position) = (position % axis.size, position / axis.size);
            offset += *index * axis.stride;
        }
        (indices, offset)
    }

    /// Cuts `len` positions from `start` into runs along the innermost axis. `visit` gets each run's first offset, and
    /// its place among the `len`.
    #[inline]
    fn runs(&self, start: usize, len: usize, mut visit: impl FnMut(usize, Range<usize>)) {
        let (mut indices, offset) = self.locate(start);
        let inner = self.axes[0];
        let mut done = len.min(inner.size - indices[0]);
        visit(offset, 0..done);
        let mut line = offset - indices[0] * inner.stride;
        while done < len {
            for (index, axis) in indices[1..].iter_mut().zip(&self.axes[1..]) {
                *index += 1;
                line += axis.stride;
                if *index < axis.size {
                    break;
                }
                *index = 0;
                line -= axis.size * axis.stride;
            }
            let end = len.min(done + inner.size);
            visit(line, done..end);
            done = end;
        }
    }

    /// Fills `block` with the offsets of the positions from `start`.
    pub fn offsets(&self, start: usize, block: &mut [usize]) {
        self.runs(start, block.len(), |first, run| {
            block[run].iter_mut().enumerate().for_each(|(step, offset)| *offset = first + step * self.axes[0].stride);
        });
    }

    /// Fills `block` with the positions from `start`. `values` begins at the offset `base`.
    pub fn gather<S: Copy, D: Copy>(
        &self,
        (values, base): (&[S], usize),
        start: usize,
        block: &mut [D],
        convert: impl Fn(S) -> D,
    ) {
        let stride = self.axes[0].stride;
        self.runs(start, block.len(), |offset, run| {
            let (from, to) = (&values[offset - base..], &mut block[run]);
            match stride {
                0 => to.fill(convert(from[0])),
                1 => to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from)),
                _ => to.iter_mut().zip(from.iter().step_by(stride)).for_each(|(to, &from)| *to = convert(from)),
            }
        });
    }

    /// Writes `block` to the positions from `start`. `values` begins at the offset `base`.
    pub fn scatter<S: Copy, D>(
        &self,
        (values, base): (&mut [D], usize),
        start: usize,
        block: &[S],
        convert: impl Fn(S) -> D,
    ) {
        let stride = self.axes[0].stride;
        self.runs(start, block.len(), |offset, run| {
            let (from, to) = (&block[run], &mut values[offset - base..]);
            match stride {
                1 => to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from)),
                _ => to.iter_mut().step_by(stride).zip(from).for_each(|(to, &from)| *to = convert(from)),
            }
        });
    }
}
