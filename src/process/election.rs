//! Chooses one of several workers, and another once that one has died.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::error::{Attempt, Result};
use crate::shm::Descriptor;

/// A file whose lock is the office. The kernel frees it only when its holder can run no more, so
/// there are never two. Make it before forking.
pub struct Election(File);

/// A worker's own way to the lock.
pub struct Candidacy(Descriptor);

impl Election {
    pub fn create() -> Result<Self> {
        memfd_create("ringfeed-election", MFdFlags::MFD_CLOEXEC)
            .map(File::from)
            .map(Self)
            .cannot("create a lock")
    }

    /// Enters a worker as a candidate. This opens the file anew, since all who inherit one descriptor hold its lock together.
    pub fn stand(&self) -> Result<Candidacy> {
        let file = File::open(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        file.map(Descriptor::new).map(Candidacy).cannot("open a lock")
    }
}

impl Candidacy {
    /// Takes the office if it is free. It is held until this value is dropped.
    pub fn wins(&self) -> bool {
        self.0.with(|file| Ok(file.try_lock().is_ok())).unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_candidate_holds_the_office_at_a_time() {
        let election = Election::create().unwrap();
        let (first, second) = (election.stand().unwrap(), election.stand().unwrap());
        assert!(first.wins() && !second.wins());
        drop(first);
        assert!(second.wins());
    }
}
