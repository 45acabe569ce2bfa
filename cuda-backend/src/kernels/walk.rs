//! The order in which an elementwise kernel visits its arrays: that of the output's memory, over the fewest axes.

use ebbtide_device::{Layout, Shape};
use smallvec::{SmallVec, smallvec};

use super::divisor::divisor;

/// Axes run from the innermost out, and there is at least one.
pub(super) struct Walk {
    pub sizes: SmallVec<[usize; Shape::MAX_RANK]>,
    /// Axis by axis, one for each array.
    strides: SmallVec<[usize; 32]>,
    arrays: usize,
}

impl Walk {
    /// Joins the neighbouring axes that every array crosses in even steps. The first array is the output.
    pub fn new(layouts: impl IntoIterator<Item = Layout>) -> Self {
        let layouts = SmallVec::<[_; 6]>::from_iter(layouts);
        let mut walk = Self { sizes: SmallVec::new(), strides: SmallVec::new(), arrays: layouts.len() };
        for &axis in layouts[0].order().iter().rev().filter(|&&axis| layouts[0].shape[axis] != 1) {
            let (size, strides) = (layouts[0].shape[axis], layouts.iter().map(|layout| layout.strides[axis]));
            let inner = walk.strides.rchunks(walk.arrays).next().unwrap_or_default();
            match walk.sizes.last_mut() {
                Some(last) if inner.iter().map(|stride| stride * *last).eq(strides.clone()) => *last *= size,
                _ => {
                    walk.sizes.push(size);
                    walk.strides.extend(strides);
                }
            }
        }
        if walk.sizes.is_empty() {
            (walk.sizes, walk.strides) = (smallvec![1], smallvec![0; walk.arrays]);
        }
        walk
    }

    pub fn count(&self) -> usize {
        self.sizes.iter().product()
    }

    /// Whether each run of `array` along the innermost axis is dense, and starts a multiple of `multiple` elements in.
    pub fn has_aligned_runs(&self, array: usize, multiple: usize) -> bool {
        let mut strides = self.strides[array..].iter().step_by(self.arrays);
        strides.next() == Some(&1) && strides.all(|stride| stride.is_multiple_of(multiple))
    }

    /// The kernels' `Walk`.
    pub fn words(&self) -> SmallVec<[u64; 128]> {
        let mut words: SmallVec<_> = smallvec![self.count() as u64, self.sizes.len() as u64];
        words.extend(self.sizes.iter().flat_map(|&size| divisor(size)));
        words.resize(2 + 3 * Shape::MAX_RANK, 0);
        words.extend(self.strides.iter().map(|&stride| stride as u64));
        words.resize(2 + (3 + self.arrays) * Shape::MAX_RANK, 0);
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn axes(layouts: &[Layout; 2]) -> Vec<(usize, [usize; 2])> {
        let walk = Walk::new(*layouts);
        walk.sizes.iter().copied().zip(walk.strides.as_chunks().0.iter().copied()).collect()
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
        let walk = Walk::new([rows(8), rows(12), Layout::contiguous([4, 16].into()).slice(1, 0, 8, 2)]);
        assert!(walk.has_aligned_runs(0, 8) && walk.has_aligned_runs(1, 4));
        assert!(!walk.has_aligned_runs(1, 8) && !walk.has_aligned_runs(2, 4));
    }
}
