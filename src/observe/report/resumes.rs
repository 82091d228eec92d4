//! Which values are hidden because a resumed program has logged their steps again.
//!
//! The rule is TensorBoard's: a value hides the earlier values of its name from its step on.

use std::collections::HashMap;

#[derive(Default)]
struct History {
    last_step: Option<u64>,
    /// The lines at which the name went back, with the steps that it went back to. Both increase.
    returns: Vec<(usize, u64)>,
}

/// Where each name in `metrics.jsonl` goes back to a step that it had reached.
#[derive(Default)]
pub(super) struct Resumes(HashMap<String, History>);

impl Resumes {
    /// Notes that `line` has a value for `name`. The lines must come in order.
    pub fn note(&mut self, name: String, line: usize, step: u64) {
        let history = self.0.entry(name).or_default();
        if history.last_step.replace(step).is_some_and(|last| step <= last) {
            history.returns.truncate(history.returns.partition_point(|&(_, earlier)| earlier < step));
            history.returns.push((line, step));
        }
    }

    /// Whether a later line hides the value that `line` has for `name`.
    pub fn hides(&self, name: &str, line: usize, step: u64) -> bool {
        let Some(History { returns, .. }) = self.0.get(name) else { return false };
        let next = returns.partition_point(|&(other, _)| other <= line);
        returns.get(next).is_some_and(|&(_, from)| from <= step)
    }
}
