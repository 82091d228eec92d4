//! How the owner signals its supervisor's process and waits for its end, also as the program exits.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::process::pidfd_send_signal;

use crate::process::{Board, GRACE};
use crate::shm::{Descriptor, ForkGuard};

/// Owner's waits are sums of these, so that time spent suspended counts for at most one.
const SLICE: Duration = Duration::from_millis(50);

/// The supervisor's process, as any thread of the owner can reach it.
pub(in crate::process) struct Handle {
    pub board: Board,
    pub pidfd: Descriptor,
    pub fork_guard: ForkGuard,
}

impl Handle {
    pub fn signal(&self, signal: rustix::process::Signal) {
        let _ = self.pidfd.with(|pidfd| Ok(pidfd_send_signal(pidfd, signal)?));
    }

    pub fn stop_all(&self) {
        self.board.keep_supervisor(false);
        for process in self.board.workers() {
            self.board.stop(process);
        }
        self.signal(rustix::process::Signal::CONT);
    }

    pub fn has_exited(&self, patience: Duration) -> bool {
        let timeout = patience.as_millis() as u16;
        let polled = self
            .pidfd
            .with(|pidfd| Ok(poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)));
        polled.unwrap_or(true)
    }

    /// Waits for a supervisor whose workers have been stopped, and kills it if it outlasts their grace.
    pub fn wait_for_exit(&self) {
        let mut waited = Duration::ZERO;
        while waited < GRACE + Duration::from_secs(2) {
            let started = Instant::now();
            if self.has_exited(SLICE) {
                return;
            }
            waited += started.elapsed().min(SLICE);
        }
        self.signal(rustix::process::Signal::KILL);
    }
}

/// The supervisors that are stopped at exit.
static RUNNING: Mutex<Vec<Weak<Handle>>> = Mutex::new(Vec::new());

/// Gives the workers their grace period if the program calls `exit`, which runs no destructor, while
/// `handle` is alive.
pub(in crate::process) fn stop_at_exit(handle: &Arc<Handle>) {
    static INSTALL: Once = Once::new();
    // SAFETY: the hook is a plain function, which the C library runs before it unloads this code.
    INSTALL.call_once(|| unsafe {
        libc::atexit(stop_running);
    });
    // A fork may have copied it while it was locked.
    for _ in 0..100 {
        if let Ok(mut running) = RUNNING.try_lock() {
            running.retain(|handle| handle.strong_count() > 0);
            running.push(Arc::downgrade(handle));
            return;
        }
        std::thread::yield_now();
    }
}

extern "C" fn stop_running() {
    let Ok(running) = RUNNING.try_lock() else { return };
    let own: Vec<_> =
        running.iter().filter_map(Weak::upgrade).filter(|handle| handle.fork_guard.is_here()).collect();
    for handle in &own {
        handle.stop_all();
    }
    for handle in &own {
        handle.wait_for_exit();
    }
}
