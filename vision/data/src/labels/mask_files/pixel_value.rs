//! A mask's value, in the forms by which other files may know it.

use std::fmt;

pub(super) type Colour = [u8; 3];

pub(super) const BLACK: Colour = [0; 3];
/// The colour of index 255 in Pascal VOC's palette, which marks the borders that belong to no object.
pub(super) const VOID: Colour = [224, 224, 192];
/// Pascal VOC's number for pixels that are not to be judged.
pub(super) const IGNORED: u64 = 255;
/// The colour in which Matplotlib's `imsave` writes an array's zeros.
pub(super) const PLOTTED_ZERO: Colour = [68, 1, 84];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PixelValue {
    Number(u64),
    Colour(Colour),
    Indexed(u64, Colour),
}

impl PixelValue {
    /// The form in which it is the same in every file of a set. A palette may be a file's own, so its colours count.
    pub(super) fn canonical(self) -> Self {
        match self {
            Self::Indexed(index, colour) if voc_index(colour) == Some(index) => Self::Number(index),
            Self::Indexed(_, colour) | Self::Colour(colour) if colour == [colour[0]; 3] => {
                Self::Number(colour[0].into())
            }
            Self::Indexed(_, colour) => Self::Colour(colour),
            other => other,
        }
    }

    pub(super) fn is_white(self) -> bool {
        matches!(self.canonical(), Self::Number(0xFF | 0xFFFF))
    }
}

impl fmt::Display for PixelValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) | Self::Indexed(number, _) => number.fmt(f),
            Self::Colour([red, green, blue]) => write!(f, "#{red:02x}{green:02x}{blue:02x}"),
        }
    }
}

/// Pascal VOC's palette deals an index's bits out to red, green and blue in turn, from each one's top bit down.
pub(super) fn voc_index(colour: Colour) -> Option<u64> {
    let index: u64 = (0..24).map(|bit| u64::from(colour[bit % 3] >> (7 - bit / 3) & 1) << bit).sum();
    (index < 256).then_some(index)
}
