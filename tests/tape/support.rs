use ebbtide::{
    Bytes, ConvOptions, DType, Device, DeviceKind, Error, Generator, Gradients, Param, PoolOptions, Result, Shape,
    Tensor, checkpoint,
    nn::{BatchNorm2d, Init},
};
use ebbtide_testing::{assert_values_close, random_values, tolerance};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// The allocator's smallest block.
pub const BLOCK: usize = 256;
/// The bytes of an [`input`]. Elementwise ops take no workspace, so peaks are whole units on every device.
pub const UNIT: usize = 4 * KIB;
/// Every map of a [`Net`]. One shape keeps a GPU's plans few.
pub const MAP: [usize; 4] = [2, 8, 4, 4];

pub fn random(shape: impl Into<Shape>, seed: u64, device: &Device) -> Tensor {
    let shape = shape.into();
    Tensor::from_slice(&random_values(shape.count(), seed), shape, device)
}

pub fn input(device: &Device) -> Tensor {
    random([UNIT / 4], 1, device)
}

/// For a test in which each elementwise op stands for a layer with a kernel and an output of its own.
pub fn op_by_op(device: &Device) {
    device.set_fusion(false);
}

pub fn read(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

pub fn allocated(device: &Device) -> usize {
    device.memory_stats().allocated.0
}

pub fn evicted(device: &Device) -> usize {
    device.memory_stats().evicted.0
}

/// Sets a budget, and gives a tensor that fills all of it but `room`.
pub fn leave_room(room: usize, device: &Device) -> Tensor {
    // Memory is mapped in chunks, which are larger past 64 MiB.
    let needed = allocated(device) + room;
    let budget = needed.next_multiple_of(if needed <= 64 * MIB { 2 * MIB } else { 32 * MIB });
    device.set_budget(Bytes(budget)).unwrap();
    Tensor::zeros([budget - needed], DType::U8, device)
}

/// Runs a step in `room` bytes more than are allocated now. `None` if it runs out of memory. Either way it must stay
/// within the budget and leave nothing behind, so its result holds no tensor.
#[track_caller]
pub fn within_room<R>(room: usize, device: &Device, step: impl FnOnce() -> Result<R>) -> Option<R> {
    let _ballast = leave_room(room, device);
    device.reset_peak();
    let (before, result, after) = (device.memory_stats(), step(), device.memory_stats());
    device.clear_budget();
    assert!(Some(after.peak_reserved) <= after.budget, "with {room} bytes:\n{after}");
    assert_eq!((after.allocated, after.blocks), (before.allocated, before.blocks), "a step with {room} bytes leaked");
    match result {
        Ok(result) => Some(result),
        Err(Error::OutOfMemory(_)) => None,
        Err(other) => panic!("with {room} bytes: {other}"),
    }
}

/// The most bytes that `work` holds at once.
pub fn peak_of<R>(device: &Device, work: impl FnOnce() -> R) -> usize {
    let before = allocated(device);
    device.reset_peak();
    drop(work());
    device.memory_stats().peak_allocated.0 - before
}

/// Backward without a sum, which would take a workspace on a GPU.
pub fn backward_from_ones(y: Tensor) -> Result<Gradients> {
    let ones = Tensor::full(y.shape(), 1.0, y.dtype(), y.device());
    y.backward_from(ones)
}

pub fn checkpoint_if<R>(wanted: bool, region: impl FnOnce() -> R) -> R {
    if wanted { checkpoint(region) } else { region() }
}

/// Applies `op` as often as the product of `counts`. Each count but the last is a number of checkpoints, so `[2, 3]`
/// is two regions of three ops.
pub fn chain(x: Tensor, counts: &[usize], op: &dyn Fn(Tensor) -> Tensor) -> Tensor {
    let (&count, inner) = counts.split_first().unwrap();
    (0..count).fold(x, |x, _| if inner.is_empty() { op(x) } else { checkpoint(|| chain(x, inner, op)) })
}

/// Bit for bit on the CPU. A GPU's libraries may add in any order.
#[track_caller]
pub fn assert_same(actual: &[f32], expected: &[f32], dtype: DType, device: &Device) {
    assert!(expected.iter().all(|value| value.is_finite()) && expected.iter().any(|&value| value != 0.0));
    if device.kind() == DeviceKind::Cpu {
        assert_values_close(actual, expected, 0.0);
        assert!(actual.iter().zip(expected).all(|(a, e)| a.to_bits() == e.to_bits()), "the signs of zeros differ");
    } else {
        assert_values_close(actual, expected, tolerance(dtype));
    }
}

pub fn conv(x: Tensor, weight: &Param) -> Tensor {
    x.conv2d(weight.tensor(), None, ConvOptions::new().padding(1))
}

pub fn conv_weight(seed: u64, device: &Device) -> Param {
    Param::new((random([8, 8, 3, 3], seed, device) * 0.25).channels_last())
}

/// A stem and four residual blocks with batch norm and dropout. Every new one has the same weights.
pub struct Net {
    pub images: Tensor,
    pub stem: Param,
    pub blocks: Vec<(Param, BatchNorm2d)>,
}

impl Net {
    pub fn new(dtype: DType, device: &Device) -> Self {
        let block = |seed| (conv_weight(seed, device), BatchNorm2d::new(8, &mut Init::new(device, seed)));
        let images = random(MAP, 1, device).cast(dtype);
        Self { images, stem: conv_weight(2, device), blocks: (3..7).map(block).collect() }
    }

    /// With a `depth` of 1 each pair of blocks is a checkpoint, and with 2 each block within it is one too.
    pub fn loss(&self, depth: usize) -> Tensor {
        let mut generator = Generator::new(9);
        let mut x = conv(self.images.clone(), &self.stem).relu();
        for stage in self.blocks.chunks(2) {
            x = checkpoint_if(depth > 0, || {
                for (weight, norm) in stage {
                    x = checkpoint_if(depth > 1, || {
                        let branch = norm.forward(conv(x.clone(), weight)).relu().dropout(0.25, &mut generator);
                        (branch + x).max_pool2d(PoolOptions::new(3).stride(1).padding(1))
                    });
                }
                x
            });
        }
        (x.mean([2, 3]) * 0.25).cross_entropy(Tensor::from_slice(&[3, 5], [2], self.images.device()))
    }

    /// The gradients of all trainable weights, one after another.
    pub fn flatten(&self, gradients: &Gradients) -> Vec<f32> {
        let blocks = self.blocks.iter().flat_map(|(weight, norm)| [weight, &norm.weight, &norm.bias]);
        let trainable = blocks.chain([&self.stem]).filter(|param| param.is_trainable());
        trainable.flat_map(|param| read(gradients.get(param).unwrap())).collect()
    }
}
