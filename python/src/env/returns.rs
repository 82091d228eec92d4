//! The learners' estimators, so that the tests can compare them with another library's.

use pyo3::prelude::*;
use ringfeed::End;
use ringfeed::internals;

/// Rewards, values, next values, terminations and truncations, each a flat `[T, width]`.
type Steps = (Vec<f32>, Vec<f32>, Vec<f32>, Vec<bool>, Vec<bool>);

fn ends(terminated: &[bool], truncated: &[bool]) -> Vec<Option<End>> {
    let end = |(&terminated, &truncated): (&bool, &bool)| {
        terminated.then_some(End::Terminated).or(truncated.then_some(End::Truncated))
    };
    terminated.iter().zip(truncated).map(end).collect()
}

#[pyfunction]
pub fn advantages(steps: Steps, width: usize, gamma: f32, decay: f32) -> Vec<f32> {
    internals::advantages(&steps.0, (&steps.1, &steps.2), &ends(&steps.3, &steps.4), width, (gamma, decay))
}

#[pyfunction]
pub fn v_trace(steps: Steps, width: usize, gamma: f32, ratios: Vec<f32>) -> (Vec<f32>, Vec<f32>) {
    internals::v_trace(&steps.0, (&steps.1, &steps.2), &ends(&steps.3, &steps.4), width, (gamma, &ratios))
}
