//! What each process of a run is for.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{TAG, UNNAMED};

/// The job of a process. Code decides by this, and never by the process's name, which a user may have chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoleKind {
    /// The user's program.
    Owner,
    /// Runs a pool's jobs, or a pipeline's routines.
    Worker,
    /// Prepares batches.
    Prefetcher,
    /// Steps environments.
    Environment,
    /// Trains a model.
    Learner,
    /// Applies the gradients of asynchronous learners.
    Server,
    /// Scores samples for importance sampling.
    Scorer,
    /// Chooses actions for IMPALA's environments.
    Inference,
    /// Writes the run's logs.
    Logger,
    /// Keeps the connection to the bridge's other party.
    Bridge,
    /// Writes a trace or serves metrics.
    Observer,
}

impl RoleKind {
    /// The name of a process of this kind, before any number.
    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Worker => "worker",
            Self::Prefetcher => "prefetch",
            Self::Environment => "env",
            Self::Learner => "learner",
            Self::Server => "server",
            Self::Scorer => "scorer",
            Self::Inference => "inference",
            Self::Logger => "logger",
            Self::Bridge => "bridge",
            Self::Observer => "observer",
        }
    }
}

/// What a worker is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Role {
    /// The worker's job.
    pub kind: RoleKind,
    /// The worker's name, as `ps` shows it after `rf:`.
    pub name: String,
    /// What messages call the worker's items, such as "sample".
    pub noun: String,
    /// How long the worker may spend on one item before it is killed and replaced.
    pub deadline: Option<Duration>,
}

impl Role {
    /// The role of the only process of its kind.
    pub fn new(kind: RoleKind, noun: &str, deadline: Option<Duration>) -> Self {
        Self { kind, name: kind.name().to_owned(), noun: noun.to_owned(), deadline }
    }

    /// `count` copies of this role, with names such as `prefetch-0`.
    pub fn numbered(&self, count: usize) -> Vec<Self> {
        (0..count).map(|number| Self { name: format!("{}-{number}", self.name), ..self.clone() }).collect()
    }

    /// "sample 7", unless the item has no name to show.
    pub(in crate::process) fn item_name(&self, item: Option<u64>) -> Option<String> {
        item.filter(|&item| item < UNNAMED).map(|item| format!("{} {}", self.noun, item % TAG))
    }

    /// " on sample 7", or nothing.
    pub(in crate::process) fn place(&self, item: Option<u64>) -> String {
        self.item_name(item).map(|name| format!(" on {name}")).unwrap_or_default()
    }
}
