//! Twins of the dry device's tests.

use std::fs;

use ebbtide::{
    prelude::*,
    vision::{MaskRcnn, MaskRcnnOptions},
};
use parking_lot::Mutex;

use crate::{
    long_runs::{assert_little_slack, varied_batch},
    standard_step::{CLASSES, GIB, MIB},
};

/// Runs one test at a time, each with an allocator of its own.
pub fn on_the_card(test: impl FnOnce(&Device)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    test(&ebbtide_cuda::device(0).unwrap());
}

fn resident_mib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

#[test]
#[ignore = "needs a GPU to itself"]
fn a_thousand_varied_steps_waste_little_and_host_memory_levels_off() {
    on_the_card(|device| {
        let mut model = MaskRcnn::new(MaskRcnnOptions::new(CLASSES).dtype(DType::BF16), &mut Init::new(device, 0));
        let (mut optimizer, mut generator) = (Sgd::new(1e-5).momentum(0.9), Generator::new(1));
        let mut resident = Vec::new();
        for step in 1..=1000 {
            let loss = model.losses(&varied_batch(4, &mut generator, device), &mut generator).unwrap().total();
            optimizer.step(&mut model, loss.clone().backward().unwrap()).unwrap();
            if step % 100 == 0 {
                assert!(loss.item::<f32>().unwrap().is_finite());
                resident.push(resident_mib());
                println!("step {step}: {resident:?} MiB on the host");
            }
        }
        assert_little_slack(device);
        assert!(resident[9] * 100 <= resident[6] * 103, "{resident:?}");
    });
}

#[test]
#[ignore = "needs a GPU to itself"]
fn a_full_card_evicts() {
    on_the_card(|device| {
        let x = Tensor::uniform([16 * MIB], -1.0, 1.0, &mut Generator::new(1), device).tracked();
        let gradient = || {
            let y = (0..48).fold(x.clone(), |x, _| x.tanh());
            y.backward_from(x.clone()).unwrap().of(&x).unwrap().to_vec::<f32>().unwrap()
        };
        let expected = gradient();
        device.empty_cache().unwrap();
        // A second allocator stands for another program, which leaves under 2 GiB for a tape of 3 GiB.
        let other = ebbtide_cuda::device(0).unwrap();
        let ballast = Tensor::zeros([(other.memory_limit().0 - 2 * GIB) / GIB, GIB], DType::U8, &other);
        let rest = Tensor::zeros([other.memory_limit().0 - ballast.count() - 2 * GIB], DType::U8, &other);
        ballast.check().and(rest.check()).unwrap();
        assert!(gradient() == expected);
        let stats = device.memory_stats();
        assert!(stats.evicted.0 >= GIB / 2 && stats.budget.is_none(), "{stats}");
    });
}
