use ebbtide::{Error, prelude::*};
use ebbtide_testing::FakeCuda;

const MIB: usize = 1 << 20;

fn take(bytes: usize, device: &Device) -> ebbtide::Result<Tensor> {
    let tensor = Tensor::zeros([bytes / MIB, MIB], DType::U8, device).contiguous();
    tensor.check().map(|()| tensor)
}

#[test]
fn other_processes_count_against_the_limit_and_not_as_ours() {
    for nvml_counts in [1, 0] {
        FakeCuda::default().with("OTHERS_MIB", 3000).with("NVML_COUNTS", nvml_counts).run(|| {
            let device = Device::best().unwrap();
            let _held = take(1024 * MIB, &device).unwrap();
            // The context and the kernels.
            let (ours, report) = (348 * MIB, device.memory_report());
            assert_eq!(device.memory_outside_allocator(), (nvml_counts == 1).then_some(Bytes(ours)));
            assert_eq!(report.in_use_on_card, Some(Bytes(3000 * MIB + ours + report.stats.reserved.0)));
            assert!((4400 * MIB..4600 * MIB).contains(&device.memory_limit().0), "{}", device.memory_limit());
        });
    }
}

#[test]
fn all_of_the_limit_can_be_had_after_kernels_have_loaded() {
    FakeCuda::default().with("OTHERS_MIB", 4096 - 300).run(|| {
        let device = Device::best().unwrap();
        let limit = device.memory_limit();
        drop(take(MIB, &device));
        drop(take(limit.0, &device).unwrap());
        assert!(limit.0 >= 3776 * MIB, "{limit}");
    });
}

#[test]
fn mapping_waits_for_a_card_that_is_not_ready() {
    FakeCuda::default().with("NEEDS_IDLE", 1).run(|| {
        let device = Device::best().unwrap();
        let _held = [(); 3].map(|()| take(100 * MIB, &device).unwrap());
        assert!(FakeCuda::count("not ready") >= 2);
    });
}

#[test]
fn a_card_that_stays_not_ready_is_full() {
    FakeCuda::default().with("RESIDENT_MIB", 1024).run(|| {
        let device = Device::best().unwrap();
        device.set_host_limit(Bytes(0)).unwrap();
        let x = Tensor::uniform([16 * MIB], -1.0, 1.0, &mut Generator::new(1), &device).tracked();
        let step = || (0..128).fold(x.clone(), |x, _| x.tanh()).sum_all().backward().map(drop);
        step().unwrap();
        assert!(device.memory_stats().evicted.0 > 0);
        assert_eq!(device.memory_limit(), Bytes(1024 * MIB));
        // Asking again would make every step wait for the card.
        let refusals = FakeCuda::count("not ready");
        step().unwrap();
        assert_eq!(FakeCuda::count("not ready"), refusals);
        assert!(matches!(take(2048 * MIB, &device), Err(Error::OutOfMemory(_))));
    });
}

#[test]
fn a_full_card_offloads_whether_or_not_pages_can_be_locked() {
    for locks_pages in [1, 0] {
        FakeCuda::default().with("MIB", 1024).with("LOCKS_PAGES", locks_pages).run(|| {
            let device = Device::best().unwrap();
            device.set_host_limit(Bytes(1024 * MIB)).unwrap();
            let held = [(); 12].map(|()| take(50 * MIB, &device).unwrap());
            held.iter().for_each(|tensor| tensor.clone().cast(DType::F16).check().unwrap());
            let stats = device.memory_stats();
            assert!(stats.on_host.0 >= 150 * MIB && stats.fetched_from_host.0 > 0, "{stats}");
            assert_eq!(FakeCuda::count("locked") > 0, locks_pages == 1);
        });
    }
}
