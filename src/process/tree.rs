//! Reads the process tree from `/proc`, and kills parts of it.
//!
//! A dying worker calls this from a signal handler, so nothing here allocates or takes a lock.

use std::ffi::CStr;
use std::fmt::Arguments;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, RawDir, open};

/// Part of `/proc/PID/stat`.
pub struct Stat {
    state: u8,
    pub parent: Pid,
    /// The processor time that the process has used, in clock ticks.
    pub ticks: u64,
    pub threads: u64,
    /// The start time, in clock ticks since boot.
    pub started: u64,
    /// The number of pages in memory.
    pub pages: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        let file = open_in_proc(format_args!("{pid}/stat"))?;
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

    /// Whether a signal has stopped the process, as after Ctrl+Z.
    pub fn is_suspended(&self) -> bool {
        self.state == b'T'
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, b'Z' | b'X')
    }
}

fn open_in_proc(name: Arguments<'_>) -> Option<OwnedFd> {
    let mut path = [0; 64];
    write!(&mut path[..], "/proc/{name}").ok()?;
    open(CStr::from_bytes_until_nul(&path).ok()?, OFlags::CLOEXEC, Mode::empty()).ok()
}

/// Calls `action` with each name in a folder of `/proc` that is a process's or a thread's id.
fn for_each_id(folder: Arguments<'_>, action: &mut dyn FnMut(Pid)) {
    let Some(folder) = open_in_proc(folder) else { return };
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Some(id) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) {
            action(Pid::from_raw(id));
        }
    }
}

/// Calls `action` with each child of `parent`, which must not be reaping any meanwhile.
pub fn for_each_child(parent: Pid, action: &mut dyn FnMut(Pid)) {
    // A kernel that was built without these lists leaves only a look at every process.
    if open_in_proc(format_args!("thread-self/children")).is_none() {
        return for_each_id(format_args!(""), &mut |pid| {
            if Stat::of(pid).is_some_and(|stat| stat.parent == parent) {
                action(pid);
            }
        });
    }
    for_each_id(format_args!("{parent}/task"), &mut |thread| {
        let Some(list) = open_in_proc(format_args!("{parent}/task/{thread}/children")) else { return };
        let (mut text, mut id) = ([0; 256], 0);
        while let Ok(len @ 1..) = rustix::io::read(&list, &mut text) {
            // A space follows each id.
            for &byte in &text[..len] {
                if byte.is_ascii_digit() {
                    id = 10 * id + i32::from(byte - b'0');
                } else if id != 0 {
                    action(Pid::from_raw(std::mem::take(&mut id)));
                }
            }
        }
    });
}

/// Kills `pid` and all below it. Each is frozen first, so that it cannot fork out of reach.
pub fn kill_tree(pid: Pid) {
    let _ = kill(pid, Signal::SIGSTOP);
    for_each_child(pid, &mut kill_tree);
    let _ = kill(pid, Signal::SIGKILL);
}
