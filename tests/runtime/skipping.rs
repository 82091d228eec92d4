//! What is skipped, what is not, and what takes a skipped sample's place.

use std::io;
use std::path::Path;

use nix::sys::signal::{Signal, raise};
use ringfeed::{
    Batch, BoxError, Emitter, ErrorKind, Importance, Layout, Loader, LoaderBuilder, Model, OnError,
    ParameterServer, Preprocess, Score, Source, Start, Strategy, Trainer,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(4).workers(2).on_error(OnError::Skip(100))
}

fn with_bad(len: usize, bad: &'static [usize]) -> Numbers {
    hooked(len, |index| if bad.contains(&index) { Err("torn".into()) } else { Ok(()) })
}

fn indices(batches: &[Rows]) -> Vec<Vec<u64>> {
    batches.iter().map(|rows| rows.iter().map(|&(index, _)| index).collect()).collect()
}

fn os_error(errno: i32) -> io::Error {
    io::Error::from_raw_os_error(errno)
}

#[derive(Debug, thiserror::Error)]
#[error("cannot load the photo")]
struct Context(#[source] io::Error);

/// One sample for each item. Item 5 fails with `EIO`.
struct Flaky;

impl Preprocess for Flaky {
    type Item = u32;

    fn layout(&self) -> Layout {
        Layout::new().field::<u32>("item", &[])
    }

    fn process(&self, item: u32, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        samples.push()?.set("item", &[item])?;
        if item == 5 { Err(Context(os_error(libc::EIO)).into()) } else { Ok(()) }
    }
}

/// A sample's loss is its index.
struct IndexLoss;

impl Model for IndexLoss {
    fn parameter_count(&self) -> usize {
        1
    }

    fn initialize(&self, _: u64, _: &mut [f32]) {}

    fn gradient(&mut self, _: &[f32], batch: &Batch, gradient: &mut [f32]) -> Result<Score, BoxError> {
        gradient.fill(1.0);
        self.evaluate(&[], batch)
    }

    fn evaluate(&mut self, _: &[f32], batch: &Batch) -> Result<Score, BoxError> {
        Ok(Score::new(batch.indices().iter().sum::<u64>() as f64 / batch.len() as f64))
    }
}

fn metrics(folder: &Path, name: &str) -> Vec<f64> {
    let lines = std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    let value = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()[name].as_f64();
    lines.lines().filter_map(value).collect()
}

tests!(
    fn an_unshuffled_pass_leaves_bad_samples_out_and_changes_no_other() {
        const BAD: &[usize] = &[1, 2, 4, 5, 6, 7, 11, 16];
        let mut sound = all_rows(options().open(numbers(17)).unwrap().epoch());
        sound.iter_mut().for_each(|rows| rows.retain(|&(index, _)| !BAD.contains(&(index as usize))));
        sound.retain(|rows| !rows.is_empty());
        let crashing = hooked(17, |index| {
            if index == 1 {
                crash();
            }
            if BAD.contains(&index) { Err("torn".into()) } else { Ok(()) }
        });
        for (workers, data) in [(0, with_bad(17, BAD)), (2, crashing)] {
            let mut loader = options().workers(workers).open(data).unwrap();
            assert_eq!(all_rows(loader.epoch()), sound);
            assert_eq!(indices(&all_rows(loader.epoch())), [&[0, 3][..], &[8, 9, 10], &[12, 13, 14, 15]]);
            assert_eq!((loader.state().epoch(), loader.state().skipped().len()), (2, BAD.len()));
        }
    }

    fn ranks_get_equally_many_batches_although_one_has_no_good_sample() {
        let share = |rank| {
            let loader = options().batch_size(2).shard(rank, 2).open(with_bad(8, &[1, 3, 4]));
            indices(&all_rows(loader.unwrap().epoch()))
        };
        assert_eq!([share(0), share(1)], [[vec![0, 2], vec![6]], [vec![], vec![5, 7]]]);
    }

    fn an_unshuffled_pass_with_no_good_sample_is_an_error() {
        let errors: Vec<_> = options().open(with_bad(5, &[0, 1, 2, 3, 4])).unwrap().epoch().collect();
        assert!(matches!(&errors[..], [Err(error)] if error.to_string().contains("no sample")), "{errors:?}");
    }

    fn only_an_error_that_says_missing_or_damaged_is_skipped() {
        type Case = (fn() -> BoxError, Option<i32>);
        let cases: [Case; 12] = [
            (|| os_error(libc::ENOENT).into(), None),
            (|| Context(os_error(libc::EISDIR)).into(), None),
            (|| os_error(libc::ELOOP).into(), None),
            (|| io::Error::from(io::ErrorKind::UnexpectedEof).into(), None),
            (|| io::Error::new(io::ErrorKind::InvalidInput, "corrupt deflate stream").into(), None),
            (|| os_error(libc::EMFILE).into(), Some(libc::EMFILE)),
            (|| os_error(libc::EACCES).into(), Some(libc::EACCES)),
            (|| Context(os_error(libc::ESTALE)).into(), Some(libc::ESTALE)),
            (|| io::Error::other(os_error(libc::EIO)).into(), Some(libc::EIO)),
            (|| io::Error::new(os_error(libc::ESTALE).kind(), "cats/5.jpg").into(), Some(libc::ESTALE)),
            (|| nix::Error::ENFILE.into(), Some(libc::ENFILE)),
            (|| Vec::<u8>::new().try_reserve(usize::MAX).unwrap_err().into(), Some(libc::ENOMEM)),
        ];
        for (make, errno) in cases {
            let data = hooked(8, move |index| if index == 5 { Err(make()) } else { Ok(()) });
            let mut loader = options().workers(0).open(data).unwrap();
            let error = loader.epoch().find_map(Result::err);
            assert_eq!(error.map(|error| error.raw_os_error().unwrap()), errno, "{}", make());
            assert_eq!(loader.state().skipped().len(), usize::from(errno.is_none()));
        }
    }

    fn the_source_of_a_workers_error_is_its_io_error() {
        for (errno, kind) in [(libc::ENOENT, ErrorKind::Sample), (libc::EMFILE, ErrorKind::Io)] {
            let data = hooked(8, move |_| Err(Context(os_error(errno)).into()));
            let mut loader = options().workers(1).on_error(OnError::Fail).open(data).unwrap();
            let error = loader.epoch().find_map(Result::err).unwrap();
            let source = std::error::Error::source(&error).unwrap().downcast_ref::<io::Error>().unwrap();
            assert_eq!((error.kind(), source.raw_os_error()), (kind, Some(errno)));
        }
    }

    fn the_epoch_goes_on_whole_once_the_system_has_recovered() {
        for (workers, shuffle) in [(0, false), (2, false), (2, true)] {
            let (recovered, options) = (Counter::new(), options().workers(workers).shuffle(shuffle));
            let data = hooked(40, move |index| match recovered.get() {
                0 if index >= 8 => Err(os_error(libc::EIO).into()),
                _ => Ok(()),
            });
            let mut loader = options.open(data).unwrap();
            let (good, bad): (Vec<_>, Vec<_>) = loader.epoch().partition(Result::is_ok);
            let [Err(error)] = &bad[..] else { panic!("{bad:?}") };
            assert_eq!((error.kind(), error.sample()), (ErrorKind::Io, None));
            assert!(error.to_string().contains(".jpg) failed: Input/output error"), "{error}");
            recovered.bump();
            let expected = all_rows(options.open(numbers(40)).unwrap().epoch());
            assert_eq!(all_rows(good.into_iter().chain(loader.epoch())), expected);
            assert_eq!(loader.state().skipped().len(), 0);
        }
    }

    fn a_bus_error_is_not_put_down_to_the_sample() {
        let data = hooked(4, |_| {
            nix::sys::prctl::set_dumpable(false).unwrap();
            // SAFETY: restores the default action, in place of the standard library's handler.
            unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
            Ok(raise(Signal::SIGBUS)?)
        });
        let mut loader = options().open(data).unwrap();
        let error = loader.epoch().next().unwrap().unwrap_err();
        assert_eq!((error.kind(), loader.state().skipped().len()), (ErrorKind::Io, 0), "{error}");
    }

    fn a_stream_stops_before_an_item_that_the_system_failed_on() {
        let mut stream = options().stream(0..20, Flaky).unwrap();
        assert_eq!(stream.next().unwrap().unwrap().indices(), [0, 1, 2, 3]);
        assert_eq!(stream.next().unwrap().unwrap_err().raw_os_error(), Some(libc::EIO));
        assert_eq!((stream.state().delivered(), stream.state().skipped().len()), (1, 0));
    }

    fn images_are_not_skipped_for_want_of_descriptors() {
        let images = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/images-v1/data");
        let mut loader = options().workers(0).open(Source::image_folder(images).open().unwrap()).unwrap();
        let mut seen = loader.epoch().next().unwrap().unwrap().indices().to_vec();
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        let errors = [loader.epoch().find_map(Result::err), Source::image_folder(images).open().err()];
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_eq!(errors.map(|error| error?.raw_os_error()), [Some(libc::EMFILE); 2]);
        seen.extend(loader.epoch().flat_map(|batch| batch.unwrap().indices().to_vec()));
        assert!(seen.into_iter().eq(0..10));
    }

    fn every_score_counts_each_good_sample_once_in_every_strategy() {
        const BAD: &[usize] = &[0, 1, 2, 3, 9, 22];
        let good = (0..23).filter(|index| !BAD.contains(index));
        let mean = good.sum::<usize>() as f64 / 17.0;
        let by_importance = Importance::new().block_size(4).exact(true);
        let strategies =
            [Strategy::single(), Strategy::sync(3), ParameterServer::new(2).into(), by_importance.into()];
        for (place, strategy) in strategies.into_iter().enumerate() {
            let folder = tempfile::tempdir().unwrap();
            let trainer = Trainer::new(IndexLoss, with_bad(23, BAD)).test(with_bad(23, BAD));
            let trainer = trainer.strategy(strategy).on_error(OnError::Skip(6));
            succeeds(fork(|| {
                trainer.batch_size(4).epochs(2).log_every(100).run(&folder, Start::New).unwrap();
            }));
            // The last strategy draws its batches at random, and its scorers go through the data.
            for name in ["test_loss", if place < 3 { "loss" } else { "scored/train_loss" }] {
                let found = metrics(folder.path(), name);
                let is_right = found.len() == 2 && found.iter().all(|loss| (loss - mean).abs() < 1e-9);
                assert!(is_right, "{name} of strategy {place} is {found:?}, not {mean}");
            }
        }
    }

    fn a_failure_of_the_system_ends_a_run_in_every_strategy() {
        let strategies =
            [Strategy::single(), Strategy::sync(2), ParameterServer::new(2).into(), Importance::new().into()];
        for strategy in strategies {
            let folder = tempfile::tempdir().unwrap();
            let data =
                hooked(9, |index| if index == 5 { Err(os_error(libc::ESTALE).into()) } else { Ok(()) });
            let trainer = Trainer::new(IndexLoss, data).strategy(strategy).on_error(OnError::Skip(9));
            succeeds(fork(|| {
                let error = trainer.epochs(100).run(&folder, Start::New).unwrap_err();
                assert_eq!(error.raw_os_error(), Some(libc::ESTALE), "{error}");
            }));
        }
    }
);
