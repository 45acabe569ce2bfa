//! Assertions of the shapes and layouts that kernels rely on.

use ebbtide_device::{Array, HostInput};

#[track_caller]
pub fn exactly<T, const N: usize>(arrays: &[T]) -> &[T; N] {
    assert_eq!(arrays.len(), N, "a kernel got the wrong number of inputs");
    arrays.try_into().unwrap()
}

#[track_caller]
pub fn exactly_mut<T, const N: usize>(arrays: &mut [T]) -> &mut [T; N] {
    assert_eq!(arrays.len(), N, "a kernel got the wrong number of outputs");
    arrays.try_into().unwrap()
}

/// The shape of a row-major array.
#[track_caller]
pub fn row_major<const N: usize>(array: &Array) -> [usize; N] {
    assert!(array.is_contiguous(), "a kernel needs a row-major array, and got {array:?}");
    array.dims()
}

/// The number of elements of an array that is read as flat.
#[track_caller]
pub fn dense(array: &Array) -> usize {
    assert!(array.layout().is_dense(), "a kernel needs a dense array, and got {array:?}");
    array.count()
}

/// The values of an `f32` array with one for each channel.
#[track_caller]
pub fn per_channel<'a>(input: &HostInput<'a>, channels: usize) -> &'a [f32] {
    assert_eq!(row_major(input), [channels]);
    input.slice()
}

/// The shape of a channels-last map: a row of `channels` values for each pixel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MapShape {
    pub images: usize,
    pub channels: usize,
    /// Height and width.
    pub size: [usize; 2],
}

impl MapShape {
    #[track_caller]
    pub fn of(array: &Array) -> Self {
        assert!(array.is_channels_last(), "a kernel needs a channels-last map, and got {array:?}");
        let [images, channels, height, width] = array.dims();
        Self { images, channels, size: [height, width] }
    }

    pub fn pixels(&self) -> usize {
        self.images * self.size[0] * self.size[1]
    }

    /// A pixel's image, row and column.
    pub fn locate(&self, pixel: usize) -> (usize, [usize; 2]) {
        let line = pixel / self.size[1];
        (line / self.size[0], [line % self.size[0], pixel % self.size[1]])
    }

    /// The index of a pixel's first channel.
    pub fn offset(&self, image: usize, [row, column]: [usize; 2]) -> usize {
        ((image * self.size[0] + row) * self.size[1] + column) * self.channels
    }

    /// A pixel's channels.
    pub fn pixel<'a, T>(&self, values: &'a [T], image: usize, position: [usize; 2]) -> &'a [T] {
        &values[self.offset(image, position)..][..self.channels]
    }
}
