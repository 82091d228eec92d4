//! The learners' estimators, so that the tests can compare them with another library's.

use pyo3::prelude::*;
use ringfeed::End;
use ringfeed::internals::ValuedSteps;

/// Rewards, values, next values, terminations and truncations, each a flat `[T, width]`.
type Steps = (Vec<f32>, Vec<f32>, Vec<f32>, Vec<bool>, Vec<bool>);

fn with_steps<T>(steps: &Steps, width: usize, estimate: impl FnOnce(ValuedSteps<'_>) -> T) -> T {
    let (rewards, values, next_values, terminated, truncated) = steps;
    let end = |flags| match flags {
        (&true, _) => Some(End::Terminated),
        (_, &true) => Some(End::Truncated),
        _ => None,
    };
    let ends: &Vec<_> = &terminated.iter().zip(truncated).map(end).collect();
    estimate(ValuedSteps { rewards, values, next_values, ends, width })
}

#[pyfunction]
pub fn advantages(steps: Steps, width: usize, gamma: f32, decay: f32) -> Vec<f32> {
    with_steps(&steps, width, |steps| steps.advantages(gamma, decay))
}

#[pyfunction]
pub fn v_trace(steps: Steps, width: usize, gamma: f32, ratios: Vec<f32>) -> (Vec<f32>, Vec<f32>) {
    with_steps(&steps, width, |steps| steps.v_trace(gamma, &ratios))
}
