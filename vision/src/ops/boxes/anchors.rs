//! The anchors of a feature pyramid.

use ebbtide_autograd::Tensor;
use ebbtide_device::{
    CudaArg, CudaCall, CudaGrid, CudaSource, DType::F32, Device, HostInput, HostOutput, Kernel, Result,
};

use super::{
    Quad,
    launch::{RATIOS, address, quads_mut, run},
};

static SOURCE: CudaSource = CudaSource::new("anchors.cu", include_str!("anchors.cu"));

const HEIGHT_OVER_WIDTH: [f32; RATIOS] = [0.5, 1.0, 2.0];

/// The anchors of an image padded to `padded`, as `[A, 4]` in the order level, y, x, ratio.
///
/// Each level has a grid and one size. Its stride is `padded / grid`, rounded down, and its ratios are 0.5, 1 and 2.
#[track_caller]
pub fn anchors(grids: &[[usize; 2]], sizes: &[f32], padded: [usize; 2], device: &Device) -> Tensor {
    assert!(grids.len() == sizes.len(), "anchors: the grids {grids:?} need one size each, not {sizes:?}");
    let levels = grids.iter().zip(sizes).map(|(&grid, &size)| Level {
        grid,
        stride: [0, 1].map(|axis| padded[axis] / grid[axis].max(1)),
        half_sides: half_sides(size),
    });
    let kernel = PlaceAnchors(levels.collect());
    let shape = [kernel.count(), 4];
    let [anchors] = run(device, kernel, &[], [(F32, &shape)]);
    anchors
}

/// Half the width and half the height, for each ratio.
pub fn half_sides(size: f32) -> [[f32; 2]; RATIOS] {
    HEIGHT_OVER_WIDTH.map(|ratio| [1.0 / ratio.sqrt(), ratio.sqrt()].map(|side| (side * size / 2.0).round_ties_even()))
}

struct Level {
    grid: [usize; 2],
    stride: [usize; 2],
    half_sides: [[f32; 2]; RATIOS],
}

/// No input → anchors `[A, 4]`.
struct PlaceAnchors(Vec<Level>);

impl PlaceAnchors {
    fn count(&self) -> usize {
        self.0.iter().map(|level| level.grid[0] * level.grid[1] * RATIOS).sum()
    }
}

impl Kernel for PlaceAnchors {
    fn name(&self) -> &'static str {
        "placing anchors"
    }

    fn cpu(&self, _: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let anchors = self.0.iter().flat_map(|&Level { grid: [height, width], stride, half_sides }| {
            (0..height * width).flat_map(move |pixel| {
                let (x, y) = ((pixel % width * stride[1]) as f32, (pixel / width * stride[0]) as f32);
                half_sides.map(|[dx, dy]| [x - dx, y - dy, x + dx, y + dy])
            })
        });
        quads_mut(&mut outputs[0]).iter_mut().zip(anchors).for_each(|(slot, anchor)| *slot = anchor);
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let mut first = address(&call.outputs[0], F32, &[self.count(), 4]);
        for Level { grid: [height, width], stride, half_sides } in &self.0 {
            let arguments = [
                first.into(),
                (*height).into(),
                (*width).into(),
                stride[0].into(),
                stride[1].into(),
                CudaArg::Struct(bytemuck::bytes_of(half_sides)),
            ];
            // SAFETY: the arguments match, and the levels together fill the output exactly.
            unsafe { call.launch(&SOURCE, "place_anchors", CudaGrid::covering(height * width), &arguments)? };
            first += (height * width * RATIOS * size_of::<Quad>()) as u64;
        }
        Ok(())
    }
}
