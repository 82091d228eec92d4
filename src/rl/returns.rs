//! Estimates of how much better each action was than expected.

use crate::env::End;

/// Steps in time order for `width` environments side by side, as `[T, width]`, with the critic's values.
///
/// A truncation, and the last row, go on with the value of the next observation, and a termination with
/// nothing. A step that ended in a fault was not taken, so it has no advantage.
pub struct ValuedSteps<'a> {
    /// What each step earned.
    pub rewards: &'a [f32],
    /// The value of each step's observation.
    pub values: &'a [f32],
    /// The value of the observation that each step led to.
    pub next_values: &'a [f32],
    /// Why each step ended its episode, if it did.
    pub ends: &'a [Option<End>],
    /// The steps in a row.
    pub width: usize,
}

impl ValuedSteps<'_> {
    /// The error of each step's value against its reward and its next value.
    fn errors(&self, gamma: f32) -> Vec<f32> {
        let Self { rewards, values, next_values, ends, .. } = self;
        let error = |at: usize| match ends[at] {
            Some(End::Fault) => 0.0,
            Some(End::Terminated) => rewards[at] - values[at],
            Some(End::Truncated) | None => rewards[at] + gamma * next_values[at] - values[at],
        };
        (0..rewards.len()).map(error).collect()
    }

    /// Generalised advantage estimation (Schulman and others, 2015). With a `lambda` of 1, the
    /// advantages are the n-step returns less the values.
    pub fn advantages(&self, gamma: f32, lambda: f32) -> Vec<f32> {
        let mut advantages = self.errors(gamma);
        for at in (0..advantages.len() - self.width).rev() {
            if self.ends[at].is_none() {
                advantages[at] += gamma * lambda * advantages[at + self.width];
            }
        }
        advantages
    }

    /// V-trace (Espeholt and others, 2018) with both caps at 1. `ratios` are each action's probability now
    /// over that when it was taken. Returns the policy's advantages and the values' targets.
    pub fn v_trace(&self, gamma: f32, ratios: &[f32]) -> (Vec<f32>, Vec<f32>) {
        // With equal caps, the target less the value obeys the same recursion as the advantage.
        let mut advantages = self.errors(gamma);
        for at in (0..advantages.len()).rev() {
            let later = match advantages.get(at + self.width) {
                Some(later) if self.ends[at].is_none() => gamma * later,
                _ => 0.0,
            };
            advantages[at] = ratios[at].min(1.0) * (advantages[at] + later);
        }
        let targets = targets(&advantages, self.values);
        (advantages, targets)
    }
}

/// What the critic should have said, given its `values` and the advantages that were found.
pub(super) fn targets(advantages: &[f32], values: &[f32]) -> Vec<f32> {
    advantages.iter().zip(values).map(|(advantage, value)| advantage + value).collect()
}
