//! What cuDNN leaves to its caller on a padded batch.

use ebbtide_device::{Array, CudaCall, CudaGrid, CudaSource, Result};

use crate::kernels::attention_job::{Job, strides};

static SOURCE: CudaSource = CudaSource::new("padding.cu", include_str!("padding.cu"));

/// Writes the number of queries and of keys of each sample, as two `i32 [B]`.
///
/// # Safety
/// Both addresses have room for that, in the workspace.
pub(super) unsafe fn write_lengths(job: &Job, [queries, keys]: [u64; 2], call: &CudaCall<'_>) -> Result<()> {
    let (given, sizes) = (job.key_lengths_address().into(), &job.sizes);
    let arguments = [given, sizes.batch.into(), sizes.queries.into(), sizes.keys.into(), queries.into(), keys.into()];
    // SAFETY: a job's key lengths are `[B]`, and the caller vouches for the rest.
    unsafe { call.launch(&SOURCE, "write_lengths", CudaGrid::covering(sizes.batch), &arguments) }
}

/// Zeroes the rows of the outputs that take no part. cuDNN does not promise to write them.
pub(super) fn clear_unseen(job: &Job, call: &CudaCall<'_>) -> Result<()> {
    let sizes = &job.sizes;
    let max_keys = if sizes.is_causal() { sizes.keys.min(sizes.queries) } else { sizes.keys };
    if job.extras.key_lengths.is_none() && max_keys == sizes.keys {
        return Ok(());
    }
    let clear = |output: &Array, are_keys: bool| {
        let [batch, heads, rows, size] = output.dims();
        let (given, width) = (job.key_lengths_address().into(), heads * size * output.dtype.size() / 16);
        let [words, pitch] = [width, strides(output)[2] * output.dtype.size() / 16].map(Into::into);
        let arguments = [given, max_keys.into(), output.address.into(), rows.into(), words, pitch, are_keys.into()];
        let grid = CudaGrid::new([(rows * width).div_ceil(4096), batch, 1], 256);
        // SAFETY: a job's outputs have evenly spaced rows with the heads inside, which are whole words if it suits cuDNN.
        unsafe { call.launch(&SOURCE, "clear_unseen", grid, &arguments) }
    };
    match &job.gradients {
        None => clear(&job.y, false),
        Some(gradients) => clear(&gradients.dq, false).and(clear(&gradients.dk, true)).and(clear(&gradients.dv, true)),
    }
}
