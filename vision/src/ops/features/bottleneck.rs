//! ResNet-50's first stage, frozen, with one kernel for each block. Its convolutions are bound by bandwidth, and so
//! they pass over half as many bytes.

use bytemuck::{Pod, Zeroable};
use ebbtide_autograd::{Call, ConvEpilogue, ConvOptions, Tensor};
use ebbtide_device::{
    Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, DeviceKind, HostInput, HostOutput, Kernel, Result, Shape,
    bf16, f16,
};
use rayon::prelude::*;

static BF16_SOURCE: CudaSource = CudaSource::new("bottleneck.cu", include_str!("bottleneck.cu"));
static F16_SOURCE: CudaSource =
    CudaSource::new("bottleneck.cu", concat!("#define ELEMENT F16\n#line 1\n", include_str!("bottleneck.cu")));

/// The channels within a block, and between blocks.
const NARROW: usize = 64;
const WIDE: usize = 256;
/// `THREADS` of the kernel.
const THREADS: usize = 384;
/// The kernel counts pixels in an `int`.
const MAX_PIXELS: usize = 1 << 30;

/// Whether [`bottleneck_stage`] takes this map: a 16-bit `[N, 64, H, W]` off the tape.
pub fn suits_bottleneck_stage(x: &Tensor) -> bool {
    let has_shape = matches!(x.shape()[..], [_, NARROW, _, _]) && (1..=MAX_PIXELS).contains(&(x.count() / NARROW));
    has_shape && x.dtype().size() == 2 && !x.is_tracked()
}

/// Two or more bottleneck blocks without a stride, from 64 channels to 256. A GPU must have `wgmma`. No gradient flows back.
///
/// `weights` are each convolution's filters and bias in turn: a block's 1 × 1, its 3 × 3, in the first block the skip's
/// projection, and its last 1 × 1.
#[track_caller]
pub fn bottleneck_stage(x: Tensor, weights: &[Tensor]) -> Tensor {
    let (window, expansion) = ([NARROW, NARROW, 3, 3], [WIDE, NARROW, 1, 1]);
    let blocks = (weights.len().saturating_sub(2) / 6).max(2);
    let later = [[NARROW, WIDE, 1, 1], window, expansion].repeat(blocks - 1);
    let filters = [[NARROW, NARROW, 1, 1], window, expansion, expansion].into_iter().chain(later);
    let shapes = filters.flat_map(|shape| [Shape::from(shape), Shape::from([shape[0]])]);
    let fits = weights.iter().map(Tensor::shape).eq(shapes) && weights.iter().all(|it| it.dtype() == x.dtype());
    assert!(fits && suits_bottleneck_stage(&x), "{weights:?} are no bottleneck stage for {x:?}");
    assert!(x.device().kind() != DeviceKind::Cuda || x.device().has_wgmma(), "a bottleneck stage needs Hopper");

    let layer =
        |[filters, bias]: &[Tensor; 2]| [filters.clone().detach().channels_last(), bias.clone().detach().contiguous()];
    let mut layers = weights.as_chunks().0.iter().map(layer);
    let ([images, _, height, width], dtype, device) = (x.dims(), x.dtype(), x.device().clone());
    let ([filters, bias], mut x) = (layers.next().expect("it was counted"), x.channels_last());
    let epilogue = ConvEpilogue { bias: Some(bias), relu: true, ..Default::default() };
    let mut hidden = Some(x.clone().conv2d_fused(filters, ConvOptions::new(), epilogue));
    for block in 0..blocks {
        let kernel = Bottleneck { projects: block == 0, has_next: block + 1 < blocks };
        let own = Vec::from_iter(layers.by_ref().take(kernel.layers()).flatten());
        let call = Call::new(&device, kernel).inputs(&own).inputs(&hidden.take());
        let mut call = match kernel.projects {
            true => call.input(&x).output_channels_last([images, WIDE, height, width], dtype),
            false => call.update(x),
        };
        if kernel.has_next {
            call = call.output_channels_last([images, NARROW, height, width], dtype);
        }
        let mut outputs = call.run_vec().into_iter();
        (x, hidden) = (outputs.next().expect("it has an output"), outputs.next());
    }
    x
}

/// The filters and the bias of each layer, the hidden map, and the block's input if it projects → the block's output, and
/// the next block's hidden map if there is one. Without a projection, the output starts as the block's input.
#[derive(Clone, Copy)]
struct Bottleneck {
    projects: bool,
    has_next: bool,
}

/// The kernel's `Block`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Block {
    layers: [[u64; 2]; 4],
    maps: [u64; 4],
    sizes: [i32; 4],
}

impl Bottleneck {
    fn layers(self) -> usize {
        2 + usize::from(self.projects) + usize::from(self.has_next)
    }

    /// The window, the projection, the expansion and the next block's first layer. Then the maps.
    fn split<T>(self, inputs: &[T]) -> ([Option<&[T; 2]>; 4], &[T]) {
        let (layers, maps) = inputs.split_at(2 * self.layers());
        let mut layers = layers.as_chunks().0.iter();
        ([true, self.projects, true, self.has_next].map(|is_there| is_there.then(|| layers.next()).flatten()), maps)
    }
}

/// Adds a layer's outputs for one pixel's inputs.
fn add_layer([filters, bias]: &[Vec<f32>; 2], inputs: &[f32], sums: &mut [f32]) {
    for ((sum, filter), bias) in sums.iter_mut().zip(filters.chunks(inputs.len())).zip(bias) {
        *sum += bias + filter.iter().zip(inputs).map(|(weight, input)| weight * input).sum::<f32>();
    }
}

impl Kernel for Bottleneck {
    fn name(&self) -> &'static str {
        "a frozen bottleneck"
    }

    fn operations(&self, inputs: &[Shape], outputs: &[Shape]) -> u64 {
        let weights: usize = self.split(inputs).0.iter().flatten().map(|[filters, _]| filters.count()).sum();
        (2 * outputs[0].count() / WIDE * weights) as u64
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let ([_, _, height, width], dtype) = (outputs[0].dims(), outputs[0].dtype);
        let inputs = Vec::from_iter(inputs.iter().map(|input| input.to_f32().to_vec()));
        let ([Some(window), projection, Some(expansion), next], maps) = self.split(&inputs) else { unreachable!() };
        let round =
            |value| if dtype == DType::BF16 { bf16::from_f32(value).to_f32() } else { f16::from_f32(value).to_f32() };
        let activate = |sums: &mut [f32]| sums.iter_mut().for_each(|it| *it = if *it < 0.0 { 0.0 } else { round(*it) });
        let make_pixel = |(pixel, output): (usize, &mut [f32])| {
            let (mut patch, mut hidden) = ([0.0; 9 * NARROW], [0.0; NARROW]);
            for (tap, values) in patch.chunks_mut(NARROW).enumerate() {
                let (row, column) = (pixel / width % height + tap / 3, pixel % width + tap % 3);
                if (1..=height).contains(&row) && (1..=width).contains(&column) {
                    values.copy_from_slice(
                        &maps[0][(pixel + tap / 3 * width + tap % 3 - width - 1) * NARROW..][..NARROW],
                    );
                }
            }
            add_layer(window, &patch, &mut hidden);
            activate(&mut hidden);
            if let Some(projection) = projection {
                output.fill(0.0);
                add_layer(projection, &maps[1][pixel * NARROW..][..NARROW], output);
            }
            add_layer(expansion, &hidden, output);
            activate(output);
            let mut following = [0.0; NARROW];
            next.inspect(|next| add_layer(next, output, &mut following));
            activate(&mut following);
            following
        };
        let mut following = Vec::new();
        outputs[0].with_f32(|output| following = output.par_chunks_mut(WIDE).enumerate().map(make_pixel).collect());
        outputs[1..].iter_mut().for_each(|output| output.with_f32(|to| to.copy_from_slice(following.as_flattened())));
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let (([window, projection, expansion, next], maps), output) = (self.split(call.inputs), &call.outputs[0]);
        let is_dense = |array: &Array| array.is_channels_last() || (array.shape.len() == 1 && array.is_contiguous());
        assert!(
            call.inputs.iter().chain(call.outputs).all(|array| is_dense(array) && array.address.is_multiple_of(16))
        );
        let ([images, _, height, width], layers) = (output.dims(), [window, expansion, projection, next]);
        let block = Block {
            layers: layers.map(|layer| layer.map_or([0; 2], |layer| layer.map(|array| array.address))),
            maps: [maps.first(), maps.get(1), Some(output), call.outputs.get(1)]
                .map(|map| map.map_or(0, |it| it.address)),
            sizes: [images * height * width, height, width, 0].map(|size| size as i32),
        };
        let weights: usize = layers.iter().flatten().map(|[filters, _]| filters.count()).sum();
        let blocks = (images * height * width).div_ceil(NARROW).min(call.multiprocessors());
        let grid = CudaGrid::new([blocks, 1, 1], THREADS).shared_bytes(2 * weights + 4 * (2 * NARROW + WIDE));
        let source = if output.dtype == DType::BF16 { &BF16_SOURCE } else { &F16_SOURCE };
        let name = match *self {
            Self { projects: true, .. } => "first_block",
            Self { has_next: true, .. } => "middle_block",
            _ => "last_block",
        };
        // SAFETY: `bottleneck_stage` checked the shapes and dtypes, and a first block always has a next. The kernel checks
        // each pixel against its map, and a pixel of the output is read only by the lanes that then write it.
        unsafe { call.launch(source, name, grid, &[CudaArg::Struct(bytemuck::bytes_of(&block))]) }
    }
}
