/// A height and a width. One number converts to both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair(pub [usize; 2]);

impl From<usize> for Pair {
    fn from(both: usize) -> Self {
        Self([both; 2])
    }
}

impl From<[usize; 2]> for Pair {
    fn from(pair: [usize; 2]) -> Self {
        Self(pair)
    }
}

/// How many times a window fits along each axis, unless it does not fit at all.
pub(super) fn window_count(
    input: [usize; 2],
    window: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
) -> Option<[usize; 2]> {
    let along = |axis: usize| {
        let room = (input[axis] + 2 * padding[axis]).checked_sub(window[axis]).filter(|_| window[axis] > 0)?;
        Some(room.checked_div(stride[axis])? + 1)
    };
    Some([along(0)?, along(1)?])
}
