//! What a forked process does before and after its real work.

use std::ffi::{CString, c_int};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpid, getppid};

use crate::error::catch_panic;
use crate::process::board::{BoardEntry, clipped};
use crate::process::tree::{for_each_child, kill_tree};
use crate::process::{Body, ProcessHandle, Role};

/// Terminals and Slurm send these to every process of a job. The owner decides what they mean.
const OWNERS_SIGNALS: [c_int; 5] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2];

/// The process that the handlers below were installed in, and its parent then.
static SELF: AtomicI32 = AtomicI32::new(0);
static SUPERVISOR: AtomicI32 = AtomicI32::new(0);
/// The worker's entry on the status board.
static ENTRY: AtomicPtr<BoardEntry> = AtomicPtr::new(std::ptr::null_mut());

/// The calling worker's entry on the status board. A worker's helper has none.
pub(in crate::process) fn own_entry() -> Option<&'static BoardEntry> {
    if getpid().as_raw() != SELF.load(Relaxed) {
        return None;
    }
    // SAFETY: a worker never returns to the value that maps its board.
    unsafe { ENTRY.load(Relaxed).as_ref() }
}

/// Plain `sigaction`, because signal-hook believes that its inherited handlers are still set.
pub(in crate::process) fn set_handler(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: a zeroed `sigaction` is valid, and every handler passed here is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &action, std::ptr::null_mut());
    }
}

/// Ignores the signal, but not in a worker's helpers, as `SIG_IGN` would: they must stay killable.
extern "C" fn leave_to_owner(signal: c_int) {
    if getpid().as_raw() != SELF.load(Relaxed) {
        set_handler(signal, libc::SIG_DFL);
        // SAFETY: async-signal-safe.
        unsafe { libc::raise(signal) };
    }
}

extern "C" fn die_if_orphaned(_: c_int) {
    if getpid().as_raw() != SELF.load(Relaxed) || getppid().as_raw() == SUPERVISOR.load(Relaxed) {
        return;
    }
    // The owner must be able to find one that goes on, since it may start another in its place.
    let is_known = |entry: &BoardEntry| entry.pid.load(Relaxed) == std::process::id();
    if let Some(entry) = own_entry().filter(|entry| entry.drains.load(Relaxed) != 0 && is_known(entry)) {
        return entry.abandon();
    }
    for_each_child(getpid(), &mut kill_tree);
    let _ = killpg(getpid(), Signal::SIGKILL);
    // SAFETY: async-signal-safe. It is reached only if the worker has left its own group.
    unsafe { libc::raise(libc::SIGKILL) };
}

/// Sets the name that `ps` shows, and makes orphans further down become this process's children.
pub(in crate::process) fn take_name(name: &str) {
    let _ = prctl::set_name(&CString::new(format!("rf:{name}")).unwrap_or_default());
    let _ = prctl::set_child_subreaper(true);
}

/// The life of a worker, which starts with all signals blocked. Returns its exit status.
pub(in crate::process) fn run(
    role: &Role,
    process: &ProcessHandle,
    supervisor: Pid,
    body: &mut Body<'_>,
) -> i32 {
    take_name(&role.name);
    let entry = process.board().entry(process.index());
    ENTRY.store(std::ptr::from_ref(entry).cast_mut(), Relaxed);
    SELF.store(getpid().as_raw(), Relaxed);
    for signal in OWNERS_SIGNALS {
        set_handler(signal, leave_to_owner as *const () as _);
    }
    // Its group is in the terminal's background, where these would suspend it for good.
    for signal in [libc::SIGTTOU, libc::SIGTTIN, libc::SIGPIPE] {
        set_handler(signal, libc::SIG_IGN);
    }
    // Not SIGKILL, so that helpers die too while the owner is busy elsewhere. SIGCONT, because no
    // other signal gets a handler run in a suspended process.
    SUPERVISOR.store(supervisor.as_raw(), Relaxed);
    set_handler(libc::SIGCONT, die_if_orphaned as *const () as _);
    let _ = prctl::set_pdeathsig(Signal::SIGCONT);
    // The supervisor may have died before that was set.
    die_if_orphaned(libc::SIGCONT);
    if SigSet::empty().thread_set_mask().is_err() {
        return 1;
    }

    match catch_panic(|| process.with_timer(|| body(process))) {
        Ok(Ok(())) => {
            entry.finished.store(1, Release);
            0
        }
        Ok(Err(error)) => {
            process.board().fail(process.index(), &error);
            1
        }
        Err(message) => {
            entry.panic.write(&clipped(&message));
            101
        }
    }
}
