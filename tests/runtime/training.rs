//! The trainer with a model and data that misbehave. `tests/python/command` covers it with real ones.

use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::WaitStatus;
use nix::unistd::getpid;
use ringfeed::{Batch, BoxError, ErrorKind, Event, Model, OnError, Optimizer, Score, Start, Status, Trainer};

use crate::support::*;

/// Learns the mean of the indices. `hook` gets the number of the step, from 1.
struct Mean<F>(F);

impl<F: FnMut(u64)> Model for Mean<F> {
    fn parameter_count(&self) -> usize {
        1
    }

    fn initialize(&self, _: u64, parameters: &mut [f32]) {
        parameters[0] = 0.0;
    }

    fn gradient(
        &mut self,
        parameters: &[f32],
        batch: &Batch,
        gradient: &mut [f32],
    ) -> Result<Score, BoxError> {
        self.0(batch.epoch() * 25 + batch.number() + 1);
        gradient[0] = parameters[0] - batch.indices().iter().sum::<u64>() as f32 / batch.len() as f32;
        Ok(Score::new(gradient[0].powi(2).into()))
    }

    /// The score shows the samples' seeds.
    fn evaluate(&mut self, _: &[f32], batch: &Batch) -> Result<Score, BoxError> {
        Ok(Score::new(*batch.slice::<u64>("seed")?.get(1).ok_or("one sample is too few")? as f64))
    }
}

/// 100 steps.
fn trainer<'a>(data: Numbers, hook: impl FnMut(u64)) -> Trainer<'a, impl Model> {
    Trainer::new(Mean(hook), data)
        .batch_size(4)
        .epochs(4)
        .workers(1)
        .log_every(1)
        .optimizer(Optimizer::sgd(0.1))
}

/// The model, and each line of the metrics as its step and loss.
fn results(folder: &Path) -> (Vec<u8>, Vec<(u64, f64)>) {
    let lines = std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    let lines = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let metrics: Vec<_> =
        lines.map(|line| (line["step"].as_u64().unwrap(), line["loss"].as_f64().unwrap())).collect();
    assert!(metrics.iter().map(|line| line.0).eq(1..=100), "{metrics:?}");
    (std::fs::read(folder.join("model.safetensors")).unwrap(), metrics)
}

fn undisturbed() -> (Vec<u8>, Vec<(u64, f64)>) {
    let folder = tempfile::tempdir().unwrap();
    trainer(numbers(100), |_| ()).run(&folder, Start::New).unwrap();
    results(folder.path())
}

fn log_of(folder: &Path) -> String {
    std::fs::read_to_string(folder.join("logs/ringfeed_rCURRENT.log")).unwrap()
}

/// Runs `deed` the first time that the learner reaches `step`.
fn once_at(step: u64, deed: impl Fn()) -> impl FnMut(u64) {
    let times = Counter::new();
    move |now| {
        if now == step && times.bump() == 0 {
            deed();
        }
    }
}

tests!(
    fn a_learner_that_crashes_panics_or_hangs_once_costs_nothing() {
        let deeds: [(fn(), _); 3] = [
            (crash, "learner-0 died of SIGSEGV on step 60"),
            (|| std::panic::resume_unwind(Box::new("oops")), "learner-0 panicked (oops) on step 60"),
            (|| hang(), "learner-0 passed its deadline of 2s on step 60"),
        ];
        for (deed, story) in deeds {
            let (folder, mut warnings) = (tempfile::tempdir().unwrap(), String::new());
            let trainer = trainer(numbers(100), once_at(60, deed)).deadline(Duration::from_secs(2));
            let trainer = trainer.on_event(|event| {
                if let Event::Warning(text) = event {
                    warnings += text
                }
            });
            assert!(trainer.run(&folder, Start::New).unwrap().restarts >= 1);
            assert!(warnings.contains(story) && log_of(folder.path()).contains(story), "{warnings}");
            assert_eq!(results(folder.path()), undisturbed());
        }
    }

    fn evaluation_draws_the_same_seeds_after_a_restart() {
        let test_score = |deed: fn()| {
            let summary = trainer(numbers(100), once_at(90, deed))
                .test(numbers(4))
                .run(tempfile::tempdir().unwrap().path(), Start::New);
            summary.unwrap().progress.test.unwrap()
        };
        assert_eq!(test_score(crash), test_score(|| ()));
    }

    fn the_deadline_is_for_one_sample_even_where_the_learner_reads_them() {
        let slow = hooked(40, |_| Ok(()).inspect(|()| std::thread::sleep(Duration::from_millis(50))));
        let trainer = trainer(numbers(100), |_| ())
            .epochs(1)
            .batch_size(40)
            .test(slow)
            .deadline(Duration::from_secs(1));
        assert_eq!(
            trainer.run(tempfile::tempdir().unwrap().path(), Start::New).unwrap().status,
            Status::Finished
        );
    }

    fn a_step_that_always_crashes_ends_the_run_resumably() {
        let folder = tempfile::tempdir().unwrap();
        let error = trainer(numbers(100), |step| {
            if step == 60 {
                crash()
            }
        })
        .run(&folder, Start::New)
        .unwrap_err();
        assert_eq!(error.to_string(), "learner-0 died of SIGSEGV 3 times on step 60");
        trainer(numbers(100), |_| ()).run(&folder, Start::Resume).unwrap();
        assert_eq!(results(folder.path()), undisturbed());
    }

    fn a_bad_sample_or_model_ends_the_run_with_its_own_error() {
        let folder = tempfile::tempdir().unwrap();
        let bad = || hooked(100, |index| if index == 37 { Err("no such file".into()) } else { Ok(()) });
        let error = trainer(bad(), |_| ()).run(&folder, Start::New).unwrap_err();
        assert_eq!((error.kind(), error.sample()), (ErrorKind::Sample, Some(37)));
        let summary = trainer(bad(), |_| ()).on_error(OnError::Skip(1)).run(&folder, Start::Resume).unwrap();
        assert!(
            summary.status == Status::Finished && log_of(folder.path()).contains("no such file; skipping it")
        );

        let error =
            trainer(numbers(100), |_| ()).test(numbers(1)).run(&folder, Start::Overwrite).unwrap_err();
        assert_eq!(error.to_string(), "the model failed at step 25: one sample is too few");
    }

    fn an_interrupt_needs_no_batch_from_a_stuck_prefetcher() {
        let (folder, owner) = (tempfile::tempdir().unwrap(), getpid());
        let (reads, saved) = (Counter::new(), Counter::new());
        let stuck = hooked(100, move |_| {
            if reads.bump() == 150 {
                kill(owner, Signal::SIGINT)?;
                saved.wait_for(1);
            }
            Ok(())
        });
        let interrupted = trainer(stuck, |_| ()).on_event(|event| {
            if let Event::Checkpoint(_) = event {
                saved.bump();
            }
        });
        assert_eq!(interrupted.run(&folder, Start::New).unwrap().status, Status::Interrupted(libc::SIGINT));
        trainer(numbers(100), |_| ()).run(&folder, Start::Resume).unwrap();
        assert_eq!(results(folder.path()), undisturbed());
    }

    fn a_second_interrupt_ends_a_stuck_run_at_once() {
        let (folder, is_stuck) = (tempfile::tempdir().unwrap(), Counter::new());
        let stick = || {
            is_stuck.bump();
            hang()
        };
        let owner = fork(|| drop(trainer(numbers(100), once_at(5, stick)).run(&folder, Start::New)));
        is_stuck.wait_for(1);
        eventually("it has ended", || {
            kill(owner, Signal::SIGINT).unwrap();
            !is_alive(owner)
        });
        assert_eq!(wait(owner), WaitStatus::Exited(owner, 130));
    }

    fn after_a_run_an_interrupt_ends_the_program_as_before() {
        let program = fork(|| {
            undisturbed();
            raise(Signal::SIGTERM).unwrap();
        });
        assert_eq!(wait(program), WaitStatus::Signaled(program, Signal::SIGTERM, false));
    }

    fn every_process_logs_in_its_own_order_with_its_spans() {
        let (folder, reads) = (tempfile::tempdir().unwrap(), Counter::new());
        let talkative = hooked(100, move |_| {
            tracing::info!("read {}", reads.bump());
            Ok(())
        });
        let narrate = |step| tracing::info_span!("forward", step).in_scope(|| tracing::warn!("two\nlines"));
        trainer(talkative, narrate).run(&folder, Start::New).unwrap();
        let log = log_of(folder.path());
        let numbers_after = |sender: &str, marker: &str, end: char| {
            let lines = log.lines().filter(|line| line.starts_with(sender));
            Vec::from_iter(
                lines.filter_map(|line| line.split_once(marker)?.1.split(end).next()?.parse::<u64>().ok()),
            )
        };
        assert_eq!(numbers_after("prefetch-0", "INFO read ", '\n'), Vec::from_iter(0..reads.get()));
        assert_eq!(numbers_after("learner-0", "WARN forward{step=", '}'), Vec::from_iter(1..=100));
        assert!(log.contains("two\n\tlines") && log.contains("time per phase: data "));
        assert!(log.lines().last().unwrap().contains("Finished at step"));
    }

    fn a_stopped_logger_slows_no_sender_and_its_dropped_lines_are_counted() {
        let (folder, owner) = (tempfile::tempdir().unwrap(), getpid());
        let flood = once_at(100, move || {
            let logger = find(owner, "rf:logger");
            kill(logger, Signal::SIGSTOP).unwrap();
            eventually("the logger is stopped", || stat(logger).unwrap().1 == 'T');
            (0..20_000).for_each(|number| tracing::info!("flood {number}"));
            kill(logger, Signal::SIGKILL).unwrap();
        });
        assert_eq!(trainer(numbers(100), flood).run(&folder, Start::New).unwrap().restarts, 1);
        let log = log_of(folder.path());
        let counts = log
            .lines()
            .filter(|line| line.contains("lines were dropped"))
            .map(|line| line.split_whitespace().nth(1));
        let dropped: usize = counts.map(|count| count.unwrap().parse::<usize>().unwrap()).sum();
        // The epoch's own last line may have found the ring full too.
        assert!(dropped > 0 && (20_000..=20_001).contains(&(dropped + log.matches("INFO flood").count())));
        assert_eq!(results(folder.path()), undisturbed());
    }

    fn a_full_disk_is_one_error_and_the_last_checkpoint_stays_whole() {
        let disk = tempfile::tempdir().unwrap();
        succeeds(fork(|| {
            if !mount_private(disk.path(), 1) {
                return;
            }
            let (folder, filler) = (disk.path().join("run"), disk.path().join("filler"));
            let fill = once_at(30, || assert!(std::fs::write(&filler, vec![0; 2 << 20]).is_err()));
            let error = trainer(numbers(100), fill).run(&folder, Start::New).unwrap_err();
            let is_clear = error.to_string().contains("No space left")
                && error.to_string().contains(folder.to_str().unwrap());
            assert!(error.kind() == ErrorKind::Io && is_clear, "{error}");
            std::fs::remove_file(&filler).unwrap();
            let resumed =
                trainer(numbers(100), |_| ()).on_event(|event| assert!(!matches!(event, Event::Warning(_))));
            resumed.run(&folder, Start::Resume).unwrap();
            assert_eq!(results(&folder), undisturbed());
        }));
    }
);
