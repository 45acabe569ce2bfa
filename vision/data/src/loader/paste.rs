//! Copy-paste (Ghiasi et al. 2021): objects of one sample, laid over another.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::{Mask, Photo, Result, Sample, Target};

/// An object that takes more than one part in this many of the frame would hide the scene.
const LARGEST_PASTED: usize = 8;
/// An object of which less than one part in this many stays in sight is dropped.
const LEAST_IN_SIGHT: usize = 10;

/// Keeps each object with a chance of a half.
pub(super) fn pick(Sample { photo, target }: Sample, random: &mut ChaCha8Rng) -> Sample {
    let mut picked = Target::default();
    for (bbox, label, mask) in objects(target).filter(|_| random.random()) {
        picked.push(bbox, label, mask);
    }
    Sample { photo, target: picked }
}

/// The two have one size. The objects underneath lose the pixels that are covered.
pub(super) fn paste(Sample { photo, target }: Sample, donor: Sample) -> Result<Sample> {
    let (name, size @ [width, height]) = (photo.name().to_owned(), photo.size());
    let fits = |mask: &Mask| (1..=width * height / LARGEST_PASTED).contains(&mask.area());
    let pasted: Vec<_> = objects(donor.target).filter(|(_, _, mask)| fits(mask)).collect();
    let (mut rgb, mut covered) = (photo.into_rgb(), vec![false; width * height]);
    let (pixels, source) = (rgb.as_chunks_mut::<3>().0, donor.photo.rgb().as_chunks::<3>().0);
    for (_, _, mask) in &pasted {
        let [_, top, _, rows] = mask.window();
        for y in top..top + rows {
            for at in mask.columns_in_row(y).map(|x| y * width + x) {
                (pixels[at], covered[at]) = (source[at], true);
            }
        }
    }
    let cover = Mask::from_fn(size, [0, 0, width, height], |x, y| covered[y * width + x]);

    let mut all = Target::default();
    for (bbox, label, mask) in objects(target) {
        let (area, hidden) = (mask.area(), mask.overlap(&cover));
        if hidden == 0 {
            all.push(bbox, label, mask);
        } else if (area - hidden) * LEAST_IN_SIGHT >= area {
            let rest = Mask::from_fn(size, mask.window(), |x, y| !covered[y * width + x] && mask.get(x, y));
            all.push(if rest.window() == mask.window() { bbox } else { rest.bbox() }, label, rest);
        }
    }
    pasted.into_iter().for_each(|(bbox, label, mask)| all.push(bbox, label, mask));
    Ok(Sample { photo: Photo::new(name, width, height, rgb)?, target: all })
}

fn objects(Target { boxes, labels, masks }: Target) -> impl Iterator<Item = ([f32; 4], u32, Mask)> {
    boxes.into_iter().zip(labels).zip(masks).map(|((bbox, label), mask)| (bbox, label, mask))
}
