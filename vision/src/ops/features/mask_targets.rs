//! The mask head's targets, pooled from bit-packed masks.

use bytemuck::{Pod, Zeroable};
use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{CudaCall, CudaGrid, CudaSource, DType, Device, HostInput, HostOutput, Kernel, Result};
use ebbtide_vision_data::Mask;
use rayon::prelude::*;

use super::bins::Bins;

static SOURCE: CudaSource =
    CudaSource::new("mask_targets.cu", concat!(include_str!("bins.cuh"), include_str!("mask_targets.cu")));

/// The most samples along a bin's side, so that a diverged box takes bounded time. `mask_targets.cu` has the same.
const MAX_SAMPLES: usize = 4096;
const MAX_SIZE: usize = 1024;
/// The most pixels in an image, so that the index of a bit has 32 bits.
const MAX_PIXELS: usize = 1 << 30;
const ENTRY_WORDS: usize = size_of::<Entry>() / 4;

/// One axis of a mask: its window, and the image's length before and after the resize.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    first: u32,
    length: u32,
    original: u32,
    resized: u32,
    /// Original pixels for each resized one. PyTorch picks the nearest pixel with this very `f32`.
    ratio: f32,
}

impl Span {
    fn new(first: usize, length: usize, original: usize, resized: usize) -> Self {
        let [first, length, original, resized] = [first, length, original, resized].map(|value| value as u32);
        Self { first, length, original, resized, ratio: original as f32 / resized as f32 }
    }

    /// For each bin of a box's side, the positions in the window that it blends, with their weights.
    fn taps(self, side: [f32; 2], size: usize) -> Vec<Vec<(usize, f32)>> {
        let bins = Bins::new(side, 1.0, size, self.resized as usize);
        let samples = (bins.step().ceil() as usize).min(MAX_SAMPLES);
        let in_window = |(at, weight): (usize, f32)| {
            let position = ((at as f32 * self.ratio) as u32).min(self.original - 1).wrapping_sub(self.first);
            (position < self.length).then_some((position as usize, weight))
        };
        (0..size).map(|bin| bins.taps(bin, samples).filter_map(in_window).collect()).collect()
    }
}

/// One mask. It is all zeros for an unused slot.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    rows: Span,
    columns: Span,
    first_word: u32,
}

/// The true masks of a batch on a device: one bit a pixel, within each mask's window, at the photo's own size.
#[derive(Clone, Debug)]
pub struct PackedMasks {
    entries: Tensor,
    words: Tensor,
}

impl PackedMasks {
    /// Uploads `masks[i]`, the masks of an image that is resized to `sizes[i]`. Its mask `j` gets the index
    /// `i * slots + j`.
    #[track_caller]
    pub fn new(masks: &[&[Mask]], sizes: &[[usize; 2]], slots: usize, device: &Device) -> Self {
        assert!(
            masks.len() == sizes.len(),
            "PackedMasks got the masks of {} images and {} sizes",
            masks.len(),
            sizes.len()
        );
        let mut entries = vec![Entry::zeroed(); masks.len() * slots];
        let mut words = Vec::with_capacity(masks.iter().copied().flatten().map(|mask| mask.bits().len()).sum());
        for (image, (masks, &resized)) in masks.iter().zip(sizes).enumerate() {
            assert!(
                masks.len() <= slots,
                "PackedMasks has {slots} slots for the {} masks of image {image}",
                masks.len()
            );
            for (entry, mask) in entries[image * slots..].iter_mut().zip(*masks) {
                let ([left, top, width, height], [photo_width, photo_height]) = (mask.window(), mask.image_size());
                let fits = |[height, width]: [usize; 2]| (1..=MAX_PIXELS).contains(&height.saturating_mul(width));
                assert!(
                    fits([photo_height, photo_width]) && fits(resized),
                    "PackedMasks takes images of 1 to 2^30 pixels, got [{photo_height}, {photo_width}] to {resized:?}"
                );
                *entry = Entry {
                    rows: Span::new(top, height, photo_height, resized[0]),
                    columns: Span::new(left, width, photo_width, resized[1]),
                    first_word: words.len() as u32,
                };
                words.extend_from_slice(mask.bits());
            }
        }
        assert!(words.len() <= i32::MAX as usize, "PackedMasks takes at most 8 GiB of masks");
        Self {
            entries: Tensor::from_slice::<i32>(bytemuck::cast_slice(&entries), [entries.len(), ENTRY_WORDS], device),
            words: Tensor::from_slice::<i32>(bytemuck::cast_slice(&words), [words.len()], device),
        }
    }
}

/// The part of each object's mask within its box, as `f32` `[R, size, size]` from 0 to 1. As in torchvision, the mask
/// is resized by nearest pixels and then pooled by RoIAlign, with ceil(side / size) samples along each side of a bin.
///
/// `boxes` is `f32` `[R, 4]`, in the resized image. `objects` is `i32` `[R]`; an unused slot or -1 gives zeros.
#[track_caller]
pub fn mask_targets(masks: &PackedMasks, boxes: &Tensor, objects: &Tensor, size: usize) -> Tensor {
    let count = objects.count();
    assert!(
        boxes.dtype() == DType::F32
            && boxes.shape() == [count, 4]
            && objects.dtype() == DType::I32
            && objects.shape() == [count],
        "mask_targets needs f32 boxes [R, 4] and i32 objects [R], got {boxes:?} and {objects:?}"
    );
    assert!((1..=MAX_SIZE).contains(&size), "mask_targets needs a size from 1 to {MAX_SIZE}, got {size}");
    let rois = [boxes, objects].map(|tensor| tensor.clone().detach().contiguous());
    let call = Call::new(masks.words.device(), MaskTargets).inputs([&masks.entries, &masks.words]).inputs(&rois);
    call.output([count, size, size], DType::F32).run()
}

/// `entries`, `words`, `boxes`, `objects` → the targets.
struct MaskTargets;

impl Kernel for MaskTargets {
    fn name(&self) -> &'static str {
        "mask_targets"
    }

    fn cpu(&self, inputs: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let (entries, words): (&[Entry], _) =
            (bytemuck::cast_slice(inputs[0].slice::<i32>()), inputs[1].slice::<i32>());
        let (boxes, objects) = (inputs[2].slice::<f32>().as_chunks().0, inputs[3].slice::<i32>());
        let [_, size, _] = outputs[0].dims();
        let rois = outputs[0].slice::<f32>().par_chunks_mut(size * size).zip(boxes).zip(objects);
        rois.for_each(|((targets, &[x1, y1, x2, y2]), &object)| {
            let entry = usize::try_from(object).ok().and_then(|object| entries.get(object));
            let Some(entry) = entry.filter(|entry| entry.rows.length > 0) else { return targets.fill(0.0) };
            let words = &words[entry.first_word as usize..];
            let is_set = |y: usize, x: usize| {
                let bit = y * entry.columns.length as usize + x;
                words[bit / 32] >> (bit % 32) & 1 == 1
            };
            let (rows, columns) = (entry.rows.taps([y1, y2], size), entry.columns.taps([x1, x2], size));
            for (bin, target) in targets.iter_mut().enumerate() {
                let along = |y| columns[bin % size].iter().filter(|tap| is_set(y, tap.0)).map(|tap| tap.1).sum::<f32>();
                *target = rows[bin / size].iter().fold(0.0, |sum, &(y, weight)| sum + weight * along(y));
            }
        });
        Ok(())
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        let ([entries, words, boxes, objects], [targets]) = (call.inputs, call.outputs) else { unreachable!() };
        let ([count, size, width], [entry_count, entry_words]) = (targets.dims(), entries.dims());
        assert!(width == size && entry_words == ENTRY_WORDS && boxes.shape == [count, 4] && objects.shape == [count]);
        assert!(call.inputs.iter().chain([targets]).all(|array| array.is_contiguous() && array.dtype.size() == 4));
        let arguments = [
            entries.address.into(),
            words.address.into(),
            boxes.address.into(),
            objects.address.into(),
            targets.address.into(),
            entry_count.into(),
            targets.count().into(),
            (size as i32).into(),
        ];
        // SAFETY: the arrays are checked above. The kernel checks each object's index and reads only bits within its
        // window, all of which `PackedMasks::new` put in `words`.
        unsafe { call.launch(&SOURCE, "mask_targets", CudaGrid::covering(targets.count()), &arguments) }
    }
}
