use ebbtide_device::{Bytes, Error, HostInput, HostOutput, Kernel, Result};

use crate::{Data, assert_same, launch, row_major, whole_numbers};

#[test]
fn values_survive_a_move_and_the_return_of_pages() {
    let device = ebbtide_cpu::device().unwrap();
    let values = whole_numbers(0, 1 << 20);
    let below = device.allocate(3 << 20, "a test").unwrap();
    let data = Data::new(&device, &values, row_major([values.len()]));
    drop(below);
    device.empty_cache().unwrap();
    assert_eq!(device.memory_stats().reserved, Bytes(4 << 20));
    assert_same(&data.read(), &values, "the moved block");
}

#[test]
fn more_than_physical_memory_is_an_error() {
    let result = ebbtide_cpu::device().unwrap().allocate(1 << 50, "a test");
    assert!(matches!(result, Err(Error::OutOfMemory(_))));
}

#[test]
fn other_kernels_run_their_own_code() {
    struct Last;
    impl Kernel for Last {
        fn name(&self) -> &'static str {
            "the last element"
        }

        fn cpu(&self, inputs: &[HostInput], outputs: &mut [HostOutput]) -> Result<()> {
            outputs[0].slice::<i32>()[0] = *inputs[0].slice().last().unwrap();
            Ok(())
        }
    }
    let device = ebbtide_cpu::device().unwrap();
    let x = Data::new(&device, &[1, 2, 3, 4, 5], row_major([5]).slice(0, 1, 2, 2));
    let mut y = Data::new(&device, &[0], row_major([1]));
    launch(&device, Last, &[&x], [&mut y]);
    assert_eq!(y.read::<i32>(), [4]);
}
