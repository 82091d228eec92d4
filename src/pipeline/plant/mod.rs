//! The owner's part of a running pipeline.

mod change;
mod meter;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use self::meter::Meter;
use super::component::Component;
use super::config::Config;
use super::control::Listener;
use super::registry::Registry;
use super::wiring::{Plan, Reply, Wiring};
use super::{ComponentReport, QueueReport, Report};
use crate::error::{Error, ErrorKind, Result};
use crate::process::{
    Board, BoardKind, Gauge, OWNER, ProcessHandle, Remedy, Role, RoleKind, Signals, Supervisor, warn,
};
use crate::shm::{Channel, Snapshot};

const TICK: Duration = Duration::from_millis(50);
/// Draining is given up after this many ticks with no step.
const DRAIN_TICKS: u32 = 100;
/// Only what is written takes memory.
const MESSAGE_BYTES: usize = 16 << 20;

#[derive(PartialEq)]
enum State {
    Running,
    Stopped,
    Failed(String),
}

struct Member {
    name: String,
    process: usize,
    state: State,
    replies: Snapshot<Reply>,
}

pub(super) struct Plant<'a> {
    /// It is dropped first, so that no component finds its memory gone.
    supervisor: Supervisor,
    config: Config,
    registry: &'a Registry<'a>,
    wiring: Wiring,
    plans: Snapshot<Plan>,
    members: Vec<Member>,
    process: ProcessHandle,
    signals: Signals,
    listener: Listener,
    meter: Option<Meter>,
    is_draining: bool,
}

fn publish(
    plans: &Snapshot<Plan>,
    wiring: &Wiring,
    config: &Config,
    members: &[Member],
    is_draining: bool,
) -> Result<()> {
    let process_of = |name: &str| {
        let member = members.iter().find(|member| member.name == name).expect("the components never change");
        (member.process, member.state == State::Running)
    };
    plans.publish(&wiring.plan(config, is_draining, process_of)?, &[])
}

impl<'a> Plant<'a> {
    /// With `out`, the logger has the first seat.
    pub fn start(config: Config, registry: &'a Registry<'a>, out: Option<&Path>) -> Result<Self> {
        let (signals, deadline) = (Signals::listen()?, config.deadline.map(Duration::from_secs_f64));
        let mut roles = Vec::from_iter(out.map(|_| Role::new(RoleKind::Logger, "", None)));
        let member = |(name, process): (&String, _)| {
            Ok(Member {
                name: name.clone(),
                process,
                state: State::Running,
                replies: Snapshot::create(MESSAGE_BYTES, 0)?,
            })
        };
        let members =
            config.components.keys().zip(1 + roles.len()..).map(member).collect::<Result<Vec<_>>>()?;
        roles.extend(members.iter().map(|member| Role {
            name: member.name.clone(),
            ..Role::new(RoleKind::Worker, "item", deadline)
        }));
        let (board, plans, mut wiring) = (
            Board::create(roles.len(), members.len())?,
            Snapshot::create(MESSAGE_BYTES, 0)?,
            Wiring::default(),
        );
        let meter = out.map(|folder| Meter::open(folder, &board)).transpose()?;
        wiring.grow(&config)?;
        publish(&plans, &wiring, &config, &members, false)?;
        board.keep_supervisor(true);
        let body = Box::new(|process: &ProcessHandle| {
            match members.iter().find(|member| member.process == process.index()) {
                Some(Member { replies, .. }) => {
                    Component { process, registry, folder: &config.folder, plans: &plans, replies }.run()
                }
                None => meter.iter().try_for_each(|meter| meter.hub.serve(process, &mut [])),
            }
        });
        let fork = registry.host.map(|host| host as _);
        let supervisor =
            Supervisor::fork_by(fork, &board, roles, body, "run the pipeline before starting threads")?;
        board.describe(BoardKind::Pipeline, out);
        // After the fork, so that no component keeps the socket open.
        let (process, listener) = (ProcessHandle::new(&board, OWNER), Listener::bind()?);
        Ok(Self {
            supervisor,
            config,
            registry,
            wiring,
            plans,
            members,
            process,
            signals,
            listener,
            meter,
            is_draining: false,
        })
    }

    pub fn run(mut self) -> Result<Report> {
        let watched = self.watch();
        let processes: Vec<_> = self.members.iter().map(|member| member.process).collect();
        self.supervisor.stop(processes.clone());
        while !self.process.wait(|| processes.iter().all(|&process| self.process.board().has_ended(process)))
            && self.supervisor.is_running()
        {
            self.supervisor.nudge();
        }
        watched.and_then(|()| self.roll_call())?;
        let report = self.report()?;
        self.meter.iter_mut().try_for_each(|meter| meter.send(&self.wiring, &report))?;
        if let Some(failure) = report.components.iter().find_map(|component| component.failure.as_ref()) {
            return Err(Error::new(ErrorKind::Job, failure));
        }
        for queue in self.config.queues.keys() {
            match self.wiring.total(queue, Channel::held) {
                0 => {}
                left => warn(&format!("{left} items were left in the queue `{queue}`")),
            }
        }
        Ok(report)
    }

    fn watch(&mut self) -> Result<()> {
        let (mut steps, mut quiet) = (0, 0);
        while quiet < DRAIN_TICKS {
            let has_lost_one = self.roll_call()?;
            let has_failed = self.members.iter().any(|member| matches!(member.state, State::Failed(_)));
            let should_drain = self.signals.stop().is_some() || has_failed && !self.config.stay;
            if should_drain && (!self.is_draining || has_lost_one) {
                self.is_draining = true;
                self.publish()?;
            }
            let report = self.report()?;
            self.show(&report);
            self.offer_remedies();
            if self.is_over(&report) {
                break;
            }
            if let Some(meter) = self.meter.as_mut().filter(|meter| Instant::now() >= meter.due) {
                meter.send(&self.wiring, &report)?;
            }
            let before = std::mem::replace(
                &mut steps,
                report.routines.iter().map(|routine| routine.steps).sum::<u64>(),
            );
            quiet = if self.is_draining && steps == before { quiet + 1 } else { 0 };
            if quiet == DRAIN_TICKS / 2 {
                self.cut_off_sources()?;
            }
            if let Some((request, caller)) = self.listener.wait(TICK) {
                caller.answer(self.handle(request));
            }
        }
        Ok(())
    }

    fn offer_remedies(&self) {
        let shared = self.members.iter().filter(|member| self.config.components[&member.name].len() > 1);
        self.process.board().offer(shared.map(|member| Remedy::OwnComponent(member.process)));
    }

    /// Kills each source that is stuck in a step, as an idle camera's is, so that the rest can finish.
    fn cut_off_sources(&self) -> Result<()> {
        for (name, _) in self.config.routines().filter(|(_, spec)| spec.input.is_none()) {
            let (ledger, process) =
                (&self.wiring.ledgers[&name].1, self.members[self.member(&name.0)?].process);
            if ledger.busy().load(Relaxed) != 0 {
                self.supervisor.stop([process]);
                self.supervisor.recall(process, ledger.last()?.steps);
            }
        }
        Ok(())
    }

    /// Puts the queues on the status board, and the steps of the routines that have no output.
    fn show(&self, report: &Report) {
        let gauge = |queue: &QueueReport| Gauge {
            name: queue.name.clone(),
            used: queue.depth as u64,
            capacity: queue.capacity as u64,
        };
        self.process.board().show(&Vec::from_iter(report.queues.iter().map(gauge)));
        let last = report.routines.iter().filter(|routine| routine.latency_seconds.is_some());
        self.process.board().set_count(last.map(|routine| routine.steps).sum());
    }

    fn is_over(&self, report: &Report) -> bool {
        let mut unfinished =
            self.config.routines().zip(&report.routines).filter(|(_, report)| !report.finished);
        if self.is_draining {
            return unfinished.all(|((name, _), _)| {
                self.members.iter().any(|member| member.name == name.0 && member.state != State::Running)
            });
        }
        // Items with no reader wait for one to be added.
        !self.config.stay && unfinished.next().is_none() && report.queues.iter().all(|queue| queue.depth == 0)
    }

    /// Notes the components that have ended, and returns whether there are any.
    fn roll_call(&mut self) -> Result<bool> {
        std::iter::from_fn(|| self.supervisor.notice()).for_each(|notice| warn(&notice));
        self.supervisor.check()?;
        let mut has_lost_one = false;
        for member in self.members.iter_mut().filter(|member| member.state == State::Running) {
            if self.process.board().has_ended(member.process) {
                let failure = member.replies.read(&mut [])?.and_then(|reply| reply.failure);
                if let Some(failure) = failure.as_ref().filter(|_| self.config.stay) {
                    warn(&format!("component `{}` has stopped: {failure}", member.name));
                }
                (member.state, has_lost_one) = (failure.map_or(State::Stopped, State::Failed), true);
            }
        }
        Ok(has_lost_one)
    }

    fn publish(&self) -> Result<()> {
        publish(&self.plans, &self.wiring, &self.config, &self.members, self.is_draining)?;
        self.members.iter().for_each(|member| self.process.board().ring(member.process));
        Ok(())
    }

    fn report(&self) -> Result<Report> {
        let board = self.process.board();
        let components = self.members.iter().map(|Member { name, process, state, .. }| ComponentReport {
            name: name.clone(),
            pid: board.pid(*process),
            failure: if let State::Failed(failure) = state { Some(failure.clone()) } else { None },
        });
        Ok(Report {
            signal: self.signals.stop(),
            restarts: board.restarts(),
            components: components.collect(),
            routines: self.wiring.routine_reports(&self.config)?,
            queues: self.wiring.queue_reports(&self.config),
        })
    }
}
