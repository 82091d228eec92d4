//! How much memory is left. Shared memory counts against the memory cgroup, and running out of it
//! summons the OOM killer, so large allocations are checked first.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};

/// Left for the rest of the program, and for slots that are handed out but not yet written.
const RESERVE: u64 = 32 << 20;

/// Reading the system's figures takes longer than making a slot. So for `CREDIT_TIME` after a reading, requests are
/// granted unread, up to one part in `CREDIT_SHARE` of what was free. Other processes have such credits too.
const CREDIT_TIME: Duration = Duration::from_secs(1);
const CREDIT_SHARE: u64 = 256;

/// The process that made the last reading, its time, and the bytes that are left of its credit.
static CREDIT: Mutex<Option<(u32, Instant, u64)>> = Mutex::new(None);

/// The bytes that the machine and this process's cgroups have free, or `None` if `needed` are known to fit.
fn free_memory(needed: u64) -> Option<u64> {
    // A fork may have copied the lock while it was held.
    let mut credit = CREDIT.try_lock();
    if let Ok(Some((process, since, left))) = credit.as_deref_mut()
        && *process == std::process::id()
        && since.elapsed() < CREDIT_TIME
        && needed <= *left
    {
        *left -= needed;
        return None;
    }
    let free = read_free(&cgroup_dirs("memory"))?;
    if let Ok(credit) = credit.as_deref_mut() {
        let spare = free.saturating_sub(RESERVE).saturating_sub(needed);
        *credit = Some((std::process::id(), Instant::now(), spare / CREDIT_SHARE));
    }
    Some(free)
}

fn of_machine(key: &str) -> Option<u64> {
    entry(Path::new("/proc/meminfo"), key).map(|kib| kib * 1024)
}

fn read_free(cgroups: &[PathBuf]) -> Option<u64> {
    cgroups.iter().filter_map(|dir| headroom(dir)).chain(of_machine("MemAvailable:")).min()
}

/// The bytes that may be spent on going faster: an eighth of what the machine and this process's cgroups
/// allow, and at most half of what is free.
#[cfg(feature = "internals")]
pub fn spare_memory() -> u64 {
    spare_within(&cgroup_dirs("memory")).min(address_space().unwrap_or(u64::MAX) / 2)
}

#[cfg(feature = "internals")]
fn spare_within(cgroups: &[PathBuf]) -> u64 {
    let limits = cgroups.iter().flat_map(|dir| VERSIONS.map(|(limit, ..)| number_in(dir, limit)));
    let limit = limits.chain([of_machine("MemTotal:")]).flatten().min();
    (limit.unwrap_or(0) / 8).min(read_free(cgroups).unwrap_or(0) / 2)
}

/// Refuses if `needed` more bytes would not fit. The message names `what` and the `remedy`.
pub fn check_memory(needed: usize, what: &str, remedy: &str) -> Result<()> {
    let limits = free_memory(needed as u64).into_iter().chain(address_space());
    match limits.min().map(|free| free.saturating_sub(RESERVE)) {
        Some(free) if needed as u64 > free => Err(Error::new(
            ErrorKind::Memory,
            format_args!(
                "not enough memory for {what}: {needed} bytes are needed and {free} are free; {remedy}"
            ),
        )),
        _ => Ok(()),
    }
}

/// What `ulimit -v` leaves of the address space. An allocation past it aborts the process.
fn address_space() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    Some(limit.saturating_sub(entry(Path::new("/proc/self/status"), "VmSize:")? * 1024))
}

/// This process's cgroup for `controller` and its ancestors, in both versions of the hierarchy. Inside a
/// container only some of these folders exist.
pub fn cgroup_dirs(controller: &str) -> Vec<PathBuf> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut dirs = Vec::new();
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
            let root = Path::new("/sys/fs/cgroup").join(controllers);
            dirs.extend(Path::new(group).ancestors().map(|group| root.join(group)));
        }
    }
    dirs
}

/// For each version of cgroups, the files of the limit and the usage, and the prefix of the statistics.
const VERSIONS: [(&str, &str, &str); 2] =
    [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")];

fn number_in(dir: &Path, name: &str) -> Option<u64> {
    std::fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok()
}

/// A cgroup's limit, less what it uses and cannot reclaim.
fn headroom(dir: &Path) -> Option<u64> {
    let number = |name| number_in(dir, name);
    VERSIONS.into_iter().find_map(|(limit, usage, prefix)| {
        let limit = number(limit)?;
        let stat = |key| entry(&dir.join("memory.stat"), &format!("{prefix}{key}")).unwrap_or(0);
        let pinned = number(usage)?.saturating_sub(stat("active_file") + stat("inactive_file"));
        Some(limit.saturating_sub(pinned))
    })
}

/// The number after `key` in a file of `key value` lines.
fn entry(file: &Path, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headroom_counts_the_page_cache_as_free_in_both_cgroup_versions() {
        let headroom_of = |files: &[(&str, &str)]| {
            let dir = tempfile::tempdir().unwrap();
            for (name, text) in files {
                std::fs::write(dir.path().join(name), text).unwrap();
            }
            headroom(dir.path())
        };
        let stat = ("memory.stat", "active_file 30\ninactive_file 20\ntotal_active_file 100\n");
        assert_eq!(headroom_of(&[("memory.max", "1000\n"), ("memory.current", "700\n"), stat]), Some(350));
        assert_eq!(headroom_of(&[("memory.max", "max\n"), ("memory.current", "700\n"), stat]), None);
        let version_1 = [("memory.limit_in_bytes", "1000\n"), ("memory.usage_in_bytes", "700\n"), stat];
        assert_eq!(headroom_of(&version_1), Some(400));
    }

    #[cfg(feature = "internals")]
    #[test]
    fn spare_memory_follows_a_cgroups_limit_and_what_it_has_left() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("memory.max"), "8000\n").unwrap();
        for (used, spare) in [("100", 1000), ("7400", 300), ("9000", 0)] {
            std::fs::write(dir.path().join("memory.current"), used).unwrap();
            assert_eq!(spare_within(&[dir.path().into()]), spare);
        }
    }
}
