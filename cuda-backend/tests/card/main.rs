//! Memory, launches, convolutions and matrix products on a real card. Without one, each test says so and ends.

mod attention;
mod collective;
mod compare;
mod conv;
mod launch;
mod matmul;
mod memory;

use ebbtide_device::{Device, Error};

fn card() -> Option<Device> {
    if ebbtide_cuda::device_count() == 0 {
        eprintln!("skipped: there is no CUDA card");
        return None;
    }
    Some(ebbtide_cuda::device(0).unwrap())
}

#[test]
fn a_card_that_is_not_there_is_unavailable() {
    let error = ebbtide_cuda::device(ebbtide_cuda::device_count()).unwrap_err();
    assert!(matches!(&error, Error::Unavailable(message) if message.contains("driver")), "{error}");
}
