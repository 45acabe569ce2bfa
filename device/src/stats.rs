use std::fmt;

use crate::Bytes;

/// A snapshot of a device's allocator. It prints as a small table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by live tensors and workspaces, each rounded up to 256 bytes. It includes those `on_host`, so that only
    /// making and dropping tensors changes it.
    pub allocated: Bytes,
    /// Taken from the driver: what is allocated on the device, and the cache.
    pub reserved: Bytes,
    /// The most allocated on the device since the last `reset_peak`.
    pub peak_allocated: Bytes,
    /// The most reserved since the last `reset_peak`.
    pub peak_reserved: Bytes,
    /// The cap on reserved bytes, if one is set.
    pub budget: Option<Bytes>,
    /// Blocks that are allocated now.
    pub blocks: usize,
    /// Blocks allocated so far.
    pub allocations: u64,
    /// Times so far that the driver was asked to map or unmap memory. A steady step adds none.
    pub driver_calls: u64,
    /// Copied so far in sliding blocks together.
    pub moved: Bytes,
    /// Saved values that the tape has dropped so far to stay within the budget or the device, to make them again later.
    pub evicted: Bytes,
    /// Live tensors that lie in the host's memory alone.
    pub on_host: Bytes,
    /// The most there since the last `reset_peak`.
    pub peak_on_host: Bytes,
    /// Taken from the host: those tensors, copies of others, and a cache.
    pub reserved_on_host: Bytes,
    /// Copied to the host so far, to make room.
    pub sent_to_host: Bytes,
    /// Copied back so far.
    pub fetched_from_host: Bytes,
    /// The operands so far of optimisers' updates that ran on the host's cores.
    pub updated_on_host: Bytes,
}

impl MemoryStats {
    /// The allocated bytes that take the device's own memory.
    pub fn on_device(&self) -> Bytes {
        Bytes(self.allocated.0 - self.on_host.0)
    }
}

impl fmt::Display for MemoryStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<10}{:>12}{:>12}", "", "now", "peak")?;
        writeln!(f, "{:<10}{:>12}{:>12}", "allocated", self.on_device(), self.peak_allocated)?;
        writeln!(f, "{:<10}{:>12}{:>12}", "reserved", self.reserved, self.peak_reserved)?;
        if self.reserved_on_host.0 > 0 {
            writeln!(f, "{:<10}{:>12}{:>12}", "on host", self.on_host, self.peak_on_host)?;
        }
        if let Some(budget) = self.budget {
            writeln!(f, "{:<10}{budget:>12}", "budget")?;
        }
        if self.evicted.0 > 0 {
            writeln!(f, "{} of saved values dropped so far to fit, and recomputed", self.evicted)?;
        }
        if self.sent_to_host.0 > 0 {
            writeln!(f, "{} sent to the host so far, and {} fetched", self.sent_to_host, self.fetched_from_host)?;
        }
        write!(f, "{} blocks; {} moved so far to close gaps", self.blocks, self.moved)
    }
}
