//! A ResNet's first convolution in space-to-depth form. Tensor cores are slow on three channels, and fast on 16.

use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{CudaCall, CudaGrid, CudaSource, HostInput, HostOutput, Kernel, Result};
use rayon::prelude::*;

static SOURCE: CudaSource = CudaSource::new("blocks.cu", include_str!("blocks.cu"));

/// A block's two rows, each with two pixels of three values, and two zeros.
const CHANNELS: usize = 16;
/// The blocks of zeros before an image, and on both sides together.
const BEFORE: usize = 2;
const BORDER: usize = 3;
const THREADS: usize = 256;

/// Whether [`space_to_depth`] takes these images: 16-bit `[N, 3, H, W]` with even sides, and off the tape.
pub fn can_space_to_depth(images: &Tensor) -> bool {
    let &[count, 3, height, width] = &images.shape()[..] else { return false };
    let has_blocks = height.is_multiple_of(2) && width.is_multiple_of(2) && (1..1 << 28).contains(&(height * width));
    has_blocks && (1..1 << 16).contains(&count) && images.dtype().size() == 2 && !images.is_tracked()
}

/// For a convolution of the images with a weight `[K, 3, 7, 7]`, a stride of 2 and a padding of 3: an input and a weight
/// `[K, 16, 4, 4]` that give the same with a stride of 1 and no padding. Saves nothing.
#[track_caller]
pub fn space_to_depth(images: Tensor, weight: Tensor) -> [Tensor; 2] {
    let fits = can_space_to_depth(&images) && matches!(weight.shape()[..], [_, 3, 7, 7]);
    assert!(fits, "space_to_depth needs 16-bit RGB images of even sides and a 7×7 weight, got {images:?}, {weight:?}");
    let ([count, _, height, width], outputs, images) = (images.dims(), weight.shape()[0], images.channels_last());
    let shape = [count, CHANNELS, height / 2 + BORDER, width / 2 + BORDER];
    let blocks = Call::new(images.device(), PackBlocks).input(&images).output_channels_last(shape, images.dtype());

    // A tap of zeros before the seven makes four whole blocks.
    let taps = weight.permute([0, 2, 3, 1]).pad([(0, 0), (1, 0), (1, 0), (0, 0)], 0.0).reshape([outputs, 4, 2, 4, 6]);
    let taps = taps.transpose(2, 3).pad([(0, 0), (0, 0), (0, 0), (0, 0), (0, 2)], 0.0);
    [blocks.run(), taps.reshape([outputs, 4, 4, CHANNELS]).permute([0, 3, 1, 2])]
}

/// The images → their blocks, within a border of zeros.
struct PackBlocks;

impl Kernel for PackBlocks {
    fn name(&self) -> &'static str {
        "space_to_depth"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, _, height, width], images) = (inputs[0].dims(), inputs[0].to_f32());
        let row_len = (width / 2 + BORDER) * CHANNELS;
        outputs[0].with_f32(|blocks| {
            blocks.fill(0.0);
            let each =
                blocks.par_chunks_mut((height / 2 + BORDER) * row_len).zip(images.par_chunks(height * width * 3));
            each.for_each(|(blocks, image)| {
                for (pair, values) in image.chunks(6).enumerate() {
                    let (y, column) = (pair / (width / 2), pair % (width / 2));
                    let block = (y / 2 + BEFORE) * row_len + (column + BEFORE) * CHANNELS;
                    blocks[block + y % 2 * CHANNELS / 2..][..6].copy_from_slice(values);
                }
            });
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images], [blocks]) = (call.inputs, call.outputs) else { unreachable!() };
        let [count, _, rows, columns] = blocks.dims();
        assert!(images.shape == [count, 3, 2 * (rows - BORDER), 2 * (columns - BORDER)]);
        assert!([images, blocks].iter().all(|map| map.is_channels_last() && map.dtype.size() == 2));
        assert!(blocks.address.is_multiple_of(16));
        let [own_rows, own_columns] = [rows, columns].map(|side| (side - BORDER) as i32);
        let arguments = [images.address.into(), blocks.address.into(), own_rows.into(), own_columns.into()];
        let grid = CudaGrid::new([(2 * rows * columns).div_ceil(THREADS), count, 1], THREADS as _);
        // SAFETY: both maps were checked. A thread writes its own half of a block, and reads only within its image.
        unsafe { call.launch(&SOURCE, "pack_blocks", grid, &arguments) }
    }
}
