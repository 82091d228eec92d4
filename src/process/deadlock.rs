//! Tells when workers wait for a lock that a dead worker has taken with it.
//!
//! A semaphore does not say who holds it, so the supervisor goes by evidence. A lock is lost if it was
//! taken when a worker died, has not been seen free since, has woken none of its waiters for [`PATIENCE`],
//! and neither a live worker nor the owner has been at work on one thing for all of that time.
//!
//! A program's loaders share their locks, so the owner passes each supervisor's evidence on to the others.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::board::Note;
use super::locks::{Lock, Semaphores, Wait, semaphores, waits};
use super::{Board, OWNER, clock};
use crate::error::{Error, ErrorKind};

/// How long a lock must be still before it counts as lost. Some other program could be holding it.
const PATIENCE: Duration = Duration::from_secs(10);
/// The number of deaths that are remembered.
const MAX_SUSPECTS: usize = 8;

/// A death, and the locks that the worker may have held.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Suspect {
    /// By [`clock`].
    time: u64,
    pid: i32,
    story: String,
    /// The inodes of the semaphores that have been taken ever since.
    semaphores: Vec<u64>,
    has_remote_lock: bool,
}

impl Suspect {
    fn may_hold(&self, lock: Lock) -> bool {
        match lock {
            Lock::Semaphore(inode) => self.semaphores.contains(&inode),
            Lock::Mutex(holder) => holder == self.pid,
            Lock::Remote => self.has_remote_lock,
        }
    }
}

/// Adds the deaths in `news` to `known`. Of a death that both have, the suspicions that both share remain.
fn merge(known: &mut Vec<Suspect>, news: Vec<Suspect>) {
    for suspect in news {
        match known.iter_mut().find(|old| old.time == suspect.time) {
            Some(old) => old.semaphores.retain(|inode| suspect.semaphores.contains(inode)),
            None => known.push(suspect),
        }
    }
    known.sort_by_key(|suspect| suspect.time);
    while known.len() > MAX_SUSPECTS {
        let is_cleared = |suspect: &Suspect| suspect.semaphores.is_empty() && !suspect.has_remote_lock;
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

/// In the owner: exchanges what the supervisor of `board` knows with what the program's others do.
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
    /// The owner's addresses of semaphores that are no locks.
    signals: Note,
}

impl Board {
    /// Names the semaphores that processes signal each other with, as an event's does. They are taken
    /// although nobody holds them. `addresses` are where this process has them.
    pub fn ignore_semaphores(&self, mut addresses: &[usize]) {
        while !self.locks().signals.write(&addresses) {
            addresses = &addresses[1..];
        }
    }
}

/// A live worker that is not waiting for work.
pub(super) struct Busy {
    pub seat: usize,
    pub pid: Pid,
    /// How long it has been on its item.
    pub quiet: Duration,
    /// Whether that is longer than its deadline.
    pub is_overdue: bool,
}

/// The workers that will wait for ever, by seat, and the error that says why.
pub(super) struct Deadlock {
    pub seats: Vec<usize>,
    pub error: Error,
}

/// The supervisor's evidence.
#[derive(Default)]
pub(super) struct LockWatch {
    suspects: Vec<Suspect>,
    semaphores: Option<Semaphores>,
    /// The waits for a suspect's locks at the last look, each with its worker's seat.
    waits: Vec<(usize, Wait)>,
    /// How long none of those has been woken.
    still: Duration,
    owner_beat: u64,
}

impl LockWatch {
    fn taken(&mut self) -> Vec<u64> {
        self.semaphores.get_or_insert_with(Semaphores::find).taken()
    }

    /// Notes which locks are taken as the worker `pid` in `seat` is found dead. `story` tells how it died.
    pub fn record_death(&mut self, board: &Board, owner: Pid, (seat, pid): (usize, Pid), story: String) {
        // One that dies waiting is a victim, and the other waiters have been still for as long as before.
        if self.waits.extract_if(.., |(waiter, _)| *waiter == seat).count() > 0 && self.still > PATIENCE / 10
        {
            return;
        }
        let mut taken = self.taken();
        if !taken.is_empty() {
            let signals: Vec<usize> = board.locks().signals.read().unwrap_or_default();
            for signal in semaphores(owner).iter().filter(|found| signals.contains(&found.range.start)) {
                taken.retain(|&inode| inode != signal.inode);
            }
        }
        let has_remote_lock = board.entry(seat).remote_locks.load(Relaxed) != 0;
        let suspect = Suspect { time: clock(), pid: pid.as_raw(), story, semaphores: taken, has_remote_lock };
        merge(&mut self.suspects, vec![suspect]);
        publish(&board.locks().own_suspects, &self.suspects);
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
            busy.iter().partition(|worker| self.waits.iter().any(|(seat, _)| *seat == worker.seat));
        if self.still.is_zero() || others.iter().any(|worker| worker.quiet >= self.still) {
            return None;
        }
        // A missed deadline would be put down to the waiter's item.
        let is_due = (self.still >= PATIENCE && has_owner_waited) || waiters.iter().any(|one| one.is_overdue);
        is_due.then(|| Deadlock { seats: waiters.iter().map(|one| one.seat).collect(), error: self.error() })
    }

    fn clear_freed(&mut self, board: &Board) {
        if self.suspects.iter().all(|suspect| suspect.semaphores.is_empty()) {
            return;
        }
        let taken = self.taken();
        for suspect in &mut self.suspects {
            suspect.semaphores.retain(|inode| taken.contains(inode));
        }
        publish(&board.locks().own_suspects, &self.suspects);
    }

    fn follow_waits(&mut self, board: &Board, busy: &[Busy], elapsed: Duration) {
        let mut found = Vec::new();
        for worker in busy.iter().filter(|worker| !worker.quiet.is_zero()) {
            for wait in waits(worker.pid, board.entry(worker.seat)) {
                if self.suspects.iter().any(|suspect| suspect.may_hold(wait.lock)) {
                    found.push((worker.seat, wait));
                }
            }
        }
        let is_still = !self.waits.is_empty() && self.waits.iter().all(|wait| found.contains(wait));
        self.still = if is_still { self.still + elapsed } else { Duration::ZERO };
        self.waits = found;
    }

    fn error(&self) -> Error {
        let is_awaited = |suspect: &&Suspect| self.waits.iter().any(|(_, wait)| suspect.may_hold(wait.lock));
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
