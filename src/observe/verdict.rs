//! Which stage holds a run back, and what to change.

use std::fmt;

use serde::Serialize;

use super::advice::{Advisor, Load};
use crate::process::{BoardKind, RoleKind, Stage};

/// Prefetchers and the logger work beside the learner, so they are too slow once it waits this much for them.
const STARVED: f64 = 0.1;
/// Equal parties that take turns each wait half of the time.
const OUTPACED: f64 = 0.6;
/// Workers that are busier than this are the limit.
const SATURATED: f64 = 0.8;
/// A worker that is busier than this takes up a core.
const ACTIVE: f64 = 0.4;
/// Workers that have or want a core for less of their busy time than this are waiting for a disk or a network.
const COMPUTING: f64 = 0.7;

/// Where time goes: what a process is doing, or what holds a run back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TimeUse {
    Waiting,
    /// The job of a process that has only one, such as a pool's worker.
    Working,
    Learner,
    Reading,
    Transform,
    Environment,
    Logger,
    Sampler,
    StartUp,
    Suspended,
    /// Too little comes in to keep the workers or the components busy.
    Input,
    /// All the workers of a pool or a service.
    Workers,
    /// The other party of a bridge.
    Peer,
}

impl TimeUse {
    /// What a process of the given role is doing in a stage.
    pub fn of(board: BoardKind, role: RoleKind, stage: Stage) -> Self {
        match stage {
            Stage::Waiting => Self::Waiting,
            Stage::Reading => Self::Reading,
            Stage::Transform => Self::Transform,
            Stage::Environment => Self::Environment,
            Stage::Logger => Self::Logger,
            Stage::Sampler => Self::Sampler,
            Stage::Start => Self::StartUp,
            Stage::Own => match (board, role) {
                (BoardKind::Pipeline | BoardKind::Pool | BoardKind::Service, _)
                | (BoardKind::Training | BoardKind::Reinforcement, RoleKind::Owner)
                | (_, RoleKind::Logger | RoleKind::Bridge) => Self::Working,
                (_, RoleKind::Environment) => Self::Environment,
                (_, RoleKind::Prefetcher) if board != BoardKind::Reinforcement => Self::Reading,
                _ => Self::Learner,
            },
        }
    }

    /// The word that traces, tables and JSON show.
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Working => "working",
            Self::Learner => "learner",
            Self::Reading => "reading",
            Self::Transform => "transform",
            Self::Environment => "environment",
            Self::Logger => "logger",
            Self::Sampler => "sampler",
            Self::StartUp => "start-up",
            Self::Suspended => "suspended",
            Self::Input => "input",
            Self::Workers => "workers",
            Self::Peer => "peer",
        }
    }
}

/// A run's bottleneck.
#[derive(Clone, Serialize)]
pub struct Verdict {
    #[serde(skip)]
    pub(super) cause: TimeUse,
    /// The name of the cause, or of a pipeline's busiest component.
    pub stage: String,
    /// The share of the time that the stage accounts for.
    pub share: f64,
    pub finding: String,
    pub advice: String,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slow stage: {}. {}. {}", self.stage, self.finding, self.advice)
    }
}

/// A process's role, and the share of its recent time in each [`Stage`].
pub(super) struct Usage {
    pub name: String,
    pub kind: RoleKind,
    pub is_suspended: bool,
    pub shares: [f64; Stage::ALL.len()],
    /// The cores that the process used.
    pub cpu: f64,
    /// The share of its time that the process waited for a core.
    pub queued: f64,
}

impl Usage {
    pub fn busy(&self) -> f64 {
        (self.shares.iter().sum::<f64>()
            - self.shares[Stage::Waiting as usize]
            - self.shares[Stage::Logger as usize])
            .max(0.0)
    }
}

/// How many of the `cores` the processes take. `processes` start with the owner's.
pub(super) fn load(processes: &[Usage], cores: usize) -> Load {
    let is_feeder = |process: &Usage| matches!(process.kind, RoleKind::Prefetcher | RoleKind::Environment);
    let has_feeders = processes.iter().any(is_feeder);
    // A learner that is fed by others leaves its core to them while they are the limit.
    let is_worker = |process: &&Usage| {
        process.kind != RoleKind::Logger && !(has_feeders && process.kind == RoleKind::Learner)
    };
    let workers = || processes[1..].iter().filter(is_worker);
    let busy: f64 = workers().map(Usage::busy).sum();
    let computing: f64 = workers().map(|process| (process.cpu + process.queued).min(process.busy())).sum();
    if processes.iter().map(|process| process.cpu).sum::<f64>() > cores as f64 - 0.5 {
        Load::Full
    } else if workers().count() < cores || computing < COMPUTING * busy {
        Load::Spare
    } else if workers().filter(|process| process.busy() > ACTIVE).count() < cores {
        Load::WorkerOnEachCore
    } else {
        Load::Full
    }
}

/// Finds the bottleneck of one board. `processes` start with the owner's.
pub(super) fn judge(kind: BoardKind, processes: &[Usage], advisor: &Advisor) -> Option<Verdict> {
    let verdict = |cause: TimeUse, share: f64, finding: String| Verdict {
        cause,
        stage: cause.name().to_owned(),
        share,
        finding,
        advice: advisor.on_stage(kind, cause),
    };
    if let Some(process) = processes.iter().find(|process| process.is_suspended) {
        let finding = format!("A signal or a debugger has stopped `{}`", process.name);
        return Some(verdict(TimeUse::Suspended, 1.0, finding));
    }
    let workers = || processes.iter().enumerate().filter(|(_, process)| process.kind == RoleKind::Worker);
    match kind {
        BoardKind::Pipeline => {
            let (process, busiest) =
                workers().max_by(|(_, one), (_, other)| one.busy().total_cmp(&other.busy()))?;
            let (stage, share) = (busiest.name.clone(), busiest.busy());
            let finding =
                format!("The busiest component, `{stage}`, works {:.0}% of the time", 100.0 * share);
            if share <= SATURATED / 2.0 {
                return Some(verdict(TimeUse::Input, share, finding));
            }
            Some(Verdict {
                cause: TimeUse::Working,
                stage,
                share,
                finding,
                advice: advisor.on_component(process),
            })
        }
        BoardKind::Pool | BoardKind::Service => {
            let busy = workers().map(|(_, worker)| worker.busy()).sum::<f64>() / workers().count() as f64;
            let cause = if busy > SATURATED { TimeUse::Workers } else { TimeUse::Input };
            Some(verdict(cause, busy, format!("The workers are busy {:.0}% of the time", 100.0 * busy)))
        }
        _ => {
            let (cause, share) = slow_stage(kind, processes)?;
            let finding = match cause {
                TimeUse::Learner => format!("It waits for nothing else {:.0}% of the time", 100.0 * share),
                _ => format!("It takes {:.0}% of the learner's time", 100.0 * share),
            };
            Some(verdict(cause, share, finding))
        }
    }
}

/// The shares of their time that `processes` spend on `wanted`, added up.
fn time_on(wanted: TimeUse, kind: BoardKind, processes: &[&Usage]) -> f64 {
    let mut time = 0.0;
    for process in processes {
        for stage in Stage::ALL {
            if TimeUse::of(kind, process.kind, stage) == wanted {
                time += process.shares[stage as usize];
            }
        }
    }
    time
}

/// Divides the learners' time among the stages. Their waiting goes to what the other workers were doing.
fn slow_stage(kind: BoardKind, processes: &[Usage]) -> Option<(TimeUse, f64)> {
    use TimeUse::*;
    const STAGES: [TimeUse; 6] = [Learner, Reading, Transform, Environment, Sampler, StartUp];

    let is_run = matches!(kind, BoardKind::Training | BoardKind::Reinforcement);
    let learner = if is_run { RoleKind::Learner } else { RoleKind::Owner };
    let (learners, mut others): (Vec<_>, Vec<_>) =
        processes.iter().partition(|process| process.kind == learner);
    others.retain(|process| process.kind != RoleKind::Owner);
    let own = |stage| time_on(stage, kind, &learners) / learners.len().max(1) as f64;
    let waited = own(Waiting);
    let is_prefetched =
        kind != BoardKind::Reinforcement && others.iter().any(|process| process.kind == RoleKind::Prefetcher);
    let mut causes = STAGES.map(|stage| time_on(stage, kind, &others));
    if causes.iter().sum::<f64>() == 0.0 {
        causes = STAGES.map(|stage| f64::from(stage == if is_prefetched { Reading } else { Learner }));
    }
    let largest_from = |first: usize| {
        let share = |at: usize| own(STAGES[at]) + waited * causes[at] / causes.iter().sum::<f64>();
        (first..STAGES.len()).map(|at| (STAGES[at], share(at))).max_by(|one, other| one.1.total_cmp(&other.1))
    };
    match kind {
        _ if own(Logger) > STARVED => Some((Logger, own(Logger))),
        BoardKind::Logger => None,
        BoardKind::Bridge if waited > OUTPACED => Some((Peer, waited)),
        BoardKind::Bridge => Some((Learner, 1.0 - waited)),
        BoardKind::Loader | BoardKind::PythonLoader if 1.0 - own(Learner) > STARVED => largest_from(1),
        _ if is_prefetched && waited > STARVED => largest_from(1),
        _ => largest_from(0),
    }
}
