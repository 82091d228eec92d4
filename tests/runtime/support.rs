//! A data set that can misbehave, and tools for watching processes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, getpid};
use ringfeed::{Batch, BoxError, Dataset, Layout, Sample};

type Hook = Box<dyn Fn(usize) -> Result<(), BoxError> + Send>;

/// Sample `i` is `width` copies of `i`, and its seed. `hook` runs when half of it is written.
pub struct Numbers {
    pub len: usize,
    pub width: usize,
    pub hook: Hook,
}

pub fn numbers(len: usize) -> Numbers {
    hooked(len, |_| Ok(()))
}

pub fn hooked(len: usize, hook: impl Fn(usize) -> Result<(), BoxError> + Send + 'static) -> Numbers {
    Numbers { len, width: 6, hook: Box::new(hook) }
}

impl Dataset for Numbers {
    fn len(&self) -> usize {
        self.len
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<u32>("value", &[2, self.width / 2]).field::<u64>("seed", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        sample.slice_mut("value")?[..self.width / 2].fill(index as u32);
        (self.hook)(index)?;
        sample.slice_mut("value")?[self.width / 2..].fill(index as u32);
        Ok(sample.set("seed", &[sample.seed()])?)
    }

    fn describe(&self, index: usize) -> Option<String> {
        Some(format!("cats/{index}.jpg"))
    }
}

/// Each row's index and seed.
pub type Rows = Vec<(u64, u64)>;

/// Checks that every value of the batch is right.
pub fn rows(batch: &Batch) -> Rows {
    let values = batch.view::<u32>("value").unwrap();
    assert!(
        values
            .outer_iter()
            .zip(batch.indices())
            .all(|(row, &index)| row.iter().all(|&value| value == index as u32))
    );
    batch.indices().iter().copied().zip(batch.slice("seed").unwrap().iter().copied()).collect()
}

pub fn all_rows(batches: impl Iterator<Item = ringfeed::Result<Batch>>) -> Vec<Rows> {
    batches.map(|batch| rows(&batch.unwrap())).collect()
}

/// A number that all processes forked later share.
#[derive(Clone, Copy)]
pub struct Counter(&'static AtomicU64);

impl Counter {
    pub fn new() -> Self {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        // SAFETY: a new mapping is zeroed and aligned, and is never unmapped.
        Self(unsafe {
            &*mmap_anonymous(std::ptr::null_mut(), 8, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED)
                .unwrap()
                .cast()
        })
    }

    /// Returns the number before.
    pub fn bump(self) -> u64 {
        self.0.fetch_add(1, SeqCst)
    }

    pub fn get(self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn wait_for(self, count: u64) {
        eventually("the counter gets there", || self.get() >= count);
    }
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(within(Duration::from_secs(20), holds), "waited in vain until {what}");
}

pub fn within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

pub fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: these tests have one thread.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
            let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err();
            std::process::exit(failed.into())
        }
    }
}

pub fn wait(pid: Pid) -> WaitStatus {
    waitpid(pid, None).unwrap()
}

#[track_caller]
pub fn succeeds(pid: Pid) {
    assert_eq!(wait(pid), WaitStatus::Exited(pid, 0));
}

pub fn hang() -> ! {
    loop {
        nix::unistd::pause();
    }
}

/// Dies of a signal that is the process's own fault, leaving no core file.
pub fn crash() {
    nix::sys::prctl::set_dumpable(false).unwrap();
    // SAFETY: restores the default action, in place of the standard library's handler.
    unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) };
    raise(Signal::SIGSEGV).unwrap();
}

/// A process's name, state and parent.
pub fn stat(pid: Pid) -> Option<(String, char, Pid)> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
    Some((name.to_owned(), rest.chars().next()?, Pid::from_raw(rest.split(' ').nth(1)?.parse().ok()?)))
}

pub fn is_alive(pid: Pid) -> bool {
    stat(pid).is_some_and(|(_, state, _)| !"ZX".contains(state))
}

/// The live processes below `root`, with their names.
pub fn descendants(root: Pid) -> Vec<(Pid, String)> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all: Vec<_> = pids.map(Pid::from_raw).filter_map(|pid| Some((pid, stat(pid)?))).collect();
    let (mut found, mut parents) = (Vec::new(), vec![root]);
    while let Some(next) = parents.pop() {
        for (pid, (name, ..)) in all.iter().filter(|(_, (.., parent))| *parent == next) {
            parents.push(*pid);
            found.extend(is_alive(*pid).then(|| (*pid, name.clone())));
        }
    }
    found
}

/// Waits for the descendant of `root` that plays `role`.
pub fn find(root: Pid, role: &str) -> Pid {
    let mut found = None;
    eventually(role, || {
        // A worker has the supervisor's name for its first instant, but comes later in the list.
        found = descendants(root).into_iter().find(|(_, name)| name == role);
        found.is_some()
    });
    found.unwrap().0
}

/// Kills this process's descendant that plays `role`, and waits until it is dead.
pub fn kill_own(role: &str) {
    let pid = find(getpid(), role);
    kill(pid, Signal::SIGKILL).unwrap();
    eventually("it is dead", || !is_alive(pid));
}

/// Puts this process's threads on one core, where the main one runs as soon as another wakes it.
pub fn run_ahead_of_other_threads() {
    let mut cores = rustix::thread::CpuSet::new();
    cores.set(rustix::thread::sched_getcpu());
    for entry in std::fs::read_dir("/proc/self/task").unwrap() {
        let thread = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
        rustix::thread::sched_setaffinity(rustix::thread::Pid::from_raw(thread), &cores).unwrap();
        if thread != getpid().as_raw() {
            // SAFETY: a zeroed parameter is valid, and the call changes only how a thread is scheduled.
            assert_eq!(unsafe { libc::sched_setscheduler(thread, libc::SCHED_IDLE, &std::mem::zeroed()) }, 0);
        }
    }
}

/// The memory files of slots that `pid` maps, each counted once.
pub fn mapped_slots(pid: Pid) -> usize {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let inodes =
        maps.lines().filter(|line| line.contains("ringfeed-slot")).map(|line| line.split_whitespace().nth(4));
    inodes.collect::<std::collections::HashSet<_>>().len()
}

/// Gives this process an empty file system of its own at `path`. Returns false where the machine
/// forbids that.
pub fn mount_private(path: &std::path::Path, megabytes: usize) -> bool {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // SAFETY: changes only this process's namespaces.
    let unshare = |flags| unsafe { libc::unshare(flags) } == 0;
    let map = |(file, text): (&str, String)| std::fs::write(format!("/proc/self/{file}"), text).is_ok();
    let maps = [
        ("setgroups", "deny".to_owned()),
        ("uid_map", format!("0 {user} 1")),
        ("gid_map", format!("0 {group} 1")),
    ];
    let is_apart = unshare(libc::CLONE_NEWNS)
        || unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) && maps.into_iter().all(map);
    let mount = |arguments: &[&str]| {
        std::process::Command::new("mount").args(arguments).status().is_ok_and(|status| status.success())
    };
    let size = format!("size={megabytes}m");
    let is_mounted = is_apart
        && mount(&["--make-rprivate", "/"])
        && mount(&["-t", "tmpfs", "-o", &size, "tmpfs", path.to_str().unwrap()]);
    if !is_mounted {
        assert!(std::env::var_os("CI").is_none(), "CI must allow mount namespaces");
        println!("skipped: this machine allows no mount namespace");
    }
    is_mounted
}
