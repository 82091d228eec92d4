//! Models, losses, optimisers and learning-rate schedules.

mod dense;
mod example;
mod loss;
mod mlp;
mod optimizer;
mod parallel;
mod product;
mod schedule;

use ndarray::ArrayD;
use serde::{Deserialize, Serialize};

pub use example::Example;
pub(crate) use example::squares;
#[cfg(feature = "cli")]
pub(crate) use loss::softmax;
pub use mlp::Mlp;
pub use optimizer::Optimizer;
pub(crate) use parallel::use_threads;
pub(crate) use product::vector_instructions;
pub(crate) use schedule::Plateau;
pub use schedule::Schedule;

use crate::error::BoxError;
use crate::tensor::Batch;

/// A differentiable function of a flat vector of parameters.
///
/// The trainer owns the parameters, so that it can keep them safe from a crash. A model holds
/// only its shape and scratch memory: its results must depend on its arguments alone.
pub trait Model {
    /// The length of the parameter vector.
    fn parameter_count(&self) -> usize;

    /// Writes the starting parameters.
    fn initialize(&self, seed: u64, parameters: &mut [f32]);

    /// Scores `batch`, and overwrites `gradient` with that of the mean loss.
    fn gradient(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        gradient: &mut [f32],
    ) -> Result<Score, BoxError>;

    /// Scores `batch`.
    fn evaluate(&mut self, parameters: &[f32], batch: &Batch) -> Result<Score, BoxError>;

    /// Each sample's score and gradient norm, for sampling by [`Importance`](crate::Importance).
    /// By default it takes one `gradient` for each sample, which is slow.
    fn assess(&mut self, parameters: &[f32], batch: &Batch) -> Result<Vec<Example>, BoxError> {
        example::one_by_one(self, parameters, batch, |_, _| ())
    }

    /// Returns what `assess` does, and overwrites `gradient` with that of the mean of each sample's loss
    /// times its positive weight. The scores and norms that it returns are not weighted.
    fn weighted_gradient(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        weights: &[f32],
        gradient: &mut [f32],
    ) -> Result<Vec<Example>, BoxError> {
        gradient.fill(0.0);
        example::one_by_one(self, parameters, batch, |row, own| {
            let share = weights[row] / batch.len() as f32;
            gradient.iter_mut().zip(own).for_each(|(sum, slope)| *sum += share * slope);
        })
    }

    /// The named tensors of `model.safetensors`. By default there is one, `parameters`.
    fn export(&self, parameters: &[f32]) -> Vec<(String, ArrayD<f32>)> {
        vec![("parameters".to_owned(), ndarray::arr1(parameters).into_dyn())]
    }

    /// What a user of those tensors needs to know. It is stored with them, and a run is not
    /// resumed if it has changed.
    fn metadata(&self) -> serde_json::Value {
        serde_json::Value::Null
    }
}

/// How well a model did on some samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The mean loss.
    pub loss: f64,
    /// The share of samples classified correctly, for a classifier.
    pub accuracy: Option<f64>,
}

impl Score {
    /// A score with this mean loss.
    pub fn new(loss: f64) -> Self {
        Self { loss, accuracy: None }
    }

    /// Adds the share of samples classified correctly.
    #[must_use]
    pub fn with_accuracy(self, accuracy: f64) -> Self {
        Self { accuracy: Some(accuracy), ..self }
    }
}

/// Values below this are stored as zero. They change no sum, and left to decay they would become
/// subnormal, which makes some processors a hundred times slower.
const NEGLIGIBLE: f32 = 1e-30;

#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.abs() < NEGLIGIBLE { 0.0 } else { value }
}
