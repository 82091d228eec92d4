//! The changes that a run is still open to, which are all that a verdict may recommend.

use serde::{Deserialize, Serialize};

use super::{Attachment, Board, ProcessIndex};

/// A change that applies to a run and that it has not made yet. Changes that apply to every run of a
/// [`BoardKind`](super::BoardKind) are not listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remedy {
    /// The command's flags, in place of the crate's methods.
    Flags,
    /// More prefetchers for a trainer.
    Workers,
    /// More learners, which read their own samples.
    Learners,
    /// More threads for each learner.
    Threads,
    /// A larger batch.
    BatchSize,
    /// The `sync` strategy.
    Sync,
    /// A cache of decoded images.
    Cache,
    /// The algorithm that learns while the environments step.
    Impala,
    /// Smaller hidden layers.
    Hidden,
    /// Workers that last for more than one epoch.
    PersistentWorkers,
    /// `ringfeed.compile`, for a data set whose steps run in Python.
    Compile,
    /// ringfeed's transforms, in place of Python's.
    NativeTransforms,
    /// A faster `collate_fn` than the program's own.
    Collate,
    /// `.npy` bodies, in place of JSON.
    Npy,
    /// Compressing what a bridge sends.
    Compress,
    /// A component of its own for one of the several routines in this process.
    OwnComponent(ProcessIndex),
}

impl Board {
    /// Tells observers which remedies the run is open to, in place of those that it was.
    pub fn offer(&self, remedies: impl IntoIterator<Item = Remedy>) {
        let remedies = Vec::from_iter(remedies);
        // An observer finds none while they are being written.
        if remedies != self.remedies() {
            self.set_attachment(Attachment::Remedies, &remedies);
        }
    }

    pub(crate) fn remedies(&self) -> Vec<Remedy> {
        self.attachment(Attachment::Remedies).unwrap_or_default()
    }
}
