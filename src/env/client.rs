//! The consumer's side: it sends each worker its jobs, and has a replaced worker build its environments again.
//!
//! Nothing here blocks for longer than one short sleep.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::protocol::{
    Autoreset, Command, EnvFailure, FAULT, Init, NOT_STEPPED, Phase, Reply, Request, Sizes, TERMINATED,
    TRUNCATED, UNSEEN,
};
use super::table::ResultTable;
use super::{EnvSpec, Quota, check_actions, mix};
use crate::dispatch::{DeathReport, Outcome, Taken, WorkerGroup};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{BoardKind, Death, RestartDecision};
use crate::shm::{check_memory, decode, encode};

/// An environment that fails this often with no good step in between is not restarted again.
pub(super) const MAX_FAULTS: u32 = 10;

/// What holds for a pool's whole life.
#[derive(Clone, Copy)]
pub struct EnvOptions {
    /// The number of environments.
    pub envs: usize,
    /// When episodes are reset.
    pub autoreset: Autoreset,
    /// Whether a failure is a fault and a warning, and no error.
    pub restarts: bool,
}

impl EnvOptions {
    /// The options for `envs` environments, with the value of one of Gymnasium's autoreset modes.
    pub fn with_mode(envs: usize, mode: &str, restarts: bool) -> Self {
        let autoreset = match mode {
            "NextStep" => Autoreset::NextStep,
            "SameStep" => Autoreset::SameStep,
            _ => Autoreset::Disabled,
        };
        Self { envs, autoreset, restarts }
    }
}

struct WorkerState {
    envs: Range<usize>,
    is_busy: bool,
    /// `Some` if the worker's next job builds its environments, and true if it has had some before.
    init: Option<bool>,
    /// How often its environments have been built since all were seeded.
    inits: u64,
    /// The environments that are to be stepped once it is free, and their actions.
    queued: (Vec<Range<usize>>, Vec<u8>),
}

/// A pool of environments whose observations and actions are bytes.
pub struct EnvClient {
    /// The workers.
    pub group: WorkerGroup,
    options: EnvOptions,
    workers: Vec<WorkerState>,
    /// The number of workers that have a job.
    busy: usize,
    /// The bytes of an action.
    action: usize,
    /// What actions are checked against, if nothing else would check them.
    pub(super) checked_spec: Option<EnvSpec>,
    /// The results.
    pub table: ResultTable,
    /// What [`EnvSet::init`](super::EnvSet::init) gets.
    pub setup: Vec<u8>,
    /// The workers' notes that are not empty, for the caller to take.
    pub notes: Vec<Vec<u8>>,
    /// The failures that a restart has dealt with, for the caller to take.
    pub warnings: Vec<String>,
    /// The environments whose step is done, oldest first.
    pub(super) ready: VecDeque<Range<usize>>,
    /// The steps of a round, each with its worker's number.
    pub(super) played: Vec<(usize, Vec<f32>)>,
    /// The first failure since the last `take_error`.
    error: Option<Error>,
    faults: HashMap<usize, u32>,
    /// The source of the seeds of rebuilt environments. It is random until all environments are seeded.
    seed: u64,
    input: Vec<u8>,
}

impl EnvClient {
    /// Takes over a group that was made from [`GroupSpec::environments`](crate::dispatch::GroupSpec::environments).
    pub fn new(group: WorkerGroup, options: EnvOptions) -> Self {
        group.describe(BoardKind::Environments);
        let count = group.workers().max(1);
        let worker = |worker: usize| WorkerState {
            envs: (worker * options.envs).div_ceil(count)..((worker + 1) * options.envs).div_ceil(count),
            is_busy: false,
            init: Some(false),
            inits: 0,
            queued: Default::default(),
        };
        Self {
            group,
            busy: 0,
            checked_spec: None,
            options,
            workers: (0..count).map(worker).collect(),
            action: 0,
            table: ResultTable::new(options.envs, 0),
            setup: Vec::new(),
            notes: Vec::new(),
            warnings: Vec::new(),
            ready: VecDeque::new(),
            played: Vec::new(),
            error: None,
            faults: HashMap::new(),
            seed: RandomState::new().hash_one(std::process::id()),
            input: Vec::new(),
        }
    }

    /// Sets the bytes of an observation, before the first reset.
    pub fn observe(&mut self, size: usize) -> Result<()> {
        // The table and the slots each have two columns of them.
        check_memory(
            self.options.envs.saturating_mul(size).saturating_mul(4),
            "the observations",
            "use fewer environments",
        )?;
        self.table = ResultTable::new(self.options.envs, size);
        Ok(())
    }

    /// The environments of each worker.
    pub fn shares(&self) -> Vec<Range<usize>> {
        self.workers.iter().map(|worker| worker.envs.clone()).collect()
    }

    /// Whether every job is done.
    pub fn is_idle(&self) -> bool {
        self.busy == 0
    }

    /// The first failure since the last call that no restart has dealt with.
    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Starts resetting the environments that have an entry, with their seeds. The pool must be idle.
    pub fn reset(&mut self, seeds: &[Option<Option<u64>>], message: &[u8]) -> Result<()> {
        if seeds.iter().all(|seed| seed.flatten().is_some()) {
            self.seed = 0;
            for worker in &mut self.workers {
                worker.inits = 0;
            }
        }
        self.seed = seeds.iter().flatten().flatten().fold(self.seed, |seed, other| mix(&[seed, *other]));
        let request = |envs: Range<usize>| Request::Reset(seeds[envs].iter().flatten().copied().collect());
        self.order_chosen(|env| seeds[env].is_some(), request, message)
    }

    /// Starts showing `message` to the chosen environments. The pool must be idle.
    pub fn call(&mut self, is_chosen: impl Fn(usize) -> bool, message: &[u8]) -> Result<()> {
        self.order_chosen(is_chosen, |_| Request::Call, message)
    }

    fn order_chosen(
        &mut self,
        is_chosen: impl Fn(usize) -> bool,
        request: impl Fn(Range<usize>) -> Request,
        message: &[u8],
    ) -> Result<()> {
        for (worker, envs) in self.shares().into_iter().enumerate() {
            let chosen: Vec<_> = envs.clone().filter(|&env| is_chosen(env)).map(|env| env..env + 1).collect();
            if !chosen.is_empty() {
                self.order(worker, request(envs), chosen, &[], message)?;
            }
        }
        Ok(())
    }

    /// Starts a step of every environment. The pool must be idle.
    pub fn step(&mut self, actions: &[u8], message: &[u8]) -> Result<()> {
        if let Some(spec) = &self.checked_spec {
            check_actions(spec, self.options.envs, bytemuck::cast_slice(actions))?;
        }
        self.group.count(self.options.envs);
        self.ready.clear();
        self.action = actions.len() / self.options.envs;
        for worker in 0..self.workers.len() {
            let envs = self.workers[worker].envs.clone();
            let rows = &actions[envs.start * self.action..envs.end * self.action];
            self.order(worker, Request::Step, vec![envs], rows, message)?;
        }
        Ok(())
    }

    /// Starts a step of `envs`, each as soon as its worker is free.
    pub(super) fn send(&mut self, envs: &[usize], actions: &[u8]) -> Result<()> {
        self.group.count(envs.len());
        let mut touched = Vec::new();
        for (&env, action) in
            envs.iter().zip(actions.chunks_exact((actions.len() / envs.len().max(1)).max(1)))
        {
            let worker = self.workers.partition_point(|worker| worker.envs.end <= env);
            let (runs, rows) = &mut self.workers[worker].queued;
            if runs.is_empty() {
                touched.push(worker);
            }
            match runs.last_mut() {
                Some(run) if run.end == env => run.end += 1,
                _ => runs.push(env..env + 1),
            }
            rows.extend_from_slice(action);
            self.action = action.len();
        }
        for worker in touched {
            self.send_queued(worker)?;
        }
        Ok(())
    }

    fn send_queued(&mut self, worker: usize) -> Result<()> {
        if self.workers[worker].is_busy || self.workers[worker].queued.0.is_empty() {
            return Ok(());
        }
        let (envs, rows) = std::mem::take(&mut self.workers[worker].queued);
        self.order(worker, Request::Step, envs, &rows, &[])
    }

    /// Starts a round. `begins` marks the episodes that have no step yet. The pool must be idle.
    pub(super) fn play(&mut self, quota: Quota, seed: u64, begins: &[bool]) -> Result<()> {
        let size = self.table.size;
        for (worker, envs) in self.shares().into_iter().enumerate() {
            let rows = self.table.observations()[envs.start * size..envs.end * size].to_vec();
            let begins = begins[envs.clone()].to_vec();
            self.order(worker, Request::Round { quota, seed, begins }, vec![envs], &rows, &[])?;
        }
        Ok(())
    }

    fn order(
        &mut self,
        worker: usize,
        request: Request,
        envs: Vec<Range<usize>>,
        rows: &[u8],
        message: &[u8],
    ) -> Result<()> {
        let sizes = Sizes { observation: self.table.size, action: self.action };
        self.submit(worker, Command { request, init: None, sizes, envs, rows, message })
    }

    fn submit(&mut self, worker: usize, command: Command<'_>) -> Result<()> {
        if !self.group.is_here() {
            return Err(Error::new(
                ErrorKind::Process,
                "these environments belong to the process that made them",
            ));
        }
        if self.workers[worker].is_busy {
            return Err(Error::invalid(
                "the environments are in the middle of an interrupted call; reset them",
            ));
        }
        let EnvOptions { autoreset, restarts, .. } = self.options;
        let is_replacement = self.workers[worker].init == Some(true);
        let were_running = is_replacement
            .then(|| self.workers[worker].envs.clone().map(|env| self.is_running(env)).collect());
        let init = self.workers[worker].init.map(|_| Init {
            envs: self.workers[worker].envs.clone(),
            worker: (worker, self.group.workers()),
            autoreset,
            restarts,
            seed: mix(&[self.seed, self.workers[worker].inits]),
            were_running,
            setup: &self.setup,
        });
        encode(&Command { init, ..command }, &mut self.input)?;
        self.group.submit(Some(worker), worker as u64, &mut self.input)?;
        self.busy += 1;
        let worker = &mut self.workers[worker];
        worker.is_busy = true;
        worker.inits += u64::from(worker.init.take().is_some());
        Ok(())
    }

    /// Whether the caller has seen the beginning of an episode of `env`, and not its end.
    fn is_running(&self, env: usize) -> bool {
        self.options.autoreset == Autoreset::SameStep || self.table.flags[env] & (TERMINATED | TRUNCATED) == 0
    }

    /// Enters the jobs that are done. If none is, it first waits briefly, and no longer than `limit`.
    /// An error here ends the pool.
    pub fn poll(&mut self, limit: Duration) -> Result<()> {
        if !self.collect()? && !limit.is_zero() && !self.is_idle() {
            self.group.wait(Some(limit))?;
            self.collect()?;
        }
        Ok(())
    }

    /// Stops the workers, and kills those that are in the middle of a job.
    pub fn terminate(&self) {
        if !self.group.is_here() {
            return;
        }
        self.group.stop();
        let board = self.group.board();
        let busy = board.workers().zip(&self.workers).filter(|(_, worker)| worker.is_busy);
        for pid in busy.filter_map(|(process, _)| board.pid(process)) {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }

    /// Enters the jobs that are done, and returns whether there were any.
    fn collect(&mut self) -> Result<bool> {
        let mut has_any = false;
        while let Some(Taken { key, input, outcome, .. }) = self.group.take(0..u64::MAX)? {
            let worker = key as usize;
            (self.workers[worker].is_busy, has_any) = (false, true);
            self.busy -= 1;
            self.settle(worker, decode(&input)?, outcome)?;
            self.send_queued(worker)?;
            self.input = input;
        }
        while let Some(notice) = self.group.notice()? {
            self.warnings.push(notice);
        }
        Ok(has_any)
    }

    fn settle(&mut self, worker: usize, command: Command<'_>, outcome: Outcome) -> Result<()> {
        let (bytes, note) = match outcome {
            Outcome::Done { bytes, note } => (bytes, note),
            Outcome::Failed(error) => return self.give_up(worker, error),
            Outcome::Fatal(DeathReport { decision, death, label, .. }) => {
                return self.give_up(worker, self.death_error(worker, decision, &death, label));
            }
        };
        match decode(&bytes[note..])? {
            Reply::Lost { death, stack } => {
                let culprit = death.item.filter(|_| !death.is_from_outside()).map(|item| Phase::of(item).1);
                if !self.options.restarts || culprit.is_some_and(|env| !self.may_restart(env)) {
                    return self
                        .give_up(worker, self.death_error(worker, RestartDecision::Retry, &death, stack));
                }
                self.workers[worker].init = Some(true);
                self.submit(worker, command)
            }
            Reply::Done { failures, note: said } => {
                if !said.is_empty() {
                    self.notes.push(said.to_vec());
                }
                if failures.is_empty() && matches!(command.request, Request::Round { .. }) {
                    self.faults.retain(|env, _| !self.workers[worker].envs.contains(env));
                }
                self.enter(worker, command, &bytes[..note]);
                for failure in failures {
                    self.count_failure(failure);
                }
                Ok(())
            }
        }
    }

    fn enter(&mut self, worker: usize, Command { request, envs, .. }: Command<'_>, output: &[u8]) {
        if matches!(request, Request::Call) {
            return;
        }
        let has_finals = matches!(request, Request::Step) && self.options.autoreset == Autoreset::SameStep;
        let steps = self.table.enter(&envs, output, has_finals);
        let is_good = |env: usize| self.table.flags[env] & (FAULT | UNSEEN | NOT_STEPPED) == 0;
        match request {
            Request::Round { .. } => self.played.push((worker, bytemuck::cast_slice(steps).to_vec())),
            Request::Step => {
                self.faults.retain(|&env, _| !(envs.iter().any(|run| run.contains(&env)) && is_good(env)));
                self.ready.extend(envs);
            }
            Request::Reset(_) | Request::Call => {}
        }
    }

    /// Counts a fault of `env`, and returns whether it may be restarted again.
    fn may_restart(&mut self, env: usize) -> bool {
        let faults = self.faults.entry(env).or_default();
        *faults += 1;
        *faults < MAX_FAULTS
    }

    fn count_failure(&mut self, EnvFailure { env, story, had_worked, is_final }: EnvFailure) {
        if had_worked {
            self.faults.remove(&env);
        }
        if !is_final && self.may_restart(env) {
            self.warnings.push(format!("{story}; it is rebuilt"));
        } else {
            self.error.get_or_insert(Error::in_environment(env, story));
        }
    }

    /// Records `error`, and makes the worker's next job build its environments anew.
    fn give_up(&mut self, worker: usize, error: Error) -> Result<()> {
        self.workers[worker].init = Some(true);
        self.error.get_or_insert(error);
        Ok(())
    }

    fn death_error(
        &self,
        worker: usize,
        decision: RestartDecision,
        death: &Death,
        stack: Option<String>,
    ) -> Error {
        let (culprit, envs) = (death.item.map(Phase::of), &self.workers[worker].envs);
        let place = match culprit {
            Some((phase, env)) => format!(" on {}", phase.place(env)),
            None => format!(" between calls, and environments {} to {} with it", envs.start, envs.end - 1),
        };
        let remedy = if self.options.restarts {
            ""
        } else {
            "; turn `restart` on to rebuild its environments and go on"
        };
        let stack = stack.map(|stack| format!("\n\nIn the worker:\n{stack}")).unwrap_or_default();
        let story = format!("{}{remedy}{stack}", decision.explain(&format!("env-{worker}"), death, &place));
        Error::in_environment(culprit.map_or(envs.start, |(_, env)| env), story)
    }
}
