//! A back end whose streams run as late as they may, and in a random order. A missing fence shows as a wrong number.

use std::{
    collections::VecDeque,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use super::{Event, HostRange, Link, Stream};
use crate::{
    Array, Backend, Buffer, Bytes, DType, Device, DeviceKind, Kernel, Launch, Layout, Operand, Result,
    kernels::{FindNotFinite, SgdStep, UpdateWeights, WeightStep},
};

/// Only the first word of each cell is used.
const CELL: usize = 256;
const CARD: usize = 2 << 20;

enum Task {
    Run(Box<dyn FnOnce() + Send>),
    Await(Arc<AtomicBool>),
}

struct Queues(Mutex<([VecDeque<Task>; 4], ChaCha8Rng)>);

impl Queues {
    fn push(&self, stream: Stream, work: impl FnOnce() + Send + 'static) {
        self.0.lock().0[stream as usize].push_back(Task::Run(Box::new(work)));
    }

    fn record(self: &Arc<Self>, stream: Stream) -> Point {
        let has_passed = Arc::new(AtomicBool::new(false));
        let point = Point { has_passed: has_passed.clone(), queues: self.clone() };
        self.push(stream, move || has_passed.store(true, Ordering::Relaxed));
        point
    }
}

struct Point {
    has_passed: Arc<AtomicBool>,
    queues: Arc<Queues>,
}

impl Event for Point {
    fn delay(&self, stream: Stream) -> Result<()> {
        self.queues.0.lock().0[stream as usize].push_back(Task::Await(self.has_passed.clone()));
        Ok(())
    }

    /// One stream after another runs as far as it can.
    fn wait(&self) -> Result<()> {
        let (queues, rng) = &mut *self.queues.0.lock();
        let can_run = |task: &mut Task| !matches!(task, Task::Await(flag) if !flag.load(Ordering::Relaxed));
        while !self.has_passed.load(Ordering::Relaxed) {
            let ready: Vec<_> = (0..4).filter(|&stream| queues[stream].front_mut().is_some_and(can_run)).collect();
            let queue = &mut queues[*ready.choose(rng).expect("the streams wait for each other")];
            while let Some(task) = queue.pop_front_if(can_run) {
                if let Task::Run(work) = task {
                    work();
                }
            }
        }
        Ok(())
    }
}

struct Lazy {
    card: MmapRaw,
    queues: Arc<Queues>,
}

fn word(address: u64, cell: usize) -> *mut u64 {
    ptr::with_exposed_provenance_mut(address as usize + cell * CELL)
}

fn copy_cells(from: u64, to: u64, bytes: usize) {
    // SAFETY: the allocator gives mapped ranges, and one task runs at a time. Overlapping ones move down.
    (0..bytes / CELL).for_each(|cell| unsafe { *word(to, cell) = *word(from, cell) });
}

/// What every kernel does to each of its outputs.
fn mix(output: &mut [u64], inputs: &[Vec<u64>]) {
    for (cell, value) in output.iter_mut().enumerate() {
        let terms = inputs.iter().map(|input| input[cell % input.len()]);
        *value = terms.fold(value.wrapping_mul(31), |sum, term| sum.rotate_left(7).wrapping_add(term));
    }
}

fn run(inputs: &[Array], outputs: &[Array]) {
    // SAFETY: as in `copy_cells`.
    let read = |array: &Array| Vec::from_iter((0..array.count() / CELL).map(|it| unsafe { *word(array.address, it) }));
    let inputs: Vec<_> = inputs.iter().map(read).collect();
    for output in outputs {
        let mut values = read(output);
        mix(&mut values, &inputs);
        copy_in(output.address, &values);
    }
}

fn copy_in(address: u64, values: &[u64]) {
    // SAFETY: as in `copy_cells`.
    values.iter().enumerate().for_each(|(cell, &value)| unsafe { *word(address, cell) = value });
}

fn first_words(bytes: &[u8]) -> Vec<u64> {
    bytes.chunks(CELL).map(|cell| bytemuck::pod_read_unaligned(&cell[..8])).collect()
}

// SAFETY: the range is a mapping of its own.
unsafe impl Backend for Lazy {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cpu
    }
    fn name(&self) -> String {
        "lazy".into()
    }
    fn base(&self) -> u64 {
        self.card.as_mut_ptr().expose_provenance() as u64
    }
    fn capacity(&self) -> usize {
        CARD
    }
    fn map(&self, _: u64, _: usize) -> Result<bool> {
        Ok(true)
    }
    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        self.sync().map(|()| copy_in(address, &vec![0; bytes / CELL]))
    }
    unsafe fn move_bytes(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        self.queues.push(Stream::Kernels, move || copy_cells(from, to, bytes));
        Ok(())
    }
    unsafe fn upload(&self, address: u64, data: &[u8]) -> Result<()> {
        let values = first_words(data);
        self.queues.push(Stream::Kernels, move || copy_in(address, &values));
        Ok(())
    }
    unsafe fn download(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.sync()?;
        // SAFETY: the range is mapped, and no task is running.
        unsafe { data.as_mut_ptr().copy_from(word(address, 0).cast(), data.len()) };
        Ok(())
    }
    unsafe fn launch(&self, _: &dyn Kernel, launch: Launch<'_>) -> Result<()> {
        let (inputs, outputs) = (launch.inputs.to_vec(), launch.outputs.to_vec());
        self.queues.push(Stream::Kernels, move || run(&inputs, &outputs));
        Ok(())
    }
    fn link(&self) -> Option<&dyn Link> {
        Some(self)
    }
    fn sync(&self) -> Result<()> {
        self.queues.record(Stream::Kernels).wait()
    }
}

impl Link for Lazy {
    fn record(&self, stream: Stream) -> Result<Option<Arc<dyn Event>>> {
        Ok(Some(Arc::new(self.queues.record(stream))))
    }
    unsafe fn copy(&self, stream: Stream, card: u64, host: HostRange) -> Result<()> {
        let (from, to) = if stream == Stream::ToHost { (card, host.address) } else { (host.address, card) };
        self.queues.push(stream, move || copy_cells(from, to, host.bytes));
        Ok(())
    }
    unsafe fn launch_on_host(&self, _: Box<dyn Kernel>, inputs: Vec<Array>, outputs: Vec<Array>) -> Result<()> {
        self.queues.push(Stream::Host, move || run(&inputs, &outputs));
        Ok(())
    }
    fn host_cores(&self) -> usize {
        16
    }
}

/// A buffer, and what it should hold.
struct Tracked(Buffer, Vec<u64>);

impl Tracked {
    fn new(rng: &mut ChaCha8Rng, device: &Device) -> Self {
        let cells = if rng.random_bool(0.2) { rng.random_range(1..8) } else { rng.random_range(256..1024) };
        let mut bytes = vec![0; cells * CELL];
        bytes.chunks_mut(CELL).for_each(|cell| cell[..8].copy_from_slice(&rng.random::<u64>().to_ne_bytes()));
        let mut buffer = device.allocate(bytes.len(), "a test").unwrap();
        buffer.write(&bytes).unwrap();
        Self(buffer, first_words(&bytes))
    }

    fn is_right(&self) -> bool {
        let mut bytes = vec![0; self.0.bytes()];
        self.0.read(0, &mut bytes).unwrap();
        first_words(&bytes) == self.1
    }
}

fn operand<B>(buffer: B, cells: usize) -> Operand<B> {
    Operand { buffer, dtype: DType::U8, layout: Layout::contiguous([cells * CELL].into()) }
}

#[test]
fn streams_in_any_order_keep_every_value() {
    let update = UpdateWeights(vec![WeightStep::Sgd(SgdStep { lr: 0.0, momentum: 0.0, weight_decay: 0.0 })]);
    for seed in 0..24 {
        let queues = Arc::new(Queues(Mutex::new((Default::default(), ChaCha8Rng::seed_from_u64(seed)))));
        let device =
            Device::with_backend(Lazy { card: MmapOptions::new().len(CARD).map_anon().unwrap().into(), queues });
        // With the lower limit, blocks on the card have to give up their memory on the host.
        device.set_host_limit(Bytes(if seed % 3 == 0 && seed < 12 { 2 * CARD } else { 8 * CARD })).unwrap();
        let noise = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut all: Vec<_> = (0..20 + seed as usize).map(|_| Tracked::new(noise, &device)).collect();
        for step in 0..6 {
            // Most steps repeat the one before, so that the forecast acts, and then it is misled.
            let program = &mut ChaCha8Rng::seed_from_u64(seed + step / 4);
            for _ in 0..80 {
                let picks = rand::seq::index::sample(program, all.len(), 3).into_vec();
                let [a, b, c] = all.get_disjoint_mut([picks[0], picks[1], picks[2]]).unwrap();
                match (program.random_range(0..10), noise.random_range(0..100)) {
                    (_, 0) => assert!(a.is_right(), "seed {seed}"),
                    (_, 1) if seed % 4 == 0 => device.empty_cache().unwrap(),
                    (0, _) => *a = Tracked::new(noise, &device),
                    (kind, _) => {
                        let kernel: &dyn Kernel = if kind < 4 { &update } else { &FindNotFinite };
                        let inputs = [operand(&a.0, a.1.len()), operand(&b.0, b.1.len())];
                        device.launch(kernel, &inputs, &mut [operand(&mut c.0, c.1.len())]).unwrap();
                        mix(&mut c.1, &[a.1.clone(), b.1.clone()]);
                    }
                }
            }
            device.end_step();
        }
        assert!(all.iter().all(Tracked::is_right), "seed {seed}");
        let stats = device.memory_stats();
        assert!(stats.fetched_from_host.0 > CARD && stats.updated_on_host.0 > 0, "seed {seed}: {stats:?}");
        drop(all);
        device.sync().and(device.empty_cache()).unwrap();
        assert_eq!([device.memory_stats().on_host, device.memory_stats().reserved_on_host], [Bytes(0); 2]);
    }
}
