//! Which failures are tried again, how often, and when that is reported.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::error::{ReadError, warn};
use crate::storage::Storage;
use crate::storage::wait::sleep;

/// The pause before the third attempt. It doubles each time, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// An outage is reported after this long, or after half of the time for which it is tried.
const STALL: Duration = Duration::from_secs(20);
/// How long a server that has never been reached is tried, since its name is probably mistyped.
const UNKNOWN_SERVER: Duration = Duration::from_secs(3);
/// How long a fetch ahead of need is tried. The read that needs its bytes goes on from there.
const AHEAD: Duration = Duration::from_secs(1);

/// The error number of a read that was tried for as long as it may be.
pub const OUTAGE: i32 = libc::ETIMEDOUT;

thread_local! {
    static IS_IMPATIENT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `task` so that it gives up soon, and reports nothing.
pub fn impatiently<T>(task: impl FnOnce() -> T) -> T {
    let before = IS_IMPATIENT.replace(true);
    let outcome = task();
    IS_IMPATIENT.set(before);
    outcome
}

/// Why one request failed. No text in it comes from a URL or from a response's body, since those can hold secrets.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("there is no such file")]
    Missing,
    /// No connection could be made.
    #[error("{0}")]
    Unreachable(String),
    /// The request may well succeed later. The server may have said when.
    #[error("{0}")]
    Passing(String, Option<Duration>),
    #[error("{0}")]
    Final(#[from] ReadError),
}

impl Failure {
    /// A failure that no repetition will mend, and that is no sample's fault.
    pub fn refusal(problem: impl Into<String>, errno: i32) -> Self {
        Self::Final(ReadError::Unavailable { problem: problem.into(), errno })
    }
}

/// The attempts at one thing.
pub(super) struct Retry<'a> {
    settings: &'a Storage,
    /// What is being fetched, for the report of a stall.
    subject: &'a str,
    is_opening: bool,
    state: Attempts,
}

/// How long something has been failing.
#[derive(Clone, Copy)]
pub(super) struct Attempts {
    since: Instant,
    failures: u32,
    is_reported: bool,
}

impl Attempts {
    pub fn new() -> Self {
        Self { since: Instant::now(), failures: 0, is_reported: false }
    }
}

impl<'a> Retry<'a> {
    /// Goes on with attempts at a server that has answered before.
    pub fn resumed(settings: &'a Storage, subject: &'a str, state: Attempts) -> Self {
        Self { settings, subject, is_opening: false, state }
    }

    pub fn for_opening(settings: &'a Storage, subject: &'a str) -> Self {
        Self { is_opening: true, ..Self::resumed(settings, subject, Attempts::new()) }
    }

    pub fn attempts(&self) -> Attempts {
        self.state
    }

    pub fn run<T>(&mut self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, ReadError> {
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(failure) => self.pause_after(failure)?,
            }
        }
    }

    /// Waits until the next attempt is due, or gives up.
    pub fn pause_after(&mut self, failure: Failure) -> Result<(), ReadError> {
        let mut patience = if IS_IMPATIENT.get() { AHEAD } else { self.settings.retry_for };
        let (problem, asked, errno) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Missing => return Err(missing()),
            Failure::Unreachable(problem) if self.is_opening => {
                patience = patience.min(UNKNOWN_SERVER);
                (problem, None, libc::ECONNREFUSED)
            }
            Failure::Unreachable(problem) => (problem, None, OUTAGE),
            Failure::Passing(problem, asked) => (problem, asked, OUTAGE),
        };
        let Attempts { since, failures, is_reported } = &mut self.state;
        // The first failure may be no more than a connection that the server has closed while it was idle.
        let backed_off =
            failures.checked_sub(1).map_or(Duration::ZERO, |step| FIRST_PAUSE * (1 << step.min(16)));
        let jitter = 0.5 + RandomState::new().hash_one(0) as f64 / u64::MAX as f64 / 2.0;
        let pause = backed_off.min(LONGEST_PAUSE).mul_f64(jitter).max(asked.unwrap_or_default());
        let waited = since.elapsed();
        *failures += 1;
        // The time may have passed while the process was suspended, so one failure is never the last.
        if (waited >= patience && *failures > 1) || (IS_IMPATIENT.get() && pause > patience) {
            let problem =
                format!("it could not be fetched in {:.0} s of trying ({problem})", waited.as_secs_f64());
            return Err(ReadError::Unavailable { problem, errno });
        }
        let (pause, is_brief) =
            (pause.min(patience.saturating_sub(waited)), patience < self.settings.retry_for);
        if waited + pause > STALL.min(patience / 2) && !is_brief && !std::mem::replace(is_reported, true) {
            let (subject, seconds, limit) = (self.subject, waited.as_secs_f64(), patience.as_secs_f64());
            warn(&format!(
                "stalled on {subject} for {seconds:.0} s ({problem}); trying for up to {limit:.0} s"
            ));
        }
        sleep(pause)
    }
}

/// The failure for a file that the store does not have.
pub(super) fn missing() -> ReadError {
    ReadError::Corrupt { problem: Failure::Missing.to_string(), errno: Some(libc::ENOENT) }
}
