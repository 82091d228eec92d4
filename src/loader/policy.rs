//! The decisions that the Rust loader and the Python loader share: what becomes of a bad sample, and how many
//! workers there are by default.

use crate::dispatch::DeathReport;
use crate::process::Cause;

const MAX_AUTOMATIC_WORKERS: usize = 16;

pub(super) const NOT_SKIPPED: &str =
    "that is the system's failure, so nothing is skipped; go on once it is put right";

/// The number of workers for a user who names none. One of this rank's `cores` is left to the trainer, unless
/// that would leave fewer than `at_least` for the workers.
pub fn automatic_workers(cores: usize, at_least: usize) -> usize {
    cores.saturating_sub(1).max(at_least.min(cores)).min(MAX_AUTOMATIC_WORKERS)
}

/// The bytes that one loader may spend on more batches ahead, or on more workers. The machine's ranks share them.
#[cfg(feature = "internals")]
pub fn memory_budget() -> u64 {
    crate::shm::spare_memory() / crate::process::LocalRanks::find().map_or(1, |ranks| ranks.count as u64)
}

/// What a bad sample does to the skip budget, which counts different samples over a loader's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charge {
    /// The sample has been skipped before. Skip it again, at no cost and with no warning.
    Repeat,
    /// Skip the sample, remember it, and warn.
    New,
    /// The budget is spent, so the sample's error takes the place of its batch.
    OverBudget,
}

impl Charge {
    /// The charge for a bad sample, when `spent` different ones have been skipped.
    pub fn of(was_skipped: bool, spent: usize, budget: usize) -> Self {
        if was_skipped {
            Self::Repeat
        } else if spent < budget {
            Self::New
        } else {
            Self::OverBudget
        }
    }
}

/// The places in a batch of `len` samples whose sample may stand in for the bad one at `place`, in the order
/// in which to try them: those after it, and then those before.
///
/// This is the rule for any order that a sampler gives, since an index from outside the batch could be held
/// out, or another rank's. If the whole batch is bad, the last resort is the first sample of the batch before
/// or, for an epoch's first batch, of the second. Only a shuffled order gets substitutes: any other may be
/// for a score that counts each sample once.
pub fn substitute_places(place: usize, len: usize) -> impl Iterator<Item = usize> {
    (place + 1..len).chain(0..place)
}

/// Whose fault it is that a batch keeps killing its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// The item that the worker died on. If the budget covers it, the batch is built again without it.
    Item,
    /// The system. Nothing is skipped, and the batch is still owed.
    System,
    /// Nobody that is known, as after many deaths from SIGKILL. The batch is still owed.
    Unknown,
}

/// Judges the deaths in `report`, and tells them in a sentence that has `place` after the cause.
pub fn judge_deaths(report: &DeathReport, place: &str) -> (Blame, String) {
    let story = report.decision.explain(&format!("prefetch-{}", report.worker), &report.death, place);
    if !report.decision.blames_item() {
        return (Blame::Unknown, story);
    }
    // This is how the system reports that a mapped file cannot be read, or that memory is short.
    if report.death.cause == Cause::Signal(libc::SIGBUS) {
        return (Blame::System, format!("{story}, as when a mapped file cannot be read; {NOT_SKIPPED}"));
    }
    (Blame::Item, story)
}
