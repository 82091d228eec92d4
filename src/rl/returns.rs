//! Estimates of how much better each action was than expected.
//!
//! The steps are in time order for `width` environments side by side, as `[T, width]`. A truncation, and
//! the last row, go on with the value of the next observation, and a termination with nothing. A step
//! that ended in a fault was not taken, so it has no advantage.

use crate::env::End;

/// The error of each step's value against its reward and its next value.
fn errors(
    rewards: &[f32],
    values: &[f32],
    next_values: &[f32],
    ends: &[Option<End>],
    gamma: f32,
) -> Vec<f32> {
    let error = |at: usize| match ends[at] {
        Some(End::Fault) => 0.0,
        Some(End::Terminated) => rewards[at] - values[at],
        Some(End::Truncated) | None => rewards[at] + gamma * next_values[at] - values[at],
    };
    (0..rewards.len()).map(error).collect()
}

/// Generalised advantage estimation (Schulman and others, 2015). With a `lambda` of 1, these are
/// the n-step returns less the values.
pub fn advantages(
    rewards: &[f32],
    (values, next_values): (&[f32], &[f32]),
    ends: &[Option<End>],
    width: usize,
    (gamma, lambda): (f32, f32),
) -> Vec<f32> {
    let mut advantages = errors(rewards, values, next_values, ends, gamma);
    for at in (0..rewards.len() - width).rev().filter(|&at| ends[at].is_none()) {
        advantages[at] += gamma * lambda * advantages[at + width];
    }
    advantages
}

/// V-trace (Espeholt and others, 2018) with both caps at 1. `ratios` are each action's probability now
/// over that when it was taken. Returns the policy's advantages and the values' targets.
pub fn v_trace(
    rewards: &[f32],
    (values, next_values): (&[f32], &[f32]),
    ends: &[Option<End>],
    width: usize,
    (gamma, ratios): (f32, &[f32]),
) -> (Vec<f32>, Vec<f32>) {
    // With equal caps, the target less the value obeys the same recursion as the advantage.
    let mut advantages = errors(rewards, values, next_values, ends, gamma);
    for at in (0..rewards.len()).rev() {
        let later =
            advantages.get(at + width).filter(|_| ends[at].is_none()).map_or(0.0, |later| gamma * later);
        advantages[at] = ratios[at].min(1.0) * (advantages[at] + later);
    }
    let targets = advantages.iter().zip(values).map(|(advantage, value)| advantage + value).collect();
    (advantages, targets)
}
