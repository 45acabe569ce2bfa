use std::cmp::Reverse;

use crate::Shape;

/// Where a tensor's elements lie in its buffer. Strides and the offset count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Shape,
    pub strides: Shape,
    pub offset: usize,
}

impl Layout {
    /// Without gaps, with the axes in memory in the given order, outermost first.
    pub fn in_order(shape: Shape, order: &[usize]) -> Self {
        Self::outwards(shape, order.iter().rev().copied())
    }

    /// The same, from the innermost axis.
    #[inline]
    fn outwards(shape: Shape, axes: impl Iterator<Item = usize>) -> Self {
        let mut strides = shape;
        let mut stride = 1_usize;
        for axis in axes {
            strides[axis] = stride;
            stride = stride.saturating_mul(shape[axis].max(1));
        }
        Self { shape, strides, offset: 0 }
    }

    /// Row-major.
    #[inline]
    pub fn contiguous(shape: Shape) -> Self {
        Self::outwards(shape, (0..shape.len()).rev())
    }

    /// A shape `[N, C, …]` that lies in memory as `[N, …, C]`.
    pub fn channels_last(shape: Shape) -> Self {
        Self::outwards(shape, [1].into_iter().chain((2..shape.len()).rev()).chain([0]))
    }

    /// The axes from the outermost in memory to the innermost.
    pub fn order(&self) -> Shape {
        let mut order = Shape::from_iter(0..self.shape.len());
        order.sort_by_key(|&axis| Reverse(self.strides[axis]));
        order
    }

    /// The same shape and order of axes, without gaps. Broadcast axes say nothing of order, so those give row-major.
    pub fn packed(&self) -> Self {
        if self.is_broadcast() { Self::contiguous(self.shape) } else { Self::in_order(self.shape, &self.order()) }
    }

    /// Whether some element appears at more than one position.
    #[inline]
    pub fn is_broadcast(&self) -> bool {
        self.shape.iter().zip(self.strides.iter()).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// Whether both put each element at the same distance from the first.
    #[inline]
    pub fn matches(&self, other: &Self) -> bool {
        let mut axes = self.shape.iter().zip(self.strides.iter().zip(other.strides.iter()));
        self.shape == other.shape
            && (axes.all(|(&size, (own, other))| size == 1 || own == other) || self.shape.contains(&0))
    }

    /// Whether it is row-major without gaps. Most are, and it takes no sorting to tell.
    #[inline]
    pub(crate) fn is_row_major(&self) -> bool {
        let mut next = 1_usize;
        self.shape.iter().zip(self.strides.iter()).rev().all(|(&size, &stride)| {
            let follows = size == 1 || stride == next;
            next = next.saturating_mul(size);
            follows
        })
    }

    /// Whether the elements fill their span exactly once, in any order of axes.
    pub fn is_dense(&self) -> bool {
        self.is_row_major() || self.matches(&self.packed())
    }

    /// Whether no two positions share an element, so that a kernel may write through it.
    pub fn is_writable(&self) -> bool {
        let mut reach = 0;
        self.is_row_major()
            || self.shape.count() == 0
            || self.order().iter().rev().filter(|&&axis| self.shape[axis] > 1).all(|&axis| {
                let clear = self.strides[axis] > reach;
                reach += (self.shape[axis] - 1) * self.strides[axis];
                clear
            })
    }

    /// Elements from the first to the last, gaps included.
    #[inline]
    pub fn span(&self) -> usize {
        if self.shape.count() == 0 {
            return 0;
        }
        1 + self.shape.iter().zip(self.strides.iter()).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        let pick = |values: &Shape| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    /// `len` positions of `axis`, `step` apart, from `start`.
    pub fn slice(mut self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        self.offset += start * self.strides[axis];
        self.shape[axis] = len;
        self.strides[axis] *= step;
        self
    }

    pub fn broadcast_to(&self, shape: Shape) -> Option<Self> {
        if self.shape.broadcast(&shape)? != shape {
            return None;
        }
        let added = shape.len() - self.shape.len();
        let stride = |axis: usize| match axis.checked_sub(added) {
            Some(own) if self.shape[own] == shape[axis] => self.strides[own],
            _ => 0,
        };
        Some(Self { shape, strides: (0..shape.len()).map(stride).collect(), offset: self.offset })
    }

    /// The same elements in the same row-major order under another shape, if strides can express that.
    pub fn reshape(&self, shape: Shape) -> Option<Self> {
        let mut view = Self { offset: self.offset, ..Self::contiguous(shape) };
        if shape.count() == 0 || self.is_row_major() {
            return Some(view);
        }
        let mut old = self.shape.iter().zip(self.strides.iter()).rev().filter(|&(&size, _)| size > 1);
        // The run of evenly spaced elements that the new axes are being cut from.
        let (mut left, mut stride) = (1, 1);
        for axis in (0..shape.len()).rev() {
            while left % shape[axis] != 0 {
                let (&size, &next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left {
                    return None;
                }
                left *= size;
            }
            view.strides[axis] = stride;
            stride *= shape[axis];
            left /= shape[axis];
        }
        Some(view)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use rand::{RngExt, SeedableRng, seq::SliceRandom};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    pub fn positions(layout: &Layout) -> Vec<usize> {
        layout.shape.iter().zip(layout.strides.iter()).fold(vec![layout.offset], |outer, (&size, &stride)| {
            outer.iter().flat_map(|first| (0..size).map(move |i| first + i * stride)).collect()
        })
    }

    #[test]
    fn a_reshaped_view_visits_the_same_elements() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut views = 0;
        for _ in 0..2000 {
            let shape: Shape = (0..4).map(|_| rng.random_range(1..5)).collect();
            let mut order = [0, 1, 2, 3];
            order.shuffle(&mut rng);
            let layout = Layout::in_order(shape, &order).slice(1, 0, shape[1].div_ceil(2), rng.random_range(1..3));
            let [a, b, c, d] = layout.shape[..] else { unreachable!() };
            for shape in [Shape::from([a * b, 1, c * d]), [a, c, b, d].into(), [a, b * c, d].into()] {
                if let Some(view) = layout.reshape(shape) {
                    assert_eq!(positions(&view), positions(&layout), "{layout:?} as {shape:?}");
                    views += 1;
                }
            }
        }
        assert!(views > 1000);
    }

    #[test]
    fn dense_and_writable_follow_from_the_positions() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut dense = 0;
        for _ in 0..5000 {
            let [shape, strides] = [4, 7].map(|end| Shape::from_iter((0..3).map(|_| rng.random_range(0..end))));
            let layout = Layout { shape, strides, offset: 0 };
            let mut sorted = positions(&layout);
            sorted.sort_unstable();
            assert_eq!(layout.is_dense(), sorted.iter().copied().eq(0..sorted.len()), "{layout:?}");
            assert!(!layout.is_writable() || sorted.is_sorted_by(|a, b| a < b), "{layout:?}");
            dense += usize::from(layout.is_dense() && sorted.len() > 1);
        }
        assert!(dense > 50);
    }

    #[test]
    fn row_major_data_reshapes_freely_and_channels_last_data_does_not() {
        assert!(Layout::contiguous([2, 3, 4].into()).reshape([4, 6].into()).is_some());
        let map = Layout::channels_last([2, 3, 4, 5].into());
        assert!(map.reshape([2, 3, 20].into()).is_some());
        assert!(map.reshape([2, 60].into()).is_none());
    }

    #[test]
    fn tells_dense_writable_and_broadcast_apart() {
        let map = Layout::channels_last([2, 3, 4, 1].into());
        assert!(map.is_dense() && map.is_writable());
        let strided = map.slice(2, 0, 2, 2);
        assert!(!strided.is_dense() && strided.is_writable());
        let repeated = map.broadcast_to([2, 3, 4, 5].into()).unwrap();
        assert!(!repeated.is_dense() && !repeated.is_writable());
    }
}
