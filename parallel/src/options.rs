use std::time::Duration;

use ebbtide_device::{Bytes, DeviceKind};

/// How a [`World`](crate::World) is joined. All ranks need the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct WorldOptions {
    pub(crate) device: Option<DeviceKind>,
    pub(crate) timeout: Duration,
    pub(crate) bucket: Bytes,
}

impl Default for WorldOptions {
    fn default() -> Self {
        Self { device: None, timeout: Duration::from_secs(120), bucket: Bytes(16 << 20) }
    }
}

impl WorldOptions {
    /// The kind of device. By default it is the rank's GPU, or the CPU on a machine without one.
    pub fn device(self, kind: DeviceKind) -> Self {
        Self { device: Some(kind), ..self }
    }

    /// How long the ranks may take to meet, and how long one may then be silent: by default two minutes, and from a
    /// second to a day. A rank that is merely busy is not silent.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.clamp(Duration::from_secs(1), Duration::from_secs(86_400)), ..self }
    }

    /// The most bytes of gradients in one collective, by default 16 MiB. Backward needs up to twice this of memory.
    pub fn bucket(self, bucket: Bytes) -> Self {
        Self { bucket, ..self }
    }
}
