//! Which stage holds a run back, and what to change.

use std::fmt;

use serde::Serialize;

use crate::process::{Kind, OWNER, Stage};

/// Prefetchers and the logger work beside the learner, so they are too slow once it waits this much for them.
const STARVED: f64 = 0.1;
/// Equal parties that take turns each wait half of the time.
const OUTPACED: f64 = 0.6;
/// Workers that are busier than this are the limit.
const SATURATED: f64 = 0.8;

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub stage: String,
    /// The share of the time that it accounts for.
    pub share: f64,
    pub finding: String,
    pub advice: &'static str,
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

/// `seats` start with the owner's.
pub(super) fn judge(kind: Kind, seats: &[Usage]) -> Option<Verdict> {
    let verdict = |stage: &str, share: f64, finding: String| Verdict {
        stage: stage.to_owned(),
        share,
        finding,
        advice: advice(kind, stage),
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
            let busiest = workers().max_by(|one, other| one.busy().total_cmp(&other.busy()))?;
            let finding = format!(
                "The busiest component, `{}`, works {:.0}% of the time",
                busiest.role,
                100.0 * busiest.busy()
            );
            Some(verdict(
                if busiest.busy() > SATURATED / 2.0 { &busiest.role } else { "input" },
                busiest.busy(),
                finding,
            ))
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

fn advice(kind: Kind, stage: &str) -> &'static str {
    match (kind, stage) {
        (_, "suspended") => "Continue it with `kill -CONT`, or with `fg` after Ctrl+Z.",
        (_, "sampler") => "It runs in the trainer, where workers cannot help. Compute its indices in bulk.",
        (_, "start-up") => "Workers are started anew for each epoch. Set persistent_workers=True.",
        (Kind::Pipeline, "input") => "No component is the limit: a source or a `pace` sets the rate.",
        (Kind::Pipeline, _) => {
            "Give its slowest routine a component of its own, or shard it; `ringfeed ctl list` has the times."
        }
        (Kind::Pool, "workers") => "Raise the pool's workers (max_workers), if there are cores for them.",
        (Kind::Pool, _) => "Submit more jobs at once, or larger ones (chunksize).",
        (Kind::Service, "workers") => "Raise --workers, if there are cores for them.",
        (Kind::Service, _) => "There is room for more requests. If clients wait, send .npy instead of JSON.",
        (Kind::Training | Kind::Reinforcement, "logger") => {
            "Log less often (--log-every), or mend the slow sink or disk."
        }
        (_, "logger") => "Log less often, or mend the slow sink or disk.",
        (_, "peer") => {
            "The other party or the network is the limit. Run `ringfeed top` there; on a slow network, set compress."
        }
        (Kind::Training, "reading") => {
            "Raise --workers (outside `single`, --learners), or keep decoded images with --cache."
        }
        (Kind::Training, "transform") => {
            "Raise --workers, or use a cheaper --transform; --cache keeps its fixed steps."
        }
        (Kind::Training, _) => "The data keeps up. Raise --threads or --batch-size, or try --strategy sync.",
        (Kind::Reinforcement, "environment") => {
            "Raise --workers and --envs, or overlap it with learning by --algo impala."
        }
        (Kind::Reinforcement, _) => "The environments keep up. Use a smaller --hidden, or raise --n-steps.",
        (Kind::PythonLoader, "reading") => {
            "Raise num_workers, or speed up the data set; ringfeed.ImageFolder decodes in Rust."
        }
        (Kind::PythonLoader, "transform") => {
            "Raise num_workers, or speed up the transform or collate_fn; ringfeed.transforms run in Rust."
        }
        (Kind::Environments, "environment") => {
            "Raise num_workers (in Rust, workers), if there are cores for them."
        }
        (_, "reading") => "Raise the loader's workers, or speed up the data set or the stream's source.",
        (_, "transform") => "Raise the loader's workers, or speed up the transform.",
        _ => "It is fed in time, so only a faster model or a larger batch helps.",
    }
}
