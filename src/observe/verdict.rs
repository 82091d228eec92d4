//! Which stage holds a run back, and what to change.

use std::fmt;

use serde::Serialize;

use super::advice::{Advisor, Load};
use crate::process::{BoardKind, OWNER, RoleKind, Stage};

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

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub stage: String,
    /// The share of the time that it accounts for.
    pub share: f64,
    pub finding: String,
    pub advice: String,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slow stage: {}. {}. {}", self.stage, self.finding, self.advice)
    }
}

/// A seat's role, and the share of its recent time in each [`Stage`].
pub(super) struct Usage {
    pub name: String,
    pub kind: RoleKind,
    pub is_suspended: bool,
    pub shares: [f64; Stage::ALL.len()],
    /// The cores that it used.
    pub cpu: f64,
    /// The share of its time that it waited for a core.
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

/// What a role is doing in a stage, as traces and tables show it.
pub(super) fn activity(kind: BoardKind, role: RoleKind, stage: Stage) -> &'static str {
    match (stage, kind) {
        (Stage::Waiting, _) => "waiting",
        (Stage::Reading, _) => "reading",
        (Stage::Transform, _) => "transform",
        (Stage::Environment, _) => "environment",
        (Stage::Logger, _) => "logger",
        (Stage::Sampler, _) => "sampler",
        (Stage::Start, _) => "start-up",
        (_, BoardKind::Pipeline | BoardKind::Pool | BoardKind::Service) => "working",
        (_, BoardKind::Training | BoardKind::Reinforcement) if role == RoleKind::Owner => "working",
        _ if matches!(role, RoleKind::Logger | RoleKind::Bridge) => "working",
        _ if role == RoleKind::Environment => "environment",
        _ if role == RoleKind::Prefetcher && kind != BoardKind::Reinforcement => "reading",
        _ => "learner",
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

/// `processes` start with the owner's.
pub(super) fn judge(kind: BoardKind, processes: &[Usage], advisor: &Advisor) -> Option<Verdict> {
    let verdict = |stage: &str, share: f64, finding: String| Verdict {
        stage: stage.to_owned(),
        share,
        finding,
        advice: advisor.on_stage(kind, stage),
    };
    if let Some(process) = processes.iter().find(|process| process.is_suspended) {
        return Some(verdict(
            "suspended",
            1.0,
            format!("A signal or a debugger has stopped `{}`", process.name),
        ));
    }
    let workers = || processes[1..].iter().filter(|process| process.kind != RoleKind::Logger);
    match kind {
        BoardKind::Pipeline => {
            let components =
                processes.iter().enumerate().skip(1).filter(|(_, process)| process.kind != RoleKind::Logger);
            let (process, busiest) =
                components.max_by(|(_, one), (_, other)| one.busy().total_cmp(&other.busy()))?;
            let finding = format!(
                "The busiest component, `{}`, works {:.0}% of the time",
                busiest.name,
                100.0 * busiest.busy()
            );
            let share = busiest.busy();
            if share <= SATURATED / 2.0 {
                return Some(verdict("input", share, finding));
            }
            Some(Verdict {
                stage: busiest.name.clone(),
                share,
                finding,
                advice: advisor.on_component(process),
            })
        }
        BoardKind::Pool | BoardKind::Service => {
            let busy = workers().map(Usage::busy).sum::<f64>() / workers().count() as f64;
            Some(verdict(
                if busy > SATURATED { "workers" } else { "input" },
                busy,
                format!("The workers are busy {:.0}% of the time", 100.0 * busy),
            ))
        }
        _ => {
            let (stage, share) = slow_stage(kind, processes)?;
            let finding = match stage {
                "learner" => format!("It waits for nothing else {:.0}% of the time", 100.0 * share),
                _ => format!("It takes {:.0}% of the learner's time", 100.0 * share),
            };
            Some(verdict(stage, share, finding))
        }
    }
}

/// Divides the learners' time among the stages. Their waiting goes to what the other workers were doing.
fn slow_stage(kind: BoardKind, processes: &[Usage]) -> Option<(&'static str, f64)> {
    let is_run = matches!(kind, BoardKind::Training | BoardKind::Reinforcement);
    let is_learner = |process: usize| {
        if is_run { processes[process].kind == RoleKind::Learner } else { process == OWNER }
    };
    let time_of = |chosen: &dyn Fn(usize) -> bool, name: &str| -> f64 {
        let processes =
            (0..processes.len()).filter(|&process| chosen(process)).map(|process| &processes[process]);
        let stages = processes.flat_map(|process| {
            Stage::ALL.map(|stage| (activity(kind, process.kind, stage), process.shares[stage as usize]))
        });
        stages.filter(|(own, _)| *own == name).map(|(_, share)| share).sum()
    };
    let learners = (0..processes.len()).filter(|&process| is_learner(process)).count().max(1) as f64;
    let (own, waited) =
        (|name| time_of(&is_learner, name) / learners, time_of(&is_learner, "waiting") / learners);
    let names = ["learner", "reading", "transform", "environment", "sampler", "start-up"];
    let mut causes = names.map(|name| time_of(&|process| process != OWNER && !is_learner(process), name));
    let is_prefetched = kind != BoardKind::Reinforcement
        && processes.iter().any(|process| process.kind == RoleKind::Prefetcher);
    if causes.iter().sum::<f64>() == 0.0 {
        causes = names.map(|name| f64::from(name == if is_prefetched { "reading" } else { "learner" }));
    }
    let shares = std::array::from_fn::<_, 6, _>(|at| {
        (names[at], own(names[at]) + waited * causes[at] / causes.iter().sum::<f64>())
    });
    let largest = |shares: &[(&'static str, f64)]| {
        shares.iter().copied().max_by(|one, other| one.1.total_cmp(&other.1))
    };
    match kind {
        _ if own("logger") > STARVED => Some(("logger", own("logger"))),
        BoardKind::Logger => None,
        BoardKind::Bridge if waited > OUTPACED => Some(("peer", waited)),
        BoardKind::Bridge => Some(("learner", 1.0 - waited)),
        BoardKind::Loader | BoardKind::PythonLoader if 1.0 - own("learner") > STARVED => {
            largest(&shares[1..])
        }
        _ if is_prefetched && waited > STARVED => largest(&shares[1..]),
        _ => largest(&shares),
    }
}
