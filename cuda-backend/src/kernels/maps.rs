use ebbtide_device::{Array, CudaGrid};

use super::{check, divisor::divisor, pack::Pack};

/// The kernels hold a position along a side in an `int`, with room to add to it.
pub(super) const MAX_SIDE: usize = 1 << 30;

/// The map that a kernel reads, and the one that it writes with a thread for each pack.
pub(super) struct Maps {
    pub pack: Pack,
    pub grid: CudaGrid,
    /// The kernels' `Maps`.
    pub fields: Vec<u64>,
}

impl Maps {
    #[track_caller]
    pub fn new(read: &Array, written: &Array) -> Self {
        let ([images, channels, height, width], from) = (check::float_map(written), check::float_map(read));
        assert!(
            read.dtype == written.dtype
                && from[..2] == [images, channels]
                && [height, width, from[2], from[3]].iter().all(|&side| side <= MAX_SIDE),
            "a kernel cannot take the map {read:?} to {written:?}"
        );
        let pack = Pack::widest(channels, &[read, written]);
        let count = written.count() / pack.width();
        let divisors = [channels / pack.width(), height, width].map(divisor);
        let fields = [&[count as u64], divisors.as_flattened(), &[from[2] as u64, from[3] as u64]].concat();
        Self { pack, grid: CudaGrid::covering(count), fields }
    }
}
