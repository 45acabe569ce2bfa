//! Linear interpolation, with half-pixel centres and no antialiasing.

/// The two source pixels that one resized pixel blends.
#[derive(Clone, Copy)]
pub(crate) struct Tap {
    near: usize,
    far: usize,
    far_weight: f32,
}

impl Tap {
    /// The tap of pixel `at` when `from` pixels become `to`.
    pub(crate) fn new(at: usize, from: usize, to: usize) -> Self {
        let source = (from as f32 / to as f32 * (at as f32 + 0.5) - 0.5).max(0.0);
        let near = (source as usize).min(from - 1);
        Self { near, far: (near + 1).min(from - 1), far_weight: source - near as f32 }
    }

    #[inline]
    pub(crate) fn blend(self, value: impl Fn(usize) -> f32) -> f32 {
        value(self.near) * (1.0 - self.far_weight) + value(self.far) * self.far_weight
    }

    /// Blends whole lines, in a way that compiles to vectors.
    #[inline]
    pub(crate) fn blend_lines<'a>(self, line: impl Fn(usize) -> &'a [f32]) -> impl Iterator<Item = f32> {
        let pairs = line(self.near).iter().zip(line(self.far));
        pairs.map(move |(near, far)| near * (1.0 - self.far_weight) + far * self.far_weight)
    }
}

/// Fills `rows` with RGB pixels of the size `to`, from the rows of `source`, which has the size `from`. Each of those
/// is blended across only once.
pub(crate) fn resample<'a, 'b>(
    source: impl Fn(usize) -> &'a [u8],
    from: [usize; 2],
    rows: impl Iterator<Item = &'b mut [u8]>,
    to: [usize; 2],
) {
    if from == to {
        return (0..to[1]).zip(rows).for_each(|(y, row)| row.copy_from_slice(source(y)));
    }
    let columns: Vec<_> = (0..to[0]).map(|x| Tap::new(x, from[0], to[0])).collect();
    // A pixel is blended as a vector of four, whose last value the next pixel overwrites. So rows have one to spare.
    let mut floats = vec![0.0; from[0] * 3 + 1];
    // The last even row and the last odd one, with their numbers.
    let mut across = [(); 2].map(|()| (None, vec![0.0; to[0] * 3 + 1]));
    for (y, row) in (0..to[1]).zip(rows) {
        let tap = Tap::new(y, from[1], to[1]);
        for wanted in [tap.near, tap.far] {
            let (held, line) = &mut across[wanted % 2];
            if held.replace(wanted) != Some(wanted) {
                floats.iter_mut().zip(source(wanted)).for_each(|(float, &value)| *float = value.into());
                blend_across(&floats, &columns, line);
            }
        }
        for (value, blended) in row.iter_mut().zip(tap.blend_lines(|y| &across[y % 2].1)) {
            *value = floor(blended + 0.5);
        }
    }
}

fn blend_across(row: &[f32], columns: &[Tap], blended: &mut [f32]) {
    let pixel = |x: usize| *row[x * 3..].first_chunk::<4>().expect("the row has a value to spare");
    for (x, &Tap { near, far, far_weight }) in columns.iter().enumerate() {
        let (near, far) = (pixel(near), pixel(far));
        let values: [f32; 4] = std::array::from_fn(|at| near[at] * (1.0 - far_weight) + far[at] * far_weight);
        blended[x * 3..][..4].copy_from_slice(&values);
    }
}

/// `value as u8` from 0 to 256, in a way that compiles to vectors: the sum has whole numbers in its last bits.
#[inline]
fn floor(value: f32) -> u8 {
    const SHIFT: f32 = (1 << 23) as f32;
    let nearest = value + SHIFT;
    (nearest.to_bits() - u32::from(nearest - SHIFT > value)) as u8
}
