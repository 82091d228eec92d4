//! A Rust program as `ringfeed top` sees it, and sinks.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringfeed::{
    Actions, BoxError, Emitter, Env, EnvPool, EnvSpec, Layout, Loader, Mlp, Preprocess, Sample, Sink, Start,
    Step, Trainer,
};

use crate::support::*;

/// The delay is long beside the time that a process waits for a core on a busy machine.
fn pause(is_slow: bool) {
    std::thread::sleep(Duration::from_millis(20 * u64::from(is_slow)));
}

struct Slow(bool);

impl Preprocess for Slow {
    type Item = u8;

    fn layout(&self) -> Layout {
        Layout::new().field::<u8>("x", &[])
    }

    fn process(&self, item: u8, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        pause(self.0);
        Ok(samples.push()?.set("x", &[item])?)
    }
}

impl Env for Slow {
    fn reset(&mut self, _: Option<u64>, _: &mut [f32]) -> Result<(), BoxError> {
        Ok(())
    }

    fn step(&mut self, _: &[f32], _: &mut [f32]) -> Result<Step, BoxError> {
        pause(self.0);
        Ok(Step::new(0.0))
    }
}

impl ringfeed::Dataset for Slow {
    fn len(&self) -> usize {
        100
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<f32>("x", &[1]).field::<f32>("y", &[1])
    }

    fn read(&self, _: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        pause(self.0);
        Ok(sample.set("x", &[1f32]).and(sample.set("y", &[1f32]))?)
    }
}

/// Has `ringfeed top` watch `owner` for a second.
fn start_top(owner: Pid) -> Child {
    let mut top = Command::new(env!("CARGO_BIN_EXE_ringfeed"));
    top.args(["top", "--json", &owner.to_string()])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

fn view(top: Child) -> serde_json::Value {
    serde_json::from_slice(&top.wait_with_output().unwrap().stdout).unwrap_or_default()
}

/// Once the program has started up and its queues have filled, the verdict must stay. One look may be off,
/// since a busy machine can hold any process up for most of a second.
#[track_caller]
fn assert_verdict(stage: &str, program: impl FnOnce()) {
    let (owner, mut first) = (fork(program), serde_json::Value::Null);
    let has_settled = within(Duration::from_secs(20), || {
        first = view(start_top(owner));
        // A logger gives room back only after a whole backlog, and until then the learner takes no step.
        let progress = if stage == "logger" { &first["count"] } else { &first["throughput"] };
        first["verdict"]["stage"] == stage && progress.as_f64() > Some(0.0)
    });
    let mut tops = Vec::new();
    for _ in 0..8 {
        tops.push(start_top(owner));
        std::thread::sleep(Duration::from_millis(300));
    }
    let later: Vec<_> = tops.into_iter().map(|top| view(top)["verdict"]["stage"].clone()).collect();
    kill(owner, Signal::SIGKILL).unwrap();
    wait(owner);
    assert!(has_settled, "never {stage}: {first:#}");
    assert!(later.iter().filter(|found| *found != stage).count() <= 1, "{stage} did not last: {later:?}");
}

tests!(
    fn the_verdict_follows_a_delay_in_a_stream_with_and_without_workers() {
        for (stage, workers) in [("reading", 2), ("transform", 2), ("transform", 0), ("learner", 2)] {
            assert_verdict(stage, || {
                let items = std::iter::repeat(1).inspect(move |_| pause(stage == "reading"));
                let stream = Loader::builder().workers(workers).stream(items, Slow(stage == "transform"));
                stream.unwrap().for_each(|_| pause(stage == "learner"));
            });
        }
    }

    fn the_verdict_follows_a_delay_in_environments() {
        for stage in ["environment", "learner"] {
            assert_verdict(stage, || {
                let builder = EnvPool::builder(EnvSpec::new(1, Actions::Discrete(2)), 2).workers(2);
                let mut pool = builder.open(move |_| Ok(Slow(stage == "environment"))).unwrap();
                pool.reset(0).unwrap();
                while pool.step(&[0.0; 2]).is_ok() {
                    pause(stage == "learner");
                }
            });
        }
    }

    fn the_verdict_follows_a_delay_in_a_trainers_data_or_sink() {
        for stage in ["reading", "logger"] {
            let folder = tempfile::tempdir().unwrap();
            let sink = move |_, _: &[_]| -> Result<(), BoxError> {
                pause(stage == "logger");
                Ok(())
            };
            let trainer = Trainer::new(Mlp::regressor(1, &[], 1).unwrap(), Slow(stage == "reading"))
                .batch_size(1)
                .log_every(1);
            assert_verdict(stage, || {
                drop(trainer.epochs(1_000_000).sink(sink).run(folder.path(), Start::New))
            });
        }
    }

    fn a_sink_gets_every_line_before_the_run_returns_and_one_that_crashes_costs_the_run_nothing() {
        struct Steps([Counter; 2]);
        impl Sink for Steps {
            fn metrics(&mut self, step: u64, values: &[(String, f64)]) -> Result<(), BoxError> {
                pause(true);
                assert!(step == 1 + self.0[0].bump() && values.iter().any(|(name, _)| name == "loss"));
                Ok(())
            }

            fn finish(&mut self) -> Result<(), BoxError> {
                self.0[1].bump();
                Ok(())
            }
        }
        let trainer =
            || Trainer::new(Mlp::regressor(1, &[], 1).unwrap(), Slow(false)).batch_size(1).log_every(1);
        let (folder, counters) = (tempfile::tempdir().unwrap(), [Counter::new(), Counter::new()]);
        trainer().sink(Steps(counters)).run(folder.path(), Start::New).unwrap();
        assert_eq!(counters.map(Counter::get), [100, 1]);

        let crashing = |_, _: &[_]| -> Result<(), BoxError> {
            crash();
            Ok(())
        };
        trainer().sink(crashing).epochs(300).run(folder.path(), Start::Overwrite).unwrap();
        assert_eq!(
            std::fs::read_to_string(folder.path().join("metrics.jsonl")).unwrap().lines().count(),
            30_000
        );
    }
);
