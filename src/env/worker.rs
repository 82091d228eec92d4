//! A worker's side: it resets environments when their episodes end, and rebuilds those that fail.

use super::protocol::{
    Aligned, Autoreset, Columns, Command, FAULT, Init, NOT_STEPPED, Phase, Reply, Results, Sizes, TERMINATED,
    TRUNCATED, Trouble, UNSEEN, Verb, row,
};
use super::round::Actor;
use super::{Step, mix};
use crate::dispatch::{Output, Work};
use crate::error::Result;
use crate::process::{Affinity, Death, Heartbeat, Stage, during};
use crate::shm::{decode, encode};

/// How often an environment that fails as it is built or reset is tried, if it may be restarted.
const ATTEMPTS: usize = 3;

/// A worker's environments, by their index in the whole pool. An error is text that follows their name.
pub trait EnvSet {
    /// Forgets every environment. `setup` is what the consumer wants all later ones to know.
    fn found(&mut self, first: usize, count: usize, setup: &[u8]) -> Result<()>;

    /// Starts a job.
    fn open(&mut self, _message: &[u8], _rows: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Makes `env` anew.
    fn build(&mut self, env: usize) -> Result<(), String>;

    /// See [`Env::reset`](super::Env::reset).
    fn reset(&mut self, env: usize, seed: Option<u64>, observation: &mut [u8]) -> Result<(), String>;

    /// See [`Env::step`](super::Env::step).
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
enum State {
    Running,
    /// It needs a reset.
    Over,
    /// Its episode was cut off, and its next step reports that.
    Lost,
}

#[derive(Clone, Copy)]
struct EnvState {
    state: State,
    is_built: bool,
    has_worked: bool,
    /// What its fresh seeds come from. It moves on whenever the environment is lost.
    seed: u64,
    /// It has been lost since its last reset.
    needs_seed: bool,
}

impl EnvState {
    /// For its next reset, unless that brings a seed.
    fn fresh_seed(self) -> Option<u64> {
        // Some environments take no seed of more than 32 bits.
        self.needs_seed.then_some(self.seed >> 33)
    }

    fn lose(&mut self) {
        // An episode that has ended already is not cut off.
        let state = if self.state == State::Over { State::Over } else { State::Lost };
        *self = Self { state, is_built: false, has_worked: false, seed: mix(&[self.seed]), needs_seed: true };
    }
}

/// The [`Work`] of an environment worker.
pub struct EnvWorker<H> {
    herd: H,
    /// Empty until it is founded.
    pens: Vec<EnvState>,
    first: usize,
    autoreset: Autoreset,
    restarts: bool,
    /// Whether it has been given a job before the present one.
    has_answered: bool,
    home: Option<Affinity>,
    troubles: Vec<Trouble>,
    rows: Aligned,
    note: Vec<u8>,
    predecessor: (Option<Death>, Option<String>),
    pub(super) actor: Option<Actor>,
}

impl<H: EnvSet> EnvWorker<H> {
    /// `death` and `stack` are what is known of the seat's previous occupant.
    pub fn new(herd: H, death: Option<Death>, stack: Option<String>) -> Self {
        Self {
            herd,
            pens: Vec::new(),
            first: 0,
            autoreset: Autoreset::Disabled,
            restarts: false,
            has_answered: false,
            home: None,
            troubles: Vec::new(),
            rows: Aligned::default(),
            note: Vec::new(),
            predecessor: (death, stack),
            actor: None,
        }
    }

    fn found(&mut self, founding: &Init<'_>) -> Result<()> {
        let Init { envs, lane, autoreset, restarts, seed, were_running, setup } = founding;
        self.home = Affinity::of(lane.0, lane.1);
        self.herd.found(envs.start, envs.len(), setup)?;
        (self.first, self.autoreset, self.restarts) = (envs.start, *autoreset, *restarts);
        // A replacement first answers that it is lost. If it has not, this job has killed a worker before,
        // and must not lead to the same crash by the same draws.
        let salt = if self.has_answered { 0 } else { std::process::id().into() };
        let pen = |env: usize| EnvState {
            state: State::Over,
            is_built: false,
            has_worked: false,
            seed: mix(&[*seed, env as u64, salt]),
            needs_seed: false,
        };
        self.pens = envs.clone().map(pen).collect();
        for (pen, &was_running) in self.pens.iter_mut().zip(were_running.iter().flatten()) {
            pen.state = if was_running { State::Running } else { State::Over };
            pen.lose();
        }
        Ok(())
    }

    #[cold]
    fn blame(&mut self, env: usize, phase: Phase, problem: &str, is_final: bool) {
        let (story, had_worked) =
            (format!("{} {problem}", phase.place(env)), self.pens[env - self.first].has_worked);
        self.troubles.push(Trouble { env, story, had_worked, is_final });
        self.pens[env - self.first].lose();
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
            let pen = self.pens[env - self.first];
            if !pen.is_built {
                heartbeat.begin(Some(Phase::Build.item(env)));
                if let Err(problem) = self.herd.build(env) {
                    self.blame(env, Phase::Build, &problem, left == 0);
                    continue;
                }
                self.pens[env - self.first].is_built = true;
            }
            heartbeat.begin(Some(phase.item(env)));
            match action(&mut self.herd, pen.fresh_seed()) {
                Ok(()) => return true,
                Err(problem) => self.blame(env, phase, &problem, left == 0),
            }
        }
        false
    }

    /// Returns the flags.
    pub(super) fn reset(
        &mut self,
        env: usize,
        seed: Option<u64>,
        observation: &mut [u8],
        heartbeat: Heartbeat<'_>,
    ) -> u8 {
        let reset = |herd: &mut H, fresh| herd.reset(env, seed.or(fresh), observation);
        if !self.attempt(env, Phase::Reset, heartbeat, reset) {
            return UNSEEN;
        }
        let pen = &mut self.pens[env - self.first];
        (pen.state, pen.needs_seed) = (State::Running, false);
        if let Some(seed) = seed {
            pen.seed = mix(&[seed, env as u64]);
        }
        0
    }

    pub(super) fn is_running(&self, env: usize) -> bool {
        self.pens[env - self.first].state == State::Running
    }

    /// Returns the reward and the flags.
    #[inline]
    pub(super) fn step(
        &mut self,
        env: usize,
        action: &[u8],
        (observation, last): (&mut [u8], &mut [u8]),
        heartbeat: Heartbeat<'_>,
    ) -> (f64, u8) {
        match self.pens[env - self.first].state {
            State::Running => {}
            State::Over => return (0.0, NOT_STEPPED | self.reset(env, None, observation, heartbeat)),
            State::Lost => return (0.0, self.report_fault(env, observation, heartbeat)),
        }
        heartbeat.begin(Some(Phase::Step.item(env)));
        let outcome = self.herd.step(env, action, observation);
        self.pens[env - self.first].has_worked |= outcome.is_ok();
        match outcome {
            Ok(Step { reward, terminated: false, truncated: false }) => (reward, 0),
            Ok(Step { reward, terminated, truncated }) => {
                let mut flags = u8::from(terminated) * TERMINATED + u8::from(truncated) * TRUNCATED;
                self.pens[env - self.first].state = State::Over;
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
        self.pens[env - self.first].state = State::Over;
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
        match &command.verb {
            Verb::Step => {
                for (at, env) in envs {
                    let places = (&mut observations[row(at, size)], &mut finals[row(at, size)]);
                    (rewards[at], flags[at]) = self.step(env, &rows[row(at, action)], places, heartbeat);
                }
            }
            Verb::Reset(seeds) => {
                for (at, env) in envs {
                    let observation = &mut observations[row(at, size)];
                    (rewards[at], flags[at]) = (0.0, self.reset(env, seeds[at], observation, heartbeat));
                }
            }
            Verb::Call => {
                for env in command.envs.iter().cloned().flatten() {
                    if self.attempt(env, Phase::Call, heartbeat, |_, _| Ok(())) {
                        self.herd.call(env)?;
                    }
                }
            }
            Verb::Round { .. } => return self.play_round(command, rows, output, heartbeat),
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
        command.founding.iter().try_for_each(|founding| self.found(founding))?;
        self.has_answered = true;
        if self.pens.is_empty() {
            let (death, stack) = self.predecessor.clone();
            return encode(&Reply::Lost { death: death.unwrap_or_else(Death::unexplained), stack }, note)
                .map(|()| 0);
        }
        self.troubles.clear();
        self.home.iter().for_each(Affinity::go);
        let mut rows = std::mem::take(&mut self.rows);
        rows.resize(command.rows.len()).copy_from_slice(command.rows);
        self.herd.open(command.message, command.rows)?;
        let len = during(Stage::Environment, || self.obey(&command, rows.bytes(), output, heartbeat))?;
        self.rows = rows;
        heartbeat.begin(None);
        self.note.clear();
        self.herd.close(&mut self.note)?;
        encode(&Reply::Done { troubles: std::mem::take(&mut self.troubles), note: &self.note }, note)?;
        Ok(len)
    }

    fn describe(&self, _item: Option<u64>) -> Option<String> {
        self.predecessor.1.clone()
    }
}
