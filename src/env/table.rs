//! The consumer's copy of each environment's latest result.

use std::ops::Range;

use super::End;
use super::protocol::{Aligned, Columns, FAULT, TERMINATED, TRUNCATED, UNSEEN, row};

pub struct ResultTable {
    pub(super) size: usize,
    observations: Aligned,
    finals: Aligned,
    /// Each environment's last reward.
    pub rewards: Vec<f64>,
    /// Each environment's last flags.
    pub(super) flags: Vec<u8>,
}

impl ResultTable {
    pub(super) fn new(envs: usize, size: usize) -> Self {
        let [mut observations, mut finals] = [(); 2].map(|()| Aligned::default());
        observations.resize(envs * size);
        finals.resize(envs * size);
        Self { size, observations, finals, rewards: vec![0.0; envs], flags: vec![0; envs] }
    }

    /// The last good observation of each environment.
    pub fn observations(&self) -> &[u8] {
        self.observations.bytes()
    }

    /// The last good observation of `env`.
    pub fn observation(&self, env: usize) -> &[u8] {
        &self.observations()[row(env, self.size)]
    }

    /// Whether each environment's last step ended in this way. A fault counts as a truncation too.
    pub fn ended(&self, end: End) -> Vec<bool> {
        let bit = bit_of(end);
        self.flags.iter().map(|flags| flags & bit != 0).collect()
    }

    /// What `ended` has for `env`.
    pub fn has_ended(&self, env: usize, end: End) -> bool {
        self.flags[env] & bit_of(end) != 0
    }

    /// Whether any environment's last step was a fault.
    pub fn has_fault(&self) -> bool {
        self.flags.iter().fold(0, |any, flags| any | flags) & FAULT != 0
    }

    /// The last observation of an episode that was reset at once.
    pub fn last(&self, env: usize) -> &[u8] {
        &self.finals.bytes()[row(env, self.size)]
    }

    /// Enters the results of a job for `envs`, and returns the bytes that follow them.
    pub(super) fn enter<'a>(
        &mut self,
        envs: &[Range<usize>],
        output: &'a [u8],
        has_finals: bool,
    ) -> &'a [u8] {
        let size = self.size;
        let columns = Columns { rows: envs.iter().map(ExactSizeIterator::len).sum(), observation: size };
        let (results, mut at) = (columns.of(output), 0);
        let (observations, finals) = (self.observations.bytes_mut(), self.finals.bytes_mut());
        for run in envs {
            let rows = at..at + run.len();
            let flags = &results.flags[rows.clone()];
            self.rewards[run.clone()].copy_from_slice(&results.rewards[rows.clone()]);
            self.flags[run.clone()].copy_from_slice(flags);
            let any = flags.iter().fold(0, |any, flags| any | flags);
            if has_finals && any != 0 {
                for ((env, at), flags) in
                    run.clone().zip(rows.clone()).zip(flags).filter(|(_, flags)| **flags != 0)
                {
                    let last = if flags & FAULT == 0 {
                        &results.finals[row(at, size)]
                    } else {
                        &observations[row(env, size)]
                    };
                    finals[row(env, size)].copy_from_slice(last);
                }
            }
            if any & UNSEEN == 0 {
                let source = &results.observations[rows.start * size..rows.end * size];
                observations[run.start * size..run.end * size].copy_from_slice(source);
            } else {
                for ((env, at), _) in
                    run.clone().zip(rows.clone()).zip(flags).filter(|(_, flags)| **flags & UNSEEN == 0)
                {
                    observations[row(env, size)].copy_from_slice(&results.observations[row(at, size)]);
                }
            }
            at = rows.end;
        }
        &output[columns.len()..]
    }
}

fn bit_of(end: End) -> u8 {
    match end {
        End::Terminated => TERMINATED,
        End::Truncated => TRUNCATED,
        End::Fault => FAULT,
    }
}
