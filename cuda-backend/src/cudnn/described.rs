//! A card for which cuDNN plans without having it.

use cudarc::cudnn::sys::{cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*};

use super::Descriptor;
use crate::libraries;

const FIRST_CUDNN_WITHOUT_A_CARD: usize = 91400;

const H100: &str = concat!(
    r#"{"deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
    "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800, "totalGlobalMem": 85000000000}"#,
    "\0"
);

pub(crate) fn h100() -> Option<Descriptor> {
    if !libraries::cudnn().is_ok_and(|version| version >= FIRST_CUDNN_WITHOUT_A_CARD) {
        eprintln!("skipped: it needs cuDNN 9.14 or later");
        return None;
    }
    let card = Descriptor::new(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR).unwrap();
    let card = card.with_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, H100.as_bytes()).unwrap();
    Some(card.finalize("the card").unwrap())
}
