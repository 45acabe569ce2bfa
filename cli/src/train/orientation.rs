//! Whether a data set has an up, as far as its masks tell.
//!
//! With a mask's pixels as complex numbers z about their centre, Σzᵏ / Σ|z|ᵏ says which way it leans: k = 2 sees a
//! long shape, 3 a tapering one and 4 a square one. Turning the mask turns these, so among objects that lie every way
//! their means are zero. People, cars and windows are far from that.

use std::collections::BTreeMap;

use ebbtide::{
    Result,
    vision::data::{Dataset, Mask},
};
use rayon::prelude::*;

const FEWEST_OBJECTS: usize = 100;
/// Of a photo.
const MOST_OBJECTS: usize = 200;
/// A mask of less is too coarse to have a direction.
const FEWEST_PIXELS: usize = 30;
/// A large mask is read on a grid of this many points along its longer side.
const POINTS: usize = 64;
/// Discs lean no way in any scene, and what is on them may still have an up. So some objects must have a direction.
const LEAST_LEAN: f64 = 0.1;
/// How far from zero a mean may be: this much, and so many standard errors.
const TOLERANCE: f64 = 0.04;
const STANDARD_ERRORS: f64 = 2.5;

/// For k = 2, 3 and 4.
type Lean = [[f64; 2]; 3];

/// True only if the objects show it, together and in each class.
pub fn lie_every_way(photos: &dyn Dataset) -> Result<bool> {
    let of_photo = |index| {
        let truth = photos.truth(index)?;
        let [width, height] = truth.image_size;
        // The photo's edge gives what it cuts a straight side.
        let is_whole = |[x, y, w, h]: [usize; 4]| x > 0 && y > 0 && x + w < width && y + h < height;
        let objects = truth.objects.labels.iter().zip(&truth.objects.masks);
        let objects = objects.filter(|(_, mask)| is_whole(mask.window()) && mask.area() >= FEWEST_PIXELS);
        Ok(Vec::from_iter(objects.take(MOST_OBJECTS).filter_map(|(&label, mask)| Some((label, lean(mask)?)))))
    };
    let mut classes = BTreeMap::<u32, Vec<Lean>>::new();
    for (label, lean) in (0..photos.len()).into_par_iter().map(of_photo).collect::<Result<Vec<_>>>()?.concat() {
        classes.entry(label).or_default().push(lean);
    }
    let all = Vec::from_iter(classes.values().flatten().copied());
    let have_directions = (0..3).any(|k| root_mean_square(&all, k) >= LEAST_LEAN);
    Ok(all.len() >= FEWEST_OBJECTS && have_directions && classes.values().chain([&all]).all(|leans| cancel(leans)))
}

fn cancel(leans: &[Lean]) -> bool {
    let count = leans.len() as f64;
    (0..3).all(|k| {
        let [x, y] = [0, 1].map(|part| leans.iter().map(|lean| lean[k][part]).sum::<f64>() / count);
        (x * x + y * y).sqrt() <= TOLERANCE + STANDARD_ERRORS * root_mean_square(leans, k) / count.sqrt()
    })
}

fn root_mean_square(leans: &[Lean], k: usize) -> f64 {
    (leans.iter().flat_map(|lean| lean[k]).map(|part| part * part).sum::<f64>() / leans.len() as f64).sqrt()
}

/// `None` if the grid misses the mask.
fn lean(mask: &Mask) -> Option<Lean> {
    let [left, top, width, height] = mask.window();
    let along = |first, length| (first..first + length).step_by(width.max(height).div_ceil(POINTS));
    let grid = along(top, height).flat_map(|y| along(left, width).map(move |x| [x, y]));
    let points = Vec::from_iter(grid.filter(|&[x, y]| mask.get(x, y)).map(|point| point.map(|at| at as f64)));
    let centre = [0, 1].map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64);
    let (mut sums, mut norms) = (Lean::default(), [0.0; 3]);
    for point in &points {
        let z @ [x, y] = [0, 1].map(|axis| point[axis] - centre[axis]);
        let mut power = z;
        for (sum, norm) in sums.iter_mut().zip(&mut norms) {
            power = [power[0] * x - power[1] * y, power[0] * y + power[1] * x];
            *sum = [sum[0] + power[0], sum[1] + power[1]];
            *norm += (power[0] * power[0] + power[1] * power[1]).sqrt();
        }
    }
    (points.len() > 1).then(|| [0, 1, 2].map(|k| sums[k].map(|part| part / norms[k])))
}
