//! The sizes that a photo or a mask may have.

const MAX_SIDE: usize = 65_535;
const MAX_PIXELS: usize = 1 << 28;

/// Says why an image of this size is refused, if it is.
pub(crate) fn check_size([width, height]: [usize; 2]) -> Result<(), String> {
    if width == 0 || height == 0 {
        Err(format!("an image of {width}x{height} has no pixels"))
    } else if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        Err(format!("{width}x{height} is past the limit of {MAX_SIDE} pixels a side and {MAX_PIXELS} in all"))
    } else {
        Ok(())
    }
}
