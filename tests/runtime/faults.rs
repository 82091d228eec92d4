//! Bad samples and dying workers.

use std::time::Duration;

use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::getpid;
use ringfeed::{Error, ErrorKind, Loader, LoaderBuilder, OnError};

use crate::support::*;

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(8).shuffle(true).workers(2)
}

fn undisturbed(len: usize) -> Vec<Rows> {
    all_rows(options().workers(0).open(numbers(len)).unwrap().epoch())
}

/// A data set of 300 samples, of which number 237 does `deed`.
fn with_bad_sample(deed: impl Fn() + Send + 'static) -> Numbers {
    hooked(300, move |index| {
        if index == 237 {
            deed();
        }
        Ok(())
    })
}

/// The one error of an epoch whose other batches all arrive.
fn only_error(mut loader: Loader) -> Error {
    let (good, mut bad): (Vec<_>, Vec<_>) = loader.epoch().partition(Result::is_ok);
    assert_eq!((good.len() as u64 + 1, bad.len()), (loader.batches_per_epoch(), 1), "{bad:?}");
    bad.remove(0).unwrap_err()
}

#[track_caller]
fn assert_blames_237(error: &Error, words: &str) {
    assert_eq!((error.kind(), error.sample()), (ErrorKind::Sample, Some(237)), "{error}");
    assert!(
        error.to_string().contains("sample 237 (cats/237.jpg)") && error.to_string().contains(words),
        "{error}"
    );
}

tests!(
    fn an_error_or_a_panic_reaches_the_consumer_with_its_index() {
        for workers in [0, 2] {
            let failing = hooked(300, |index| if index == 237 { Err("no such file".into()) } else { Ok(()) });
            assert_blames_237(
                &only_error(options().workers(workers).open(failing).unwrap()),
                "failed: no such file",
            );
            let panicking = with_bad_sample(|| std::panic::resume_unwind(Box::new("out of bounds")));
            assert_blames_237(
                &only_error(options().workers(workers).open(panicking).unwrap()),
                "panicked: out of bounds",
            );
        }
    }

    fn a_sample_that_always_crashes_is_named_after_three_tries() {
        assert_blames_237(
            &only_error(options().open(with_bad_sample(crash)).unwrap()),
            "died of SIGSEGV 3 times",
        );
        let exiting = with_bad_sample(|| std::process::exit(0));
        assert_blames_237(&only_error(options().open(exiting).unwrap()), "exited (status 0) 3 times");
    }

    fn a_sample_that_always_hangs_is_named_after_its_deadlines() {
        let loader = options().deadline(Duration::from_millis(500)).open(with_bad_sample(|| hang())).unwrap();
        assert_blames_237(&only_error(loader), "passed its deadline of 500ms");
    }

    fn a_sample_that_hangs_once_costs_nothing() {
        let tries = Counter::new();
        let data = with_bad_sample(move || {
            if tries.bump() == 0 {
                hang()
            }
        });
        let mut loader = options().deadline(Duration::from_millis(500)).open(data).unwrap();
        assert_eq!(all_rows(loader.epoch()), undisturbed(300));
        assert!(loader.restarts() >= 1);
    }

    fn a_worker_that_somebody_suspended_is_replaced() {
        let mut loader =
            options().workers(1).deadline(Duration::from_millis(500)).open(numbers(300)).unwrap();
        kill(find(getpid(), "rf:prefetch-0"), Signal::SIGSTOP).unwrap();
        assert_eq!(all_rows(loader.epoch()), undisturbed(300));
        assert!(loader.restarts() >= 1);
    }

    fn a_killed_prefetcher_leaves_the_stream_unchanged() {
        let mut loader = options().open(Numbers { width: 20_000, ..numbers(800) }).unwrap();
        let mut seen = Vec::new();
        for (number, batch) in loader.epoch().enumerate() {
            seen.push(rows(&batch.unwrap()));
            kill_own(["rf:prefetch-0", "rf:prefetch-1"][number % 2]);
        }
        assert_eq!(seen, undisturbed(800));
        eventually("every kill is counted", || loader.restarts() == 100);
    }

    fn kills_in_the_middle_of_a_sample_do_not_get_it_skipped() {
        let tries = Counter::new();
        let data = with_bad_sample(move || {
            if tries.bump() < 20 {
                raise(Signal::SIGKILL).unwrap()
            }
        });
        let mut loader = options().on_error(OnError::Skip(5)).open(data).unwrap();
        assert_eq!(all_rows(loader.epoch()), undisturbed(300));
        assert_eq!((loader.restarts(), loader.state().skipped().len()), (20, 0));
    }

    fn a_sample_that_is_always_killed_ends_in_an_error_and_not_in_a_loop() {
        let data = with_bad_sample(|| raise(Signal::SIGKILL).unwrap());
        let mut loader = options().on_error(OnError::Skip(5)).open(data).unwrap();
        let (good, bad): (Vec<_>, Vec<_>) = loader.epoch().partition(Result::is_ok);
        let is_clear = |error: &Error| {
            error.to_string().contains("sample 237") && error.to_string().contains("out of memory")
        };
        assert!(matches!(&bad[..], [Err(error)] if is_clear(error)), "{bad:?}");
        // The sample is not proven bad, so its batch is still to come.
        let mut resumed = options().resume(loader.state()).open(numbers(300)).unwrap();
        assert_eq!(all_rows(good.into_iter().chain(resumed.epoch())), undisturbed(300));
    }

    fn a_skipped_sample_gets_the_same_substitute_however_it_failed() {
        let epoch = |workers, data| {
            let mut loader = options().workers(workers).on_error(OnError::Skip(1)).open(data).unwrap();
            let batches = all_rows(loader.epoch());
            assert!(loader.state().skipped().eq([237]));
            batches.concat()
        };
        let skipping = epoch(0, hooked(300, |index| if index == 237 { Err("bad".into()) } else { Ok(()) }));
        assert_eq!(epoch(3, with_bad_sample(crash)), skipping);
        let changed: Vec<_> =
            undisturbed(300).concat().into_iter().zip(&skipping).filter(|(was, is)| was != *is).collect();
        assert!(skipping.len() == 300 && matches!(changed[..], [((237, _), _)]), "{changed:?}");
    }

    fn skipping_ends_with_its_budget() {
        let every_tenth = || hooked(50, |index| if index % 10 == 0 { Err("bad".into()) } else { Ok(()) });
        let mut enough = options().on_error(OnError::Skip(5)).open(every_tenth()).unwrap();
        (0..3).for_each(|_| assert_eq!(all_rows(enough.epoch()).concat().len(), 50));

        let lowered = options().on_error(OnError::Skip(4)).resume(enough.state()).open(every_tenth());
        assert!(lowered.unwrap_err().to_string().contains("skipped 5 samples, more than the budget of 4"));

        let mut short = options().on_error(OnError::Skip(4)).open(every_tenth()).unwrap();
        let error = short.epoch().find_map(Result::err).unwrap();
        assert!(error.to_string().contains("4 others were skipped already"), "{error}");

        let mut hopeless =
            options().on_error(OnError::Skip(100)).open(hooked(5, |_| Err("bad".into()))).unwrap();
        assert!(
            hopeless
                .epoch()
                .next()
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("no sample of the data set can be read")
        );
    }
);
