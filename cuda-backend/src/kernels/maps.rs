use ebbtide_device::{Array, CudaGrid, CudaSource};

use super::{check, divisor::divisor, pack::Pack};

/// The kernels hold a position along a side in an `int`, with room to add to it.
pub(super) const MAX_SIDE: usize = 1 << 30;

/// A file on `maps.cuh`, in both the ways that it is compiled.
pub(super) struct Sources {
    /// For a depth of 1 and plain windows, which then pay nothing for the rest.
    pub plain: CudaSource,
    pub general: CudaSource,
}

macro_rules! sources {
    ($file:literal) => {
        Sources {
            plain: source!($file after concat!("#define GENERAL false\n", include_str!("../../kernels/maps.cuh"))),
            general: source!("maps.cuh", $file),
        }
    };
}
pub(super) use sources;

impl Sources {
    pub fn get(&self, is_general: bool) -> &CudaSource {
        if is_general { &self.general } else { &self.plain }
    }
}

/// The map that a kernel reads, and the one that it writes with a thread for each pack.
pub(super) struct Maps {
    pub pack: Pack,
    pub grid: CudaGrid,
    pub are_volumes: bool,
    /// The kernels' `Maps`.
    pub fields: Vec<u64>,
}

impl Maps {
    #[track_caller]
    pub fn new(read: &Array, written: &Array) -> Self {
        let ([images, channels, depth, height, width], from) =
            (check::float_volume(written), check::float_volume(read));
        assert!(
            read.dtype == written.dtype
                && read.shape.len() == written.shape.len()
                && from[..2] == [images, channels]
                && [depth, height, width].iter().chain(&from[2..]).all(|&side| side <= MAX_SIDE),
            "a kernel cannot take the map {read:?} to {written:?}"
        );
        let pack = Pack::widest(channels, &[read, written]);
        let count = written.count() / pack.width();
        let divisors = [channels / pack.width(), depth, height, width].map(divisor);
        let fields = [&[count as u64], divisors.as_flattened(), &from.map(|size| size as u64)[2..]].concat();
        Self { pack, grid: CudaGrid::covering(count), are_volumes: written.shape.len() == 5, fields }
    }
}
