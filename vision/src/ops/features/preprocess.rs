//! From images of any size to one normalised, padded batch.

use bytemuck::{Pod, Zeroable};
use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, HostInput, HostOutput, Kernel, Result};
use rayon::prelude::*;

static SOURCE: CudaSource = CudaSource::new("preprocess.cu", include_str!("preprocess.cu"));

/// The most pixels in an image, before or after.
const MAX_PIXELS: usize = 1 << 30;
/// So many placements fit the 4 KiB of a launch's arguments.
const AT_ONCE: usize = 36;

/// Normalises each image, resizes it to `sizes[i]`, and pads it with zeros at the bottom and right, into one map
/// `[N, 3, padded[0], padded[1]]`. The resize is bilinear, with half-pixel centres and no antialiasing.
///
/// An image is `[3, H, W]` with any strides: floats from 0 to 1, or `u8`. No gradient flows back to it.
#[track_caller]
pub fn preprocess(
    images: &[Tensor],
    sizes: &[[usize; 2]],
    padded: [usize; 2],
    mean: [f32; 3],
    std: [f32; 3],
    dtype: DType,
) -> Tensor {
    assert!(
        !images.is_empty() && images.len() == sizes.len(),
        "preprocess needs at least one image and a size for each, got {} images and {} sizes",
        images.len(),
        sizes.len()
    );
    assert!(
        dtype.is_float() && padded[0].saturating_mul(padded[1]) <= MAX_PIXELS,
        "preprocess makes float images of up to 2^30 pixels, not {dtype} of {padded:?}"
    );
    for (image, size) in images.iter().zip(sizes) {
        let is_image = matches!(image.shape()[..], [3, height, width] if (1..=MAX_PIXELS).contains(&(height * width)));
        assert!(
            is_image && image.dtype() != DType::I32,
            "preprocess needs float or u8 images [3, H, W] of 1 to 2^30 pixels, got {image:?}"
        );
        let fits = (0..2).all(|axis| (1..=padded[axis]).contains(&size[axis]));
        assert!(fits, "preprocess needs sizes from [1, 1] to the padded {padded:?}, got {size:?}");
    }
    let call = Call::new(images[0].device(), Preprocess { sizes: sizes.to_vec(), padded, mean, std }).inputs(images);
    call.output_channels_last([images.len(), 3, padded[0], padded[1]], dtype).run()
}

/// Every image → the batch.
struct Preprocess {
    sizes: Vec<[usize; 2]>,
    padded: [usize; 2],
    mean: [f32; 3],
    std: [f32; 3],
}

/// How one image becomes its part of the batch. `preprocess.cu` has the same struct.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Placement {
    /// Its address and its dtype.
    image: [u64; 2],
    strides: [u64; 3],
    offset: u64,
    source: [u32; 2],
    resized: [u32; 2],
    padded: [u32; 2],
    /// Source pixels for each resized one.
    ratio: [f32; 2],
    /// A blend's weights sum to 1, so normalising after the resize gives what normalising before it would.
    gain: [f32; 3],
    bias: [f32; 3],
}

impl Placement {
    /// The offsets along `axis` of the two pixels that a resized one blends, with their weights.
    fn taps(&self, axis: usize, at: usize) -> [(usize, f32); 2] {
        let (last, stride) = (self.source[axis] as usize - 1, self.strides[axis + 1] as usize);
        // Fused, as in PyTorch. A second rounding would move a large image's samples by 1e-4 of a pixel.
        let position = self.ratio[axis].mul_add(at as f32 + 0.5, -0.5).max(0.0);
        let near = (position as usize).min(last);
        let fraction = position - near as f32;
        [(near * stride, 1.0 - fraction), ((near + 1).min(last) * stride, fraction)]
    }
}

impl Preprocess {
    fn placement(&self, index: usize, image: &Array) -> Placement {
        let ([channels, height, width], resized) = (image.dims(), self.sizes[index]);
        assert!(channels == 3 && (1..=MAX_PIXELS).contains(&(height * width)));
        let white = if image.dtype == DType::U8 { 255.0 } else { 1.0 };
        Placement {
            image: [image.address, image.dtype.code()],
            strides: [0, 1, 2].map(|axis| image.strides[axis] as u64),
            offset: (index * self.padded[0] * self.padded[1] * 3) as u64,
            source: [height as u32, width as u32],
            resized: resized.map(|side| side as u32),
            padded: self.padded.map(|side| side as u32),
            ratio: [height as f32 / resized[0] as f32, width as f32 / resized[1] as f32],
            gain: self.std.map(|std| 1.0 / (white * std)),
            bias: [0, 1, 2].map(|channel| -self.mean[channel] / self.std[channel]),
        }
    }
}

impl Kernel for Preprocess {
    fn name(&self) -> &'static str {
        "preprocess"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let row_len = self.padded[1] * 3;
        outputs[0].with_f32(|batch| {
            batch.fill(0.0);
            for (index, (image, rows)) in inputs.iter().zip(batch.chunks_mut(self.padded[0] * row_len)).enumerate() {
                let (place, source, [height, width]) =
                    (self.placement(index, image), image.to_f32(), self.sizes[index]);
                let columns: Vec<_> = (0..width).map(|x| place.taps(1, x)).collect();
                rows.par_chunks_mut(row_len).take(height).enumerate().for_each(|(y, row)| {
                    let [(upper, upper_weight), (lower, lower_weight)] = place.taps(0, y);
                    for (pixel, &[(left, left_weight), (right, right_weight)]) in row.chunks_mut(3).zip(&columns) {
                        for (channel, value) in pixel.iter_mut().enumerate() {
                            let plane = &source[channel * image.strides[0]..];
                            let along =
                                |row: usize| plane[row + left] * left_weight + plane[row + right] * right_weight;
                            let blend = along(upper) * upper_weight + along(lower) * lower_weight;
                            *value = blend * place.gain[channel] + place.bias[channel];
                        }
                    }
                });
            }
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([batch], [height, width]) = (call.outputs, self.padded) else { unreachable!() };
        assert!(batch.shape == [call.inputs.len(), 3, height, width] && batch.is_channels_last());
        for (first, images) in (0..).step_by(AT_ONCE).zip(call.inputs.chunks(AT_ONCE)) {
            let mut places = [Placement::zeroed(); AT_ONCE];
            (0..images.len()).for_each(|index| places[index] = self.placement(first + index, &images[index]));
            let grid = CudaGrid::new([(height * width).div_ceil(256), images.len(), 1], 256);
            let arguments = [batch.into(), CudaArg::Struct(bytemuck::cast_slice(&places))];
            // SAFETY: the kernel clamps its reads to each image's shape, and writes only their part of the batch.
            unsafe { call.launch(&SOURCE, "preprocess", grid, &arguments)? };
        }
        Ok(())
    }
}
