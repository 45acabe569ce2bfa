//! The kernels that cast many weights at once, and take their gradients back.
//!
//! A *master* is `[K, C, taps]` with any strides, and its *cast* is a row-major `[K, taps, C]`.

use bytemuck::{Pod, Zeroable};
use ebbtide_device::{Array, CudaArg, CudaCall, CudaGrid, CudaSource, DType, HostInput, HostOutput, Kernel, Result};
use rayon::prelude::*;

static SOURCE: CudaSource = CudaSource::new("cast.cu", include_str!("cast.cu"));

/// What fits in a kernel's parameters.
const MAX_PIECES: usize = 32;
const THREADS: usize = 256;

/// For each weight: its masters, then a norm's gain, variance, bias and mean if it has one → its cast, which has the
/// masters' filters in turn and then zeros, and the norm's shift.
pub struct CastWeights {
    /// How many masters each has, and whether a norm.
    pub weights: Vec<(usize, bool)>,
    pub eps: f32,
}

/// For each master: the gradient of its part of a cast, then the norm's gain and variance if it has one → its gradient.
pub struct UncastGradients {
    /// Whether each has a norm, and whether it adds to its output.
    pub masters: Vec<[bool; 2]>,
    pub eps: f32,
}

fn scales(norm: &[HostInput<'_>], eps: f32) -> Option<Vec<f32>> {
    let [gain, variance, ..] = norm else { return None };
    Some(
        gain.slice::<f32>()
            .iter()
            .zip(variance.slice::<f32>())
            .map(|(gain, variance)| gain / (variance + eps).sqrt())
            .collect(),
    )
}

/// Where each value of a filter lies in its master, in the cast's order.
fn places(master: &Array, filter: usize) -> impl Iterator<Item = usize> {
    let ([_, channels, taps], strides) = (master.dims(), master.strides);
    (0..taps).flat_map(move |tap| {
        (0..channels).map(move |channel| filter * strides[0] + channel * strides[1] + tap * strides[2])
    })
}

fn take<'a, T>(list: &mut &'a [T], count: usize) -> &'a [T] {
    list.split_off(..count).expect("the kernel's fields count its operands")
}

impl Kernel for CastWeights {
    fn name(&self) -> &'static str {
        "casting weights"
    }

    fn cpu(&self, mut inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let mut outputs = outputs.iter_mut();
        for &(masters, has_norm) in &self.weights {
            let (masters, norm) = (take(&mut inputs, masters), take(&mut inputs, 4 * usize::from(has_norm)));
            let (cast, scales) = (outputs.next().expect("each weight has a cast"), scales(norm, self.eps));
            let filter_len = cast.shape[1] * cast.shape[2];
            cast.with_f32(|mut cast| {
                for master in masters {
                    let (array, values) = (**master, master.to_f32());
                    let own = cast.split_off_mut(..array.count()).expect("the cast has room");
                    own.par_chunks_mut(filter_len).enumerate().for_each(|(filter, own)| {
                        let scale = scales.as_ref().map_or(1.0, |scales| scales[filter]);
                        places(&array, filter).zip(own).for_each(|(place, own)| *own = values[place] * scale);
                    });
                }
                cast.fill(0.0);
            });
            if let Some(scales) = scales {
                let (bias, mean) = (norm[2].slice::<f32>(), norm[3].slice::<f32>());
                outputs.next().expect("each norm has a shift").with_f32(|shift| {
                    shift.iter_mut().enumerate().for_each(|(at, shift)| *shift = bias[at] - mean[at] * scales[at]);
                });
            }
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let (mut inputs, mut outputs, mut pieces) = (call.inputs, call.outputs, Vec::new());
        for &(masters, has_norm) in &self.weights {
            let (masters, norm) = (take(&mut inputs, masters), take(&mut inputs, 4 * usize::from(has_norm)));
            let (mut rest, shift) = (take(&mut outputs, 1)[0], take(&mut outputs, has_norm.into()).first());
            for master in masters {
                pieces.push(Piece { shift: shift.map_or(0, |shift| shift.address), ..Piece::new(master, &rest, norm) });
                rest.address += (master.count() * rest.dtype.size()) as u64;
                rest.shape[0] -= master.shape[0];
            }
            if rest.count() > 0 {
                let mut zeros = rest;
                let layout = rest.layout().permute(&[0, 2, 1]);
                (zeros.address, zeros.shape, zeros.strides) = (0, layout.shape, layout.strides);
                pieces.push(Piece::new(&zeros, &rest, &[]));
            }
        }
        launch(&pieces, self.eps, false, call)
    }
}

impl Kernel for UncastGradients {
    fn name(&self) -> &'static str {
        "casting weights' gradients"
    }

    fn cpu(&self, mut inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        for (&[has_norm, accumulates], output) in self.masters.iter().zip(outputs) {
            let (cast, master) = (take(&mut inputs, 1)[0].to_f32(), **output);
            let scales = scales(take(&mut inputs, 2 * usize::from(has_norm)), self.eps);
            output.with_f32(|totals| {
                for (filter, values) in cast.chunks(master.shape[1] * master.shape[2]).enumerate() {
                    let scale = scales.as_ref().map_or(1.0, |scales| scales[filter]);
                    for (place, value) in places(&master, filter).zip(values) {
                        totals[place] = value * scale + if accumulates { totals[place] } else { 0.0 };
                    }
                }
            });
        }
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let mut inputs = call.inputs;
        let piece = |(&[has_norm, accumulates], master): (&[bool; 2], &Array)| {
            let (cast, norm) = (&take(&mut inputs, 1)[0], take(&mut inputs, 2 * usize::from(has_norm)));
            Piece { accumulates: accumulates.into(), ..Piece::new(master, cast, norm) }
        };
        launch(&Vec::from_iter(self.masters.iter().zip(call.outputs).map(piece)), self.eps, true, call)
    }
}

/// The kernel's `Piece`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    master: [u64; 2],
    cast: [u64; 2],
    norm: [u64; 4],
    shift: u64,
    /// Its own blocks, until `launch` adds those before it.
    end_block: u32,
    sizes: [u32; 3],
    strides: [u32; 3],
    is_cast_aligned: u32,
    is_master_aligned: u32,
    accumulates: u32,
}

impl Piece {
    /// The master goes to the start of `cast`.
    fn new(master: &Array, cast: &Array, norm: &[Array]) -> Self {
        let (sizes @ [filters, channels, taps], strides) = (master.dims(), master.strides);
        assert!(cast.is_contiguous() && cast.shape[0] >= filters && cast.shape[1..] == [taps, channels]);
        assert!(master.count().max(master.layout().span()) < 1 << 31, "{master:?} is too large a weight");
        assert!(
            norm.iter().all(|vector| vector.dtype == DType::F32 && vector.shape == [filters] && vector.is_contiguous())
        );
        let is_aligned = |array: &Array| channels.is_multiple_of(8) && array.address.is_multiple_of(16);
        let has_packs =
            strides[1] == 1 && [0, 2].iter().all(|&axis| sizes[axis] == 1 || strides[axis].is_multiple_of(8));
        Self {
            master: [master.address, master.dtype.code()],
            cast: [cast.address, cast.dtype.code()],
            norm: std::array::from_fn(|index| norm.get(index).map_or(0, |vector| vector.address)),
            end_block: (filters * taps * channels.div_ceil(8)).div_ceil(THREADS) as u32,
            sizes: sizes.map(|size| size as u32),
            strides: [0, 1, 2].map(|axis| strides[axis] as u32),
            is_cast_aligned: is_aligned(cast).into(),
            is_master_aligned: (is_aligned(master) && has_packs).into(),
            ..Zeroable::zeroed()
        }
    }
}

fn launch(pieces: &[Piece], eps: f32, is_backward: bool, call: &CudaCall<'_>) -> Result<()> {
    pieces.chunks(MAX_PIECES).try_for_each(|pieces| {
        let (mut all, mut blocks) = ([Piece::zeroed(); MAX_PIECES], 0);
        for (slot, piece) in all.iter_mut().zip(pieces) {
            blocks += piece.end_block;
            *slot = Piece { end_block: blocks, ..*piece };
        }
        let arguments = [CudaArg::Struct(bytemuck::bytes_of(&all)), eps.into(), is_backward.into()];
        // SAFETY: `Piece::new` checked the arrays. Each block lies in a piece, and each thread checks its filter.
        unsafe { call.launch(&SOURCE, "cast_weights", CudaGrid::new([blocks as usize, 1, 1], THREADS), &arguments) }
    })
}
