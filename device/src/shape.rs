use std::{
    fmt,
    ops::{Deref, DerefMut},
};

/// One number for each axis of a tensor. It reads as a slice.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    rank: usize,
    // Entries past `rank` stay zero, so that equality and hashing can be derived.
    values: [usize; Self::MAX_RANK],
}

impl Shape {
    /// The most axes that a tensor can have.
    pub const MAX_RANK: usize = 6;

    /// The number of elements in a tensor of this shape.
    #[track_caller]
    #[inline]
    pub fn count(&self) -> usize {
        match self.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)) {
            Some(count) if count <= isize::MAX as usize / 8 => count,
            _ => panic!("the shape {self:?} has more elements than can be addressed"),
        }
    }

    /// `[N, C, D, H, W]` for a map of one to three sides. Those that it lacks come first, and are 1.
    #[doc(hidden)]
    #[track_caller]
    pub fn as_volume(&self) -> [usize; 5] {
        match **self {
            [n, c, w] => [n, c, 1, 1, w],
            [n, c, h, w] => [n, c, 1, h, w],
            [n, c, d, h, w] => [n, c, d, h, w],
            _ => panic!("a map has 3 to 5 axes, got {self:?}"),
        }
    }

    /// For an order of axes, the order that undoes it.
    #[doc(hidden)]
    pub fn inverse_order(&self) -> Self {
        let mut inverse = Self::from_iter(0..self.len());
        inverse.sort_by_key(|&position| self[position]);
        inverse
    }

    /// The shape that both broadcast to, with their last axes aligned.
    pub fn broadcast(&self, other: &Self) -> Option<Self> {
        let (mut long, short) = if self.rank >= other.rank { (*self, other) } else { (*other, self) };
        for (size, &other) in long.iter_mut().rev().zip(short.iter().rev()) {
            if *size == 1 {
                *size = other;
            } else if other != 1 && other != *size {
                return None;
            }
        }
        Some(long)
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.values[..self.rank]
    }
}

impl DerefMut for Shape {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.values[..self.rank]
    }
}

impl FromIterator<usize> for Shape {
    #[track_caller]
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        let mut shape = Self::default();
        for value in values {
            assert!(shape.rank < Self::MAX_RANK, "a tensor has at most {} axes", Self::MAX_RANK);
            shape.values[shape.rank] = value;
            shape.rank += 1;
        }
        shape
    }
}

impl From<&[usize]> for Shape {
    #[track_caller]
    fn from(values: &[usize]) -> Self {
        Self::from_iter(values.iter().copied())
    }
}

impl From<Vec<usize>> for Shape {
    #[track_caller]
    fn from(values: Vec<usize>) -> Self {
        Self::from_iter(values)
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    #[track_caller]
    fn from(values: [usize; N]) -> Self {
        Self::from_iter(values)
    }
}

impl<const N: usize> PartialEq<[usize; N]> for Shape {
    fn eq(&self, other: &[usize; N]) -> bool {
        **self == *other
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}
