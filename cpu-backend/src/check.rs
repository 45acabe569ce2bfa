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
    /// Depth, height and width.
    pub size: [usize; 3],
}

impl MapShape {
    #[track_caller]
    pub fn of(array: &Array) -> Self {
        assert!(array.is_channels_last(), "a kernel needs a channels-last map, and got {array:?}");
        let [images, channels, size @ ..] = array.shape.as_volume();
        Self { images, channels, size }
    }

    pub fn pixels_per_image(&self) -> usize {
        self.size.iter().product()
    }

    pub fn pixels(&self) -> usize {
        self.images * self.pixels_per_image()
    }

    /// A pixel's image, and its slice, row and column.
    #[inline]
    pub fn locate(&self, pixel: usize) -> (usize, [usize; 3]) {
        let [depth, height, width] = self.size;
        let (line, column) = (pixel / width, pixel % width);
        let (plane, row) = (line / height, line % height);
        // Images are spared a division.
        if depth == 1 { (plane, [0, row, column]) } else { (plane / depth, [plane % depth, row, column]) }
    }

    /// The index of a pixel's first channel.
    pub fn offset(&self, image: usize, [slice, row, column]: [usize; 3]) -> usize {
        (((image * self.size[0] + slice) * self.size[1] + row) * self.size[2] + column) * self.channels
    }

    /// A pixel's channels.
    pub fn pixel<'a, T>(&self, values: &'a [T], image: usize, position: [usize; 3]) -> &'a [T] {
        &values[self.offset(image, position)..][..self.channels]
    }
}
