//! How every process waits: spin briefly, then sleep on a bell for a bounded time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Bell;

/// About twice what a sleep and a wake-up cost, so that spinning at most triples a wait's price.
const SPIN: Duration = Duration::from_micros(100);

/// One process's waiting habits.
pub struct Waiter {
    crowded: bool,
    /// The last wait came up empty, so the next one goes straight to sleep.
    idle: Cell<bool>,
}

impl Waiter {
    /// `crowded` says that busy processes outnumber cores, so a spinner should give way.
    pub fn new(crowded: bool) -> Self {
        Self { crowded, idle: Cell::new(false) }
    }

    /// Waits once and returns whether `ready` holds. Callers loop, and check on their peers
    /// between calls, because a peer can die between publishing and ringing.
    pub fn wait(&self, bell: &Bell, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let done = !self.idle.get() && self.spin(&mut ready) || {
            bell.sleep_unless(&mut ready, limit);
            ready()
        };
        self.idle.set(!done);
        done
    }

    fn spin(&self, ready: &mut impl FnMut() -> bool) -> bool {
        let mut started = None;
        loop {
            for _ in 0..if self.crowded { 2 } else { 64 } {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() > SPIN {
                return false;
            }
            if self.crowded {
                std::thread::yield_now();
            }
        }
    }
}
