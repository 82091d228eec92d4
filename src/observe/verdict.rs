//! Which stage holds a run back, and what to change.

use std::fmt;

use serde::Serialize;

use super::advice::{Load, Options};
use crate::process::{Kind, OWNER, Stage};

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
    pub role: String,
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
pub(super) fn activity(kind: Kind, role: &str, stage: Stage) -> &'static str {
    match (stage, kind) {
        (Stage::Waiting, _) => "waiting",
        (Stage::Reading, _) => "reading",
        (Stage::Transform, _) => "transform",
        (Stage::Environment, _) => "environment",
        (Stage::Logger, _) => "logger",
        (Stage::Sampler, _) => "sampler",
        (Stage::Start, _) => "start-up",
        (_, Kind::Pipeline | Kind::Pool | Kind::Service) => "working",
        (_, Kind::Training | Kind::Reinforcement) if role == "owner" => "working",
        _ if role == "logger" || role == "bridge" => "working",
        _ if role.starts_with("env") => "environment",
        _ if role.starts_with("prefetch") && kind != Kind::Reinforcement => "reading",
        _ => "learner",
    }
}

/// How many of the `cores` the processes take. `seats` start with the owner's.
pub(super) fn load(seats: &[Usage], cores: usize) -> Load {
    let is_feeder = |seat: &Usage| seat.role.starts_with("prefetch") || seat.role.starts_with("env");
    let has_feeders = seats.iter().any(is_feeder);
    // A learner that is fed by others leaves its core to them while they are the limit.
    let is_worker =
        |seat: &&Usage| seat.role != "logger" && !(has_feeders && seat.role.starts_with("learner"));
    let workers = || seats[1..].iter().filter(is_worker);
    let busy: f64 = workers().map(Usage::busy).sum();
    let computing: f64 = workers().map(|seat| (seat.cpu + seat.queued).min(seat.busy())).sum();
    if seats.iter().map(|seat| seat.cpu).sum::<f64>() > cores as f64 - 0.5 {
        Load::Full
    } else if workers().count() < cores || computing < COMPUTING * busy {
        Load::Spare
    } else if workers().filter(|seat| seat.busy() > ACTIVE).count() < cores {
        Load::WorkerOnEachCore
    } else {
        Load::Full
    }
}

/// `seats` start with the owner's.
pub(super) fn judge(kind: Kind, seats: &[Usage], options: &Options) -> Option<Verdict> {
    let verdict = |stage: &str, share: f64, finding: String| Verdict {
        stage: stage.to_owned(),
        share,
        finding,
        advice: options.on_stage(kind, stage),
    };
    if let Some(seat) = seats.iter().find(|seat| seat.is_suspended) {
        return Some(verdict(
            "suspended",
            1.0,
            format!("A signal or a debugger has stopped `{}`", seat.role),
        ));
    }
    let workers = || seats[1..].iter().filter(|seat| seat.role != "logger");
    match kind {
        Kind::Pipeline => {
            let components = seats.iter().enumerate().skip(1).filter(|(_, seat)| seat.role != "logger");
            let (seat, busiest) =
                components.max_by(|(_, one), (_, other)| one.busy().total_cmp(&other.busy()))?;
            let finding = format!(
                "The busiest component, `{}`, works {:.0}% of the time",
                busiest.role,
                100.0 * busiest.busy()
            );
            let share = busiest.busy();
            if share <= SATURATED / 2.0 {
                return Some(verdict("input", share, finding));
            }
            Some(Verdict { stage: busiest.role.clone(), share, finding, advice: options.on_component(seat) })
        }
        Kind::Pool | Kind::Service => {
            let busy = workers().map(Usage::busy).sum::<f64>() / workers().count() as f64;
            Some(verdict(
                if busy > SATURATED { "workers" } else { "input" },
                busy,
                format!("The workers are busy {:.0}% of the time", 100.0 * busy),
            ))
        }
        _ => {
            let (stage, share) = slow_stage(kind, seats)?;
            let finding = match stage {
                "learner" => format!("It waits for nothing else {:.0}% of the time", 100.0 * share),
                _ => format!("It takes {:.0}% of the learner's time", 100.0 * share),
            };
            Some(verdict(stage, share, finding))
        }
    }
}

/// Divides the learners' time among the stages. Their waiting goes to what the other workers were doing.
fn slow_stage(kind: Kind, seats: &[Usage]) -> Option<(&'static str, f64)> {
    let is_run = matches!(kind, Kind::Training | Kind::Reinforcement);
    let is_learner =
        |seat: usize| if is_run { seats[seat].role.starts_with("learner") } else { seat == OWNER };
    let time_of = |chosen: &dyn Fn(usize) -> bool, name: &str| -> f64 {
        let seats = (0..seats.len()).filter(|&seat| chosen(seat)).map(|seat| &seats[seat]);
        let stages = seats.flat_map(|seat| {
            Stage::ALL.map(|stage| (activity(kind, &seat.role, stage), seat.shares[stage as usize]))
        });
        stages.filter(|(own, _)| *own == name).map(|(_, share)| share).sum()
    };
    let learners = (0..seats.len()).filter(|&seat| is_learner(seat)).count().max(1) as f64;
    let (own, waited) =
        (|name| time_of(&is_learner, name) / learners, time_of(&is_learner, "waiting") / learners);
    let names = ["learner", "reading", "transform", "environment", "sampler", "start-up"];
    let mut causes = names.map(|name| time_of(&|seat| seat != OWNER && !is_learner(seat), name));
    let is_prefetched =
        kind != Kind::Reinforcement && seats.iter().any(|seat| seat.role.starts_with("prefetch"));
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
        Kind::Logger => None,
        Kind::Bridge if waited > OUTPACED => Some(("peer", waited)),
        Kind::Bridge => Some(("learner", 1.0 - waited)),
        Kind::Loader | Kind::PythonLoader if 1.0 - own("learner") > STARVED => largest(&shares[1..]),
        _ if is_prefetched && waited > STARVED => largest(&shares[1..]),
        _ => largest(&shares),
    }
}
