//! How every process waits: spin while waits tend to be short, then sleep on a bell for a bounded time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Bell;

/// Waking a sleeper costs its peer up to 50 µs, which stops mattering for waits beyond this.
const SPIN: Duration = Duration::from_micros(400);

/// One process's waiting habits.
pub struct Waiter {
    crowded: bool,
    /// The last wait was too long for spinning, so the next one goes straight to sleep.
    was_long: Cell<bool>,
}

impl Waiter {
    /// `crowded` says that busy processes outnumber cores, so a spinner should give way.
    pub fn new(crowded: bool) -> Self {
        Self { crowded, was_long: Cell::new(false) }
    }

    /// Waits once and returns whether `ready` holds. Callers loop, and check on their peers
    /// between calls, because a peer can die between publishing and ringing.
    pub fn wait(&self, bell: &Bell, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let mut started = None;
        while !self.was_long.get() {
            for _ in 0..if self.crowded { 2 } else { 64 } {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            self.was_long.set(started.get_or_insert_with(Instant::now).elapsed() > SPIN);
            if self.crowded {
                std::thread::yield_now();
            }
        }
        let started = started.unwrap_or_else(Instant::now);
        bell.sleep_unless(&mut ready, limit);
        self.was_long.set(started.elapsed() > SPIN);
        ready()
    }
}
