use ebbtide_device::{Bytes, Device, DeviceKind};
use libtest_mimic::{Arguments, Trial};

/// A test's name, and its one body for every device.
pub type Case = (&'static str, fn(&Device));

/// A list of [`Case`]s, from functions of `&Device`.
#[macro_export]
macro_rules! cases {
    ($($body:ident),* $(,)?) => {
        vec![$((concat!(module_path!(), "::", stringify!($body)), $body as fn(&_))),*]
    };
}

/// Runs each case on the CPU and on the GPU, each time on a device of its own with TF32 and offloading off. Without a GPU those runs
/// are reported as ignored. Set `EBBTIDE_TEST_APART` under compute-sanitizer, so that it sees each operand's bounds.
pub fn run(cases: impl IntoIterator<Item = Case>) {
    // Behind a broken driver they run, and fail with its error.
    let has_gpu = !matches!(ebbtide_cuda::device_count(), Ok(0));
    let mut trials = Vec::new();
    for (name, body) in cases {
        let name = name.split_once("::").map_or(name, |(_crate, name)| name);
        for (label, kind) in [("cpu", DeviceKind::Cpu), ("cuda", DeviceKind::Cuda)] {
            let trial = Trial::test(format!("{label}::{name}"), move || {
                let device = new_device(kind);
                body(&device);
                Ok(device.sync()?)
            });
            trials.push(trial.with_ignored_flag(kind == DeviceKind::Cuda && !has_gpu));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

/// A second device of the same kind.
pub fn new_device_like(device: &Device) -> Device {
    new_device(device.kind())
}

/// A dry device on which a budget has to be met by recomputing.
pub fn dry_without_host() -> Device {
    new_device(DeviceKind::Dry)
}

fn new_device(kind: DeviceKind) -> Device {
    let device = match kind {
        DeviceKind::Cuda if std::env::var_os("EBBTIDE_TEST_APART").is_some() => ebbtide_cuda::device_for_memcheck(0),
        DeviceKind::Cuda => ebbtide_cuda::device(0),
        DeviceKind::Dry => Ok(Device::dry()),
        _ => ebbtide_cpu::device(),
    };
    let device = device.expect("the device opens");
    device.set_tf32(false);
    device.set_host_limit(Bytes(0)).expect("nothing lies on the host");
    device
}
