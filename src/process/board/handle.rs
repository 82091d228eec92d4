//! A process's own entry on the status board.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::BoardEntry;
use crate::process::{Board, Death, ProcessIndex, Role, RoleKind, Stage};
use crate::shm::Waiter;

/// The longest sleep. It bounds the delay when a peer dies between publishing and ringing, and
/// it keeps a healthy waiter's beat going.
pub(in crate::process) const MAX_SLEEP: Duration = Duration::from_millis(250);

/// Where a process says what it is doing, waits, and learns that it should stop.
pub struct ProcessHandle {
    board: Board,
    index: ProcessIndex,
    waiter: Waiter,
}

/// Adds one to a counter that only this process writes, and that therefore needs no atomic addition.
#[inline]
fn bump(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed) + 1, Relaxed);
}

/// Tells the supervisor which item is being worked on.
#[derive(Clone, Copy)]
pub struct Heartbeat<'a> {
    item: &'a AtomicU64,
    beat: &'a AtomicU64,
    stop: &'a AtomicU32,
}

impl<'a> Heartbeat<'a> {
    /// The heartbeat of `process`, which only that process may use.
    pub fn of(board: &'a Board, process: ProcessIndex) -> Self {
        let BoardEntry { activity, stop, .. } = board.entry(process);
        Self { item: &activity.item, beat: &activity.beat, stop }
    }

    /// Starts the deadline anew, and puts a crash or a stall from now on down to `item`.
    /// Returns false if the stop event is set.
    #[inline]
    pub fn begin(self, item: Option<u64>) -> bool {
        self.item.store(item.map_or(0, |item| item.wrapping_add(1)), Relaxed);
        bump(self.beat);
        self.stop.load(Acquire) == 0
    }
}

thread_local! {
    /// The entry of the process that this thread is at work for, or null.
    static CURRENT: std::cell::Cell<*const BoardEntry> = const { std::cell::Cell::new(std::ptr::null()) };
}

/// Starts the deadline anew in a wait that has its own limit, if this thread is at work for a process on a board.
/// Returns false if that process's stop event is set.
pub fn beat() -> bool {
    // SAFETY: the pointer is set only while `with_timer` borrows the board.
    let Some(entry) = (unsafe { CURRENT.get().as_ref() }) else { return true };
    bump(&entry.activity.beat);
    entry.stop.load(Acquire) == 0
}

impl ProcessHandle {
    /// The handle of process `index`.
    pub fn new(board: &Board, index: ProcessIndex) -> Self {
        Self { board: board.clone(), index, waiter: Waiter::new(board.busy(), board.cores()) }
    }

    fn entry(&self) -> &BoardEntry {
        self.board.entry(self.index)
    }

    /// Yields, and returns whether a loop that spins by itself should go on instead of sleeping.
    #[cfg(feature = "bridge")]
    pub(crate) fn give_way(&self) -> bool {
        self.waiter.give_way()
    }

    /// The process's number on the board.
    pub fn index(&self) -> ProcessIndex {
        self.index
    }

    /// The board that the process is on.
    pub fn board(&self) -> &Board {
        &self.board
    }

    /// The process's heartbeat, which a loop over items keeps at hand.
    pub fn heartbeat(&self) -> Heartbeat<'_> {
        Heartbeat::of(&self.board, self.index)
    }

    /// A heartbeat for parts of the current item: it only starts the deadline anew.
    pub fn part_heartbeat(&self) -> Heartbeat<'_> {
        static UNREAD: AtomicU64 = AtomicU64::new(0);
        static NEVER: AtomicU32 = AtomicU32::new(0);
        Heartbeat { item: &UNREAD, stop: &NEVER, ..self.heartbeat() }
    }

    /// Says which item the process is on. See [`Heartbeat::begin`].
    pub fn begin(&self, item: Option<u64>) {
        self.heartbeat().begin(item);
    }

    /// Runs `code` so that the stages that it enters and its calls of [`beat`] count for this process. A worker's
    /// always do.
    pub fn with_timer<T>(&self, code: impl FnOnce() -> T) -> T {
        struct Restore(*const BoardEntry);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self.entry()));
        self.entry().stage_times.with_timer(code)
    }

    /// Says that lasting work was done, which refills the restart budget.
    pub fn progress(&self) {
        bump(&self.entry().activity.progress);
    }

    /// Takes on another job, and its name in `ps` and in messages. A replacement has the original role again.
    pub fn take_role(&self, kind: RoleKind) {
        if let Some(role) = self.board.role(self.index) {
            self.entry().role.write(&Role::new(kind, &role.noun, role.deadline));
        }
        crate::process::supervisor::child::take_name(kind.name());
    }

    /// Replaces the role's deadline for this process.
    pub fn set_deadline(&self, limit: Duration) {
        self.entry().deadline.store(limit.as_millis().clamp(1, u64::MAX.into()) as u64, Relaxed);
    }

    /// Whether the stop event is set.
    pub fn should_stop(&self) -> bool {
        self.entry().stop.load(Acquire) != 0
    }

    /// Whether the stop event was set because the owner or the supervisor has died.
    pub fn is_abandoned(&self) -> bool {
        self.should_stop() && self.entry().abandoned.load(Relaxed) != 0
    }

    /// How the worker that this one replaces died.
    pub fn predecessor(&self) -> Option<Death> {
        self.entry().death.read()
    }

    /// Waits once, briefly, for `ready` or the stop event. Returns whether either holds.
    pub fn wait(&self, ready: impl FnMut() -> bool) -> bool {
        self.wait_at_most(MAX_SLEEP, ready)
    }

    /// Waits in another thread of the process. Unlike `wait`, it neither spins nor shows on the board.
    pub fn sleep(&self, mut ready: impl FnMut() -> bool) -> bool {
        self.entry().bell.sleep_unless(|| ready() || self.should_stop(), MAX_SLEEP);
        ready() || self.should_stop()
    }

    /// Waits as `wait` does, but for no longer than `limit`.
    pub fn wait_at_most(&self, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let BoardEntry { stage_times, activity, bell, stop, .. } = self.entry();
        activity.waiting.store(1, Relaxed);
        bump(&activity.beat);
        let mut is_over = || ready() || stop.load(Acquire) != 0;
        let done = is_over() || {
            // A wait in any other stage is part of that.
            let before = (stage_times.stage() == Stage::Own).then(|| stage_times.enter(Stage::Waiting));
            let done = self.waiter.wait(bell, limit.min(MAX_SLEEP), is_over);
            if let Some(before) = before {
                stage_times.enter(before);
            }
            done
        };
        bump(&activity.beat);
        // Pairs with the supervisor's load: once the wait is seen to be over, so is its last beat.
        activity.waiting.store(0, Release);
        done
    }
}
