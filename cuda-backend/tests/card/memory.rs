use ebbtide_device::{Buffer, Bytes, Device};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::card;

const MIB: usize = 1 << 20;

fn noise(bytes: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; bytes];
    ChaCha8Rng::seed_from_u64(seed).fill(&mut data[..]);
    data
}

fn upload(device: &Device, data: &[u8]) -> Buffer {
    let mut buffer = device.allocate(data.len(), "a test").unwrap();
    buffer.write(data).unwrap();
    buffer
}

fn first_difference(buffer: &Buffer, expected: &[u8]) -> Option<usize> {
    let mut got = vec![0; buffer.bytes()];
    buffer.read(0, &mut got).unwrap();
    got.iter().zip(expected).position(|(got, expected)| got != expected)
}

pub fn a_block_keeps_its_bytes_however_far_it_slides() {
    let device = card();
    let data = noise(150 * MIB + 256, 0);
    for bytes in [256, 4096 + 256, data.len()] {
        for shift in [256, 1024, MIB + 256, 20 * MIB, 33 * MIB, 200 * MIB] {
            let gap = device.allocate(shift, "a test").unwrap();
            let block = upload(&device, &data[..bytes]);
            drop(gap);
            let moved_before = device.memory_stats().moved;
            device.empty_cache().unwrap();
            assert_eq!(device.memory_stats().moved.0 - moved_before.0, bytes);
            assert_eq!(first_difference(&block, &data), None, "{bytes} bytes, down by {shift}");
        }
    }
    device.empty_cache().unwrap();
    assert_eq!(device.memory_stats().reserved, Bytes(0));
}

pub fn uploads_of_any_size_arrive_from_any_thread() {
    let device = card();
    let arrays = [1, 300 * MIB + 3, 255, 8 * MIB, 257].map(|bytes| noise(bytes, bytes as u64));
    let buffers = std::thread::scope(|scope| {
        arrays.each_ref().map(|data| scope.spawn(|| upload(&device, data))).map(|thread| thread.join().unwrap())
    });
    for (buffer, data) in buffers.iter().zip(&arrays) {
        assert_eq!(first_difference(buffer, data), None, "{} bytes", data.len());
    }
}
