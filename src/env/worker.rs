//! A worker's side: it resets environments when their episodes end, and rebuilds those that fail.

use std::ops::Range;

use super::protocol::{
    Aligned, Autoreset, Columns, Command, EnvFailure, FAULT, Init, NOT_STEPPED, Phase, Reply, Request,
    Results, Sizes, TERMINATED, TRUNCATED, UNSEEN, row,
};
use super::round::Actor;
use super::{Step, mix};
use crate::dispatch::{Output, Work};
use crate::error::Result;
use crate::process::{Affinity, Death, Heartbeat, Stage};
use crate::shm::{decode, encode};

/// How often an environment that fails as it is built or reset is tried, if it may be restarted.
const ATTEMPTS: usize = 3;

/// A worker's environments, by their index in the whole pool. An error is text that follows their name.
pub trait EnvSet {
    /// Forgets every environment. `setup` is what the consumer wants all later ones to know.
    fn init(&mut self, first: usize, count: usize, setup: &[u8]) -> Result<()>;

    /// Starts a job for `envs`, each of which has one of the `rows`.
    fn open(&mut self, _envs: &[Range<usize>], _message: &[u8], _rows: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Makes `env` anew.
    fn build(&mut self, env: usize) -> Result<(), String>;

    /// Resets `env`. See [`Env::reset`](super::Env::reset).
    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String>;

    /// Steps `env`. See [`Env::step`](super::Env::step).
    fn step(&mut self, env: usize, action: &[u8], observation: &mut [u8]) -> Result<Step, String>;

    /// Does what the job's message says.
    fn call(&mut self, _env: usize) -> Result<()> {
        Ok(())
    }

    /// Ends a job with anything more that there is to say.
    fn close(&mut self, _note: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Episode {
    Running,
    /// The environment needs a reset.
    Over,
    /// The episode was cut off, and the next step reports that.
    Lost,
}

#[derive(Clone, Copy)]
struct EnvState {
    episode: Episode,
    is_built: bool,
    has_worked: bool,
    /// The source of the environment's fresh seeds. It changes whenever the environment is lost.
    seed: u64,
    /// Whether the environment has been lost since its last reset.
    needs_seed: bool,
}

impl EnvState {
    /// The seed for the next reset, unless that brings its own.
    fn fresh_seed(self) -> Option<u64> {
        // Some environments take no seed of more than 32 bits.
        self.needs_seed.then_some(self.seed >> 33)
    }

    fn lose(&mut self) {
        // An episode that has ended already is not cut off.
        let episode = if self.episode == Episode::Over { Episode::Over } else { Episode::Lost };
        *self =
            Self { episode, is_built: false, has_worked: false, seed: mix(&[self.seed]), needs_seed: true };
    }
}

/// The [`Work`] of an environment worker.
pub struct EnvWorker<H> {
    envs: H,
    /// The state of each environment. There are none before the first `Init`.
    states: Vec<EnvState>,
    first: usize,
    autoreset: Autoreset,
    restarts: bool,
    /// Whether the worker has been given a job before the present one.
    has_answered: bool,
    affinity: Option<Affinity>,
    failures: Vec<EnvFailure>,
    rows: Aligned,
    note: Vec<u8>,
    predecessor: (Option<Death>, Option<String>),
    pub(super) actor: Option<Actor>,
}

impl<H: EnvSet> EnvWorker<H> {
    /// A worker for `envs`. `death` and `stack` are what is known of the worker that it replaces.
    pub fn new(envs: H, death: Option<Death>, stack: Option<String>) -> Self {
        Self {
            envs,
            states: Vec::new(),
            first: 0,
            autoreset: Autoreset::Disabled,
            restarts: false,
            has_answered: false,
            affinity: None,
            failures: Vec::new(),
            rows: Aligned::default(),
            note: Vec::new(),
            predecessor: (death, stack),
            actor: None,
        }
    }

    fn init(&mut self, init: &Init<'_>) -> Result<()> {
        let Init { envs, worker, restarts, seed, were_running, setup } = init;
        self.affinity = Affinity::of(worker.0, worker.1);
        self.envs.init(envs.start, envs.len(), setup)?;
        (self.first, self.restarts) = (envs.start, *restarts);
        // A replacement first answers that it is lost. If it has not, this job has killed a worker before,
        // and must not lead to the same crash by the same draws.
        let salt = if self.has_answered { 0 } else { std::process::id().into() };
        let state = |env: usize| EnvState {
            episode: Episode::Over,
            is_built: false,
            has_worked: false,
            seed: mix(&[*seed, env as u64, salt]),
            needs_seed: false,
        };
        self.states = envs.clone().map(state).collect();
        for (state, &was_running) in self.states.iter_mut().zip(were_running.iter().flatten()) {
            state.episode = if was_running { Episode::Running } else { Episode::Over };
            state.lose();
        }
        Ok(())
    }

    #[cold]
    fn blame(&mut self, env: usize, phase: Phase, problem: &str, is_final: bool) {
        let (story, had_worked) =
            (format!("{} {problem}", phase.place(env)), self.states[env - self.first].has_worked);
        self.failures.push(EnvFailure { env, story, had_worked, is_final });
        self.states[env - self.first].lose();
    }

    /// Builds `env` if need be, and then does `action` with it. Returns whether that worked in the end.
    fn attempt(
        &mut self,
        env: usize,
        phase: Phase,
        heartbeat: Heartbeat<'_>,
        mut action: impl FnMut(&mut H, Option<u64>) -> Result<(), String>,
    ) -> bool {
        for left in (0..if self.restarts { ATTEMPTS } else { 1 }).rev() {
            let state = self.states[env - self.first];
            if !state.is_built {
                heartbeat.begin(Some(Phase::Build.item(env)));
                if let Err(problem) = self.envs.build(env) {
                    self.blame(env, Phase::Build, &problem, left == 0);
                    continue;
                }
                self.states[env - self.first].is_built = true;
            }
            heartbeat.begin(Some(phase.item(env)));
            match action(&mut self.envs, state.fresh_seed()) {
                Ok(()) => return true,
                Err(problem) => self.blame(env, phase, &problem, left == 0),
            }
        }
        false
    }

    /// Resets `env`, and returns its flags.
    pub(super) fn reset(
        &mut self,
        env: usize,
        seed: Option<u64>,
        observation: &mut [u8],
        heartbeat: Heartbeat<'_>,
    ) -> u8 {
        let reset = |envs: &mut H, fresh| envs.reset(env, seed.or(fresh), observation);
        if !self.attempt(env, Phase::Reset, heartbeat, reset) {
            return UNSEEN;
        }
        let state = &mut self.states[env - self.first];
        (state.episode, state.needs_seed) = (Episode::Running, false);
        if let Some(seed) = seed {
            state.seed = mix(&[seed, env as u64]);
        }
        0
    }

    pub(super) fn is_running(&self, env: usize) -> bool {
        self.states[env - self.first].episode == Episode::Running
    }

    /// Steps `env`, and returns its reward and flags.
    #[inline]
    pub(super) fn step(
        &mut self,
        env: usize,
        action: &[u8],
        (observation, last): (&mut [u8], &mut [u8]),
        heartbeat: Heartbeat<'_>,
    ) -> (f64, u8) {
        match self.states[env - self.first].episode {
            Episode::Running => {}
            Episode::Over => return (0.0, NOT_STEPPED | self.reset(env, None, observation, heartbeat)),
            Episode::Lost => return (0.0, self.report_fault(env, observation, heartbeat)),
        }
        heartbeat.begin(Some(Phase::Step.item(env)));
        let outcome = self.envs.step(env, action, observation);
        self.states[env - self.first].has_worked |= outcome.is_ok();
        match outcome {
            Ok(Step { reward, terminated: false, truncated: false }) => (reward, 0),
            Ok(Step { reward, terminated, truncated }) => {
                let mut flags = u8::from(terminated) * TERMINATED + u8::from(truncated) * TRUNCATED;
                self.states[env - self.first].episode = Episode::Over;
                if self.autoreset == Autoreset::SameStep {
                    last.copy_from_slice(observation);
                    flags |= self.reset(env, None, observation, heartbeat);
                }
                (reward, flags)
            }
            Err(problem) => {
                self.blame(env, Phase::Step, &problem, !self.restarts);
                (0.0, if self.restarts { self.report_fault(env, observation, heartbeat) } else { UNSEEN })
            }
        }
    }

    #[cold]
    fn report_fault(&mut self, env: usize, observation: &mut [u8], heartbeat: Heartbeat<'_>) -> u8 {
        self.states[env - self.first].episode = Episode::Over;
        let seen = if self.autoreset == Autoreset::SameStep {
            self.reset(env, None, observation, heartbeat)
        } else {
            UNSEEN
        };
        FAULT | TRUNCATED | seen
    }

    fn obey(
        &mut self,
        command: &Command<'_>,
        rows: &[u8],
        output: &mut dyn Output,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let Sizes { observation: size, action } = command.sizes;
        let envs = command.envs.iter().cloned().flatten().enumerate();
        let columns =
            Columns { rows: command.envs.iter().map(ExactSizeIterator::len).sum(), observation: size };
        let Results { rewards, observations, finals, flags } =
            columns.of_mut(output.bytes_mut(columns.len())?);
        match &command.request {
            Request::Step => {
                for (at, env) in envs {
                    let places = (&mut observations[row(at, size)], &mut finals[row(at, size)]);
                    (rewards[at], flags[at]) = self.step(env, &rows[row(at, action)], places, heartbeat);
                }
            }
            Request::Reset(seeds) => {
                for (at, env) in envs {
                    let observation = &mut observations[row(at, size)];
                    (rewards[at], flags[at]) = (0.0, self.reset(env, seeds[at], observation, heartbeat));
                }
            }
            Request::Call => {
                for env in command.envs.iter().cloned().flatten() {
                    if self.attempt(env, Phase::Call, heartbeat, |_, _| Ok(())) {
                        self.envs.call(env)?;
                    }
                }
            }
            Request::Round { .. } => return self.play_round(command, rows, output, heartbeat),
        }
        Ok(columns.len())
    }
}

impl<H: EnvSet> Work for EnvWorker<H> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize> {
        let command: Command<'_> = decode(input)?;
        if let Some(init) = &command.init {
            self.init(init)?;
        }
        (self.has_answered, self.autoreset) = (true, command.autoreset);
        if self.states.is_empty() {
            let (death, stack) = self.predecessor.clone();
            encode(&Reply::Lost { death: death.unwrap_or_else(Death::unexplained), stack }, note)?;
            return Ok(0);
        }
        self.failures.clear();
        if let Some(affinity) = &self.affinity {
            affinity.go();
        }
        let mut rows = std::mem::take(&mut self.rows);
        rows.resize(command.rows.len()).copy_from_slice(command.rows);
        self.envs.open(&command.envs, command.message, command.rows)?;
        let len = Stage::Environment.time(|| self.obey(&command, rows.bytes(), output, heartbeat))?;
        self.rows = rows;
        heartbeat.begin(None);
        self.note.clear();
        self.envs.close(&mut self.note)?;
        encode(&Reply::Done { failures: std::mem::take(&mut self.failures), note: &self.note }, note)?;
        Ok(len)
    }

    fn describe(&self, _item: Option<u64>) -> Option<String> {
        self.predecessor.1.clone()
    }
}
