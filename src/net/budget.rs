//! How many connections the process has descriptors for, once its own work is provided for.

use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Connections leave a quarter of the descriptors that they could have, within these bounds.
const MIN_RESERVE: u64 = 8;
const MAX_RESERVE: u64 = 128;
const MAX_CONNECTIONS: u64 = 1 << 16;

/// One measurement. It goes stale when the limit changes, or the process opens or closes files of its own.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// The limit on open files at the time of the measurement.
    limit: u64,
    /// The number of connections that may be open. It is at least 1.
    pub capacity: usize,
}

impl Budget {
    /// Counts the process's descriptors. `connections` tells how many of them are the listener's connections.
    pub fn measure(connections: impl Fn() -> usize) -> Self {
        let (limit, before) = (soft_limit(), connections());
        let open = match count_descriptors() {
            Ok(count) => count,
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => limit,
            Err(_) => 0,
        };
        // Other threads open and close connections meanwhile. The smaller number errs towards a larger reserve.
        let own = open.saturating_sub(before.min(connections()) as u64);
        let available = limit.saturating_sub(own);
        let reserve = (available / 4).clamp(MIN_RESERVE, MAX_RESERVE);
        Self { limit, capacity: available.saturating_sub(reserve).clamp(1, MAX_CONNECTIONS) as usize }
    }

    /// Whether the limit on open files is not the one that was measured. This is far cheaper than measuring.
    pub fn has_limit_changed(self) -> bool {
        self.limit != soft_limit()
    }
}

fn soft_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn count_descriptors() -> io::Result<u64> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count() as u64)
}
