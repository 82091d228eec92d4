//! The owner's part of a running pipeline.

mod change;
mod metrics;
mod start;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use self::metrics::MetricsLog;
use super::config::Config;
use super::control::ControlSocket;
use super::registry::Registry;
use super::wiring::{ComponentReply, Deployment, Wiring};
use super::{ComponentReport, QueueReport, Report};
use crate::error::{Error, ErrorKind, Result, warn};
use crate::process::{Gauge, ProcessHandle, ProcessIndex, Remedy, Signals, Supervisor};
use crate::shm::{Channel, Snapshot};

const TICK: Duration = Duration::from_millis(50);
/// Draining is given up after this many ticks with no step.
const DRAIN_TICKS: u32 = 100;

#[derive(PartialEq)]
enum ComponentState {
    Running,
    Stopped,
    Failed(String),
}

struct ComponentHandle {
    name: String,
    process: ProcessIndex,
    state: ComponentState,
    replies: Snapshot<ComponentReply>,
}

pub(super) struct Controller<'a> {
    /// The supervisor is dropped first, so that no component finds its memory gone.
    supervisor: Supervisor,
    config: Config,
    registry: &'a Registry<'a>,
    wiring: Wiring,
    deployments: Snapshot<Deployment>,
    components: Vec<ComponentHandle>,
    process: ProcessHandle,
    signals: Signals,
    control: ControlSocket,
    metrics: Option<MetricsLog>,
    is_draining: bool,
}

fn publish(
    deployments: &Snapshot<Deployment>,
    wiring: &Wiring,
    config: &Config,
    components: &[ComponentHandle],
    is_draining: bool,
) -> Result<()> {
    let process_of = |name: &str| {
        let component =
            components.iter().find(|component| component.name == name).expect("the components never change");
        (component.process, component.state == ComponentState::Running)
    };
    deployments.publish(&wiring.deployment(config, is_draining, process_of)?, &[])
}

impl Controller<'_> {
    pub fn run(mut self) -> Result<Report> {
        let watched = self.watch();
        let processes: Vec<_> = self.components.iter().map(|component| component.process).collect();
        self.supervisor.stop(processes.clone());
        while !self.process.wait(|| processes.iter().all(|&process| self.process.board().has_ended(process)))
            && self.supervisor.is_running()
        {
            self.supervisor.nudge();
        }
        watched?;
        self.note_ended()?;
        let report = self.report()?;
        if let Some(metrics) = &mut self.metrics {
            metrics.send(&self.wiring, &report)?;
        }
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
            let has_lost_one = self.note_ended()?;
            let has_failed =
                self.components.iter().any(|component| matches!(component.state, ComponentState::Failed(_)));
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
            if let Some(metrics) = self.metrics.as_mut().filter(|metrics| Instant::now() >= metrics.due) {
                metrics.send(&self.wiring, &report)?;
            }
            let before = steps;
            steps = report.routines.iter().map(|routine| routine.steps).sum::<u64>();
            quiet = if self.is_draining && steps == before { quiet + 1 } else { 0 };
            if quiet == DRAIN_TICKS / 2 {
                self.cut_off_sources()?;
            }
            if let Some((request, caller)) = self.control.wait(TICK) {
                caller.answer(self.handle(request));
            }
        }
        Ok(())
    }

    fn offer_remedies(&self) {
        let shared =
            self.components.iter().filter(|component| self.config.components[&component.name].len() > 1);
        self.process.board().offer(shared.map(|component| Remedy::OwnComponent(component.process)));
    }

    /// Kills each source that is stuck in a step, as an idle camera's is, so that the rest can finish.
    fn cut_off_sources(&self) -> Result<()> {
        for (name, _) in self.config.routines().filter(|(_, spec)| spec.input.is_none()) {
            let (state, process) =
                (&self.wiring.states[&name].1, self.components[self.index_of(&name.0)?].process);
            if state.running_step().load(Relaxed) != 0 {
                self.supervisor.stop([process]);
                self.supervisor.recall(process, state.last()?.steps);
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
                self.components
                    .iter()
                    .any(|component| component.name == name.0 && component.state != ComponentState::Running)
            });
        }
        // Items with no reader wait for one to be added.
        !self.config.stay && unfinished.next().is_none() && report.queues.iter().all(|queue| queue.depth == 0)
    }

    /// Notes the components that have ended, and returns whether there are any.
    fn note_ended(&mut self) -> Result<bool> {
        while let Some(notice) = self.supervisor.notice() {
            warn(&notice);
        }
        self.supervisor.check()?;
        let mut has_lost_one = false;
        for component in &mut self.components {
            if component.state != ComponentState::Running
                || !self.process.board().has_ended(component.process)
            {
                continue;
            }
            has_lost_one = true;
            component.state = ComponentState::Stopped;
            if let Some(ComponentReply { failure: Some(failure), .. }) = component.replies.read(&mut [])? {
                if self.config.stay {
                    warn(&format!("component `{}` has stopped: {failure}", component.name));
                }
                component.state = ComponentState::Failed(failure);
            }
        }
        Ok(has_lost_one)
    }

    fn publish(&self) -> Result<()> {
        publish(&self.deployments, &self.wiring, &self.config, &self.components, self.is_draining)?;
        for component in &self.components {
            self.process.board().ring(component.process);
        }
        Ok(())
    }

    fn report(&self) -> Result<Report> {
        let board = self.process.board();
        let components =
            self.components.iter().map(|ComponentHandle { name, process, state, .. }| ComponentReport {
                name: name.clone(),
                pid: board.pid(*process),
                failure: if let ComponentState::Failed(failure) = state {
                    Some(failure.clone())
                } else {
                    None
                },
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
