//! Learning-rate schedules.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A validation loss counts as better only if it is lower by this share.
const IMPROVEMENT: f64 = 1e-4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum ScheduleKind {
    #[default]
    Constant,
    Cosine,
    Plateau {
        patience: u64,
        factor: f64,
    },
}

/// How the learning rate changes over a run. By default it does not.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule(ScheduleKind);

/// What a plateau schedule remembers.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plateau {
    best: Option<f64>,
    epochs_since: u64,
    reductions: i32,
}

impl Schedule {
    /// Keeps the same rate throughout.
    pub fn constant() -> Self {
        Self(ScheduleKind::Constant)
    }

    /// Falls at every step, along half a cosine, to zero at the end of the last epoch.
    pub fn cosine() -> Self {
        Self(ScheduleKind::Cosine)
    }

    /// Multiplies the rate by `factor` once the validation loss has not improved for more than
    /// `patience` epochs, like PyTorch's `ReduceLROnPlateau`.
    pub fn plateau(patience: u64, factor: f64) -> Self {
        Self(ScheduleKind::Plateau { patience, factor })
    }

    pub(crate) fn validate(&self, has_validation: bool) -> Result<()> {
        match self.0 {
            ScheduleKind::Plateau { .. } if !has_validation => {
                Err(Error::invalid("a plateau schedule needs validation data"))
            }
            ScheduleKind::Plateau { factor, .. } if !(factor > 0.0 && factor < 1.0) => {
                Err(Error::invalid("a plateau schedule's factor must be between 0 and 1"))
            }
            _ => Ok(()),
        }
    }

    /// The share of the base rate for the step after `done` of `total`.
    pub(crate) fn factor(&self, done: u64, total: u64, plateau: &Plateau) -> f64 {
        match self.0 {
            ScheduleKind::Constant => 1.0,
            ScheduleKind::Cosine => (1.0 + (std::f64::consts::PI * done as f64 / total as f64).cos()) / 2.0,
            ScheduleKind::Plateau { factor, .. } => factor.powi(plateau.reductions),
        }
    }

    /// Takes note of an epoch's validation loss.
    pub(crate) fn observe(&self, loss: f64, plateau: &mut Plateau) {
        let ScheduleKind::Plateau { patience, .. } = self.0 else { return };
        plateau.epochs_since += 1;
        if plateau.best.is_none_or(|best| loss < best - best.abs() * IMPROVEMENT) {
            (plateau.best, plateau.epochs_since) = (Some(loss), 0);
        } else if plateau.epochs_since > patience {
            (plateau.reductions, plateau.epochs_since) = (plateau.reductions + 1, 0);
        }
    }
}
