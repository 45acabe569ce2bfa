//! Multi-level RoIAlign.

use ebbtide_autograd::{Call, TapeEntry, Tensor};
use ebbtide_device::{Array, CudaCall, CudaGrid, CudaSource, DType, HostInput, HostOutput, Kernel, Result};
use rayon::prelude::*;

use super::{
    bins::Bins,
    pyramid::{Access, CudaPyramid, Pyramid, add_scaled, variant},
};

static SOURCE: CudaSource = CudaSource::new(
    "roi_align.cu",
    concat!(include_str!("bins.cuh"), include_str!("pyramid.cuh"), include_str!("roi_align.cu")),
);

/// The gradient's kernel gives each bin of an axis a lane.
const MAX_SIZE: usize = 32;
/// `STRIP` and `BLOCK_ROWS` of the gradient's kernel: the pixels of one block.
const TILE_WIDTH: usize = 8;
const TILE_HEIGHT: usize = 4;
/// How many images the gradient's kernel works on at once. It fills a large card, and leaves few blocks idle when a
/// call has RoIs of only some images.
const IMAGES_AT_ONCE: usize = 12;

/// Pools each box from the level that suits its size into `[R, C, size, size]`, with 2 × 2 samples a bin, as
/// torchvision's `MultiScaleRoIAlign` does. `size` is at most 32.
///
/// `scales` has each level's pixels for one pixel of the image, finest first, such as 1/4 to 1/32. `boxes` is `f32`
/// `[R, 4]`. `images` is `i32` `[R]`, in ascending order and then padded with -1, which gives zeros. The gradient
/// relies on that order.
///
/// Saves the boxes and their images. Backward adds into the levels' gradients in place, in a fixed order.
#[track_caller]
pub fn roi_align(levels: &[Tensor], scales: &[f32], boxes: &Tensor, images: &Tensor, size: usize) -> Tensor {
    let (pyramid, count) = (Pyramid::of("roi_align", levels), images.count());
    assert!(
        scales.len() == levels.len() && scales.is_sorted_by(|a, b| a > b) && scales.iter().all(|&scale| scale > 0.0),
        "roi_align needs a positive scale for each of its {} levels, finest first, got {scales:?}",
        levels.len()
    );
    assert!(
        boxes.dtype() == DType::F32
            && boxes.shape() == [count, 4]
            && images.dtype() == DType::I32
            && images.shape() == [count],
        "roi_align needs f32 boxes [R, 4] and i32 images [R], got {boxes:?} and {images:?}"
    );
    assert!((1..=MAX_SIZE).contains(&size), "roi_align needs a size from 1 to {MAX_SIZE}, got {size}");

    let entry = TapeEntry::new(levels);
    let rois = [boxes, images].map(|tensor| tensor.clone().detach().contiguous());
    let maps: Vec<_> = levels.iter().map(|level| level.clone().detach().channels_last()).collect();
    let forward = RoiAlign::new(pyramid.clone(), scales, size);
    let call = Call::new(levels[0].device(), forward.clone()).inputs(&rois).inputs(&maps);
    let pooled = call.output_channels_last([count, pyramid.channels, size, size], pyramid.dtype).run();
    if !entry.wants_any() {
        return pooled;
    }
    let [boxes, images] = rois.map(|tensor| tensor.save());
    entry.record(pooled, move |gradient, slots| {
        let inputs = [boxes.take(), images.take(), gradient.channels_last()];
        pyramid.add_gradients(slots, &inputs, true, |levels, fresh| RoiAlignBackward { forward, levels, fresh, count });
    })
}

/// The area from which a box is too large for the level before the one of this scale.
pub fn min_area(scale: f32) -> f32 {
    // floor(4 + log2(√area / 224) + 1e-6) ≥ -log2(scale), solved for the area, so that all devices agree.
    (224.0 * (-4.0 - 1e-6_f64).exp2() / f64::from(scale)).powi(2) as f32
}

/// `boxes`, `images`, then every level → the pooled map.
#[derive(Clone)]
struct RoiAlign {
    pyramid: Pyramid,
    scales: Vec<f32>,
    min_areas: Vec<f32>,
    size: usize,
}

impl RoiAlign {
    fn new(pyramid: Pyramid, scales: &[f32], size: usize) -> Self {
        Self { pyramid, scales: scales.to_vec(), min_areas: scales.iter().copied().map(min_area).collect(), size }
    }

    fn level_of(&self, [x1, y1, x2, y2]: [f32; 4]) -> usize {
        self.min_areas[1..].iter().filter(|&&least| (x2 - x1) * (y2 - y1) >= least).count()
    }

    /// The elements of one pooled RoI.
    fn roi_len(&self) -> usize {
        self.size * self.size * self.pyramid.channels
    }

    /// Visits each pair of a bin and a pixel that it blends: their offsets in the RoI and in the image, and the weight.
    fn for_each_tap(&self, [x1, y1, x2, y2]: [f32; 4], level: usize, mut visit: impl FnMut(usize, usize, f32)) {
        let [height, width] = self.pyramid.sizes[level];
        let rows = Bins::new([y1, y2], self.scales[level], self.size, height);
        let columns = Bins::new([x1, x2], self.scales[level], self.size, width);
        for bin in 0..self.size * self.size {
            for (y, y_weight) in rows.taps(bin / self.size, 2) {
                for (x, x_weight) in columns.taps(bin % self.size, 2) {
                    visit(bin * self.pyramid.channels, self.pyramid.pixel_offset(level, y, x), y_weight * x_weight);
                }
            }
        }
    }

    /// Checks the arrays of a launch in either direction, and describes the maps to it.
    fn for_cuda(
        &self,
        [boxes, images, pooled]: [&Array; 3],
        levels: impl ExactSizeIterator<Item = usize>,
        maps: &[Array],
    ) -> (CudaPyramid, Access) {
        let [count] = images.dims();
        assert!(images.dtype == DType::I32 && images.is_contiguous() && count < 1 << 30);
        assert!(boxes.dtype == DType::F32 && boxes.shape == [count, 4] && boxes.is_contiguous());
        assert!(count == 0 || boxes.address.is_multiple_of(16));
        assert!(pooled.shape == [count, self.pyramid.channels, self.size, self.size] && pooled.is_channels_last());
        let (mut pyramid, access) = self.pyramid.for_cuda(levels, maps, pooled);
        for (level, (&scale, &min_area)) in pyramid.levels.iter_mut().zip(self.scales.iter().zip(&self.min_areas)) {
            (level.scale, level.min_area) = (scale, min_area);
        }
        (pyramid, access)
    }
}

impl Kernel for RoiAlign {
    fn name(&self) -> &'static str {
        "roi_align"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (boxes, images) = (inputs[0].slice::<f32>().as_chunks().0, inputs[1].slice::<i32>());
        let maps: Vec<_> = inputs[2..].iter().map(HostInput::to_f32).collect();
        outputs[0].with_f32(|pooled| {
            pooled.par_chunks_mut(self.roi_len()).zip(boxes).zip(images).for_each(|((pooled, &edges), &image)| {
                pooled.fill(0.0);
                let Some(image) = usize::try_from(image).ok().filter(|&image| image < self.pyramid.images) else {
                    return;
                };
                let level = self.level_of(edges);
                let map = &maps[level][image * self.pyramid.image_len(level)..];
                self.for_each_tap(edges, level, |bin, pixel, weight| {
                    add_scaled(&mut pooled[bin..][..self.pyramid.channels], weight, &map[pixel..]);
                });
            });
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([boxes, images, maps @ ..], [pooled]) = (call.inputs, call.outputs) else { unreachable!() };
        let (pyramid, access) = self.for_cuda([boxes, images, pooled], 0..self.scales.len(), maps);
        let [count, size] = [images.count(), self.size].map(|number| (number as i32).into());
        let arguments = [(&pyramid).into(), boxes.address.into(), images.address.into(), pooled.into(), count, size];
        let groups = self.pyramid.channels.div_ceil(32 * access.width());
        let grid = CudaGrid::new([(32 * images.count() * self.size).div_ceil(256), groups, 1], 256);
        // SAFETY: `for_cuda` checked the arrays. The kernel checks each image's index and clamps samples to the map.
        unsafe { call.launch(&SOURCE, variant!("roi_align", access), grid, &arguments) }
    }
}

/// `boxes`, `images`, the pooled map's gradient → adds into the gradients of `levels`.
struct RoiAlignBackward {
    forward: RoiAlign,
    levels: Vec<usize>,
    /// A bit for each level whose gradient holds nothing yet.
    fresh: i32,
    /// The RoIs.
    count: usize,
}

impl Kernel for RoiAlignBackward {
    fn name(&self) -> &'static str {
        "roi_align's gradient"
    }

    /// For the kernel's `Places`.
    fn workspace_bytes(&self) -> usize {
        self.count * 32 + (self.forward.pyramid.images + 1) * size_of::<i32>()
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (boxes, images) = (inputs[0].slice::<f32>().as_chunks().0, inputs[1].slice::<i32>());
        let (forward, gradient) = (&self.forward, inputs[2].to_f32());
        for (&level, output) in self.levels.iter().zip(outputs) {
            output.with_f32(|maps| {
                if self.fresh >> level & 1 == 1 {
                    maps.fill(0.0);
                }
                maps.par_chunks_mut(forward.pyramid.image_len(level)).enumerate().for_each(|(image, map)| {
                    // The GPU's search, so that RoIs out of order are wrong here too. The pads sort last.
                    let first = images.partition_point(|&other| (other.cast_unsigned() as usize) < image);
                    let rois = (first..images.len()).take_while(|&roi| images[roi] == image as i32);
                    for roi in rois.filter(|&roi| forward.level_of(boxes[roi]) == level) {
                        let gradient = &gradient[roi * forward.roi_len()..];
                        forward.for_each_tap(boxes[roi], level, |bin, pixel, weight| {
                            add_scaled(&mut map[pixel..][..forward.pyramid.channels], weight, &gradient[bin..]);
                        });
                    }
                });
            });
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let [boxes, images, gradient] = call.inputs else { unreachable!() };
        let RoiAlign { pyramid: shapes, size, .. } = &self.forward;
        let (pyramid, access) =
            self.forward.for_cuda([boxes, images, gradient], self.levels.iter().copied(), call.outputs);
        let tiles_of = |&level: &usize| {
            let [height, width] = shapes.sizes[level];
            height.div_ceil(TILE_HEIGHT) * width.div_ceil(TILE_WIDTH)
        };
        let tiles: usize = self.levels.iter().map(tiles_of).sum();
        let turns = IMAGES_AT_ONCE.min(shapes.images);
        assert_eq!(images.count(), self.count);
        let (maps, places) = ((&pyramid).into(), call.workspace.into());
        let [count, size, turn_count] = [self.count, *size, turns].map(|number| (number as i32).into());
        let first = [maps, boxes.address.into(), images.address.into(), places, count, size];
        let second = [maps, places, gradient.into(), count, size, turn_count, self.fresh.into()];
        let grid = CudaGrid::new([tiles * turns, shapes.channels.div_ceil(32 * access.width()), 1], 32 * TILE_HEIGHT);
        // SAFETY: `for_cuda` checked the arrays, and the workspace has room for the places. Each warp writes only the
        // pixels of its strip that are on the map.
        unsafe {
            call.launch(&SOURCE, "place_rois", CudaGrid::covering(self.count.max(shapes.images + 1)), &first)?;
            call.launch(&SOURCE, variant!("roi_align_backward", access), grid, &second)
        }
    }
}
