//! Reads the process tree from `/proc`, and kills parts of it.
//!
//! A dying worker calls this from a signal handler, so nothing here allocates or takes a lock.

use std::ffi::CStr;
use std::io::Write;
use std::mem::MaybeUninit;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, RawDir, open};

/// Part of `/proc/PID/stat`.
pub struct Stat {
    state: u8,
    parent: Pid,
    /// The processor time that it has used.
    pub ticks: u64,
    pub threads: u64,
    /// In clock ticks since boot.
    pub started: u64,
    /// Those in memory.
    pub pages: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        let mut path = [0; 32];
        write!(&mut path[..], "/proc/{pid}/stat").ok()?;
        let file = open(CStr::from_bytes_until_nul(&path).ok()?, OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut text = [0; 512];
        let len = rustix::io::read(file, &mut text).ok()?;
        // The name before this may contain anything, including spaces and brackets.
        let after_name = text[..len].rsplit(|&byte| byte == b')').next()?;
        let mut fields = str::from_utf8(after_name).ok()?.split_ascii_whitespace();
        Some(Self {
            state: *fields.next()?.as_bytes().first()?,
            parent: Pid::from_raw(fields.next()?.parse().ok()?),
            ticks: fields.nth(9)?.parse::<u64>().ok()? + fields.next()?.parse::<u64>().ok()?,
            threads: fields.nth(4)?.parse().ok()?,
            started: fields.nth(1)?.parse().ok()?,
            pages: fields.nth(1)?.parse().ok()?,
        })
    }

    /// Stopped by a signal, as after Ctrl+Z.
    pub fn is_suspended(&self) -> bool {
        self.state == b'T'
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, b'Z' | b'X')
    }
}

pub fn for_each_child(parent: Pid, action: &mut dyn FnMut(Pid)) {
    let Ok(proc) = open(c"/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(proc, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let pid = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()).map(Pid::from_raw);
        if let Some(pid) = pid.filter(|&pid| Stat::of(pid).is_some_and(|stat| stat.parent == parent)) {
            action(pid);
        }
    }
}

/// Kills `pid` and all below it. Each is frozen first, so that it cannot fork out of reach.
pub fn kill_tree(pid: Pid) {
    let _ = kill(pid, Signal::SIGSTOP);
    for_each_child(pid, &mut kill_tree);
    let _ = kill(pid, Signal::SIGKILL);
}
