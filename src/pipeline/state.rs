//! What a routine leaves in shared memory: its last commit, and its measurements.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::shm::{Address, Channel, Segment, Snapshot, SnapshotAddress};

/// Room for what a routine saves, and for the rest.
const COMMIT_BYTES: usize = 2 << 20;
/// Each doubling of a time has 2³ buckets.
const BUCKET_BITS: u32 = 3;
const BUCKETS: usize = 64 << BUCKET_BITS;

/// One store commits all of this. The channels are brought up to it afterwards, which can be done again.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Commit {
    /// By link, how far it has been read and how far written.
    pub read: Vec<(u64, u64)>,
    pub written: Vec<(u64, u64)>,
    pub steps: u64,
    pub skipped: u64,
    #[serde(with = "serde_bytes")]
    pub saved: Vec<u8>,
    pub is_finished: bool,
    /// A measure of the failures since the last good step.
    pub error_streak: u32,
    /// The step that crashed last, and how often in a row.
    pub suspect: (u64, u32),
    /// The steps that are not to be tried again, and what they did.
    pub bad_steps: Vec<(u64, String)>,
}

impl Commit {
    pub fn apply<'a>(&self, channel: impl Fn(u64) -> Option<&'a Channel>) {
        for (channel, end) in self.written.iter().filter_map(|&(link, end)| Some((channel(link)?, end))) {
            channel.publish(end);
            if self.is_finished {
                channel.close();
            }
        }
        self.read.iter().for_each(|&(link, position)| {
            channel(link).into_iter().for_each(|channel| channel.release(position))
        });
    }
}

pub(super) type RoutineStateAddress = (SnapshotAddress, Address);

pub(super) struct RoutineState {
    pub commit: Snapshot<Commit>,
    words: Segment,
}

impl RoutineState {
    pub fn create() -> Result<Self> {
        let words = Segment::create("meters", (1 + 2 * (2 + BUCKETS)) * size_of::<u64>())?;
        Ok(Self { commit: Snapshot::create(COMMIT_BYTES, 0)?, words })
    }

    pub fn address(&self) -> RoutineStateAddress {
        (self.commit.address(), self.words.address())
    }

    pub fn attach((commit, words): RoutineStateAddress) -> Result<Self> {
        Ok(Self { commit: Snapshot::attach(commit)?, words: Segment::attach(words)? })
    }

    pub fn last(&self) -> Result<Commit> {
        self.commit.read(&mut []).map(Option::unwrap_or_default)
    }

    /// What identifies the step that is running, or 0.
    pub fn running_step(&self) -> &AtomicU64 {
        self.words.get(0)
    }

    pub fn step_times(&self) -> TimeHistogram<'_> {
        TimeHistogram(self.words.slice(size_of::<u64>(), 2 + BUCKETS))
    }

    /// From an item's source to the end of its step here. Only a routine with no outputs has any.
    pub fn latencies(&self) -> TimeHistogram<'_> {
        TimeHistogram(self.words.slice((3 + BUCKETS) * size_of::<u64>(), 2 + BUCKETS))
    }
}

/// The count, the sum and the buckets of some nanoseconds. It has one writer.
pub(super) struct TimeHistogram<'a>(&'a [AtomicU64]);

impl TimeHistogram<'_> {
    pub fn add(&self, nanos: u64) {
        let shift = nanos.max(1 << BUCKET_BITS).ilog2() - BUCKET_BITS;
        let bucket = ((shift as usize) << BUCKET_BITS) + (nanos >> shift) as usize;
        for (word, more) in [(0, 1), (1, nanos), (2 + bucket, 1)] {
            self.0[word].store(self.0[word].load(Relaxed) + more, Relaxed);
        }
    }

    /// The count and the sum.
    pub fn totals(&self) -> [u64; 2] {
        [0, 1].map(|word| self.0[word].load(Relaxed))
    }

    /// To within 7%.
    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let counts: Vec<_> = self.0[2..].iter().map(|count| count.load(Relaxed)).collect();
        let (rank, mut seen) = ((counts.iter().sum::<u64>() * percent).div_ceil(100).max(1), 0);
        let bucket = counts.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        let shift = (bucket >> BUCKET_BITS).saturating_sub(1);
        Some(Duration::from_nanos((((bucket - (shift << BUCKET_BITS)) as u64) << shift) + (1 << shift) / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_close_at_every_scale() {
        for scale in [1, 1000, 77_777_777] {
            let state = RoutineState::create().unwrap();
            assert_eq!(state.step_times().percentile(50), None);
            (1..=200).for_each(|count| state.step_times().add(count * scale));
            for percent in [1, 50, 95, 100] {
                let found = state.step_times().percentile(percent).unwrap().as_nanos() as f64;
                assert!((found / (2 * percent * scale) as f64 - 1.0).abs() < 0.07, "{found} at {percent}%");
            }
            assert_eq!(
                (state.step_times().totals(), state.latencies().totals()),
                ([200, 20_100 * scale], [0, 0])
            );
        }
    }
}
