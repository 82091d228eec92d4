//! Tells when workers wait for a lock that a dead worker has taken with it.
//!
//! Another process may release a lock in its holder's place, or have another share of a semaphore. So a lock
//! is lost only if a worker died holding it, it has not been seen free since, it has woken none of its waiters
//! for [`PATIENCE`], and neither a live worker nor the owner has been at work on one thing for all of that time.
//!
//! A program's loaders share their locks, so the owner passes each supervisor's evidence on to the others.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::board::Note;
use super::locks::{Lock, LockId, Semaphores, Wait, waits};
use super::{Board, OWNER, ProcessIndex, clock};
use crate::error::{Error, ErrorKind};

/// How long a lock must be still before it counts as lost.
const PATIENCE: Duration = Duration::from_secs(10);
/// The number of deaths that are remembered.
const MAX_SUSPECTS: usize = 8;

/// A death, and the locks that the worker held.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Suspect {
    /// The time of the death, by [`clock`].
    time: u64,
    pid: i32,
    story: String,
    /// The locks that have not been seen free since.
    locks: Vec<LockId>,
}

impl Suspect {
    fn holds(&self, lock: Lock) -> bool {
        match lock {
            Lock::Listed(id) => self.locks.contains(&id),
            Lock::Mutex(holder) => holder == self.pid,
        }
    }
}

/// Adds the deaths in `news` to `known`. Of a death that both have, the suspicions that both share remain.
fn merge(known: &mut Vec<Suspect>, news: Vec<Suspect>) {
    for suspect in news {
        match known.iter_mut().find(|old| old.time == suspect.time) {
            Some(old) => old.locks.retain(|id| suspect.locks.contains(id)),
            None => known.push(suspect),
        }
    }
    known.sort_by_key(|suspect| suspect.time);
    while known.len() > MAX_SUSPECTS {
        let is_cleared = |suspect: &Suspect| suspect.locks.is_empty();
        // The newest stays, since it may hold a mutex.
        known.remove(known[..MAX_SUSPECTS].iter().position(is_cleared).unwrap_or(0));
    }
}

/// Leaves as many of the latest `suspects` in `note` as fit.
fn publish(note: &Note, mut suspects: &[Suspect]) {
    if note.read::<Vec<Suspect>>().is_some_and(|old| old == suspects) {
        return;
    }
    while !note.write(&suspects) {
        suspects = &suspects[1..];
    }
}

/// Exchanges, in the owner, what the supervisor of `board` knows with what the program's others do.
pub(super) fn share_suspects(board: &Board) {
    static KNOWN: Mutex<Vec<Suspect>> = Mutex::new(Vec::new());
    // A fork may have copied it while it was locked.
    let Ok(mut known) = KNOWN.try_lock() else { return };
    merge(&mut known, board.locks().own_suspects.read().unwrap_or_default());
    if !known.is_empty() {
        publish(&board.locks().all_suspects, &known);
    }
}

/// The part of the status board that is about the user's locks.
#[repr(C)]
pub(super) struct LockNotes {
    /// The supervisor writes this.
    own_suspects: Note,
    /// The owner writes this.
    all_suspects: Note,
}

/// A live worker that is not waiting for work.
pub(super) struct Busy {
    pub process: ProcessIndex,
    pub pid: Pid,
    /// How long it has been on its item.
    pub quiet: Duration,
    /// Whether that is longer than its deadline.
    pub is_overdue: bool,
}

/// The workers that will wait for ever, and the error that says why.
pub(super) struct Deadlock {
    pub processes: Vec<ProcessIndex>,
    pub error: Error,
}

/// The supervisor's evidence.
#[derive(Default)]
pub(super) struct LockWatch {
    suspects: Vec<Suspect>,
    semaphores: Option<Semaphores>,
    /// The waits for a suspect's locks at the last look, each with its worker's number on the board.
    waits: Vec<(usize, Wait)>,
    /// How long none of those has been woken.
    still: Duration,
    owner_beat: u64,
}

impl LockWatch {
    /// Notes the locks that the dead worker `pid` in `process` held. `story` tells how it died.
    pub fn record_death(&mut self, board: &Board, process: ProcessIndex, pid: Pid, story: String) {
        // The other waiters have been still for as long as before.
        self.waits.retain(|(waiter, _)| *waiter != process);
        let locks = board.entry(process).locks.held().collect();
        merge(&mut self.suspects, vec![Suspect { time: clock(), pid: pid.as_raw(), story, locks }]);
        self.clear_freed(board);
    }

    /// Looks again, `elapsed` after the last time. It makes no system call until some worker has died.
    pub fn look(&mut self, board: &Board, busy: &[Busy], elapsed: Duration) -> Option<Deadlock> {
        merge(&mut self.suspects, board.locks().all_suspects.read().unwrap_or_default());
        if self.suspects.is_empty() {
            return None;
        }
        self.clear_freed(board);
        self.follow_waits(board, busy, elapsed);

        let owner = &board.entry(OWNER).activity;
        let beat = owner.beat.load(Relaxed);
        let has_owner_waited =
            std::mem::replace(&mut self.owner_beat, beat) != beat && owner.waiting.load(Acquire) != 0;
        let (waiters, others): (Vec<&Busy>, Vec<&Busy>) =
            busy.iter().partition(|worker| self.waits.iter().any(|(process, _)| *process == worker.process));
        if self.still.is_zero() || others.iter().any(|worker| worker.quiet >= self.still) {
            return None;
        }
        // A missed deadline would be put down to the waiter's item.
        let is_due = (self.still >= PATIENCE && has_owner_waited) || waiters.iter().any(|one| one.is_overdue);
        is_due.then(|| Deadlock {
            processes: waiters.iter().map(|one| one.process).collect(),
            error: self.error(),
        })
    }

    fn clear_freed(&mut self, board: &Board) {
        if self.suspects.iter().flat_map(|suspect| &suspect.locks).any(|id| !id.is_remote()) {
            let taken = self.semaphores.get_or_insert_with(Semaphores::find).taken();
            for suspect in &mut self.suspects {
                suspect.locks.retain(|id| id.is_remote() || taken.contains(id));
            }
        }
        publish(&board.locks().own_suspects, &self.suspects);
    }

    fn follow_waits(&mut self, board: &Board, busy: &[Busy], elapsed: Duration) {
        let mut found = Vec::new();
        for worker in busy.iter().filter(|worker| !worker.quiet.is_zero()) {
            for wait in waits(worker.pid, board.entry(worker.process)) {
                if self.suspects.iter().any(|suspect| suspect.holds(wait.lock)) {
                    found.push((worker.process, wait));
                }
            }
        }
        let is_still = !self.waits.is_empty() && self.waits.iter().all(|wait| found.contains(wait));
        self.still = if is_still { self.still + elapsed } else { Duration::ZERO };
        self.waits = found;
    }

    fn error(&self) -> Error {
        let is_awaited = |suspect: &&Suspect| self.waits.iter().any(|(_, wait)| suspect.holds(wait.lock));
        let stories: Vec<_> = self.suspects.iter().filter(is_awaited).map(|one| one.story.as_str()).collect();
        Error::new(
            ErrorKind::Process,
            format_args!(
                "{} while it held a lock that other workers now wait for in vain; start again with a new \
                 lock, or use a file lock (flock), which is freed when its holder dies",
                stories.join(", or ")
            ),
        )
    }
}
