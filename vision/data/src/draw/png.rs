//! PNG files, written a row at a time.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use ebbtide_device::AtomicFile;
use png::{BitDepth, ColorType, Compression, Encoder};

use crate::photo::check_size;
use crate::{Detection, Error, Mask, Result};

/// Writes a grey PNG of the mask's image: 255 on the object and 0 elsewhere.
pub fn save_mask(mask: &Mask, path: impl AsRef<Path>) -> Result<()> {
    save_rows(path.as_ref(), mask.image_size(), ColorType::Grayscale, BitDepth::Eight, |y, row| {
        row.fill(0);
        mask.columns_in_row(y).for_each(|x| row[x] = u8::MAX);
    })
}

/// Writes one grey PNG for a photo of `[width, height]`: 0 on the background, and `n` on `detections[n - 1]`. Where
/// they overlap, the earlier wins. It has 8 bits a pixel for up to 255 detections, and 16 for up to 65,535.
pub fn save_instance_ids(image_size: [usize; 2], detections: &[Detection], path: impl AsRef<Path>) -> Result<()> {
    let (path, [width, height]) = (path.as_ref(), image_size);
    let refuse = |cause: String| Error::io(path)(io::Error::other(cause));
    check_size(image_size).map_err(refuse)?;
    let count = u16::try_from(detections.len()).map_err(|_| refuse("a PNG holds at most 65,535 ids".into()))?;
    if detections.iter().any(|detection| detection.image_size() != image_size) {
        return Err(refuse(format!("a detection is not for a {width}x{height} image")));
    }
    let mut ids = vec![0; width * height];
    for (id, detection) in (1..=count).zip(detections).rev() {
        let mask = detection.mask();
        let [_, top, _, rows] = mask.window();
        (top..top + rows).for_each(|y| mask.columns_in_row(y).for_each(|x| ids[y * width + x] = id));
    }
    let (depth, bytes) = if count > 255 { (BitDepth::Sixteen, 2) } else { (BitDepth::Eight, 1) };
    save_rows(path, image_size, ColorType::Grayscale, depth, |y, row| {
        for (pixel, id) in row.chunks_exact_mut(bytes).zip(&ids[y * width..]) {
            pixel.copy_from_slice(&id.to_be_bytes()[2 - bytes..]);
        }
    })
}

pub(super) fn save_rows(
    path: &Path,
    [width, height]: [usize; 2],
    colour: ColorType,
    depth: BitDepth,
    mut fill_row: impl FnMut(usize, &mut [u8]),
) -> Result<()> {
    let mut write = || {
        let mut file = BufWriter::new(AtomicFile::create(path)?);
        let mut encoder = Encoder::new(&mut file, width as u32, height as u32);
        encoder.set_color(colour);
        encoder.set_depth(depth);
        encoder.set_compression(Compression::Fast);
        let mut writer = encoder.write_header()?;
        let mut rows = writer.stream_writer()?;
        let mut row = vec![0; width * colour.samples() * depth as usize / 8];
        for y in 0..height {
            fill_row(y, &mut row);
            rows.write_all(&row)?;
        }
        rows.finish()?;
        writer.finish()?;
        file.into_inner()?.commit_without_sync()
    };
    write().map_err(Error::io(path))
}
