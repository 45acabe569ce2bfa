//! A frozen ResNet stem as one kernel, so that the convolution's map, the largest of the network, is never written.

use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{CudaArg, CudaCall, CudaGrid, CudaSource, DType, HostInput, HostOutput, Kernel, Result, Shape};
use rayon::prelude::*;

static SOURCE: CudaSource = CudaSource::new("stem.cu", include_str!("stem.cu"));

const CHANNELS: usize = 64;
const WINDOW: usize = 7;
/// `POOLED_COLUMNS` of the kernel.
const BLOCK_COLUMNS: usize = 7;
/// A block first loads its weights and a row that is not its own. So it takes as many rows as leave a card enough blocks.
const BLOCKS_TO_FILL: usize = 4096;
const MIN_BLOCK_ROWS: usize = 12;

/// Whether [`stem`] takes these images: 16-bit `[N, 3, H, W]` of an even width, off the tape, and on no card before sm_80.
pub fn suits_stem(images: &Tensor) -> bool {
    let &[count, 3, height, width] = &images.shape()[..] else { return false };
    let has_size = width.is_multiple_of(2) && (1..1 << 28).contains(&(height * width)) && (1..1 << 16).contains(&count);
    has_size && images.dtype().size() == 2 && !images.is_tracked() && images.device().has_bf16()
}

/// The convolution with a weight `[64, 3, 7, 7]`, a stride of 2 and a padding of 3, plus a bias. Then a ReLU, and max
/// pooling of 3 × 3 with a stride of 2 and a padding of 1. No gradient flows back.
#[track_caller]
pub fn stem(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor {
    let (dtype, fits) = (images.dtype(), weight.shape() == [CHANNELS, 3, WINDOW, WINDOW] && bias.shape() == [CHANNELS]);
    assert!(
        fits && suits_stem(&images) && [weight.dtype(), bias.dtype()] == [dtype; 2],
        "stem needs 16-bit RGB images of an even width, 64 filters of 7×7 and a bias, got {images:?}, {weight:?}, {bias:?}"
    );
    let [count, _, height, width] = images.dims();
    let inputs = [images.channels_last(), weight.detach().channels_last(), bias.detach().contiguous()];
    let call = Call::new(inputs[0].device(), Stem).inputs(&inputs);
    call.output_channels_last([count, CHANNELS, height.div_ceil(4), width.div_ceil(4)], dtype).run()
}

/// The images, the weight, the bias → the pooled map.
struct Stem;

/// The places of a window that lie within `0..length`, for a stride of 2 and a window that is centred.
fn covered(position: usize, window: usize, length: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    let at = move |tap: usize| Some((tap, (2 * position + tap).checked_sub(window / 2).filter(|&at| at < length)?));
    (0..window).filter_map(at)
}

impl Kernel for Stem {
    fn name(&self) -> &'static str {
        "a ResNet's stem"
    }

    fn operations(&self, inputs: &[Shape], outputs: &[Shape]) -> u64 {
        (2 * 4 * outputs[0].count() * inputs[1].count() / CHANNELS) as u64
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, _, height, width], [_, _, rows, columns]) = (inputs[0].dims(), outputs[0].dims());
        let [images, weight, bias] = [0, 1, 2].map(|input| inputs[input].to_f32());
        let convolve = |image: usize, channel: usize, row: usize, column: usize| {
            let mut sum = 0.0;
            for (r, y) in covered(row, WINDOW, height) {
                for (s, x) in covered(column, WINDOW, width) {
                    let (pixel, tap) = ((image * height + y) * width + x, (channel * WINDOW + r) * WINDOW + s);
                    sum += (0..3).map(|colour| images[3 * pixel + colour] * weight[3 * tap + colour]).sum::<f32>();
                }
            }
            sum + bias[channel]
        };
        outputs[0].with_f32(|pooled| {
            pooled.par_iter_mut().enumerate().for_each(|(at, largest)| {
                let (pixel, channel) = (at / CHANNELS, at % CHANNELS);
                *largest = 0.0;
                for (_, row) in covered(pixel / columns % rows, 3, height.div_ceil(2)) {
                    for (_, column) in covered(pixel % columns, 3, width / 2) {
                        let value = convolve(pixel / columns / rows, channel, row, column);
                        *largest = if value > *largest || value.is_nan() { value } else { *largest };
                    }
                }
            });
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([images, weight, bias], [pooled]) = (call.inputs, call.outputs) else { unreachable!() };
        let ([count, _, height, width], [_, _, rows, columns]) = (images.dims(), pooled.dims());
        assert!([images, weight, pooled].iter().all(|map| map.is_channels_last()) && bias.is_contiguous());
        assert!([images, bias, pooled].iter().all(|array| array.address.is_multiple_of(16)));
        let strips = columns.div_ceil(BLOCK_COLUMNS);
        let bands = BLOCKS_TO_FILL.div_ceil(count * strips).min(rows.div_ceil(MIN_BLOCK_ROWS));
        let block_rows = rows.div_ceil(bands);
        let sizes = [height, width, height.div_ceil(2), width / 2, rows, columns, block_rows].map(|size| size as i32);
        let sizes = CudaArg::Struct(bytemuck::bytes_of(&sizes));
        let arguments = [images.address.into(), weight.address.into(), bias.into(), pooled.into(), sizes];
        let grid = CudaGrid::new([strips, rows.div_ceil(block_rows), count], CHANNELS);
        let name = if images.dtype == DType::BF16 { "stem_bf16" } else { "stem_f16" };
        // SAFETY: `stem` checked the shapes and dtypes. The kernel checks each read against the image, and each write.
        unsafe { call.launch(&SOURCE, name, grid, &arguments) }
    }
}
