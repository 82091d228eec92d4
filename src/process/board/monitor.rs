//! What the status board shows to outsiders, beside what its own processes need.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::unistd::{Pid, getpid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Note;
use crate::process::tree::Stat;
use crate::process::{Board, OWNER, ProcessIndex, Role, RoleKind, StageTimes, clock};

/// What a board's processes are for. Of a program with several, the first gives its throughput.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum BoardKind {
    Training,
    Reinforcement,
    Loader,
    PythonLoader,
    Environments,
    Service,
    Pipeline,
    Pool,
    Bridge,
    Logger,
}

/// How full a ring or a queue is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gauge {
    pub name: String,
    pub used: u64,
    pub capacity: u64,
}

/// A place for a small value that the modules above this one leave for observers.
#[derive(Clone, Copy)]
pub enum Attachment {
    /// A dispatcher's queues.
    WorkerQueues,
    /// The logger's rings.
    Log,
    /// A list of gauges that somebody keeps up to date.
    Gauges,
    /// The changes that the run is open to.
    Remedies,
}

#[repr(C, align(128))]
pub(in crate::process) struct Monitor {
    /// What has been delivered or done, in the unit of its kind.
    count: AtomicU64,
    /// The latest loss's bits, inverted so that zero is NaN.
    loss: AtomicU64,
    /// When the board was made, by [`clock`].
    born: AtomicU64,
    /// The cores that the owner may use, which need not be an observer's.
    cores: AtomicU64,
    /// The kind, the run's folder, and the owner's start time.
    subject: Note,
    attachments: [Note; 4],
}

/// A process as an observer finds it.
pub(crate) struct ProcessInfo {
    pub role: Role,
    pub pid: Option<u32>,
    /// The current item, such as "sample 7".
    pub item: Option<String>,
    pub has_ended: bool,
    pub is_suspended: bool,
    pub restarts: u64,
    pub cpu_seconds: f64,
    /// The time that the process has waited for a core.
    pub queued_seconds: f64,
    pub memory: u64,
}

impl Board {
    /// Says what the board is for. Until then, observers pass it over.
    pub fn describe(&self, kind: BoardKind, folder: Option<&Path>) {
        let (monitor, started) = (self.monitor(), Stat::of(getpid()).map(|stat| stat.started));
        let folder = folder.and_then(|folder| folder.canonicalize().ok());
        let _ = monitor.subject.write(&(kind, folder, started))
            || monitor.subject.write(&(kind, None::<PathBuf>, started));
    }

    /// Says that the board is a Python loader's, and that the program's loaders have delivered so many `batches`.
    pub fn describe_python_loader(&self, batches: u64) {
        self.set_count(batches);
        self.describe(BoardKind::PythonLoader, None);
    }

    pub(in crate::process) fn open_monitor(&self, cores: usize) {
        self.monitor().cores.store(cores as u64, Relaxed);
        let now = clock();
        self.monitor().born.store(now, Relaxed);
        for process in 0..self.workers().end {
            self.stage_times(process).open(now);
        }
    }

    /// Where the owner's time goes.
    #[inline]
    pub fn owner_times(&self) -> &StageTimes {
        self.stage_times(OWNER)
    }

    /// Where the time of `process` goes.
    #[inline]
    pub fn stage_times(&self, process: ProcessIndex) -> &StageTimes {
        &self.entry(process).stage_times
    }

    /// Adds to what has been done. One process may call this.
    pub fn count(&self, more: u64) {
        self.set_count(self.counted() + more);
    }

    /// Replaces the count of what has been done.
    pub fn set_count(&self, count: u64) {
        self.monitor().count.store(count, Relaxed);
    }

    pub(crate) fn counted(&self) -> u64 {
        self.monitor().count.load(Relaxed)
    }

    /// Shows the latest loss or, in reinforcement learning, the mean return.
    pub fn set_loss(&self, loss: f64) {
        self.monitor().loss.store(!loss.to_bits(), Relaxed);
    }

    pub(crate) fn loss(&self) -> Option<f64> {
        Some(f64::from_bits(!self.monitor().loss.load(Relaxed))).filter(|loss| loss.is_finite())
    }

    pub(crate) fn set_attachment(&self, attachment: Attachment, value: &impl Serialize) -> bool {
        self.monitor().attachments[attachment as usize].write(value)
    }

    /// Shows as many of `gauges` as there is room for.
    pub(crate) fn show(&self, mut gauges: &[Gauge]) {
        while !self.set_attachment(Attachment::Gauges, &gauges) {
            gauges = &gauges[..gauges.len() / 2];
        }
    }

    pub(crate) fn attachment<T: DeserializeOwned>(&self, attachment: Attachment) -> Option<T> {
        self.monitor().attachments[attachment as usize].read()
    }

    pub(crate) fn cores(&self) -> usize {
        self.monitor().cores.load(Relaxed) as usize
    }

    pub(crate) fn born(&self) -> u64 {
        self.monitor().born.load(Relaxed)
    }

    /// The board's kind and folder, if `owner` is the live process that described it.
    pub(crate) fn subject(&self, owner: u32) -> Option<(BoardKind, Option<PathBuf>)> {
        let (kind, folder, started) = self.monitor().subject.read::<(_, _, Option<u64>)>()?;
        let stat = Stat::of(Pid::from_raw(owner as i32))?;
        (Some(stat.started) == started && !stat.is_dead()).then_some((kind, folder))
    }

    pub(crate) fn role(&self, process: ProcessIndex) -> Option<Role> {
        self.entry(process).role.read()
    }

    /// The role of `process`, or a stand-in for the owner and for a worker that has not started.
    pub(crate) fn shown_role(&self, process: ProcessIndex) -> Role {
        if process == OWNER {
            return Role::new(RoleKind::Owner, "", None);
        }
        let stand_in =
            || Role { name: format!("worker-{}", process - 1), ..Role::new(RoleKind::Worker, "", None) };
        self.role(process).unwrap_or_else(stand_in)
    }

    /// How often the worker `process` has been replaced.
    pub(crate) fn restarts_of(&self, process: ProcessIndex) -> u64 {
        self.entry(process).restarts.load(Relaxed)
    }

    pub(crate) fn process_info(&self, process: ProcessIndex, owner: u32) -> ProcessInfo {
        let role = self.shown_role(process);
        let pid = if process == OWNER { Some(owner) } else { self.pid(process) };
        let stat = pid.and_then(|pid| Stat::of(Pid::from_raw(pid as i32)));
        ProcessInfo {
            item: role.item_name(self.entry(process).activity.item.load(Relaxed).checked_sub(1)),
            role,
            pid,
            has_ended: self.has_ended(process),
            is_suspended: stat.as_ref().is_some_and(Stat::is_suspended),
            restarts: self.restarts_of(process),
            cpu_seconds: stat
                .as_ref()
                .map_or(0.0, |stat| stat.ticks as f64 / rustix::param::clock_ticks_per_second() as f64),
            queued_seconds: pid.and_then(queued_seconds).unwrap_or(0.0),
            memory: stat.map_or(0, |stat| stat.pages * rustix::param::page_size() as u64),
        }
    }
}

fn queued_seconds(pid: u32) -> Option<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
    Some(text.split(' ').nth(1)?.parse::<f64>().ok()? / 1e9)
}

/// Whether the process is there, and not a zombie.
pub(crate) fn is_alive(pid: u32) -> bool {
    Stat::of(Pid::from_raw(pid as i32)).is_some_and(|stat| !stat.is_dead())
}
