//! The strategies with a model whose right result is known exactly.

use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::WaitStatus;
use nix::unistd::{Pid, getpid};
use ringfeed::{
    Batch, BoxError, ErrorKind, Event, Importance, Model, OnError, Optimizer, ParameterServer, Score, Start,
    Strategy, Trainer,
};

use crate::support::*;

const SAMPLES: usize = 203;
const BATCH: usize = 7;

/// Under `trainer`'s optimiser, each use of a sample adds 1 to its parameter. The hook sees each batch.
struct Tally<F>(F);

impl<F: FnMut(&Batch) -> f32> Model for Tally<F> {
    fn parameter_count(&self) -> usize {
        SAMPLES
    }

    fn initialize(&self, _: u64, parameters: &mut [f32]) {
        parameters.fill(0.0);
    }

    fn gradient(&mut self, _: &[f32], batch: &Batch, gradient: &mut [f32]) -> Result<Score, BoxError> {
        let size = self.0(batch);
        gradient.fill(0.0);
        batch.indices().iter().for_each(|&index| gradient[index as usize] -= size / batch.len() as f32);
        Ok(Score::new(size.into()))
    }

    fn evaluate(&mut self, _: &[f32], _: &Batch) -> Result<Score, BoxError> {
        Ok(Score::new(0.0))
    }
}

fn trainer<'a>(
    strategy: impl Into<Strategy>,
    data: Numbers,
    hook: impl FnMut(&Batch) -> f32,
) -> Trainer<'a, impl Model> {
    let optimizer = Optimizer::sgd(BATCH as f64);
    Trainer::new(Tally(hook), data).strategy(strategy).batch_size(BATCH).log_every(1).optimizer(optimizer)
}

fn counts(folder: &Path) -> Vec<f32> {
    let bytes = std::fs::read(folder.join("model.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    file.tensor("parameters")
        .unwrap()
        .data()
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f32::from_le_bytes(bytes))
        .collect()
}

fn metrics(folder: &Path) -> Vec<serde_json::Value> {
    let lines = std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn assert_each_counted(folder: &Path, epochs: u64) {
    let counts = counts(folder);
    assert!(counts.iter().all(|count| (count - epochs as f32).abs() < 0.1), "{counts:?}");
    let steps = metrics(folder).into_iter().map(|line| line["step"].as_u64().unwrap());
    assert!(steps.eq(1..=epochs * (SAMPLES / BATCH) as u64));
}

fn called(name: &str) -> Vec<Pid> {
    descendants(getpid()).into_iter().filter(|(_, found)| found.contains(name)).map(|(pid, _)| pid).collect()
}

/// Trains while `harm` is done to one process named `victim` after another, `times` in all, and then to
/// the end of an epoch. Returns the number of epochs.
fn harass(strategy: &Strategy, folder: &Path, victim: &str, (harm, times): (Signal, usize)) -> u64 {
    let (mut done, mut last) = (0, 0);
    let observe = |event: Event<'_>| {
        let Event::Progress(progress) = event else { return };
        if std::mem::replace(&mut last, progress.steps) == progress.steps || done > times {
            return;
        }
        let victims = called(victim);
        if done == times {
            done += 1;
            raise(Signal::SIGTERM).unwrap();
        } else if !victims.is_empty() && kill(victims[done % victims.len()], harm).is_ok() {
            done += 1;
        }
    };
    let make = |epochs| {
        trainer(strategy.clone(), numbers(SAMPLES), |_| 1.0).test(numbers(9)).epochs(epochs).log_every(1)
    };
    let summary = make(1_000_000).on_event(observe).run(folder, Start::New).unwrap();
    assert!(summary.restarts > 0 || harm == Signal::SIGSTOP && victim == "learner");
    let epochs = summary.progress.epochs + 2;
    make(epochs).run(folder, Start::Resume).unwrap();
    epochs
}

tests!(
    fn sync_uses_each_sample_once_an_epoch_whichever_learner_is_killed() {
        for learners in [3, 9] {
            let folder = tempfile::tempdir().unwrap();
            let epochs = harass(&Strategy::sync(learners), folder.path(), "learner", (Signal::SIGKILL, 9));
            assert_each_counted(folder.path(), epochs);
        }
    }

    fn no_committed_update_is_lost_or_repeated_when_the_server_is_killed_twenty_times() {
        let folder = tempfile::tempdir().unwrap();
        let epochs = harass(&ParameterServer::new(3).into(), folder.path(), "server", (Signal::SIGKILL, 20));
        assert_each_counted(folder.path(), epochs);
    }

    fn a_dead_or_stopped_learners_batch_is_handed_out_again() {
        for harm in [(Signal::SIGKILL, 10), (Signal::SIGSTOP, 2)] {
            let folder = tempfile::tempdir().unwrap();
            let epochs = harass(&ParameterServer::new(3).into(), folder.path(), "learner", harm);
            assert_each_counted(folder.path(), epochs);
        }
    }

    fn a_server_that_stops_answering_is_killed_before_another_writes() {
        let (folder, strategy) =
            (tempfile::tempdir().unwrap(), ParameterServer::new(2).timeout(Duration::from_millis(300)));
        let epochs = harass(&strategy.into(), folder.path(), "server", (Signal::SIGSTOP, 3));
        assert_each_counted(folder.path(), epochs);
    }

    fn a_gradient_over_the_staleness_bound_is_refused_and_its_batch_still_counts() {
        let folder = tempfile::tempdir().unwrap();
        trainer(ParameterServer::new(4).max_staleness(1), numbers(SAMPLES), |_| {
            std::thread::sleep(Duration::from_millis(1));
            1.0
        })
        .epochs(5)
        .run(folder.path(), Start::New)
        .unwrap();
        assert_each_counted(folder.path(), 5);
        let lines = metrics(folder.path());
        assert_eq!(lines.iter().map(|line| line["staleness/max"].as_u64().unwrap()).max(), Some(1));
        assert!(lines.last().unwrap()["staleness/refused"].as_u64() > Some(0));
    }

    fn any_strategy_continues_what_a_parameter_server_left_half_done() {
        let folder = tempfile::tempdir().unwrap();
        // One learner keeps batch 3 while the other passes it, so the ledger has a gap.
        let owner = getpid();
        let hook = move |batch: &Batch| {
            match batch.number() {
                3 => std::thread::sleep(Duration::from_secs(2)),
                10 => kill(owner, Signal::SIGTERM).unwrap(),
                _ => {}
            }
            1.0
        };
        let summary = trainer(ParameterServer::new(2), numbers(SAMPLES), hook).run(folder.path(), Start::New);
        assert!((9..29).contains(&summary.unwrap().progress.steps));
        trainer(Strategy::sync(2), numbers(SAMPLES), |_| 1.0).run(folder.path(), Start::Resume).unwrap();
        assert_each_counted(folder.path(), 1);
    }

    fn importance_is_unbiased_with_any_model_though_it_prefers_large_gradients_and_scorers_die() {
        let size = |index: u64| if index < 20 { 30.0 } else { 1.0 };
        let options =
            Importance::new().scorers(2).block_size(10).smoothing(1.0).stale_after_steps(15).min_usable(0.1);
        let (folder, scored) = (tempfile::tempdir().unwrap(), Counter::new());
        // The learner waits for a tenth of the norms at each of 580 refreshes, so all 20 kills happen.
        let hook = move |batch: &Batch| {
            let is_scorer = nix::sys::prctl::get_name().unwrap().to_string_lossy().contains("scorer");
            if is_scorer && matches!(scored.bump(), count @ 1..=6000 if count % 300 == 0) {
                raise(Signal::SIGKILL).unwrap();
            }
            size(batch.indices()[0])
        };
        let trainer = trainer(options.wait(true), numbers(SAMPLES), hook).epochs(400).log_every(29);
        assert!(trainer.run(folder.path(), Start::New).unwrap().restarts >= 19);
        let shares: Vec<_> =
            counts(folder.path()).iter().zip(0..).map(|(sum, index)| sum / 400.0 / size(index)).collect();
        for group in [&shares[..20], &shares[20..]] {
            assert!((group.iter().sum::<f32>() / group.len() as f32 - 1.0).abs() < 0.05, "{shares:?}");
        }
        assert!(shares.iter().all(|share| (0.4..1.8).contains(share)), "{shares:?}");
        assert!(metrics(folder.path()).iter().any(|line| line["weights/entropy"].as_f64().unwrap() < 0.9));
    }

    fn a_score_that_is_not_finite_stops_the_run_and_names_the_example() {
        let folder = tempfile::tempdir().unwrap();
        let hook = |batch: &Batch| if batch.indices() == [77] { f32::NAN } else { 1.0 };
        let error = trainer(Importance::new().exact(true), numbers(SAMPLES), hook)
            .run(folder.path(), Start::New)
            .unwrap_err();
        assert!(error.kind() == ErrorKind::Model && error.to_string().contains("train sample 77"), "{error}");
    }

    fn a_bad_sample_is_named_or_skipped_in_every_strategy() {
        for strategy in [Strategy::sync(2), ParameterServer::new(2).into(), Importance::new().into()] {
            let folder = tempfile::tempdir().unwrap();
            let data = || hooked(SAMPLES, |index| if index == 77 { Err("torn".into()) } else { Ok(()) });
            let make = || trainer(strategy.clone(), data(), |_| 1.0).epochs(30);
            let status = wait(fork(|| {
                assert_eq!(make().run(folder.path(), Start::New).unwrap_err().sample(), Some(77))
            }));
            assert!(matches!(status, WaitStatus::Exited(_, 0)));
            make().on_error(OnError::Skip(1)).run(folder.path(), Start::Resume).unwrap();
            assert_eq!(counts(folder.path())[77], 0.0);
        }
    }
);
