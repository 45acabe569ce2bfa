//! The ops as their definitions read, one element at a time, on row-major NCHW data.

use ebbtide_vision_data::Mask;

/// A linear op: each term adds `weight` times an input's element to an output's element.
pub struct Linear {
    pub output_len: usize,
    pub terms: Vec<Term>,
}

pub struct Term {
    level: usize,
    from: usize,
    to: usize,
    weight: f64,
}

/// The shapes of a pyramid's levels.
pub type Shapes = [[usize; 4]];

impl Linear {
    pub fn apply(&self, levels: &[Vec<f32>]) -> Vec<f32> {
        let mut output = vec![0.0; self.output_len];
        for term in &self.terms {
            output[term.to] += term.weight * f64::from(levels[term.level][term.from]);
        }
        output.into_iter().map(|value| value as f32).collect()
    }

    /// The gradient of one level, given the output's.
    pub fn gradient(&self, shapes: &Shapes, level: usize, upstream: &[f32]) -> Vec<f32> {
        let mut gradient = vec![0.0; shapes[level].iter().product()];
        for term in self.terms.iter().filter(|term| term.level == level) {
            gradient[term.from] += term.weight * f64::from(upstream[term.to]);
        }
        gradient.into_iter().map(|value| value as f32).collect()
    }
}

/// The pixels of a plane around a point, with their bilinear weights.
fn corners([height, width]: [usize; 2], y: f32, x: f32) -> Vec<(usize, f64)> {
    if !(y >= -1.0 && y <= height as f32 && x >= -1.0 && x <= width as f32) {
        return Vec::new();
    }
    let (y, x) = (f64::from(y).clamp(0.0, (height - 1) as f64), f64::from(x).clamp(0.0, (width - 1) as f64));
    let mut corners = Vec::new();
    for row in y.floor() as usize..=y.ceil() as usize {
        for column in x.floor() as usize..=x.ceil() as usize {
            corners.push((row * width + column, (1.0 - (row as f64 - y).abs()) * (1.0 - (column as f64 - x).abs())));
        }
    }
    corners
}

/// For each bin of a box on one plane, the weighted pixels whose sum it is. Without `samples`, their count adapts.
fn bins(plane: [usize; 2], edges: [f32; 4], size: usize, samples: Option<usize>) -> Vec<Vec<(usize, f64)>> {
    let [x1, y1, x2, y2] = edges;
    let (bin_height, bin_width) = ((y2 - y1).max(1.0) / size as f32, (x2 - x1).max(1.0) / size as f32);
    let (down, across) =
        samples.map_or((bin_height.ceil() as usize, bin_width.ceil() as usize), |count| (count, count));
    let bin = |row: usize, column: usize| {
        let mut pixels = Vec::new();
        for i in 0..down {
            for j in 0..across {
                let y = y1 + row as f32 * bin_height + (i as f32 + 0.5) * bin_height / down as f32;
                let x = x1 + column as f32 * bin_width + (j as f32 + 0.5) * bin_width / across as f32;
                pixels
                    .extend(corners(plane, y, x).into_iter().map(|(at, weight)| (at, weight / (down * across) as f64)));
            }
        }
        pixels
    };
    (0..size * size).map(|at| bin(at / size, at % size)).collect()
}

pub fn roi_align(shapes: &Shapes, scales: &[f32], boxes: &[[f32; 4]], images: &[i32], size: usize) -> Linear {
    let [count, channels, ..] = shapes[0];
    let mut terms = Vec::new();
    for (roi, (&[x1, y1, x2, y2], &image)) in boxes.iter().zip(images).enumerate() {
        if !(0..count as i32).contains(&image) {
            continue;
        }
        let wanted = (4.0 + (((x2 - x1) * (y2 - y1)).sqrt() / 224.0).log2() + 1e-6).floor();
        let level = ((wanted + scales[0].log2()) as usize).min(scales.len() - 1);
        let [_, _, height, width] = shapes[level];
        let bins = bins([height, width], [x1, y1, x2, y2].map(|edge| edge * scales[level]), size, Some(2));
        for channel in 0..channels {
            for (bin, pixels) in bins.iter().enumerate() {
                let plane = (image as usize * channels + channel) * height * width;
                let to = (roi * channels + channel) * size * size + bin;
                terms.extend(pixels.iter().map(|&(at, weight)| Term { level, from: plane + at, to, weight }));
            }
        }
    }
    Linear { output_len: boxes.len() * channels * size * size, terms }
}

pub fn anchor_patches(shapes: &Shapes, indices: &[i32], side: usize) -> Linear {
    let ([count, channels, ..], reach) = (shapes[0], side / 2);
    let mut anchors = Vec::new();
    for (level, &[_, _, height, width]) in shapes.iter().enumerate() {
        for y in 0..height {
            anchors.extend((0..width).flat_map(|x| [(level, y, x); 3]));
        }
    }
    let mut terms = Vec::new();
    for (patch, &index) in indices.iter().enumerate() {
        let Some(&(level, y, x)) = anchors.get(index as usize) else { continue };
        let ([_, _, height, width], image) = (shapes[level], patch / (indices.len() / count));
        for row in y.saturating_sub(reach)..height.min(y + reach + 1) {
            for column in x.saturating_sub(reach)..width.min(x + reach + 1) {
                terms.extend((0..channels).map(|channel| Term {
                    level,
                    from: ((image * channels + channel) * height + row) * width + column,
                    to: ((patch * side + row + reach - y) * side + column + reach - x) * channels + channel,
                    weight: 1.0,
                }));
            }
        }
    }
    Linear { output_len: indices.len() * side * side * channels, terms }
}

/// One image `[3, height, width]`, normalised first and then resized and padded.
pub fn preprocess(
    image: &[f32],
    [source, resized, padded]: [[usize; 2]; 3],
    mean: [f32; 3],
    std: [f32; 3],
) -> Vec<f32> {
    let mut output = vec![0.0; 3 * padded[0] * padded[1]];
    let position = |axis: usize, at: usize| {
        (f64::from(source[axis] as f32 / resized[axis] as f32) * (at as f64 + 0.5) - 0.5) as f32
    };
    for (channel, plane) in image.chunks(source[0] * source[1]).enumerate() {
        let normalised = |at: usize| f64::from((plane[at] - mean[channel]) / std[channel]);
        for y in 0..resized[0] {
            for x in 0..resized[1] {
                let pixels = corners(source, position(0, y), position(1, x));
                let value: f64 = pixels.into_iter().map(|(at, weight)| weight * normalised(at)).sum();
                output[(channel * padded[0] + y) * padded[1] + x] = value as f32;
            }
        }
    }
    output
}

pub fn mask_target(mask: &Mask, [height, width]: [usize; 2], edges: [f32; 4], size: usize) -> Vec<f32> {
    let resized = mask.resize([width, height]);
    let covered = |pixels: Vec<(usize, f64)>| -> f64 {
        pixels.into_iter().filter(|(at, _)| resized.get(at % width, at / width)).map(|(_, weight)| weight).sum()
    };
    bins([height, width], edges, size, None).into_iter().map(|pixels| covered(pixels) as f32).collect()
}
