//! The order in which an elementwise kernel visits its arrays: that of the output's memory, over the fewest axes.

use ebbtide_device::{Layout, Shape};

use super::divisor::divisor;

/// The output and up to three operands.
pub(super) const MAX_ARRAYS: usize = 4;
const WORDS: usize = 3 + Shape::MAX_RANK * (3 + MAX_ARRAYS);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Axis {
    pub size: usize,
    pub strides: [usize; MAX_ARRAYS],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Walk {
    /// The innermost first.
    pub axes: [Axis; Shape::MAX_RANK],
    /// At least 1.
    pub rank: usize,
}

impl Walk {
    /// Joins the neighbouring axes that every array crosses in even steps. `strides[0]` are the output's.
    pub fn new(shape: Shape, strides: &[Shape]) -> Self {
        let mut walk = Self { axes: [Axis { size: 1, ..Axis::default() }; Shape::MAX_RANK], rank: 0 };
        let order = Layout { shape, strides: strides[0], offset: 0 }.order();
        for &axis in order.iter().rev().filter(|&&axis| shape[axis] != 1) {
            let strides = std::array::from_fn(|array| strides.get(array).map_or(0, |strides| strides[axis]));
            match walk.axes[..walk.rank].last_mut() {
                Some(inner) if inner.strides.map(|stride| stride * inner.size) == strides => inner.size *= shape[axis],
                _ => {
                    walk.axes[walk.rank] = Axis { size: shape[axis], strides };
                    walk.rank += 1;
                }
            }
        }
        Self { rank: walk.rank.max(1), ..walk }
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// Whether each run of `array` along the innermost axis is dense, and starts a multiple of `multiple` elements in.
    pub fn has_aligned_runs(&self, array: usize, multiple: usize) -> bool {
        let [inner, outer @ ..] = &self.axes;
        inner.strides[array] == 1 && outer.iter().all(|axis| axis.strides[array].is_multiple_of(multiple))
    }

    pub fn with_innermost_size(mut self, size: usize) -> Self {
        self.axes[0].size = size;
        self
    }

    /// The kernels' `Walk`, in packs of `width` elements, which divides the innermost size.
    pub fn words(&self, width: usize, packed: u64) -> [u64; WORDS] {
        let mut words = [0; WORDS];
        let (head, rest) = words.split_at_mut(3);
        let (sizes, strides) = rest.split_at_mut(3 * Shape::MAX_RANK);
        head.copy_from_slice(&[(self.count() / width) as u64, self.rank as u64, packed]);
        let in_packs = self.with_innermost_size(self.axes[0].size / width);
        for (index, axis) in in_packs.axes[..self.rank].iter().enumerate() {
            sizes.as_chunks_mut().0[index] = divisor(axis.size);
            strides.as_chunks_mut().0[index] = axis.strides.map(|stride| stride as u64);
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn walk(layouts: &[Layout]) -> Walk {
        Walk::new(layouts[0].shape, &layouts.iter().map(|layout| layout.strides).collect::<Vec<_>>())
    }

    fn axes(layouts: &[Layout]) -> Vec<(usize, [usize; 2])> {
        let walk = walk(layouts);
        walk.axes[..walk.rank].iter().map(|axis| (axis.size, [axis.strides[0], axis.strides[1]])).collect()
    }

    fn map() -> Layout {
        Layout::channels_last([2, 16, 3, 5].into())
    }

    #[test]
    fn arrays_in_the_same_order_are_flat() {
        assert_eq!(axes(&[map(), map()]), [(480, [1, 1])]);
        let odd = Layout::in_order([3, 1, 4, 5].into(), &[2, 0, 3, 1]);
        assert_eq!(axes(&[odd, odd]), [(60, [1, 1])]);
    }

    #[test]
    fn a_broadcast_leaves_the_axes_on_either_side_of_it() {
        let broadcast = |shape: &[usize]| Layout::contiguous(shape.into()).broadcast_to(map().shape).unwrap();
        assert_eq!(axes(&[map(), broadcast(&[16, 1, 1])]), [(16, [1, 1]), (30, [16, 0])]);
        assert_eq!(axes(&[map(), broadcast(&[2, 1, 1, 1])]), [(240, [1, 0]), (2, [240, 1])]);
        assert_eq!(axes(&[map(), broadcast(&[])]), [(480, [1, 0])]);
    }

    #[test]
    fn a_transposition_follows_the_output() {
        let rows = Layout::contiguous(map().shape);
        assert_eq!(axes(&[map(), rows]), [(16, [1, 15]), (15, [16, 1]), (2, [240, 240])]);
    }

    #[test]
    fn a_scalar_has_one_axis() {
        let scalar = Layout::contiguous(Shape::default());
        assert_eq!(axes(&[scalar, scalar]), [(1, [0, 0])]);
    }

    #[test]
    fn a_slice_has_aligned_runs_only_if_its_pitch_is_aligned() {
        let rows = |pitch: usize| Layout::contiguous([4, pitch].into()).slice(1, 0, 8, 1);
        let walk = walk(&[rows(8), rows(12), Layout::contiguous([4, 16].into()).slice(1, 0, 8, 2)]);
        assert!(walk.has_aligned_runs(0, 8) && walk.has_aligned_runs(1, 4));
        assert!(!walk.has_aligned_runs(1, 8) && !walk.has_aligned_runs(2, 4));
    }
}
