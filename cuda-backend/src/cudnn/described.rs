//! Cards for which cuDNN plans without having them. That takes version 9.14 or later, and 9.28 also needs a driver.

use cudarc::cudnn::sys::{cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*};

use super::Descriptor;
use crate::libraries;

/// What differs between the cards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DescribedCard {
    name: &'static str,
    arch: u32,
    multiprocessors: u32,
    /// On each multiprocessor.
    blocks_and_threads: [u32; 2],
    shared_kib: u32,
    l2_mib: u32,
    memory_bus_bits: u32,
    /// Of the cores and of the memory.
    clocks_mhz: [u32; 2],
}

impl DescribedCard {
    pub const H100: Self = Self {
        name: "NVIDIA H100 80GB HBM3",
        arch: 90,
        multiprocessors: 132,
        blocks_and_threads: [32, 2048],
        shared_kib: 227,
        l2_mib: 50,
        memory_bus_bits: 5120,
        clocks_mhz: [1980, 2619],
    };
    const A100: Self = Self {
        name: "NVIDIA A100-SXM4-80GB",
        arch: 80,
        multiprocessors: 108,
        shared_kib: 163,
        l2_mib: 40,
        clocks_mhz: [1410, 1593],
        ..Self::H100
    };
    const RTX_3090: Self = Self {
        name: "NVIDIA GeForce RTX 3090",
        arch: 86,
        multiprocessors: 82,
        blocks_and_threads: [16, 1536],
        shared_kib: 99,
        l2_mib: 6,
        memory_bus_bits: 384,
        clocks_mhz: [1695, 9751],
    };
    const RTX_4090: Self = Self {
        name: "NVIDIA GeForce RTX 4090",
        arch: 89,
        multiprocessors: 128,
        blocks_and_threads: [24, 1536],
        l2_mib: 72,
        clocks_mhz: [2520, 10501],
        ..Self::RTX_3090
    };
    const RTX_5090: Self = Self {
        name: "NVIDIA GeForce RTX 5090",
        arch: 120,
        multiprocessors: 170,
        l2_mib: 96,
        memory_bus_bits: 512,
        clocks_mhz: [2407, 14001],
        ..Self::RTX_4090
    };
    pub const WITH_TF32: [Self; 5] = [Self::A100, Self::RTX_3090, Self::RTX_4090, Self::H100, Self::RTX_5090];

    pub fn descriptor(self) -> Descriptor {
        let version = libraries::cudnn().unwrap();
        assert!(version >= 91400, "cuDNN {version} cannot plan without a card");
        let Self { name, arch, multiprocessors, blocks_and_threads: [blocks, threads], memory_bus_bits, .. } = self;
        let (shared, l2, [core_khz, memory_khz]) =
            (self.shared_kib << 10, self.l2_mib << 20, self.clocks_mhz.map(|mhz| 1000 * mhz));
        let json = format!(
            r#"{{"deviceName": "{name}", "deviceVer": {arch}0, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
            "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": {multiprocessors}, "warpSize": 32,
            "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {shared},
            "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
            "maxCtasPerSM": {blocks}, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": {threads},
            "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "smClockRateKHz": {core_khz},
            "memClockRateKHz": {memory_khz}, "memoryBusWidth": {memory_bus_bits}, "l2CacheSize": {l2},
            "totalGlobalMem": 24000000000}}"#
        );
        let card = Descriptor::new(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR).unwrap();
        let card = card.with_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, (json + "\0").as_bytes()).unwrap();
        card.finalize("the card").unwrap()
    }
}
