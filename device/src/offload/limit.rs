//! How much of the host's memory a device may take.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::{Backend, DeviceKind};

/// The default leaves the machine this share of its memory, and at least this much.
const LEFT_DIVISOR: usize = 8;
const MIN_LEFT: usize = 2 << 30;

#[derive(Default)]
pub(crate) struct HostLimit {
    /// The default is found when it is first needed, since by then the program has taken its own memory.
    pub bytes: Option<usize>,
    /// The other processes of this job on this host.
    pub other_ranks: usize,
}

impl HostLimit {
    pub fn get(&mut self, backend: &dyn Backend) -> usize {
        *self.bytes.get_or_insert_with(|| match backend.kind() {
            DeviceKind::Cuda => {
                let (total, available) = host_memory();
                default_limit(total, available, self.other_ranks + 1)
            }
            DeviceKind::Dry => backend.capacity(),
            DeviceKind::Cpu => 0,
        })
    }
}

/// The total and what is available, within this process's cgroup.
fn host_memory() -> (usize, usize) {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
    let Ok(mut system) = System::new_with_specifics(memory) else { return (0, 0) };
    let id = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, ProcessRefreshKind::nothing());
    let (mut total, mut available) = (system.total_memory(), system.available_memory());
    if let Some(cgroup) = system.process(id).and_then(|process| process.cgroup_limits()) {
        // Its own count of free memory leaves out cached files, which give way.
        total = total.min(cgroup.total_memory);
        available = available.min(cgroup.total_memory.saturating_sub(cgroup.rss));
    }
    (total as usize, available as usize)
}

/// Other ranks may have taken their shares already, or be yet to.
fn default_limit(total: usize, available: usize, ranks: usize) -> usize {
    let left = (total / LEFT_DIVISOR).max(MIN_LEFT);
    (total.saturating_sub(left) / ranks).min(available.saturating_sub(left))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_leaves_the_machine_room_and_is_shared_among_ranks() {
        let limit = |total: usize, available: usize, ranks| default_limit(total << 30, available << 30, ranks) >> 30;
        assert_eq!([limit(128, 125, 1), limit(128, 125, 4), limit(128, 30, 4)], [109, 28, 14]);
        assert_eq!([limit(8, 6, 1), limit(8, 1, 1)], [4, 0]);
        let (total, available) = host_memory();
        assert!(0 < available && available <= total);
    }
}
