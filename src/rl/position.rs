//! What the checkpoint of a reinforcement-learning run holds besides the numbers.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::process::BoardKind;
use crate::run::RunPosition;

/// The episodes that the mean return is over.
const RECENT: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// The environments' steps that have been learnt from.
    pub step: u64,
    /// The optimiser's steps.
    pub(super) updates: u64,
    pub episodes: u64,
    /// The episodes that a fault has cut off. They count for nothing else.
    pub(super) faults: u64,
    /// The latest episodes' returns.
    returns: VecDeque<f64>,
    /// The sum of the squares of the rewards of all steps.
    pub(super) reward_squares: f64,
    pub seconds: f64,
}

impl RunPosition for Position {
    const KIND: BoardKind = BoardKind::Reinforcement;

    fn step(&self) -> u64 {
        self.step
    }

    fn figures(&self) -> (u64, Option<f64>) {
        (self.step, self.mean_return())
    }
}

impl Position {
    pub(super) fn add_episode(&mut self, total: f64) {
        self.episodes += 1;
        if self.returns.len() == RECENT {
            self.returns.pop_front();
        }
        self.returns.push_back(total);
    }

    pub fn mean_return(&self) -> Option<f64> {
        (self.episodes > 0).then(|| self.returns.iter().sum::<f64>() / self.returns.len() as f64)
    }

    pub fn has_reached(&self, target: f64) -> bool {
        self.returns.len() == RECENT && self.mean_return() >= Some(target)
    }
}
