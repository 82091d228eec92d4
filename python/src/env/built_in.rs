//! The built-in environments, with a way to read and set their state.

use ringfeed::internals::{EnvSet, RustEnvs};
use ringfeed::{Classic, Game, Result, Step};

/// A call's message holds every environment's new state, or nothing. Its note holds the index and the
/// state of each. All are `f64`s.
pub struct BuiltInEnvs {
    flock: RustEnvs<Classic>,
    message: Vec<f64>,
    note: Vec<f64>,
}

impl BuiltInEnvs {
    pub fn new(game: Game, time_limit: Option<u32>) -> Self {
        let flock =
            RustEnvs::new(move |_| Ok(time_limit.into_iter().fold(Classic::new(game), Classic::time_limit)));
        Self { flock, message: Vec::new(), note: Vec::new() }
    }
}

impl EnvSet for BuiltInEnvs {
    fn found(&mut self, first: usize, count: usize, setup: &[u8]) -> Result<()> {
        self.flock.found(first, count, setup)
    }

    fn open(&mut self, message: &[u8], _rows: &[u8]) -> Result<()> {
        self.message = message.as_chunks().0.iter().copied().map(f64::from_ne_bytes).collect();
        Ok(())
    }

    fn build(&mut self, env: usize) -> Result<(), String> {
        self.flock.build(env)
    }

    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String> {
        self.flock.reset(env, seed, observation)
    }

    #[inline]
    fn step(&mut self, env: usize, action: &[u8], observation: &mut [u8]) -> Result<Step, String> {
        self.flock.step(env, action, observation)
    }

    fn call(&mut self, env: usize) -> Result<()> {
        let state = self.flock.get(env).state();
        if let Some(new) = self.message.chunks_exact(state.len()).nth(env) {
            state.copy_from_slice(new);
        }
        self.note.push(env as f64);
        self.note.extend_from_slice(state);
        Ok(())
    }

    fn close(&mut self, note: &mut Vec<u8>) -> Result<()> {
        note.extend(self.note.drain(..).flat_map(f64::to_ne_bytes));
        Ok(())
    }
}
