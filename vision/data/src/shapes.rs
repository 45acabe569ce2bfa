//! A generated data set that a detector learns in a few hundred steps.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::photo::check_size;
use crate::{Dataset, Mask, Photo, Result, Sample, Target};

const MIN_SIZE: usize = 16;
const MAX_SHAPES: usize = 4;

struct Kind {
    name: &'static str,
    colour: [u8; 3],
    /// Whether a point belongs to the shape, which spans -1 to 1 both ways.
    holds: fn(f32, f32) -> bool,
}

// Each is its own mirror image, so a flip keeps its class.
const KINDS: [Kind; 3] = [
    Kind { name: "ellipse", colour: [210, 60, 60], holds: |x, y| x * x + y * y <= 1.0 },
    Kind { name: "rectangle", colour: [60, 210, 60], holds: |_, _| true },
    Kind { name: "triangle", colour: [70, 90, 220], holds: |x, y| 2.0 * x.abs() <= y + 1.0 },
];

/// Square photos of one to four red ellipses, green rectangles and blue triangles on dark noise.
///
/// The shapes never overlap, their sides are about 1/5 to 1/2 of the photo's, and their masks and boxes are exact.
#[derive(Clone, Debug)]
pub struct Shapes {
    count: usize,
    size: usize,
    seed: u64,
    classes: [String; KINDS.len()],
}

impl Shapes {
    /// `count` photos of `size` × `size` pixels, drawn when asked for. Panics on a size under 16 or past a photo's limit.
    #[track_caller]
    pub fn new(count: usize, size: usize, seed: u64) -> Self {
        assert!(size >= MIN_SIZE, "Shapes::new: a size of {size} is under the least of {MIN_SIZE}");
        if let Err(cause) = check_size([size; 2]) {
            panic!("Shapes::new: {cause}");
        }
        Self { count, size, seed, classes: KINDS.map(|kind| kind.name.into()) }
    }

    /// Windows that do not touch. A try that hits an earlier window is dropped, so the first always stays.
    fn place(&self, random: &mut ChaCha8Rng) -> Vec<[usize; 4]> {
        let wanted = random.random_range(1..=MAX_SHAPES);
        let mut windows: Vec<[usize; 4]> = Vec::new();
        for _ in 0..8 * wanted {
            let [width, height] = [(); 2].map(|()| random.random_range(self.size / 5..=self.size / 2));
            let [left, top] = [width, height].map(|side| random.random_range(0..=self.size - side));
            let new = [left, top, width, height];
            let apart = |old: &[usize; 4]| (0..2).any(|a| old[a] + old[a + 2] < new[a] || new[a] + new[a + 2] < old[a]);
            if windows.len() < wanted && windows.iter().all(apart) {
                windows.push(new);
            }
        }
        windows
    }
}

impl Dataset for Shapes {
    fn len(&self) -> usize {
        self.count
    }

    #[track_caller]
    fn get(&self, index: usize) -> Result<Sample> {
        assert!(index < self.count, "Shapes::get: there is no photo {index} among {}", self.count);
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(index as u64);
        let mut pixels = vec![[random.random_range(10..50u8); 3]; self.size * self.size];
        let mut target = Target::default();
        for window @ [left, top, width, height] in self.place(&mut random) {
            let class = random.random_range(0..KINDS.len());
            let colour = KINDS[class].colour.map(|value| value - 20 + random.random_range(0..40));
            let centred = |at: usize, side: usize| (2 * at + 1) as f32 / side as f32 - 1.0;
            let holds = |x: usize, y: usize| (KINDS[class].holds)(centred(x - left, width), centred(y - top, height));
            let mask = Mask::from_fn([self.size; 2], window, holds);
            for y in top..top + height {
                (left..left + width).filter(|&x| mask.get(x, y)).for_each(|x| pixels[y * self.size + x] = colour);
            }
            target.push(mask.bbox(), class as u32 + 1, mask);
        }
        let mut rgb = vec![0u8; pixels.len() * 3];
        random.fill(&mut rgb[..]);
        rgb.iter_mut().zip(pixels.as_flattened()).for_each(|(noise, value)| *noise = value + *noise % 16);
        Ok(Sample { photo: Photo::new(format!("shapes {index}"), self.size, self.size, rgb)?, target })
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }
}
