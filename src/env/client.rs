//! The consumer's side: it sends each worker its jobs, and founds again a worker that was replaced.
//!
//! Nothing here blocks for longer than one nap.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::protocol::{
    Autoreset, Command, FAULT, Init, NOT_STEPPED, Phase, Reply, Sizes, TERMINATED, TRUNCATED, Trouble,
    UNSEEN, Verb,
};
use super::table::Table;
use super::{Quota, mix};
use crate::dispatch::{DeathReport, Dispatcher, Outcome};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{BoardKind, Death, ProcessHandle, RestartDecision, Supervisor};
use crate::shm::{ForkGuard, check_memory, decode, encode};

/// An environment that fails this often with no good step in between is not restarted again.
pub(super) const MAX_FAULTS: u32 = 10;

/// What holds for a pool's whole life.
#[derive(Clone, Copy)]
pub struct Rules {
    /// The environments.
    pub envs: usize,
    /// The lanes of the dispatcher. With none, it works inline.
    pub workers: usize,
    /// When episodes are reset.
    pub autoreset: Autoreset,
    /// Whether a failure is a fault and a warning, and no error.
    pub restarts: bool,
}

struct Lane {
    envs: Range<usize>,
    is_busy: bool,
    /// Its next job builds its environments. True if it has had some before.
    founding: Option<bool>,
    /// How often its environments have been built since all were seeded.
    foundings: u64,
    /// The environments that are to be stepped once it is free, and their actions.
    queued: (Vec<Range<usize>>, Vec<u8>),
}

/// A pool of environments whose observations and actions are bytes.
pub struct EnvClient {
    dispatcher: Dispatcher,
    /// `None` with no workers, and in a learner, whose owner has the supervisor.
    pub supervisor: Option<Supervisor>,
    fork_guard: ForkGuard,
    rules: Rules,
    lanes: Vec<Lane>,
    action: usize,
    /// The results.
    pub table: Table,
    /// What [`EnvSet::found`](super::EnvSet::found) gets.
    pub setup: Vec<u8>,
    /// The herds' notes that are not empty, for the caller to take.
    pub notes: Vec<Vec<u8>>,
    /// Likewise, the failures that a restart has dealt with.
    pub warnings: Vec<String>,
    /// Likewise, the environments whose step is done, oldest first.
    pub(super) ready: VecDeque<Range<usize>>,
    /// Likewise, the steps of a round, by lane.
    pub(super) played: Vec<(usize, Vec<f32>)>,
    /// The first failure since the last `take_error`.
    error: Option<Error>,
    faults: HashMap<usize, u32>,
    /// The seeds of rebuilt environments come from this. It is random until all environments are seeded.
    seed: u64,
    input: Vec<u8>,
}

impl EnvClient {
    /// The dispatcher needs room for one job in each lane.
    pub fn new(dispatcher: Dispatcher, supervisor: Option<Supervisor>, rules: Rules) -> Self {
        dispatcher.describe(BoardKind::Environments);
        let count = rules.workers.max(1);
        let lane = |lane: usize| Lane {
            envs: (lane * rules.envs).div_ceil(count)..((lane + 1) * rules.envs).div_ceil(count),
            is_busy: false,
            founding: Some(false),
            foundings: 0,
            queued: Default::default(),
        };
        Self {
            dispatcher,
            supervisor,
            fork_guard: ForkGuard::here(),
            rules,
            lanes: (0..count).map(lane).collect(),
            action: 0,
            table: Table::new(rules.envs, 0),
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
            self.rules.envs.saturating_mul(size).saturating_mul(4),
            "the observations",
            "use fewer environments",
        )?;
        self.table = Table::new(self.rules.envs, size);
        Ok(())
    }

    /// The environments of each worker.
    pub fn shares(&self) -> Vec<Range<usize>> {
        self.lanes.iter().map(|lane| lane.envs.clone()).collect()
    }

    /// How many workers have been replaced.
    pub fn restarts(&self) -> u64 {
        self.dispatcher.process().board().restarts()
    }

    /// Whether every job is done.
    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| !lane.is_busy)
    }

    /// The first failure since the last call that no restart has dealt with.
    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Starts resetting the environments that have an entry, with their seeds. The pool must be idle.
    pub fn reset(&mut self, seeds: &[Option<Option<u64>>], message: &[u8]) -> Result<()> {
        if seeds.iter().all(|seed| seed.flatten().is_some()) {
            self.seed = 0;
            self.lanes.iter_mut().for_each(|lane| lane.foundings = 0);
        }
        self.seed = seeds.iter().flatten().flatten().fold(self.seed, |seed, other| mix(&[seed, *other]));
        let verb = |envs: Range<usize>| Verb::Reset(seeds[envs].iter().flatten().copied().collect());
        self.order_chosen(|env| seeds[env].is_some(), verb, message)
    }

    /// Starts showing `message` to the chosen environments. The pool must be idle.
    pub fn call(&mut self, is_chosen: impl Fn(usize) -> bool, message: &[u8]) -> Result<()> {
        self.order_chosen(is_chosen, |_| Verb::Call, message)
    }

    fn order_chosen(
        &mut self,
        is_chosen: impl Fn(usize) -> bool,
        verb: impl Fn(Range<usize>) -> Verb,
        message: &[u8],
    ) -> Result<()> {
        for (lane, envs) in self.shares().into_iter().enumerate() {
            let chosen: Vec<_> = envs.clone().filter(|&env| is_chosen(env)).map(|env| env..env + 1).collect();
            if !chosen.is_empty() {
                self.order(lane, verb(envs), chosen, &[], message)?;
            }
        }
        Ok(())
    }

    /// Starts a step of every environment. The pool must be idle.
    pub fn step(&mut self, actions: &[u8], message: &[u8]) -> Result<()> {
        self.count(self.rules.envs);
        self.ready.clear();
        self.action = actions.len() / self.rules.envs;
        for lane in 0..self.lanes.len() {
            let envs = self.lanes[lane].envs.clone();
            let rows = &actions[envs.start * self.action..envs.end * self.action];
            self.order(lane, Verb::Step, vec![envs], rows, message)?;
        }
        Ok(())
    }

    /// Starts a step of `envs`, each as soon as its worker is free.
    pub(super) fn send(&mut self, envs: &[usize], actions: &[u8]) -> Result<()> {
        self.count(envs.len());
        for (&env, action) in
            envs.iter().zip(actions.chunks_exact((actions.len() / envs.len().max(1)).max(1)))
        {
            let lane = self.lanes.partition_point(|lane| lane.envs.end <= env);
            let (runs, rows) = &mut self.lanes[lane].queued;
            match runs.last_mut() {
                Some(run) if run.end == env => run.end += 1,
                _ => runs.push(env..env + 1),
            }
            rows.extend_from_slice(action);
            self.action = action.len();
        }
        (0..self.lanes.len()).try_for_each(|lane| self.send_queued(lane))
    }

    /// Shows more steps on the status board.
    pub(super) fn count(&self, steps: usize) {
        self.dispatcher.count(steps);
    }

    fn send_queued(&mut self, lane: usize) -> Result<()> {
        if self.lanes[lane].is_busy || self.lanes[lane].queued.0.is_empty() {
            return Ok(());
        }
        let (envs, rows) = std::mem::take(&mut self.lanes[lane].queued);
        self.order(lane, Verb::Step, envs, &rows, &[])
    }

    /// Starts a round. `begins` marks the episodes that have no step yet. The pool must be idle.
    pub(super) fn play(&mut self, quota: Quota, seed: u64, begins: &[bool]) -> Result<()> {
        let size = self.table.size;
        for (lane, envs) in self.shares().into_iter().enumerate() {
            let rows = self.table.observations()[envs.start * size..envs.end * size].to_vec();
            let begins = begins[envs.clone()].to_vec();
            self.order(lane, Verb::Round { quota, seed, begins }, vec![envs], &rows, &[])?;
        }
        Ok(())
    }

    fn order(
        &mut self,
        lane: usize,
        verb: Verb,
        envs: Vec<Range<usize>>,
        rows: &[u8],
        message: &[u8],
    ) -> Result<()> {
        let sizes = Sizes { observation: self.table.size, action: self.action };
        self.submit(lane, Command { verb, founding: None, sizes, envs, rows, message })
    }

    fn submit(&mut self, lane: usize, command: Command<'_>) -> Result<()> {
        if !self.fork_guard.is_here() {
            return Err(Error::new(
                ErrorKind::Process,
                "these environments belong to the process that made them",
            ));
        }
        if self.lanes[lane].is_busy {
            return Err(Error::invalid(
                "the environments are in the middle of an interrupted call; reset them",
            ));
        }
        let Rules { autoreset, restarts, .. } = self.rules;
        let is_rebirth = self.lanes[lane].founding == Some(true);
        let were_running =
            is_rebirth.then(|| self.lanes[lane].envs.clone().map(|env| self.is_running(env)).collect());
        let founding = self.lanes[lane].founding.map(|_| Init {
            envs: self.lanes[lane].envs.clone(),
            lane: (lane, self.rules.workers),
            autoreset,
            restarts,
            seed: mix(&[self.seed, self.lanes[lane].foundings]),
            were_running,
            setup: &self.setup,
        });
        encode(&Command { founding, ..command }, &mut self.input)?;
        let pin = (!self.dispatcher.is_inline()).then_some(lane);
        self.dispatcher.submit_to(pin, lane as u64, &mut self.input)?;
        let lane = &mut self.lanes[lane];
        lane.is_busy = true;
        lane.foundings += u64::from(lane.founding.take().is_some());
        Ok(())
    }

    /// Whether the caller has seen the beginning of an episode of `env`, and not its end.
    fn is_running(&self, env: usize) -> bool {
        self.rules.autoreset == Autoreset::SameStep || self.table.flags[env] & (TERMINATED | TRUNCATED) == 0
    }

    /// Enters the jobs that are done, after one nap if `should_wait` and none is. An error here ends the pool.
    pub fn poll(&mut self, should_wait: bool) -> Result<()> {
        if self.collect()? || !should_wait || self.is_idle() {
            return Ok(());
        }
        if self.dispatcher.process().should_stop() {
            return Err(Error::new(ErrorKind::Process, "the run is stopping"));
        }
        if !self.dispatcher.wait()
            && let Some(supervisor) = &self.supervisor
        {
            supervisor.check()?;
        }
        self.collect().map(drop)
    }

    /// Enters the jobs that are done, waiting for one no longer than `limit` or a nap. An error here ends
    /// the pool.
    pub fn poll_at_most(&mut self, limit: Duration) -> Result<()> {
        let process =
            ProcessHandle::new(self.dispatcher.process().board(), self.dispatcher.process().index());
        let mut has_any = Ok(self.is_idle());
        process.wait_at_most(limit, || {
            if matches!(has_any, Ok(false)) {
                has_any = self.collect();
            }
            !matches!(has_any, Ok(false))
        });
        if has_any? {
            return Ok(());
        }
        self.supervisor.as_ref().map_or(Ok(()), Supervisor::check)
    }

    /// Stops the workers, and kills those that are in the middle of a job.
    pub fn terminate(&self) {
        let Some(supervisor) = self.supervisor.as_ref().filter(|_| self.fork_guard.is_here()) else { return };
        supervisor.stop_all();
        let board = self.dispatcher.process().board();
        let busy = board.workers().zip(&self.lanes).filter(|(_, lane)| lane.is_busy);
        for pid in busy.filter_map(|(process, _)| board.pid(process)) {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }

    fn collect(&mut self) -> Result<bool> {
        let mut has_any = false;
        while let Some((lane, input, outcome)) = self.dispatcher.take(0..u64::MAX)? {
            let lane = lane as usize;
            (self.lanes[lane].is_busy, has_any) = (false, true);
            self.settle(lane, decode(&input)?, outcome)?;
            self.send_queued(lane)?;
            self.input = input;
        }
        self.warnings.extend(std::iter::from_fn(|| self.supervisor.as_mut()?.notice()));
        Ok(has_any)
    }

    fn settle(&mut self, lane: usize, command: Command<'_>, outcome: Outcome) -> Result<()> {
        let (bytes, note) = match outcome {
            Outcome::Done { bytes, note } => (bytes, note),
            Outcome::Failed(error) => return self.give_up(lane, error),
            Outcome::Fatal(DeathReport { decision, death, label, .. }) => {
                return self.give_up(lane, self.death_report(lane, decision, &death, label));
            }
        };
        match decode(&bytes[note..])? {
            Reply::Lost { death, stack } => {
                let culprit = death.item.filter(|_| !death.is_from_outside()).map(|item| Phase::of(item).1);
                if !self.rules.restarts || culprit.is_some_and(|env| !self.forgive(env)) {
                    return self
                        .give_up(lane, self.death_report(lane, RestartDecision::Retry, &death, stack));
                }
                self.lanes[lane].founding = Some(true);
                self.submit(lane, command)
            }
            Reply::Done { troubles, note: said } => {
                self.notes.extend((!said.is_empty()).then(|| said.to_vec()));
                if troubles.is_empty() && matches!(command.verb, Verb::Round { .. }) {
                    self.faults.retain(|env, _| !self.lanes[lane].envs.contains(env));
                }
                self.enter(lane, command, &bytes[..note]);
                troubles.into_iter().for_each(|trouble| self.judge(trouble));
                Ok(())
            }
        }
    }

    fn enter(&mut self, lane: usize, Command { verb, envs, .. }: Command<'_>, output: &[u8]) {
        if matches!(verb, Verb::Call) {
            return;
        }
        let has_finals = matches!(verb, Verb::Step) && self.rules.autoreset == Autoreset::SameStep;
        let steps = self.table.enter(&envs, output, has_finals);
        let is_good = |env: usize| self.table.flags[env] & (FAULT | UNSEEN | NOT_STEPPED) == 0;
        match verb {
            Verb::Round { .. } => self.played.push((lane, bytemuck::cast_slice(steps).to_vec())),
            Verb::Step => {
                self.faults.retain(|&env, _| !(envs.iter().any(|run| run.contains(&env)) && is_good(env)));
                self.ready.extend(envs);
            }
            Verb::Reset(_) | Verb::Call => {}
        }
    }

    fn forgive(&mut self, env: usize) -> bool {
        let faults = self.faults.entry(env).or_default();
        *faults += 1;
        *faults < MAX_FAULTS
    }

    fn judge(&mut self, Trouble { env, story, had_worked, is_final }: Trouble) {
        if had_worked {
            self.faults.remove(&env);
        }
        if !is_final && self.forgive(env) {
            self.warnings.push(format!("{story}; it is rebuilt"));
        } else {
            self.error.get_or_insert(Error::in_environment(env, story));
        }
    }

    /// The lane's next job builds its environments anew.
    fn give_up(&mut self, lane: usize, error: Error) -> Result<()> {
        self.lanes[lane].founding = Some(true);
        self.error.get_or_insert(error);
        Ok(())
    }

    fn death_report(
        &self,
        lane: usize,
        decision: RestartDecision,
        death: &Death,
        stack: Option<String>,
    ) -> Error {
        let (culprit, envs) = (death.item.map(Phase::of), &self.lanes[lane].envs);
        let place = match culprit {
            Some((phase, env)) => format!(" on {}", phase.place(env)),
            None => format!(" between calls, and environments {} to {} with it", envs.start, envs.end - 1),
        };
        let remedy = if self.rules.restarts {
            ""
        } else {
            "; turn `restart` on to rebuild its environments and go on"
        };
        let stack = stack.map(|stack| format!("\n\nIn the worker:\n{stack}")).unwrap_or_default();
        let story = format!("{}{remedy}{stack}", decision.explain(&format!("env-{lane}"), death, &place));
        Error::in_environment(culprit.map_or(envs.start, |(_, env)| env), story)
    }
}
