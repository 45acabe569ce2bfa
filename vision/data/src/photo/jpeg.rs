//! What a JPEG file's markers tell without decoding it.

use std::io::{self, Read};

use image::metadata::Orientation;

use super::{Header, Pages};

pub(crate) const JPEG_START: &[u8] = &[0xFF, 0xD8];
pub(super) const JPEG_END: &[u8] = &[0xFF, 0xD9];
const START_OF_SCAN: u8 = 0xDA;

/// The decoder would read the whole file and build its Huffman tables, which dwarfs the rest of a large check.
pub(super) fn read_header(mut reader: impl Read) -> io::Result<Option<Header>> {
    let mut start = [0; 2];
    reader.read_exact(&mut start)?;
    if start != JPEG_START {
        return Ok(None);
    }
    let (mut size, mut orientation, mut has_scan) = (None, None, false);
    walk_segments(reader, |marker, body| match (marker, body) {
        // A baseline, extended or progressive frame of 8 bits.
        (0xC0..=0xC2, &[8, a, b, c, d, ..]) => size = Some([[c, d], [a, b]].map(u16::from_be_bytes).map(usize::from)),
        (0xE1, [b'E', b'x', b'i', b'f', 0, 0, exif @ ..]) => orientation = Orientation::from_exif_chunk(exif),
        (START_OF_SCAN, _) => has_scan = true,
        _ => {}
    })?;
    let orientation = orientation.unwrap_or(Orientation::NoTransforms);
    let header = |stored_size| Header { stored_size, orientation, is_deep: false, pages: Pages::One };
    Ok(size.filter(|_| has_scan).map(header))
}

/// The decoder fills what is missing from a JPEG with grey and says nothing, so look for the end marker.
pub(super) fn is_cut_short(bytes: &[u8]) -> bool {
    let Some(rest) = bytes.strip_prefix(JPEG_START) else { return false };
    // Step over the segments, where a thumbnail has an end marker of its own.
    let Ok(walked) = walk_segments(rest, |_, _| ()) else { return true };
    !rest[walked..].windows(2).rev().any(|pair| pair == JPEG_END)
}

/// Visits each segment's marker and body, up to the first scan or to whatever is no segment, and gives their length in
/// bytes. The reader stands after [`JPEG_START`].
fn walk_segments(mut reader: impl Read, mut visit: impl FnMut(u8, &[u8])) -> io::Result<usize> {
    let (mut walked, mut head, mut body) = (0, [0; 4], Vec::new());
    while reader.read_exact(&mut head).is_ok()
        && let [0xFF, marker @ 0xC0..=0xFE, high, low] = head
    {
        body.resize(usize::from(u16::from_be_bytes([high, low])).saturating_sub(2), 0);
        reader.read_exact(&mut body)?;
        visit(marker, &body);
        walked += head.len() + body.len();
        if marker == START_OF_SCAN {
            break;
        }
    }
    Ok(walked)
}
