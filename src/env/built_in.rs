//! The built-in environments for a caller that has only bytes, with a way to read and set their state.

use std::ops::Range;

use super::{Classic, EnvClient, EnvOptions, EnvSet, EnvWorker, Game, RustEnvs, Step};
use crate::dispatch::{GroupSpec, WorkerGroup};
use crate::error::Result;

impl EnvClient {
    /// Starts `workers` workers for copies of `game`, whatever threads the program has.
    pub fn built_in(
        game: Game,
        time_limit: Option<u32>,
        workers: usize,
        options: EnvOptions,
    ) -> Result<Self> {
        let mut group = WorkerGroup::new(GroupSpec::environments(workers))?;
        let work = |death| EnvWorker::new(BuiltInEnvs::new(game, time_limit), death, None);
        if workers == 0 {
            group.work_inline(work(None));
        } else {
            #[allow(unsafe_code)]
            // SAFETY: the workers only compute. They take no lock, and use no inherited descriptor.
            unsafe { group.fork_isolated(Box::new(|worker| worker.serve(&mut work(worker.predecessor())))) }?;
        }
        let mut client = Self::new(group, options);
        client.checked_spec = Some(game.spec());
        Ok(client)
    }
}

/// A call's message holds every environment's new state, or nothing. Its note holds the index and the
/// state of each. All are `f64`s.
struct BuiltInEnvs {
    envs: RustEnvs<Classic>,
    message: Vec<f64>,
    note: Vec<f64>,
}

impl BuiltInEnvs {
    fn new(game: Game, time_limit: Option<u32>) -> Self {
        let envs = RustEnvs::new(move |_| {
            Ok(match time_limit {
                Some(limit) => Classic::new(game).time_limit(limit),
                None => Classic::new(game),
            })
        });
        Self { envs, message: Vec::new(), note: Vec::new() }
    }
}

impl EnvSet for BuiltInEnvs {
    fn init(&mut self, first: usize, count: usize, setup: &[u8]) -> Result<()> {
        self.envs.init(first, count, setup)
    }

    fn open(&mut self, _envs: &[Range<usize>], message: &[u8], _rows: &[u8]) -> Result<()> {
        self.message = message.as_chunks().0.iter().copied().map(f64::from_ne_bytes).collect();
        Ok(())
    }

    fn build(&mut self, env: usize) -> Result<(), String> {
        self.envs.build(env)
    }

    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String> {
        self.envs.reset(env, seed, observation)
    }

    #[inline]
    fn step(&mut self, env: usize, action: &[u8], observation: &mut [u8]) -> Result<Step, String> {
        self.envs.step(env, action, observation)
    }

    fn call(&mut self, env: usize) -> Result<()> {
        let state = self.envs.get(env).state();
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
