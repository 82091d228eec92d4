//! How long jobs take, and what a pool says about itself.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

/// The percentiles are of each worker's latest jobs, this many.
const RECENT: usize = 256;

/// A pool at one moment. It displays as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The jobs that were ever submitted.
    pub submitted: u64,
    /// The jobs that have a result, have failed or were cancelled.
    pub done: u64,
    /// The jobs that a worker is on.
    pub in_flight: usize,
    /// The attempts that followed a worker's death.
    pub retries: u64,
    /// The backups that were started.
    pub backups: u64,
    /// A record for each worker, with its replacements.
    pub workers: Vec<WorkerStatus>,
}

/// One worker's record. The times are of its last 256 jobs, and zero before its first.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// The jobs that the worker has run to their end.
    pub jobs: u64,
    /// The median of the jobs' times.
    pub median: Duration,
    /// The 95th percentile of the jobs' times.
    pub p95: Duration,
}

impl fmt::Display for PoolStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} done, {} in flight", self.done, self.submitted, self.in_flight)?;
        let known = self.workers.iter().enumerate().filter(|(_, worker)| worker.jobs > 0);
        for (worker, WorkerStatus { median, p95, .. }) in known {
            write!(f, "; worker-{worker} median {median:.1?}, p95 {p95:.1?}")?;
        }
        Ok(())
    }
}

/// One worker's latest times, in nanoseconds.
#[derive(Clone, Default)]
pub(super) struct Times {
    pub count: u64,
    pub recent: VecDeque<u64>,
}

impl Times {
    pub fn add(&mut self, nanos: u64) {
        self.count += 1;
        if self.recent.len() == RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(nanos);
    }

    pub fn status(&self) -> WorkerStatus {
        let at = |percent| Duration::from_nanos(percentile(self.recent.iter().copied().collect(), percent));
        WorkerStatus { jobs: self.count, median: at(50), p95: at(95) }
    }
}

/// The index of a percentile among `count` sorted values: that of the first value that at least `percent`% of
/// them do not exceed.
pub(crate) fn nearest_rank(count: usize, percent: usize) -> Option<usize> {
    (count * percent).div_ceil(100).checked_sub(1)
}

/// A percentile of `values`, by the nearest rank, or 0 if there are none.
pub(crate) fn percentile(mut values: Vec<u64>, percent: usize) -> u64 {
    nearest_rank(values.len(), percent).map_or(0, |rank| *values.select_nth_unstable(rank).1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentiles_are_of_the_latest_jobs() {
        let mut times = Times::default();
        assert_eq!(times.status().p95, Duration::ZERO);
        for nanos in [9999; 50].into_iter().chain((1..=256).rev()) {
            times.add(nanos);
        }
        let WorkerStatus { jobs, median, p95 } = times.status();
        assert_eq!((jobs, median.as_nanos(), p95.as_nanos()), (306, 128, 244));
    }
}
