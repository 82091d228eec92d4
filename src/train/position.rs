//! What a training run's checkpoint holds besides the numbers.

use serde::{Deserialize, Serialize};

use super::strategy::Choice;
use crate::error::{Error, Result};
use crate::loader::LoaderState;
use crate::model::{Plateau, Score};
use crate::process::BoardKind;
use crate::run::RunPosition;

/// A running mean of scores.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct MeanScore {
    samples: u64,
    loss: f64,
    correct: Option<f64>,
}

impl MeanScore {
    pub fn add(&mut self, score: Score, samples: usize) {
        self.samples += samples as u64;
        self.loss += score.loss * samples as f64;
        self.correct = score.accuracy.map(|accuracy| self.correct.unwrap_or(0.0) + accuracy * samples as f64);
    }

    pub fn mean(&self) -> Option<Score> {
        let samples = self.samples as f64;
        let accuracy = self.correct.map(|correct| correct / samples);
        (self.samples > 0).then(|| Score { loss: self.loss / samples, accuracy })
    }
}

/// The learner's seconds in each phase. Together they are the whole training loop.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Phases {
    pub data: f64,
    pub gradient: f64,
    pub update: f64,
    pub evaluation: f64,
    /// The time for logging, and for publishing snapshots.
    pub bookkeeping: f64,
}

impl Phases {
    pub fn named(&self) -> [(&'static str, f64); 5] {
        [
            ("data", self.data),
            ("gradient", self.gradient),
            ("update", self.update),
            ("evaluation", self.evaluation),
            ("bookkeeping", self.bookkeeping),
        ]
    }

    pub fn total(&self) -> f64 {
        self.named().iter().map(|(_, seconds)| seconds).sum()
    }
}

/// How many updates a parameter server applied while each gradient was being computed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Staleness {
    /// The gradients applied since the last metrics, and the sum and the maximum of their staleness.
    pub gradients: u64,
    pub sum: u64,
    pub most: u64,
    /// The gradients refused in the whole run.
    pub refused: u64,
}

impl Staleness {
    pub fn add(&mut self, updates: u64) {
        self.gradients += 1;
        self.sum += updates;
        self.most = self.most.max(updates);
    }

    pub fn named(&self) -> Vec<(String, f64)> {
        let mean = self.sum as f64 / self.gradients.max(1) as f64;
        let all = [("mean", mean), ("max", self.most as f64), ("refused", self.refused as f64)];
        all.map(|(name, value)| (format!("staleness/{name}"), value)).into()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The updates applied.
    pub(super) step: u64,
    pub(super) samples: u64,
    pub(super) loader: LoaderState,
    /// This step's metrics, with the evaluation if it ended an epoch, have not been sent yet.
    pub(super) owes_metrics: bool,
    /// The learning rate of the last step.
    pub(super) rate: f64,
    pub(super) plateau: Plateau,
    /// The training score since the last metrics, and the one in them.
    pub(super) recent: MeanScore,
    pub(super) train: Option<Score>,
    /// The scores after the last whole epoch.
    pub(super) validation: Option<Score>,
    pub(super) test: Option<Score>,
    pub(super) seconds: Phases,
    #[serde(default)]
    pub(super) staleness: Staleness,
}

impl RunPosition for Position {
    const KIND: BoardKind = BoardKind::Training;

    fn step(&self) -> u64 {
        self.step
    }

    fn logged_step(&self) -> u64 {
        self.step - u64::from(self.owes_metrics)
    }

    fn figures(&self) -> (u64, Option<f64>) {
        (self.samples, self.train.map(|score| score.loss))
    }
}

impl Position {
    pub fn new(loader: LoaderState) -> Self {
        Self {
            step: 0,
            samples: 0,
            loader,
            owes_metrics: false,
            rate: 0.0,
            plateau: Plateau::default(),
            recent: MeanScore::default(),
            train: None,
            validation: None,
            test: None,
            seconds: Phases::default(),
            staleness: Staleness::default(),
        }
    }

    pub fn is_finished(&self, epochs: u64) -> bool {
        self.loader.epoch() >= epochs && !self.owes_metrics
    }
}

/// What must be the same for a checkpoint to be continued.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The training, validation and test data: length, layout and fingerprint.
    pub(super) data: [Option<String>; 3],
    /// The three splits' content digests, which are compared where both runs have one.
    #[serde(default)]
    pub(super) content_digests: [Option<u64>; 3],
    pub model: serde_json::Value,
    pub parameters: usize,
    pub(super) optimizer: String,
    /// What `auto` goes on with. Any other strategy may continue the run too.
    pub(super) strategy: Option<Choice>,
}

impl Identity {
    pub(super) fn check(&self, now: &Self) -> Result<()> {
        let names = ["training", "validation", "test"];
        for ((name, then), now) in names.iter().zip(&self.data).zip(&now.data) {
            if then != now {
                let [then, now] = [then, now].map(|data| data.as_deref().unwrap_or("none"));
                let problem = format_args!("the {name} data has changed: it was {then}, and is now {now}");
                return Err(Error::invalid(format_args!("{problem}; restore it, or start a new run")));
            }
        }
        for ((name, then), now) in names.iter().zip(self.content_digests).zip(now.content_digests) {
            if then.zip(now).is_some_and(|(then, now)| then != now) {
                let problem =
                    format_args!("the {name} data has changed: its files were rewritten or renamed");
                return Err(Error::invalid(format_args!("{problem}; restore them, or start a new run")));
            }
        }
        if (&self.model, self.parameters) != (&now.model, now.parameters) {
            return Err(Error::invalid("the model has changed; start a new run"));
        }
        if self.optimizer != now.optimizer {
            return Err(Error::invalid(format_args!(
                "the optimiser was {}, not {}",
                self.optimizer, now.optimizer
            )));
        }
        Ok(())
    }
}

pub(crate) type Saved = crate::run::Saved<Identity, Position>;
