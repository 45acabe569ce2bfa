//! The patches that the RPN's 3×3 convolutions read at sampled anchors.

use ebbtide_autograd::{Call, TapeEntry, Tensor};
use ebbtide_device::{Array, CudaCall, CudaGrid, CudaSource, DType, HostInput, HostOutput, Kernel, Result};
use rayon::prelude::*;

use super::pyramid::{Pyramid, add_scaled, variant};
use crate::ops::boxes::RATIOS;

static SOURCE: CudaSource =
    CudaSource::new("patches.cu", concat!(include_str!("pyramid.cuh"), include_str!("patches.cu")));

/// The patch of 3×3 or 5×5 pixels around each sampled anchor, zero beyond the map's edge, as `[N * S, side² * C]` in
/// the order row, column, channel.
///
/// `indices` is `i32` `[N, S]`, and counts anchors in the order level, y, x, ratio, with 3 ratios. An index that names
/// no anchor, such as -1, gives zeros.
///
/// Saves the indices. Backward adds into the levels' gradients in place, in a fixed order.
#[track_caller]
pub fn anchor_patches(levels: &[Tensor], indices: &Tensor, side: usize) -> Tensor {
    assert!(side == 3 || side == 5, "anchor_patches takes a side of 3 or 5, got {side}");
    let pyramid = Pyramid::of("anchor_patches", levels);
    assert!(
        indices.dtype() == DType::I32 && indices.shape().len() == 2 && indices.shape()[0] == pyramid.images,
        "anchor_patches needs i32 indices [N, S] for maps like {:?}, got {indices:?}",
        levels[0]
    );

    let entry = TapeEntry::new(levels);
    let indices = indices.clone().contiguous();
    let maps: Vec<_> = levels.iter().map(|level| level.clone().detach().channels_last()).collect();
    let forward = Patches { pyramid: pyramid.clone(), samples: indices.shape()[1], side };
    let call = Call::new(levels[0].device(), forward.clone()).input(&indices).inputs(&maps);
    let patches = call.output([indices.count(), side * side * pyramid.channels], pyramid.dtype).run();
    if !entry.wants_any() {
        return patches;
    }
    let indices = indices.save();
    entry.record(patches, move |gradient, slots| {
        let inputs = [indices.take(), gradient.contiguous()];
        pyramid.add_gradients(slots, &inputs, false, |levels, _| PatchesBackward { forward, levels });
    })
}

/// `indices`, then every level → the patches.
#[derive(Clone)]
struct Patches {
    pyramid: Pyramid,
    samples: usize,
    side: usize,
}

impl Patches {
    fn area(&self) -> usize {
        self.side * self.side
    }

    /// The level of the pixel at `place`, in reading order, of an anchor's patch, and its offset within an image.
    /// None for a pad, or beyond the map's edge.
    fn locate(&self, anchor: i32, place: usize) -> Option<(usize, usize)> {
        let mut cell = usize::try_from(anchor).ok()? / RATIOS;
        for (level, &[height, width]) in self.pyramid.sizes.iter().enumerate() {
            if cell < height * width {
                let y = (cell / width + place / self.side).checked_sub(self.side / 2)?;
                let x = (cell % width + place % self.side).checked_sub(self.side / 2)?;
                return (y < height && x < width).then(|| (level, self.pyramid.pixel_offset(level, y, x)));
            }
            cell -= height * width;
        }
        None
    }

    /// Checks the arrays of a launch in either direction, and gives a warp to each pixel of each patch.
    fn grid(&self, indices: &Array, patches: &Array) -> CudaGrid {
        assert!(indices.dtype == DType::I32 && indices.is_contiguous());
        assert!(indices.shape == [self.pyramid.images, self.samples] && self.samples < 1 << 30);
        assert!(patches.shape == [indices.count(), self.area() * self.pyramid.channels] && patches.is_contiguous());
        CudaGrid::covering(indices.count() * self.area() * 32)
    }
}

impl Kernel for Patches {
    fn name(&self) -> &'static str {
        "anchor_patches"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (indices, area) = (inputs[0].slice::<i32>(), self.area());
        let maps: Vec<_> = inputs[1..].iter().map(HostInput::to_f32).collect();
        outputs[0].with_f32(|patches| {
            patches.par_chunks_mut(self.pyramid.channels).enumerate().for_each(|(at, values)| {
                let Some((level, pixel)) = self.locate(indices[at / area], at % area) else { return values.fill(0.0) };
                let image = at / area / self.samples;
                values.copy_from_slice(&maps[level][image * self.pyramid.image_len(level) + pixel..][..values.len()]);
            });
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([indices, maps @ ..], [patches]) = (call.inputs, call.outputs) else { unreachable!() };
        let grid = self.grid(indices, patches);
        let (pyramid, access) = self.pyramid.for_cuda(0..self.pyramid.sizes.len(), maps, patches);
        let arguments = [(&pyramid).into(), indices.address.into(), patches.into(), (self.samples as i32).into()];
        let name = if self.side == 3 { variant!("patches_3", access) } else { variant!("patches_5", access) };
        // SAFETY: `grid` and `for_cuda` checked the arrays, and the kernel checks each anchor's index.
        unsafe { call.launch(&SOURCE, name, grid, &arguments) }
    }
}

/// `indices`, the patches' gradient → adds into the gradients of `levels`.
struct PatchesBackward {
    forward: Patches,
    levels: Vec<usize>,
}

impl Kernel for PatchesBackward {
    fn name(&self) -> &'static str {
        "anchor_patches' gradient"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (indices, gradient) = (inputs[0].slice::<i32>(), inputs[1].to_f32());
        let (Patches { pyramid, samples, .. }, area) = (&self.forward, self.forward.area());
        for (&level, output) in self.levels.iter().zip(outputs) {
            output.with_f32(|maps| {
                maps.par_chunks_mut(pyramid.image_len(level)).enumerate().for_each(|(image, map)| {
                    for at in image * samples * area..(image + 1) * samples * area {
                        if let Some((found, pixel)) = self.forward.locate(indices[at / area], at % area)
                            && found == level
                        {
                            add_scaled(&mut map[pixel..][..pyramid.channels], 1.0, &gradient[at * pyramid.channels..]);
                        }
                    }
                });
            });
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let [indices, gradient] = call.inputs else { unreachable!() };
        let grid = self.forward.grid(indices, gradient);
        let (pyramid, access) = self.forward.pyramid.for_cuda(self.levels.iter().copied(), call.outputs, gradient);
        let arguments =
            [(&pyramid).into(), indices.address.into(), gradient.into(), (self.forward.samples as i32).into()];
        let name = match self.forward.side {
            3 => variant!("patches_backward_3", access),
            _ => variant!("patches_backward_5", access),
        };
        // SAFETY: `grid` and `for_cuda` checked the arrays. The kernel checks each anchor's index, and one warp writes
        // each pixel.
        unsafe { call.launch(&SOURCE, name, grid, &arguments) }
    }
}
