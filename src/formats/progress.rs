//! How often the listing of a data set reports its progress.

use std::time::{Duration, Instant};

use crate::error::{BoxError, Error, Result};

/// A function that is told how many samples have been found. Its error ends the search.
pub type ProgressCallback<'a> = dyn FnMut(usize) -> Result<(), BoxError> + 'a;

/// Calls a [`ProgressCallback`] at most ten times a second.
pub(super) struct ProgressThrottle<'a, 'w> {
    callback: &'a mut ProgressCallback<'w>,
    last: Instant,
}

impl<'a, 'w> ProgressThrottle<'a, 'w> {
    pub fn new(callback: &'a mut ProgressCallback<'w>) -> Self {
        Self { callback, last: Instant::now() }
    }

    pub fn found(&mut self, samples: usize) -> Result<()> {
        if self.last.elapsed() < Duration::from_millis(100) {
            return Ok(());
        }
        self.last = Instant::now();
        (self.callback)(samples).map_err(Error::invalid)
    }
}

/// Says when a long job should print a line of progress: after a second, and then every five.
pub struct ProgressTimer(Instant);

impl ProgressTimer {
    /// Makes the timer of a job that starts now.
    pub fn new() -> Self {
        Self(Instant::now() + Duration::from_secs(1))
    }

    /// Whether it is time for another line.
    pub fn is_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.0;
        if is_due {
            self.0 = Instant::now() + Duration::from_secs(5);
        }
        is_due
    }

    /// The line for a listing that has found this many samples, if it is time for one.
    pub fn due(&mut self, found: usize) -> Option<String> {
        self.is_due().then(|| match found {
            0 => "listing the data".to_owned(),
            _ => format!("listing the data: {found} samples so far"),
        })
    }
}
