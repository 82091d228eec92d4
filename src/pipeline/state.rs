//! What a routine leaves in shared memory: its last commit, and its measurements.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::jobs::nearest_rank;
use crate::process::RestartBudget;
use crate::shm::{Address, Channel, ChannelReader, ChannelWriter, Segment, Snapshot, SnapshotAddress};

/// Room for what a routine saves, and for the rest.
const COMMIT_BYTES: usize = 2 << 20;
/// Each doubling of a time has 2³ buckets.
const BUCKET_BITS: u32 = 3;
const BUCKETS: usize = 64 << BUCKET_BITS;

/// A routine's progress, which one store commits. Its channels are brought up to it afterwards, and again
/// whenever they are opened.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Commit {
    /// The id of each input and output link, and the number of items that have been read or written there.
    pub read: Vec<(u64, u64)>,
    pub written: Vec<(u64, u64)>,
    pub steps: u64,
    pub skipped: u64,
    #[serde(with = "serde_bytes")]
    pub saved: Vec<u8>,
    pub is_finished: bool,
    /// A measure of the failures since the last good step.
    pub error_streak: u32,
    /// The crashes in this routine's steps.
    pub crashes: RestartBudget,
    /// The steps that are not to be tried again, and how they crashed.
    pub bad_steps: Vec<(u64, String)>,
}

fn count_of(counts: &[(u64, u64)], link: u64) -> u64 {
    counts.iter().find(|(id, _)| *id == link).map_or(0, |(_, count)| *count)
}

impl Commit {
    /// Opens an input link after the last item that this commit has read.
    pub fn open_input(&self, link: u64, channel: &Channel) -> Result<ChannelReader> {
        channel.reader(count_of(&self.read, link))
    }

    /// Opens an output link after the last item that this commit has written.
    pub fn open_output(&self, link: u64, channel: &Channel) -> Result<ChannelWriter> {
        let mut writer = channel.writer(count_of(&self.written, link))?;
        if self.is_finished {
            writer.close();
        }
        Ok(writer)
    }
}

pub(super) type RoutineStateAddress = (SnapshotAddress, Address);

pub(super) struct RoutineState {
    pub commit: Snapshot<Commit>,
    words: Segment,
}

impl RoutineState {
    pub fn create() -> Result<Self> {
        let words = Segment::create("times", (1 + 2 * (2 + BUCKETS)) * size_of::<u64>())?;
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

    /// The times from an item's source to the end of its step here. Only a routine with no outputs has any.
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

    /// A percentile of the times, to within 7%.
    pub fn percentile(&self, percent: usize) -> Option<Duration> {
        let counts: Vec<_> = self.0[2..].iter().map(|count| count.load(Relaxed)).collect();
        let (rank, mut seen) = (nearest_rank(counts.iter().sum::<u64>() as usize, percent)? as u64, 0);
        let bucket = counts.iter().position(|count| {
            seen += count;
            seen > rank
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
            for count in 1..=200 {
                state.step_times().add(count * scale);
            }
            for percent in [1, 50, 95, 100] {
                let found = state.step_times().percentile(percent).unwrap().as_nanos() as f64;
                assert!(
                    (found / (2 * percent as u64 * scale) as f64 - 1.0).abs() < 0.07,
                    "{found} at {percent}%"
                );
            }
            assert_eq!(
                (state.step_times().totals(), state.latencies().totals()),
                ([200, 20_100 * scale], [0, 0])
            );
        }
    }
}
