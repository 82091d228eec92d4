//! Why a worker died, and when to stop trying again.

use std::fmt;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

/// This many failures in a row on one item, not counting kills from outside, prove that the item is the cause.
const FAULTS: u32 = 3;
/// Deaths of any kind without progress. The OOM killer looks like a kill from outside, so even
/// those cannot be retried for ever.
const DEATHS: u32 = 25;

/// How a worker ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// A signal with this number killed the worker.
    Signal(i32),
    /// The worker exited with this status.
    Exit(i32),
    /// The worker panicked with this message.
    Panic(String),
    /// The worker spent this long on one item, and the supervisor killed it.
    Deadline(Duration),
    /// Somebody suspended the worker until its deadline passed.
    Suspended,
    /// The owner no longer wanted the worker's item, and the supervisor killed it.
    Recalled,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signal(number) => match Signal::try_from(*number) {
                Ok(signal) => write!(f, "died of {signal}"),
                Err(_) => write!(f, "died of signal {number}"),
            },
            Self::Exit(status) => write!(f, "exited (status {status})"),
            Self::Panic(message) => write!(f, "panicked ({message})"),
            Self::Deadline(limit) => write!(f, "passed its deadline of {limit:?}"),
            Self::Suspended => write!(f, "was suspended past its deadline"),
            Self::Recalled => write!(f, "was recalled"),
        }
    }
}

/// A worker's end, and the item that it had on the status board then.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub cause: Cause,
    pub item: Option<u64>,
}

impl Death {
    /// A death that left no record.
    pub fn unexplained() -> Self {
        Self { cause: Cause::Signal(libc::SIGKILL), item: None }
    }

    /// Whether the worker was killed for passing its deadline.
    pub fn is_timeout(&self) -> bool {
        matches!(self.cause, Cause::Deadline(_))
    }

    /// Whether the death may have had nothing to do with the worker's item.
    pub fn is_from_outside(&self) -> bool {
        matches!(self.cause, Cause::Signal(libc::SIGKILL) | Cause::Suspended | Cause::Recalled)
    }
}

/// What to do after a death.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartDecision {
    /// Nothing is proven yet.
    Retry,
    /// One item failed this many times in a row, by the worker's own fault.
    BadItem(u32),
    /// There were this many deaths without progress, but no item is proven to be the cause.
    NoProgress(u32),
}

impl RestartDecision {
    /// Whether the item is proven to be the cause of the deaths.
    pub fn blames_item(self) -> bool {
        matches!(self, Self::BadItem(_))
    }

    /// The sentence for an error message: `worker` `cause` so many times `place`.
    pub fn explain(self, worker: &str, death: &Death, place: &str) -> String {
        let cause = &death.cause;
        match self {
            Self::Retry => format!("{worker} {cause}{place}"),
            Self::BadItem(times) => format!("{worker} {cause} {times} times{place}"),
            Self::NoProgress(times) => format!(
                "{worker} {cause}{place}, the last of {times} deaths without progress; \
                 if nobody is killing it, the machine is probably out of memory"
            ),
        }
    }
}

/// The restart budget: the deaths since the last progress.
#[derive(Default, Serialize, Deserialize)]
pub struct RestartBudget {
    deaths: u32,
    faults: u32,
    suspect: Option<u64>,
}

impl RestartBudget {
    /// Counts `death`.
    pub fn add(&mut self, death: &Death) -> RestartDecision {
        self.deaths += 1;
        if !death.is_from_outside() {
            self.faults = if self.suspect == death.item { self.faults + 1 } else { 1 };
            self.suspect = death.item;
        }
        match *self {
            Self { faults: FAULTS.., .. } => RestartDecision::BadItem(self.faults),
            Self { deaths: DEATHS.., .. } => RestartDecision::NoProgress(self.deaths),
            _ => RestartDecision::Retry,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decision(deaths: impl IntoIterator<Item = (i32, u64)>) -> RestartDecision {
        let mut budget = RestartBudget::default();
        let deaths =
            deaths.into_iter().map(|(signal, item)| Death { cause: Cause::Signal(signal), item: Some(item) });
        deaths
            .map(|death| budget.add(&death))
            .find(|decision| *decision != RestartDecision::Retry)
            .unwrap_or(RestartDecision::Retry)
    }

    #[test]
    fn only_repeated_faults_on_one_item_blame_it() {
        let (crash, kill) = (libc::SIGSEGV, libc::SIGKILL);
        assert_eq!(decision([(crash, 7), (kill, 2), (crash, 7), (crash, 7)]), RestartDecision::BadItem(3));
        assert_eq!(decision([(crash, 7), (crash, 7), (crash, 8), (crash, 7)]), RestartDecision::Retry);
        assert_eq!(decision([(kill, 7); 24]), RestartDecision::Retry);
        assert_eq!(decision([(kill, 7); 99]), RestartDecision::NoProgress(25));
        assert_eq!(decision((0..99).map(|item| (crash, item))), RestartDecision::NoProgress(25));
    }
}
