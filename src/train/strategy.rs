//! How the work of training is divided among processes.

use serde::{Deserialize, Serialize};

use super::{Importance, ParameterServer};
use crate::error::{Error, Result};

pub(super) const MAX_LEARNERS: usize = 256;
/// `auto` gives a learner at least this many rows of a batch, and this many parameters times rows.
/// With less, the barriers and the sum of the gradients cost more than another core saves.
const MIN_ROWS: usize = 64;
const MIN_WORK: usize = 1 << 21;
const MAX_AUTO: usize = 16;

/// How a [`Trainer`](crate::Trainer) divides its work. [`ParameterServer`] and [`Importance`] convert
/// into one. `docs/reference/strategies.md` compares them.
#[derive(Clone, Debug, Default)]
pub struct Strategy(pub(super) StrategyKind);

#[derive(Clone, Debug, Default)]
pub(super) enum StrategyKind {
    #[default]
    Single,
    Sync(usize),
    Async(ParameterServer),
    Importance(Importance),
    Auto,
}

/// What `auto` chooses between. A checkpoint records it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Choice {
    Single,
    /// The `sync` strategy, with this many learners.
    Sync(usize),
}

impl Strategy {
    /// One learner, fed by prefetchers. A seed gives one result on any number of cores. It is the default.
    pub fn single() -> Self {
        Self(StrategyKind::Single)
    }

    /// Each of up to 256 learners takes a part of every batch, and a part of the update. For a given
    /// number of them the result is the same, byte for byte, and it equals `single`'s within rounding.
    pub fn sync(learners: usize) -> Self {
        Self(StrategyKind::Sync(learners))
    }

    /// `single` or `sync`, by the cores and the model's size. A resumed run keeps its choice.
    pub fn auto() -> Self {
        Self(StrategyKind::Auto)
    }
}

impl From<ParameterServer> for Strategy {
    fn from(options: ParameterServer) -> Self {
        Self(StrategyKind::Async(options))
    }
}

impl From<Importance> for Strategy {
    fn from(options: Importance) -> Self {
        Self(StrategyKind::Importance(options))
    }
}

impl Choice {
    pub(super) fn suiting(cores: usize, parameters: usize, batch_size: usize) -> Self {
        let learners = cores.min(batch_size / MIN_ROWS).min(parameters.saturating_mul(batch_size) / MIN_WORK);
        if learners < 2 { Self::Single } else { Self::Sync(learners.min(MAX_AUTO)) }
    }
}

impl From<Choice> for StrategyKind {
    fn from(choice: Choice) -> Self {
        match choice {
            Choice::Single => Self::Single,
            Choice::Sync(learners) => Self::Sync(learners),
        }
    }
}

impl StrategyKind {
    pub fn choice(&self) -> Option<Choice> {
        match *self {
            Self::Single => Some(Choice::Single),
            Self::Sync(learners) => Some(Choice::Sync(learners)),
            _ => None,
        }
    }

    /// The processes that compute gradients or scores.
    pub fn computing_processes(&self) -> usize {
        match self {
            Self::Single | Self::Auto => 1,
            Self::Sync(learners) => *learners,
            Self::Async(options) => options.learners,
            Self::Importance(options) => options.scorers.saturating_add(1),
        }
    }

    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Importance(options) => options.validate(),
            _ if !(1..=MAX_LEARNERS).contains(&self.computing_processes()) => {
                Err(Error::invalid(format_args!("there must be 1 to {MAX_LEARNERS} learners")))
            }
            Self::Async(options) if options.patience.is_zero() => {
                Err(Error::invalid("the server's timeout must be above zero"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_adds_learners_only_while_each_has_a_core_and_enough_work() {
        let cases = [
            ((1, 250_000, 256), Choice::Single),
            ((8, 5000, 256), Choice::Single),
            ((8, 250_000, 64), Choice::Single),
        ];
        let more = [((2, 250_000, 256), Choice::Sync(2)), ((64, 250_000, 256), Choice::Sync(4))];
        for ((cores, parameters, batch_size), expected) in cases.into_iter().chain(more) {
            assert_eq!(Choice::suiting(cores, parameters, batch_size), expected);
        }
    }
}
