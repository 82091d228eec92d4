//! The status board: one entry for each process of a run, in memory that all of them map.
//!
//! Observers find the board through `/dev/shm/ringfeed.board.PID.N`. If that cannot be made, the run goes on unseen.

pub(super) mod handle;
pub(super) mod monitor;
pub(super) mod role;
pub(super) mod stage_times;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::StageTimes;
use super::board::monitor::Monitor;
use super::deadlock::LockNotes;
use super::locks::WorkersLocks;
use crate::error::{Error, ErrorKind, Result};
use crate::shm::{Address, Bell, NamedSegment, Ring, Segment, Shared, decode, encode, names, sweep};

/// A process's number on its board. A worker's replacement has the same number.
pub type ProcessIndex = usize;

/// The owner's number. Workers follow, from 1, in the order of their roles.
pub const OWNER: ProcessIndex = 0;

/// Items from this number up mean something only to the code that set them, so no notice shows them.
pub const UNNAMED: u64 = 1 << 62;

/// Multiples of this may be added to an item, to say more about it. Notices leave them out.
pub const TAG: u64 = 1 << 56;

const VERSION: u32 = 4;
const NOTICE_BYTES: usize = 16 << 10;
const NOTE_BYTES: usize = 2048;

/// A value that one process leaves for another, which reads it after the writer is done or dead.
#[repr(C)]
pub(in crate::process) struct Note {
    len: AtomicU32,
    bytes: [AtomicU8; NOTE_BYTES],
}

impl Note {
    /// Writes `value`. Returns false, leaving the note empty, if it does not fit.
    pub fn write<T: Serialize>(&self, value: &T) -> bool {
        self.clear();
        let mut bytes = Vec::new();
        let fits = encode(value, &mut bytes).is_ok() && bytes.len() <= NOTE_BYTES;
        if fits {
            for (cell, &byte) in self.bytes.iter().zip(&bytes) {
                cell.store(byte, Relaxed);
            }
            self.len.store(bytes.len() as u32, Release);
        }
        fits
    }

    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let cells = self.bytes.get(..self.len.load(Acquire) as usize).filter(|cells| !cells.is_empty())?;
        decode(&cells.iter().map(|cell| cell.load(Relaxed)).collect::<Vec<_>>()).ok()
    }

    pub fn clear(&self) {
        self.len.store(0, Release);
    }
}

/// The start of `text`, short enough for a note.
pub(in crate::process) fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(NOTE_BYTES - 64)]
}

#[repr(C, align(128))]
struct Header {
    version: AtomicU32,
    processes: AtomicU32,
    /// How many of the processes compute at once.
    busy: AtomicU32,
    /// 1 + the first process that failed for good, or 0.
    failed: AtomicU32,
    restarts: AtomicU64,
    /// 1 while the supervisor should stay although no worker runs.
    is_kept: AtomicU32,
    /// The seconds on one item after which a worker is reported.
    stall: AtomicU32,
    monitor: Monitor,
    locks: LockNotes,
}

/// What a process writes at every item, on cache lines that nobody else writes.
#[repr(C, align(128))]
pub(in crate::process) struct Activity {
    /// A counter that changes at every item and at every wait.
    pub beat: AtomicU64,
    /// 1 + the current item, or 0.
    pub item: AtomicU64,
    /// A counter that changes whenever work is done that a replacement would not have to repeat.
    pub progress: AtomicU64,
    /// 1 while the process waits for a peer.
    pub waiting: AtomicU32,
}

#[repr(C)]
pub(in crate::process) struct BoardEntry {
    pub bell: Bell,
    pub activity: Activity,
    pub stage_times: StageTimes,
    /// The worker's `Role`, once the supervisor has started.
    pub role: Note,
    pub restarts: AtomicU64,
    /// The stop event: 1 once the owner wants this worker to end.
    pub stop: AtomicU32,
    /// 1 if the worker is left to finish when the owner or the supervisor dies.
    pub drains: AtomicU32,
    /// 1 once the owner or the supervisor of such a worker has died.
    pub abandoned: AtomicU32,
    /// The user's locks that the worker holds or waits for.
    pub locks: WorkersLocks,
    /// 1 once the owner wants a worker that has ended to be started again.
    pub revive: AtomicU32,
    /// 1 if the worker is not started with the others, but only when it is revived.
    pub reserved: AtomicU32,
    /// 1 + an item that the owner no longer wants, or 0.
    pub recall: AtomicU64,
    /// 1 once the worker's body has returned `Ok`.
    pub finished: AtomicU32,
    /// 1 once the worker has been reaped and will not be replaced.
    pub ended: AtomicU32,
    /// The live worker's process id, or 0.
    pub pid: AtomicU32,
    /// That process's start time, which tells it from a later process with the same id.
    pub started: AtomicU64,
    /// What the worker has put in place of its role's deadline, in milliseconds, or 0.
    pub deadline: AtomicU64,
    /// The message of a panic that ended the worker.
    pub panic: Note,
    /// The `Death` of the worker that this one replaces.
    pub death: Note,
    /// The `Error` that ended the worker for good.
    pub failure: Note,
}

impl BoardEntry {
    /// Tells a worker that drains to finish, because the owner or the supervisor has died.
    pub fn abandon(&self) {
        self.abandoned.store(1, Relaxed);
        self.stop.store(1, Release);
        self.bell.ring();
    }

    /// Forgets that the worker has ended, so that it can be started again.
    pub fn reopen(&self) {
        self.death.clear();
        for word in [&self.stop, &self.abandoned, &self.finished, &self.ended] {
            word.store(0, Relaxed);
        }
    }
}

// SAFETY: only atomics and padding.
unsafe impl Shared for Header {}
// SAFETY: only atomics and padding.
unsafe impl Shared for BoardEntry {}

/// A handle on the board. Clones share one mapping.
#[derive(Clone)]
pub struct Board {
    segment: Arc<Segment>,
    _name: Option<Arc<NamedSegment>>,
}

impl Board {
    /// Makes a board for `workers` workers, and lists it for observers. Of the workers and the owner, `busy`
    /// compute at once.
    pub fn create(workers: usize, busy: usize) -> Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        sweep();
        let name = format!("board.{}.{}", std::process::id(), SERIAL.fetch_add(1, Relaxed));
        let board = Self::unlisted(workers, busy)?;
        Ok(Self { _name: board.segment.publish(&name).map(Arc::new), ..board })
    }

    /// Makes a board that observers cannot find.
    pub(crate) fn unlisted(workers: usize, busy: usize) -> Result<Self> {
        let board = Self {
            segment: Arc::new(Segment::create("board", Self::entry_offset(workers + 1))?),
            _name: None,
        };
        board.header().processes.store(workers as u32 + 1, Relaxed);
        board.header().busy.store(busy as u32, Relaxed);
        board.open_monitor(super::cores());
        board.warn_after(super::supervisor::main_loop::STALL);
        board.header().version.store(VERSION, Release);
        Ok(board)
    }

    /// What `attach` needs.
    pub fn address(&self) -> Address {
        self.segment.address()
    }

    /// Maps another process's board.
    pub fn attach(address: Address) -> Result<Self> {
        Ok(Self { segment: Arc::new(Segment::attach(address)?), _name: None })
    }

    /// The owner's process id and the serial number of each board that has a name.
    pub(crate) fn all() -> Vec<(u32, u32)> {
        let parse = |name: String| {
            let (owner, serial) = name.strip_prefix("board.")?.split_once('.')?;
            Some((owner.parse().ok()?, serial.parse().ok()?))
        };
        names().filter_map(parse).collect()
    }

    /// Maps a listed board, if it is this user's and of this version, without keeping its name.
    pub(crate) fn visit((owner, serial): (u32, u32)) -> Option<Self> {
        let segment = Segment::find(&format!("board.{owner}.{serial}"))
            .filter(|segment| segment.size() >= Self::entry_offset(1))?;
        let board = Self { segment: Arc::new(segment), _name: None };
        let is_known = board.header().version.load(Acquire) == VERSION;
        (is_known && board.segment.size() >= Self::entry_offset(board.workers().end)).then_some(board)
    }

    /// A handle that does not keep the board's name in `/dev/shm`.
    pub fn unnamed(&self) -> Self {
        Self { _name: None, ..self.clone() }
    }

    fn entry_offset(process: ProcessIndex) -> usize {
        size_of::<Header>() + Ring::<String>::footprint(NOTICE_BYTES) + process * size_of::<BoardEntry>()
    }

    fn header(&self) -> &Header {
        self.segment.get(0)
    }

    pub(in crate::process) fn monitor(&self) -> &Monitor {
        &self.header().monitor
    }

    pub(in crate::process) fn locks(&self) -> &LockNotes {
        &self.header().locks
    }

    #[inline]
    pub(in crate::process) fn entry(&self, process: ProcessIndex) -> &BoardEntry {
        self.segment.get(Self::entry_offset(process))
    }

    /// The supervisor's warnings for the owner.
    pub(in crate::process) fn notices(&self) -> Ring<String> {
        Ring::at(&self.segment, size_of::<Header>(), NOTICE_BYTES)
    }

    pub(in crate::process) fn busy(&self) -> usize {
        self.header().busy.load(Relaxed) as usize
    }

    /// The workers' numbers on the board.
    pub fn workers(&self) -> std::ops::Range<ProcessIndex> {
        1..self.header().processes.load(Relaxed) as usize
    }

    /// Wakes `process` if it sleeps.
    pub fn ring(&self, process: ProcessIndex) {
        self.entry(process).bell.ring();
    }

    /// Wakes the owner if it sleeps.
    pub fn ring_owner(&self) {
        self.ring(OWNER);
    }

    /// Sets the stop event of `process`, which then ends after its current item.
    pub fn stop(&self, process: ProcessIndex) {
        self.entry(process).stop.store(1, Release);
        self.ring(process);
    }

    /// Has the worker `process` get its stop event, instead of being killed, when the owner or the supervisor
    /// dies. It must then end by itself.
    pub fn let_drain(&self, process: ProcessIndex) {
        self.entry(process).drains.store(1, Relaxed);
    }

    /// Sets how long a worker may be on one item before that is reported.
    pub fn warn_after(&self, stall: Duration) {
        self.header().stall.store(stall.as_secs() as u32, Relaxed);
    }

    pub(in crate::process) fn stall(&self) -> Duration {
        Duration::from_secs(self.header().stall.load(Relaxed).into())
    }

    /// Keeps the worker `process` from being started until it is revived. Call it before the supervisor starts.
    pub(crate) fn keep_in_reserve(&self, process: ProcessIndex) {
        self.entry(process).reserved.store(1, Relaxed);
    }

    /// Whether the worker `process` is kept in reserve, and has never been started.
    #[cfg(feature = "cli")]
    pub(crate) fn is_in_reserve(&self, process: ProcessIndex) -> bool {
        self.entry(process).reserved.load(Relaxed) != 0 && self.role(process).is_none()
    }

    /// Says whether the supervisor should outlast its workers, so that they can be revived.
    pub fn keep_supervisor(&self, is_kept: bool) {
        self.header().is_kept.store(is_kept.into(), Release);
    }

    pub(in crate::process) fn keeps_supervisor(&self) -> bool {
        self.header().is_kept.load(Acquire) != 0
    }

    /// The process id of the worker `process`, while it lives.
    pub fn pid(&self, process: ProcessIndex) -> Option<u32> {
        Some(self.entry(process).pid.load(Acquire)).filter(|&pid| pid != 0)
    }

    /// Whether the worker `process` is gone for good.
    pub fn has_ended(&self, process: ProcessIndex) -> bool {
        self.entry(process).ended.load(Acquire) != 0
    }

    /// How many workers have been replaced.
    pub fn restarts(&self) -> u64 {
        self.header().restarts.load(Relaxed)
    }

    pub(in crate::process) fn count_restart(&self, process: ProcessIndex) {
        self.entry(process).restarts.fetch_add(1, Relaxed);
        self.header().restarts.fetch_add(1, Relaxed);
    }

    /// Records that `process` cannot go on. The run's error is the first one recorded.
    pub(in crate::process) fn fail(&self, process: ProcessIndex, error: &Error) {
        let note = &self.entry(process).failure;
        if !note.write(error) {
            note.write(&error.clone().with_message(clipped(&error.to_string())));
        }
        self.raise(process);
    }

    /// Points the owner to the failure that `process` has recorded.
    pub(in crate::process) fn raise(&self, process: ProcessIndex) {
        let _ = self.header().failed.compare_exchange(0, process as u32 + 1, Release, Relaxed);
        self.ring(OWNER);
    }

    /// The error that ends the run, if there is one.
    pub fn failure(&self) -> Option<Error> {
        let process = self.header().failed.load(Acquire).checked_sub(1)?;
        let error = self.entry(process as usize).failure.read();
        Some(error.unwrap_or_else(|| Error::new(ErrorKind::Process, "a worker failed and left no message")))
    }
}
