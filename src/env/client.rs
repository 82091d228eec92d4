//! The consumer's side: it sends each worker its jobs, and has a replaced worker build its environments again.
//!
//! Nothing here blocks for longer than one short sleep.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::job_queue::{JobQueue, Order, Readiness};
use super::protocol::{
    Autoreset, Command, EnvFailure, FAULT, Init, NOT_STEPPED, Phase, Reply, Request, Sizes, TERMINATED,
    TRUNCATED, UNSEEN, row,
};
use super::table::ResultTable;
use super::{EnvSpec, Quota, check_actions, mix};
use crate::dispatch::{DeathReport, GroupSpec, Outcome, Taken, WorkerGroup};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{Affinity, BoardKind, Death, RestartDecision};
use crate::shm::{check_memory, decode, encode};

/// An environment that fails this often with no good step in between is not restarted again.
pub(super) const MAX_FAULTS: u32 = 10;

/// How a pool works.
#[derive(Clone, Copy)]
pub struct EnvOptions {
    /// The number of environments.
    pub envs: usize,
    /// When episodes are reset.
    pub autoreset: Autoreset,
    /// Whether a failure is a fault and a warning, and no error.
    pub restarts: bool,
    /// The most jobs that a worker has at once. Above 1, each environment's step or reset is a job of its own,
    /// whose result waits for no other's.
    pub depth: usize,
}

impl EnvOptions {
    /// The options for `envs` environments, with the value of one of Gymnasium's autoreset modes.
    pub fn with_mode(envs: usize, mode: &str, restarts: bool) -> Self {
        Self { envs, autoreset: Autoreset::named(mode), restarts, depth: 1 }
    }
}

/// A pool of environments whose observations and actions are bytes.
pub struct EnvClient {
    /// The workers.
    pub group: WorkerGroup,
    /// Only `autoreset` may be changed, and only before the first reset.
    pub options: EnvOptions,
    workers: Vec<JobQueue>,
    /// Each worker's core, if they keep to one.
    cores: Vec<Affinity>,
    /// The number of jobs that have been submitted.
    serial: u64,
    /// The number of jobs that are under way.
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
    /// The environments whose step or reset is done, oldest first.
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
        let worker = |worker: usize| {
            JobQueue::new(
                (worker * options.envs).div_ceil(count)..((worker + 1) * options.envs).div_ceil(count),
            )
        };
        Self {
            cores: (0..group.workers()).map_while(|worker| Affinity::of(worker, count)).collect(),
            group,
            serial: 0,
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

    /// Whether every job is done, and has left nothing but the table to look at.
    pub fn is_plainly_done(&self) -> bool {
        self.is_idle()
            && self.notes.is_empty()
            && self.warnings.is_empty()
            && self.error.is_none()
            && !self.table.has_fault()
    }

    /// The first failure since the last call that no restart has dealt with.
    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Whether `count` environments are ready, or there is an error to take.
    pub fn has_ready(&self, count: usize) -> bool {
        self.error.is_some() || self.ready.iter().map(ExactSizeIterator::len).sum::<usize>() >= count
    }

    /// Replaces `envs` with at most `most` of the ready environments, oldest first.
    pub fn take_ready(&mut self, most: usize, envs: &mut Vec<usize>) {
        envs.clear();
        while let Some(run) = self.ready.front_mut().filter(|_| envs.len() < most) {
            envs.extend(run.by_ref().take(most - envs.len()));
            self.ready.pop_front_if(|run| run.start == run.end);
        }
    }

    /// Starts resetting the environments that have an entry, with their seeds. None of them may have a job. If they
    /// are all, whatever has not been taken is dropped.
    pub fn reset(&mut self, seeds: &[Option<Option<u64>>], message: &[u8]) -> Result<()> {
        if seeds.iter().all(Option::is_some) {
            self.ready.clear();
            self.notes.clear();
            self.error = None;
        }
        if seeds.iter().all(|seed| seed.flatten().is_some()) {
            self.seed = 0;
            for worker in &mut self.workers {
                worker.inits = 0;
            }
        }
        self.seed = seeds.iter().flatten().flatten().fold(self.seed, |seed, other| mix(&[seed, *other]));
        for (worker, envs) in self.shares().into_iter().enumerate() {
            let chosen = Vec::from_iter(envs.filter(|&env| seeds[env].is_some()));
            for part in chosen.chunks(if self.options.depth > 1 { 1 } else { usize::MAX }) {
                let order = Order {
                    request: Request::Reset(part.iter().map(|&env| seeds[env].flatten()).collect()),
                    sizes: self.sizes(),
                    envs: part.iter().map(|&env| env..env + 1).collect(),
                    rows: Vec::new(),
                    message: message.to_vec(),
                };
                self.workers[worker].waiting.push_back(order);
            }
            self.send_waiting(worker)?;
        }
        Ok(())
    }

    /// Starts showing `message` to the chosen environments. The pool must be idle.
    pub fn call(&mut self, is_chosen: impl Fn(usize) -> bool, message: &[u8]) -> Result<()> {
        for (worker, envs) in self.shares().into_iter().enumerate() {
            let chosen: Vec<_> = envs.filter(|&env| is_chosen(env)).map(|env| env..env + 1).collect();
            if !chosen.is_empty() {
                self.order(worker, Request::Call, chosen, &[], message)?;
            }
        }
        Ok(())
    }

    /// Refuses what are not `count` actions of the built-in environments.
    fn check_actions(&self, count: usize, actions: &[u8]) -> Result<()> {
        self.checked_spec
            .as_ref()
            .map_or(Ok(()), |spec| check_actions(spec, count, bytemuck::cast_slice(actions)))
    }

    /// Starts a step of every environment. The pool must be idle.
    pub fn step(&mut self, actions: &[u8], message: &[u8]) -> Result<()> {
        self.check_actions(self.options.envs, actions)?;
        self.group.count(self.options.envs);
        self.ready.clear();
        self.action = actions.len() / self.options.envs;
        // The worker on this core comes last, since waking it may take the core before the others have their jobs.
        let first = self.cores.iter().position(Affinity::is_here).map_or(0, |nearest| nearest + 1);
        for worker in (first..self.workers.len()).chain(0..first) {
            let envs = self.workers[worker].envs.clone();
            let rows = &actions[envs.start * self.action..envs.end * self.action];
            self.order(worker, Request::Step, vec![envs], rows, message)?;
        }
        Ok(())
    }

    /// Starts a step of `envs`, each as soon as its worker is free. None of them may have a job.
    pub fn send(&mut self, envs: &[usize], actions: &[u8], message: &[u8]) -> Result<()> {
        self.check_actions(envs.len(), actions)?;
        self.group.count(envs.len());
        self.action = actions.len() / envs.len().max(1);
        let (mut touched, sizes, may_join) = (Vec::new(), self.sizes(), self.options.depth == 1);
        for (at, &env) in envs.iter().enumerate() {
            let worker = self.workers.partition_point(|worker| worker.envs.end <= env);
            if self.workers[worker].waiting.is_empty() {
                touched.push(worker);
            }
            self.workers[worker].add_step(env, (&actions[row(at, self.action)], message), sizes, may_join);
        }
        touched.into_iter().try_for_each(|worker| self.send_waiting(worker))
    }

    fn send_waiting(&mut self, worker: usize) -> Result<()> {
        while let Some(Order { request, sizes, envs, rows, message }) =
            self.workers[worker].next(self.options.depth)
        {
            let autoreset = self.options.autoreset;
            self.submit(
                worker,
                Command { request, init: None, autoreset, sizes, envs, rows: &rows, message: &message },
            )?;
        }
        Ok(())
    }

    fn sizes(&self) -> Sizes {
        Sizes { observation: self.table.size, action: self.action }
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
        if self.workers[worker].jobs > 0 {
            return Err(Error::invalid(
                "the environments are in the middle of an interrupted call; reset them",
            ));
        }
        let (autoreset, sizes) = (self.options.autoreset, self.sizes());
        self.submit(worker, Command { request, init: None, autoreset, sizes, envs, rows, message })
    }

    fn submit(&mut self, worker: usize, command: Command<'_>) -> Result<()> {
        if !self.group.is_here() {
            return Err(Error::new(
                ErrorKind::Process,
                "these environments belong to the process that made them",
            ));
        }
        let JobQueue { ref envs, readiness, inits, .. } = self.workers[worker];
        let were_running =
            (readiness == Readiness::Lost).then(|| envs.clone().map(|env| self.is_running(env)).collect());
        let init = (readiness != Readiness::Built).then(|| Init {
            envs: envs.clone(),
            worker: (worker, self.group.workers()),
            restarts: self.options.restarts,
            seed: mix(&[self.seed, inits]),
            were_running,
            setup: &self.setup,
        });
        encode(&Command { init, ..command }, &mut self.input)?;
        // The lowest key is taken first, which is the oldest job.
        let key = self.serial * GroupSpec::MAX_WORKERS as u64 + worker as u64;
        self.group.submit(Some(worker), key, &mut self.input)?;
        let queue = &mut self.workers[worker];
        (self.serial, self.busy, queue.jobs) = (self.serial + 1, self.busy + 1, queue.jobs + 1);
        if readiness != Readiness::Built {
            (queue.readiness, queue.inits) = (Readiness::Building, inits + 1);
        }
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
        let busy = board.workers().zip(&self.workers).filter(|(_, worker)| worker.jobs > 0);
        for pid in busy.filter_map(|(process, _)| board.pid(process)) {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }

    /// Enters the jobs that are done, and returns whether there were any.
    fn collect(&mut self) -> Result<bool> {
        let mut has_any = false;
        while let Some(Taken { key, input, outcome, .. }) = self.group.take(0..u64::MAX)? {
            let worker = (key % GroupSpec::MAX_WORKERS as u64) as usize;
            let queue = &mut self.workers[worker];
            (queue.jobs, self.busy, has_any) = (queue.jobs - 1, self.busy - 1, true);
            if queue.readiness == Readiness::Building {
                queue.readiness = Readiness::Built;
            }
            self.settle(worker, decode(&input)?, outcome)?;
            self.send_waiting(worker)?;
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
                // Each of the dead worker's jobs comes back so, and the death counts once.
                let is_new = self.workers[worker].readiness != Readiness::Lost;
                if is_new && (!self.options.restarts || culprit.is_some_and(|env| !self.may_restart(env))) {
                    return self
                        .give_up(worker, self.death_error(worker, RestartDecision::Retry, &death, stack));
                }
                self.workers[worker].readiness = Readiness::Lost;
                self.workers[worker].waiting.push_front(command.into());
                Ok(())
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
            Request::Reset(_) => self.ready.extend(envs),
            Request::Call => {}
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
        self.workers[worker].readiness = Readiness::Lost;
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
