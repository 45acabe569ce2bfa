//! This process's own memory on a card, through NVML. CUDA counts only for the card as a whole.

use std::sync::LazyLock;

use cudarc::driver::result;
use ebbtide_device::Result;
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory, struct_wrappers::device::ProcessInfo};
use parking_lot::Mutex;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// This process, as NVML knows it on one card.
pub(crate) struct Process {
    card: nvml_wrapper::Device<'static>,
    id: u32,
}

impl Process {
    /// Runs `open`, which makes the card's context. In a container NVML gives the host's process ids, so ours is known
    /// by its arrival.
    pub fn find<T>(ordinal: i32, open: impl FnOnce() -> Result<T>) -> Result<(T, Option<Self>)> {
        // Only the first opening is sure to make a context.
        static ID: Mutex<Option<Option<u32>>> = Mutex::new(None);
        let Some(card) = nvml_card(ordinal) else { return Ok((open()?, None)) };
        let ids = || Some(Vec::from_iter(card.running_compute_processes().ok()?.iter().map(|process| process.pid)));
        let mut known = ID.lock();
        let before = ids();
        let opened = open()?;
        let id = *known.get_or_insert_with(|| own_id(&before?, &ids()?, std::process::id()));
        Ok((opened, id.map(|id| Self { card, id })))
    }

    /// `None` where NVML does not count, as under WSL2.
    pub fn used(&self) -> Option<usize> {
        let processes = self.card.running_compute_processes().ok()?;
        let ProcessInfo { used_gpu_memory, .. } = processes.into_iter().find(|process| process.pid == self.id)?;
        match used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes as usize),
            UsedGpuMemory::Unavailable => None,
        }
    }
}

/// By its UUID, since NVML numbers the cards in another order, and ignores `CUDA_VISIBLE_DEVICES`.
fn nvml_card(ordinal: i32) -> Option<nvml_wrapper::Device<'static>> {
    let nvml = NVML.as_ref()?;
    let uuid = result::device::get(ordinal).and_then(result::device::get_uuid).ok()?;
    let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    nvml.device_by_uuid(format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))).ok()
}

/// The one process that has arrived, or else the one with our own id.
fn own_id(before: &[u32], after: &[u32], pid: u32) -> Option<u32> {
    match Vec::from_iter(after.iter().filter(|id| !before.contains(id)))[..] {
        [&arrived] => Some(arrived),
        _ => after.contains(&pid).then_some(pid),
    }
}

#[cfg(test)]
mod tests {
    use super::own_id;

    #[test]
    fn a_process_is_known_by_its_arrival_before_its_id() {
        assert_eq!(own_id(&[7], &[7, 900], 7), Some(900));
        assert_eq!(own_id(&[1], &[1, 7, 900], 7), Some(7));
        assert_eq!(own_id(&[1, 7], &[1, 7], 7), Some(7));
        assert_eq!(own_id(&[1], &[1, 800, 900], 7), None);
        assert_eq!(own_id(&[], &[], 7), None);
    }
}
