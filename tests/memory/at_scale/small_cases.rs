//! The most that the cases of the `memory_cases` example may reserve.

use ebbtide::{
    prelude::*,
    vision::{Depth, ResNet},
};

use crate::standard_step::MIB;

#[test]
fn rounds_of_a_large_input_with_the_cache_emptied() {
    let device = Device::dry();
    let mut init = Init::new(&device, 0);
    let (conv, pool) = (Conv2d::new(3, 28, 3, &mut init), PoolOptions::new(3).stride(2).padding(1));
    let mut _kept = None;
    let peaks = [(); 3].map(|()| {
        let frames = init.normal([512, 3, 224, 224], 1.0);
        _kept = Some(no_grad(|| conv.forward(frames.clone()).max_pool2d(pool).max_pool2d(pool)));
        device.empty_cache().unwrap();
        let stats = device.memory_stats();
        assert!(stats.reserved.0 - stats.allocated.0 <= 32 * MIB, "{stats:?}");
        stats.peak_reserved
    });
    assert!(peaks[2] == peaks[1] && peaks[2].0 <= 3900 * MIB, "{peaks:?}");
}

#[test]
fn resnet34_after_one_image() {
    let device = Device::dry();
    let mut init = Init::new(&device, 0);
    let mut model = ResNet::new(Depth::ResNet34, &mut init).with_classifier(1000, &mut init);
    model.set_training(false);
    no_grad(|| model.forward(init.uniform([1, 3, 224, 224], 1.0))).check().unwrap();
    let peak = device.memory_stats().peak_reserved;
    assert!(peak.0 <= 192 * MIB, "{peak}");
}
