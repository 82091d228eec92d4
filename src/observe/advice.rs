//! What to change about the stage that holds a run back. Nothing is recommended that the run does
//! already, or that does not apply to it.

use super::verdict::TimeUse::{self, *};
use crate::process::{BoardKind, ProcessIndex, Remedy};

/// How many of its cores a run takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    /// More workers would help: there are cores for them, or they mostly wait for a disk or a network.
    Spare,
    /// More workers would not help, although these leave time for other work.
    WorkerOnEachCore,
    /// Another process or thread would only take turns with those that there are.
    Full,
}

/// Gives advice from what a run is open to.
pub(super) struct Advisor {
    pub remedies: Vec<Remedy>,
    pub load: Load,
}

/// Changes in words, each with whether it applies.
type Tips = Vec<(bool, &'static str)>;

impl Advisor {
    fn has(&self, remedy: Remedy) -> bool {
        self.remedies.contains(&remedy)
    }

    /// `flag` for a run of the command, and `method` for a Rust program's.
    fn worded(&self, flag: &'static str, method: &'static str) -> &'static str {
        if self.has(Remedy::Flags) { flag } else { method }
    }

    /// The advice on the busiest component of a pipeline, which runs in `process`.
    pub fn on_component(&self, process: ProcessIndex) -> String {
        let has_core = self.load != Load::Full;
        let tips = vec![
            (
                has_core && self.has(Remedy::OwnComponent(process)),
                "give its slowest routine a component of its own",
            ),
            (has_core, "shard the slow routine"),
            (true, "make the slow routine cheaper"),
        ];
        format!("{}{} `ringfeed ctl list` has the times.", self.on_cores(), sentence(&tips))
    }

    /// The advice on any other stage.
    pub fn on_stage(&self, kind: BoardKind, stage: TimeUse) -> String {
        let (preface, tips) = match (kind, stage) {
            (_, Suspended) => {
                return "Continue it with `kill -CONT`, or with `fg` after Ctrl+Z.".to_owned();
            }
            (_, Sampler) => {
                return "It runs in the trainer, where workers cannot help. Compute its indices in bulk."
                    .to_owned();
            }
            (BoardKind::Pipeline, _) => {
                return "No component is the limit: a source or a `pace` sets the rate.".to_owned();
            }
            (_, StartUp) if self.has(Remedy::PersistentWorkers) => {
                return "Workers are started anew for each epoch. Set persistent_workers=True.".to_owned();
            }
            (_, StartUp) => {
                return "The workers are starting, which includes any worker_init_fn.".to_owned();
            }
            (_, Logger) => ("", self.for_logger(kind)),
            (_, Peer) => (
                "The other party or the network is the limit. ",
                vec![
                    (true, "run `ringfeed top` there"),
                    (self.has(Remedy::Compress), "set compress on a slow network"),
                ],
            ),
            (BoardKind::Pool, Input) => ("", vec![(true, "submit more jobs at once, or larger ones")]),
            (BoardKind::Service, Input) => (
                "There is room for more requests. ",
                vec![(self.has(Remedy::Npy), "send .npy instead of JSON if clients wait")],
            ),
            (BoardKind::Training, Learner) => ("The data keeps up. ", self.for_learner()),
            (BoardKind::Reinforcement, Learner) => (
                "The environments keep up. ",
                vec![(self.has(Remedy::Hidden), "use a smaller --hidden"), (true, "raise --n-steps")],
            ),
            (_, Learner) => {
                return "It is fed in time, so only a faster model or a larger batch helps.".to_owned();
            }
            _ => (self.on_cores(), self.for_workers(kind, stage)),
        };
        format!("{preface}{}", sentence(&tips)).trim_end().to_owned()
    }

    fn on_cores(&self) -> &'static str {
        if self.load == Load::Full { "All cores are busy. " } else { "" }
    }

    fn for_logger(&self, kind: BoardKind) -> Tips {
        let less = match kind {
            BoardKind::Training | BoardKind::Reinforcement => {
                self.worded("log less often (--log-every)", "log less often (`log_every`)")
            }
            _ => "log less often",
        };
        vec![(true, less), (true, "mend the slow sink or disk")]
    }

    fn for_learner(&self) -> Tips {
        let has_core = self.load != Load::Full;
        vec![
            (has_core && self.has(Remedy::Threads), self.worded("raise --threads", "raise `threads`")),
            (self.has(Remedy::BatchSize), self.worded("raise --batch-size", "raise `batch_size`")),
            (has_core && self.has(Remedy::Sync), self.worded("try --strategy sync", "try `Strategy::sync`")),
            (true, self.worded("use a smaller model", "speed up the model")),
        ]
    }

    /// The tips for a stage that workers do: more of them, and then less work for each.
    fn for_workers(&self, kind: BoardKind, stage: TimeUse) -> Tips {
        let more = match kind {
            BoardKind::Training if self.has(Remedy::Workers) => {
                Some(self.worded("raise --workers", "raise `workers`"))
            }
            BoardKind::Training if self.has(Remedy::Learners) => {
                Some(self.worded("raise --learners", "add learners"))
            }
            BoardKind::Training => None,
            BoardKind::Reinforcement => Some("raise --workers and --envs"),
            BoardKind::Environments => {
                Some("raise num_workers (in Rust, workers), with an environment or more for each")
            }
            BoardKind::PythonLoader => Some("raise num_workers"),
            BoardKind::Pool => Some("raise the pool's workers (max_workers)"),
            BoardKind::Service => Some("raise --workers"),
            _ => Some("raise the loader's workers"),
        };
        let less = match (kind, stage) {
            (BoardKind::Pool, _) => vec![(true, "speed up the jobs")],
            (BoardKind::Service, _) => vec![(true, "serve a smaller model")],
            (_, Environment) => vec![
                (self.has(Remedy::Impala), "learn while they step with --algo impala"),
                (true, "speed up the environments"),
            ],
            (BoardKind::Training, Transform) => vec![
                (self.has(Remedy::Cache), "keep the results of its fixed steps with --cache"),
                (true, self.worded("use a cheaper --transform", "speed up the transform")),
            ],
            (_, Transform) => vec![
                (
                    self.has(Remedy::NativeTransforms),
                    "replace the Python steps with ringfeed.transforms, which run in Rust",
                ),
                (self.has(Remedy::Collate), "speed up collate_fn"),
                (true, "make the work on each sample cheaper"),
            ],
            (BoardKind::Training, _) => vec![
                (self.has(Remedy::Cache), "keep decoded images with --cache"),
                (true, self.worded("store the data so that it is quicker to read", "speed up the data set")),
            ],
            (BoardKind::Loader, _) => vec![(true, "speed up the data set or the stream's source")],
            _ => vec![
                (self.has(Remedy::Compile), "use ringfeed.compile, which decodes and transforms in Rust"),
                (true, "speed up the data set"),
            ],
        };
        let mut tips = vec![(more.is_some() && self.load == Load::Spare, more.unwrap_or_default())];
        tips.extend(less);
        tips
    }
}

/// The tips that apply, as "This, that, or the other."
fn sentence(tips: &Tips) -> String {
    let tips: Vec<_> = tips.iter().filter(|(applies, _)| *applies).map(|(_, tip)| *tip).collect();
    let mut text = match tips.split_last() {
        None => return String::new(),
        Some((only, [])) => format!("{only}."),
        Some((last, others)) => format!("{}, or {last}.", others.join(", ")),
    };
    text[..1].make_ascii_uppercase();
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_is_named_only_if_the_run_is_open_to_it() {
        for (kind, stage, remedy, words) in [
            (BoardKind::Training, Reading, Remedy::Workers, "--workers"),
            (BoardKind::Training, Transform, Remedy::Learners, "--learners"),
            (BoardKind::Training, Transform, Remedy::Cache, "--cache"),
            (BoardKind::Training, Learner, Remedy::Threads, "--threads"),
            (BoardKind::Training, Learner, Remedy::Sync, "--strategy sync"),
            (BoardKind::Reinforcement, Environment, Remedy::Impala, "impala"),
            (BoardKind::Reinforcement, Learner, Remedy::Hidden, "--hidden"),
            (BoardKind::PythonLoader, Reading, Remedy::Compile, "ringfeed.compile"),
            (BoardKind::PythonLoader, Transform, Remedy::NativeTransforms, "ringfeed.transforms"),
            (BoardKind::Service, Input, Remedy::Npy, ".npy"),
            (BoardKind::Bridge, Peer, Remedy::Compress, "compress"),
        ] {
            let advice = |remedies| Advisor { remedies, load: Load::Spare }.on_stage(kind, stage);
            assert!(advice(vec![Remedy::Flags, remedy]).contains(words), "{words}");
            assert!(!advice(vec![Remedy::Flags]).contains(words), "{words}");
        }
    }

    #[test]
    fn more_processes_are_recommended_only_if_they_would_get_a_core() {
        let advisor = |load| Advisor { remedies: vec![Remedy::Workers, Remedy::OwnComponent(2)], load };
        let advice = |load| advisor(load).on_stage(BoardKind::Training, Reading);
        assert_eq!(advice(Load::Spare), "Raise `workers`, or speed up the data set.");
        assert_eq!(advice(Load::WorkerOnEachCore), "Speed up the data set.");
        assert_eq!(advice(Load::Full), "All cores are busy. Speed up the data set.");
        let splits = |load, process| advisor(load).on_component(process).contains("of its own");
        assert!(splits(Load::Spare, 2) && !splits(Load::Spare, 1) && !splits(Load::Full, 2));
    }
}
