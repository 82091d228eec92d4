//! What a pipeline says about itself.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::Config;
use super::wiring::Wiring;
use crate::error::Result;
use crate::shm::Channel;

/// A pipeline at one moment. It displays as three tables.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The signal that has asked the pipeline to stop.
    pub signal: Option<i32>,
    /// How often a component has been replaced.
    pub restarts: u64,
    /// The components, in the order of their names.
    pub components: Vec<ComponentReport>,
    /// The routines that have not been removed, in the order of their names.
    pub routines: Vec<RoutineReport>,
    /// The queues that have not been removed, in the order of their names.
    pub queues: Vec<QueueReport>,
}

/// A component's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ComponentReport {
    /// The component's name.
    pub name: String,
    /// The component's process id, if it is running.
    pub pid: Option<u32>,
    /// Why the component has stopped by itself.
    pub failure: Option<String>,
}

/// A routine's counts and times. The times are a median and a 95th percentile in seconds, to within 7%.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoutineReport {
    /// The routine's name, as `COMPONENT.ROUTINE`.
    pub name: String,
    /// The routine's type.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether the routine's stream has ended.
    pub finished: bool,
    /// The number of steps that the routine has committed.
    pub steps: u64,
    /// The number of committed steps that failed.
    pub skipped: u64,
    /// How long a step takes.
    pub step_seconds: Option<[f64; 2]>,
    /// The time since the items were read at their source, for a routine with no output.
    pub latency_seconds: Option<[f64; 2]>,
}

/// A queue's counts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueReport {
    /// The queue's name.
    pub name: String,
    /// The number of items that wait in the queue.
    pub depth: usize,
    /// The most items that the queue holds, over all its writers.
    pub capacity: usize,
    /// The number of items that the queue has dropped.
    pub dropped: u64,
}

impl Wiring {
    pub(super) fn routine_reports(&self, config: &Config) -> Result<Vec<RoutineReport>> {
        let report = |(name, spec): (_, &super::Spec)| {
            let (state, (component, routine)) = (&self.states[&name].1, &name);
            let [step_seconds, latency_seconds] = [state.step_times(), state.latencies()].map(|times| {
                Some([times.percentile(50)?, times.percentile(95)?].map(|time| time.as_secs_f64()))
            });
            let (commit, name, kind) = (state.last()?, format!("{component}.{routine}"), spec.kind.clone());
            let (finished, steps, skipped) = (commit.is_finished, commit.steps, commit.skipped);
            Ok(RoutineReport { name, kind, finished, steps, skipped, step_seconds, latency_seconds })
        };
        config.routines().map(report).collect()
    }

    pub(super) fn queue_reports(&self, config: &Config) -> Vec<QueueReport> {
        let reports = config.queues.iter().map(|(name, queue)| QueueReport {
            name: name.clone(),
            depth: self.total(name, Channel::depth),
            capacity: queue.capacity * config.writers_of(name).count().max(1),
            dropped: self.total(name, Channel::dropped),
        });
        reports.collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self
            .routines
            .iter()
            .map(|routine| &routine.name)
            .chain(self.queues.iter().map(|queue| &queue.name));
        let wide = names.map(String::len).fold(12, usize::max);
        let kinds = self.routines.iter().map(|routine| routine.kind.len()).fold(4, usize::max);
        writeln!(f, "{:wide$}  state", "component")?;
        for ComponentReport { name, pid, failure } in &self.components {
            match (pid, failure) {
                (_, Some(failure)) => {
                    writeln!(f, "{name:wide$}  failed: {}", failure.lines().next().unwrap_or_default())
                }
                (Some(pid), _) => writeln!(f, "{name:wide$}  running as process {pid}"),
                _ => writeln!(f, "{name:wide$}  stopped"),
            }?;
        }
        let times = |times: &Option<[f64; 2]>| {
            times
                .map(|times| times.map(|time| format!("{:.1?}", Duration::from_secs_f64(time))).join(" / "))
                .unwrap_or_default()
        };
        writeln!(
            f,
            "\n{:wide$}  {:kinds$}      steps  skipped  {:20}  latency",
            "routine", "type", "step: median / p95"
        )?;
        for RoutineReport { name, kind, steps, skipped, step_seconds, latency_seconds, .. } in &self.routines
        {
            let line = format!(
                "{name:wide$}  {kind:kinds$}  {steps:9}  {skipped:7}  {:20}  {}",
                times(step_seconds),
                times(latency_seconds)
            );
            writeln!(f, "{}", line.trim_end())?;
        }
        write!(f, "\n{:wide$}  depth  capacity  dropped", "queue")?;
        for QueueReport { name, depth, capacity, dropped } in &self.queues {
            write!(f, "\n{name:wide$}  {depth:5}  {capacity:8}  {dropped:7}")?;
        }
        Ok(())
    }
}
