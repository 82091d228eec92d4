//! Where a loader is.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::sampler::Sampler;
use crate::error::{Error, Result};
use crate::process::warn;

const VERSION: u32 = 1;
/// The command words it for its own flag.
pub(crate) const SKIP_REMEDY: &str = "set `on_error` to `OnError::Skip` to go on without it";

/// A loader's or stream's place, to be stored with serde and given to
/// [`LoaderBuilder::resume`](crate::LoaderBuilder::resume).
///
/// Its size does not depend on the data. It holds for any number of workers and, with ordered
/// delivery, for any rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoaderState {
    version: u32,
    pub(super) sampler: Sampler,
    pub(super) epoch: u64,
    /// One past the highest batch number delivered in this epoch.
    pub(super) next: u64,
    /// The numbers below `next` that are still to come, which only first-ready delivery leaves.
    pub(super) missing: BTreeSet<u64>,
    /// The samples that have been charged to the skip budget.
    pub(super) skipped: BTreeSet<u64>,
}

impl LoaderState {
    pub(super) fn new(sampler: Sampler) -> Self {
        Self {
            version: VERSION,
            sampler,
            epoch: 0,
            next: 0,
            missing: BTreeSet::new(),
            skipped: BTreeSet::new(),
        }
    }

    /// The epoch that the next batch belongs to.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many batches of that epoch have been delivered.
    pub fn delivered(&self) -> u64 {
        self.next.saturating_sub(self.missing.len() as u64)
    }

    /// The samples that were skipped under [`OnError::Skip`](crate::OnError::Skip).
    pub fn skipped(&self) -> impl ExactSizeIterator<Item = u64> {
        self.skipped.iter().copied()
    }

    pub(crate) fn seed(&self) -> u64 {
        self.sampler.seed
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.sampler.batch_size as usize
    }

    /// The lowest batch number, from `from` on, that has not been delivered.
    pub(crate) fn first_due(&self, from: u64) -> u64 {
        self.missing.range(from..).next().copied().unwrap_or(self.next.max(from))
    }

    pub(crate) fn mark_delivered(&mut self, number: u64, batches: u64) {
        self.missing.remove(&number);
        self.missing.extend(self.next..number);
        self.next = self.next.max(number + 1);
        if self.next == batches && self.missing.is_empty() {
            (self.epoch, self.next) = (self.epoch + 1, 0);
        }
    }

    /// Charges a bad sample to the budget, or returns its error.
    pub(crate) fn charge(&mut self, failure: Error, budget: usize) -> Result<()> {
        let Some(index) = failure.sample() else { return Err(failure) };
        let remedy = match self.skipped.len() {
            _ if budget == 0 => SKIP_REMEDY.to_owned(),
            _ if self.skipped.contains(&index) => return Ok(()),
            spent if spent >= budget => {
                format!("{spent} others were skipped already, which is the whole budget")
            }
            _ => {
                warn(&format!("{failure}; skipping it"));
                self.skipped.insert(index);
                return Ok(());
            }
        };
        Err(Error::in_sample(index, format_args!("{failure}; {remedy}")))
    }

    /// Fails unless a loader with `sampler` and `batches` batches an epoch would continue this.
    pub(super) fn check(&self, sampler: &Sampler, batches: u64) -> Result<()> {
        let refuse =
            |problem: String| Err(Error::invalid(format_args!("cannot resume from this state: {problem}")));
        if self.version != VERSION {
            return refuse(format!("it has format {}, which needs a newer ringfeed", self.version));
        }
        let settings = |of: &Sampler| {
            [
                ("number of samples", of.len.to_string()),
                ("batch size", of.batch_size.to_string()),
                ("shuffle setting", of.shuffle.to_string()),
                ("drop_last setting", of.drop_last.to_string()),
                ("seed", of.seed.to_string()),
                ("world size", of.world_size.to_string()),
            ]
        };
        for ((name, then), (_, now)) in settings(&self.sampler).into_iter().zip(settings(sampler)) {
            if then != now {
                return refuse(format!("the {name} was {then} and is now {now}"));
            }
        }
        let is_inside = self.next <= batches && self.first_due(0) < batches;
        let has_keys = self.epoch.checked_add(1).and_then(|epochs| epochs.checked_mul(batches)).is_some();
        if !is_inside || !has_keys || self.missing.last().is_some_and(|&last| last >= self.next) {
            return refuse("its position is outside the data".to_owned());
        }
        Ok(())
    }
}
