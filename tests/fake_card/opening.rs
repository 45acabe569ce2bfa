use std::fs;

use ebbtide::{CudaSetup, Error, parallel::World, prelude::*};
use ebbtide_testing::FakeCuda;

fn assert_unavailable(words: &[&str]) {
    let error = Device::best().unwrap_err();
    assert!(matches!(&error, Error::Unavailable(text) if words.iter().all(|word| text.contains(word))), "{error}");
}

#[test]
fn only_a_machine_without_a_card_falls_back_on_the_cpu() {
    FakeCuda::default().with("INIT_ERROR", 100).run(|| assert_eq!(Device::best().unwrap().kind(), DeviceKind::Cpu));
    for (error, advice) in [(803, "restart"), (804, "hides"), (34, "hides"), (999, "nvidia-smi"), (950, "error 950")] {
        FakeCuda::default().with("INIT_ERROR", error).run(|| {
            assert_unavailable(&["did not start", "lib/libcuda.so", advice, "--device cpu"]);
            assert!(matches!(World::join(), Err(Error::Unavailable(_))));
            Device::cpu().unwrap();
        });
    }
    FakeCuda::default().with("DRIVER", 11080).run(|| assert_unavailable(&["supports CUDA 11"]));
}

#[test]
fn a_driver_that_does_not_load_is_an_error() {
    let machine = FakeCuda::default();
    fs::write(machine.path("lib/libcuda.so.1"), "").unwrap();
    machine.run(|| assert_unavailable(&["driver does not load", "libcuda.so.1"]));
}

#[test]
fn the_oldest_driver_trains_and_times_a_step() {
    FakeCuda::default().run(|| {
        let device = Device::best().unwrap();
        let init = &mut Init::new(&device, 0);
        let (mut conv, linear) = (Conv2d::new(8, 8, 3, init), Linear::new(8, 8, init));
        let mut step = || {
            let loss = linear.forward(conv.forward(init.constant([1, 8, 3, 3], 1.0)).flatten(1)).sum_all();
            AdamW::new(0.1).step(&mut conv, loss.backward()?)
        };
        device.profile(&mut step).unwrap();
        let ((), timeline) = device.timeline(&mut step).unwrap();
        assert_eq!(timeline.points.last().unwrap().ms.round(), 2.0);
    });
}

#[test]
fn other_versions_do_not_hide_the_libraries_that_suit() {
    let (machine, own) =
        (FakeCuda::default(), ".local/share/ebbtide/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib");
    machine.install(11, "lib", &["libnvrtc.so", "libcublasLt.so", "libcudnn.so"]);
    machine.install(13, "lib", &["libnvrtc.so.13", "libcublasLt.so.13"]);
    machine.install(12, own, &["libnvrtc.so.12"]);
    fs::remove_file(machine.path("lib/libnvrtc.so.12")).unwrap();
    machine.run(|| {
        let versions = CudaSetup::find().libraries.into_iter().map(|library| library.version.unwrap());
        assert_eq!(Vec::from_iter(versions), ["12.0", "12.0.0", "9.10.2"]);
        Device::best().unwrap();
    });
}

#[test]
fn libraries_that_dropped_the_card_are_refused_with_those_to_install() {
    let pascal = || FakeCuda::default().with("DRIVER", 13000).with("ARCH", 61);
    let both = pascal();
    both.install(13, "lib", &["libnvrtc.so.13"]);
    both.run(|| assert_eq!(Device::best().unwrap().kind(), DeviceKind::Cuda));
    pascal().with("CUDNN", 91100).run(|| assert_unavailable(&["no longer runs on Fake card (sm_61)", ">=9,<9.11"]));

    let too_new = pascal().with("NAME", "GTX 1080");
    too_new.install(13, "lib", &["libnvrtc.so.12"]);
    too_new.run(|| assert_unavailable(&["CUDA 13, which no longer runs on GTX 1080", "nvidia-cuda-nvrtc-cu12"]));
}

#[test]
fn the_preferred_dtype_needs_tensor_cores() {
    for (name, arch, dtype) in [
        ("NVIDIA GeForce GTX 1080", 61, DType::F32),
        ("Tesla V100-SXM2-16GB", 70, DType::F16),
        ("NVIDIA GeForce GTX 1660 SUPER", 75, DType::F32),
        ("NVIDIA T400 4GB", 75, DType::F32),
        ("Tesla T4", 75, DType::F16),
        ("NVIDIA GeForce RTX 2060", 75, DType::F16),
        ("NVIDIA A10", 86, DType::BF16),
    ] {
        let machine = FakeCuda::default().with("NAME", name).with("ARCH", arch);
        machine.run(|| assert_eq!(Device::best().unwrap().preferred_dtype(), dtype));
    }
}

#[test]
fn cublaslt_is_that_of_cudnns_cuda() {
    let mixed = |name| {
        let machine = FakeCuda::default().with("DRIVER", 13000).with("NAME", name);
        machine.install(13, "lib", &["libcudnn.so.9", "libcudnn_graph.so.9"]);
        machine
    };
    mixed("without").run(|| assert_unavailable(&["cuDNN needs the one for CUDA 13", "nvidia-cublas==13"]));
    let both = mixed("with");
    both.install(13, ".local/share/ebbtide/lib/python3.12/site-packages/nvidia/cu13/lib", &["libcublasLt.so.13"]);
    both.run(|| {
        assert_eq!(CudaSetup::find().libraries[1].version.as_deref(), Ok("13.0.0"));
        Device::best().unwrap();
    });
}
