use std::{sync::Arc, time::Instant};

use ebbtide_cuda::nccl::{Collective, Communicator, Written};
use ebbtide_device::{Buffer, Bytes, CudaCall, CudaGrid, CudaSource, DType, Device, Kernel, Layout, Operand, Result};

use crate::card;

static SOURCE: CudaSource = CudaSource::new("stall.cu", include_str!("stall.cu"));

const STALL_MS: i32 = 400;
const BLOCK: usize = 512 << 10;

struct Stall;

impl Kernel for Stall {
    fn name(&self) -> &'static str {
        "a stall"
    }

    fn cuda(&self, call: &CudaCall<'_>) -> Result<()> {
        // SAFETY: the argument matches, and it touches no memory.
        unsafe { call.launch(&SOURCE, "stall", CudaGrid::new([1; 3], 1), &[STALL_MS.into()]) }
    }
}

fn launch_on(buffer: &mut Buffer, kernel: &dyn Kernel, device: &Device) {
    let layout = Layout::contiguous([buffer.bytes() / 4].into());
    device.launch(kernel, &[], &mut [Operand { buffer, dtype: DType::F32, layout }]).unwrap();
}

/// Fills the budget with four blocks, and gives the first and the third.
fn blocks_with_gaps(device: &Device) -> [Buffer; 2] {
    device.set_budget(Bytes(4 * BLOCK)).unwrap();
    let [first, _, third, _] = [(); 4].map(|()| device.allocate(BLOCK, "a test").unwrap());
    [first, third]
}

fn force_a_move(device: &Device) {
    let before = device.memory_stats().moved;
    device.allocate(2 * BLOCK, "a test").unwrap();
    assert!(device.memory_stats().moved > before);
}

pub fn a_collective_waits_for_moves_though_its_block_has_the_same_address() {
    let device = card();
    let communicator = Arc::new(Communicator::new(0, Communicator::id(0).unwrap(), [0, 1], || Ok(())).unwrap());
    // The first round loads the kernels, which can itself wait for the stall.
    for _ in 0..2 {
        let ([mut sent, mut other], written) = (blocks_with_gaps(&device), Written::default());
        launch_on(&mut sent, &written, &device);
        let started = Instant::now();
        launch_on(&mut other, &Stall, &device);
        force_a_move(&device);
        let collective = Collective { communicator: communicator.clone(), written, elements: 0..BLOCK / 4, sums: true };
        launch_on(&mut sent, &collective, &device);
        let waited = started.elapsed();
        assert!(waited.as_millis() > STALL_MS as u128 / 2, "it overtook the move, and ended after {waited:?}");
    }
}
