//! How every process waits: spin while waits tend to be short, then sleep on a bell for a bounded time.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::Bell;

/// A yield that lasts this long has given a time slice to a process that does not give way in turn. Beside such a
/// process, every yield would cost as much, whereas a sleeper gets the core back when it is woken.
const SLICE: Duration = Duration::from_millis(1);

/// How long yielding is left off after that. The pause doubles for as long as each try soon loses another slice.
const PAUSES: RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_millis(256);

/// With more processes than this for each core, waits are short only because many peers work at once. Spinning
/// would then fill every gap between their results.
const MOST_TO_SPIN: usize = 16;

/// One process's waiting habits.
pub struct Waiter {
    /// Whether busy processes outnumber cores, so that a spinner should give way.
    crowded: bool,
    may_spin: bool,
    /// The last wait was too long for spinning, so the next one goes straight to sleep.
    was_long: Cell<bool>,
    /// The start and the length of the last pause in yielding.
    pause: Cell<(Instant, Duration)>,
}

impl Waiter {
    /// The longest spin. Waking a sleeper costs its peer up to 50 µs, which stops mattering for waits beyond this.
    pub(crate) const SPIN: Duration = Duration::from_micros(400);

    /// A waiter for one of `busy` processes that share `cores`.
    pub fn new(busy: usize, cores: usize) -> Self {
        Self {
            crowded: busy > cores,
            may_spin: busy <= MOST_TO_SPIN * cores,
            was_long: Cell::new(false),
            pause: Cell::new((Instant::now(), Duration::ZERO)),
        }
    }

    /// Lets another process run, and returns whether spinning on is still better than sleeping.
    pub(crate) fn give_way(&self) -> bool {
        let (before, (since, length)) = (Instant::now(), self.pause.get());
        if before < since + length {
            return false;
        }
        std::thread::yield_now();
        let after = Instant::now();
        if after < before + SLICE {
            return true;
        }
        let next = if before < since + 2 * length { 2 * length } else { Duration::ZERO };
        self.pause.set((after, next.clamp(*PAUSES.start(), *PAUSES.end())));
        false
    }

    /// Waits once and returns whether `ready` holds. Callers loop, and check on their peers
    /// between calls, because a peer can die between publishing and ringing.
    pub fn wait(&self, bell: &Bell, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let mut started = None;
        while self.may_spin && !self.was_long.get() {
            for _ in 0..if self.crowded { 2 } else { 64 } {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            self.was_long.set(started.get_or_insert_with(Instant::now).elapsed() > Self::SPIN);
            if self.crowded && !self.give_way() {
                break;
            }
        }
        let started = started.unwrap_or_else(Instant::now);
        bell.sleep_unless(&mut ready, limit);
        self.was_long.set(started.elapsed() > Self::SPIN);
        ready()
    }
}
