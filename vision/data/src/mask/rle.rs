//! COCO's run-length encoding: alternating counts of background and object pixels, down each column in turn.

use super::{Canvas, Mask};
use crate::photo::check_size;
use crate::{Error, Result};

impl Mask {
    /// Decodes COCO's plain run lengths, which must cover the image exactly.
    pub fn from_rle(image_size: [usize; 2], counts: &[u32]) -> Result<Self> {
        check_size(image_size).map_err(Error::Mask)?;
        let [width, height] = image_size;
        let total: u64 = counts.iter().copied().map(u64::from).sum();
        if total != (width * height) as u64 {
            return Err(Error::Mask(format!("the runs cover {total} pixels, not those of a {width}x{height} image")));
        }
        let mut crossings = Vec::new();
        let mut at = 0;
        for &[gap, run] in counts.as_chunks().0 {
            at += gap as usize;
            let end = at + run as usize;
            while at < end {
                let (x, y) = (at / height, at % height);
                let length = (end - at).min(height - y);
                crossings.extend([[x, y], [x, y + length]]);
                at += length;
            }
        }
        let [(left, right), (top, bottom)] = [0, 1].map(|axis| {
            let all = crossings.iter().map(|crossing| crossing[axis]);
            (all.clone().min().unwrap_or(0), all.max().unwrap_or(0))
        });
        let window = [left, top, right + 1 - left, bottom - top];
        Ok(Self::from_canvas(&Canvas::from_crossings(crossings.into_iter(), window), image_size))
    }

    /// Decodes the string form of COCO's run lengths.
    pub fn from_compressed_rle(image_size: [usize; 2], text: &str) -> Result<Self> {
        let counts = decompress(text).ok_or_else(|| Error::Mask("the compressed run lengths are damaged".into()))?;
        Self::from_rle(image_size, &counts)
    }

    /// COCO's plain run lengths.
    pub fn to_rle(&self) -> Vec<u32> {
        let [left, top, width, height] = self.window;
        let total = self.image_size[0] * self.image_size[1];
        let mut changes = Vec::new();
        for y in top..=top + height {
            for x in (left..left + width).step_by(32) {
                let mut changed = self.word(x, y) ^ self.word(x, y.wrapping_sub(1));
                while changed != 0 {
                    changes.push((x + changed.trailing_zeros() as usize) * self.image_size[1] + y);
                    changed &= changed - 1;
                }
            }
        }
        changes.sort_unstable();
        // A run that leaves the foot of one column and enters the head of the next changes twice in one place.
        let ends = changes.chunk_by(|a, b| a == b).filter(|same| same.len() == 1).map(|same| same[0]);
        let mut start = 0;
        ends.filter(|&end| end < total)
            .chain([total])
            .map(|end| (end - std::mem::replace(&mut start, end)) as u32)
            .collect()
    }

    /// The string form of COCO's run lengths, as results files hold it.
    pub fn to_compressed_rle(&self) -> String {
        let counts = self.to_rle();
        let mut text = String::new();
        for (at, &count) in counts.iter().enumerate() {
            let mut rest = i64::from(count) - predicted(&counts[..at]);
            loop {
                let digit = rest as u8 & DIGIT;
                rest >>= 5;
                let done = rest == if digit & SIGN == 0 { 0 } else { -1 };
                text.push(char::from(b'0' + digit + if done { 0 } else { MORE }));
                if done {
                    break;
                }
            }
        }
        text
    }
}

// Each character carries five bits of a signed number, lowest first, and a flag for more to come.
const DIGIT: u8 = 0x1F;
const SIGN: u8 = 0x10;
const MORE: u8 = 0x20;

/// From the fourth on, a count is stored as its difference from the last count of its kind.
fn predicted(earlier: &[u32]) -> i64 {
    if let [_, .., same_kind, _] = earlier { i64::from(*same_kind) } else { 0 }
}

fn decompress(text: &str) -> Option<Vec<u32>> {
    let mut counts = Vec::new();
    let (mut value, mut shift) = (0, 0);
    for byte in text.bytes() {
        let code = byte.checked_sub(b'0').filter(|&code| code < 64 && shift < 40)?;
        value |= i64::from(code & DIGIT) << shift;
        shift += 5;
        if code & MORE == 0 {
            let signed = if code & SIGN == 0 { value } else { value - (1 << shift) };
            counts.push(u32::try_from(signed + predicted(&counts)).ok()?);
            (value, shift) = (0, 0);
        }
    }
    (shift == 0).then_some(counts)
}
