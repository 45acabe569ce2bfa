use std::{env, process::Command};

use ebbtide_device::{Bytes, Device, Error, HostInput, HostOutput, Kernel, Result};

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

#[test]
fn the_device_opens_under_a_limit_on_addresses() {
    let script = "ulimit -v 2097152 && exec \"$0\" --exact memory::values_survive_a_move_and_the_return_of_pages";
    let output = Command::new("sh").args(["-c", script]).arg(env::current_exe().unwrap()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

/// The kernel's own operand is pinned between two gaps, so they cannot be joined until it returns.
#[test]
fn a_kernel_that_allocates_does_not_wait_for_itself() {
    struct Allocate(Device);
    impl Kernel for Allocate {
        fn name(&self) -> &'static str {
            "an allocation"
        }

        fn cpu(&self, _: &[HostInput], outputs: &mut [HostOutput]) -> Result<()> {
            let small = Data::new(&self.0, &[7], row_major([1])).read::<i32>()[0];
            let is_refused = matches!(self.0.allocate(6 << 20, "a test"), Err(Error::OutOfMemory(_)));
            outputs[0].slice::<i32>()[..2].copy_from_slice(&[small, is_refused.into()]);
            Ok(())
        }
    }
    let device = ebbtide_cpu::device().unwrap();
    device.set_budget(Bytes(8 << 20)).unwrap();
    let below = device.allocate(3 << 20, "a test").unwrap();
    let mut pinned = Data::new(&device, &vec![0; 1 << 18], row_major([1 << 18]));
    drop(below);
    let run = || {
        launch(&device, Allocate(device.clone()), &[], [&mut pinned]);
        Ok(())
    };
    device.timeline(run).unwrap();
    assert_eq!(pinned.read::<i32>()[..2], [7, 1]);
}
