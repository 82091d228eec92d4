//! Streams.

use std::cell::Cell;

use nix::unistd::getpid;
use ringfeed::{Batch, BoxError, Emitter, Layout, Loader, LoaderBuilder, OnError, Preprocess};

use crate::support::*;

/// Item `n` gives `n % 5` samples, or 3,000 if it is 42. `hook` runs after they are written.
struct Repeat(fn(u32) -> Result<(), BoxError>);

const PLAIN: Repeat = Repeat(|_| Ok(()));

fn samples_of(item: u32) -> impl Iterator<Item = (u32, u16)> {
    (0..if item == 42 { 3000 } else { item as u16 % 5 }).map(move |copy| (item, copy))
}

impl Preprocess for Repeat {
    type Item = u32;

    fn layout(&self) -> Layout {
        Layout::new().field::<u32>("item", &[]).field::<u16>("copy", &[])
    }

    fn process(&self, item: u32, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        for (item, copy) in samples_of(item) {
            let mut sample = samples.push()?;
            sample.set("item", &[item])?;
            sample.set("copy", &[copy])?;
        }
        self.0(item)
    }
}

fn samples(batches: impl Iterator<Item = ringfeed::Result<Batch>>) -> Vec<(u32, u16)> {
    let pairs = |batch: Batch| {
        let items = batch.slice::<u32>("item").unwrap();
        assert!(
            !batch.is_empty()
                && items.iter().map(|&item| u64::from(item)).eq(batch.indices().iter().copied())
        );
        Vec::from_iter(items.iter().copied().zip(batch.slice("copy").unwrap().iter().copied()))
    };
    batches.map(Result::unwrap).flat_map(pairs).collect()
}

fn expected(items: impl Iterator<Item = u32>) -> Vec<(u32, u16)> {
    items.flat_map(samples_of).collect()
}

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(3).workers(2)
}

tests!(
    fn an_item_gives_any_number_of_samples_and_the_end_dismisses_the_workers() {
        for (workers, batch_size) in [(0, 3), (1, 1), (3, 7)] {
            let mut stream = options().workers(workers).batch_size(batch_size).stream(0..100, PLAIN).unwrap();
            assert_eq!(samples(&mut stream), expected(0..100));
            eventually("the poison pills have worked", || descendants(getpid()).is_empty());
            assert!(stream.next().is_none());
        }
        assert_eq!(options().stream(0..0, PLAIN).unwrap().count(), 0);
        assert_eq!(samples(options().drop_last(true).stream(0..8, PLAIN).unwrap()), expected(0..6));
    }

    fn an_endless_stream_is_drawn_only_as_far_as_the_queue_reaches() {
        let drawn = Cell::new(0);
        let stream =
            options().prefetch(2).stream((0..).inspect(|_| drawn.set(drawn.get() + 1)), PLAIN).unwrap();
        for (taken, batch) in (1..=200).zip(stream) {
            assert_eq!(batch.unwrap().number() + 1, taken);
            assert!(drawn.get() <= 3 * (taken + 2 * 2));
        }
    }

    fn killed_workers_leave_a_stream_unchanged() {
        let stream = options().stream(0..90, PLAIN).unwrap();
        assert_eq!(samples(stream.inspect(|_| kill_own("rf:prefetch-0"))), expected(0..90));
    }

    fn a_bad_item_is_named_or_skipped_with_all_its_samples() {
        let failing = || Repeat(|item| if item == 13 { Err("bad".into()) } else { Ok(()) });
        let crashing = || {
            Repeat(|item| {
                Ok(()).inspect(|()| {
                    if item == 13 {
                        crash()
                    }
                })
            })
        };
        for make in [failing, crashing] {
            let errors: Vec<_> = options().stream(0..30, make()).unwrap().filter_map(Result::err).collect();
            assert!(
                matches!(&errors[..], [error] if error.sample() == Some(13) && error.to_string().contains("item 13"))
            );
            let skipping = options().on_error(OnError::Skip(1)).stream(0..30, make()).unwrap();
            assert_eq!(samples(skipping), expected((0..30).filter(|&item| item != 13)));
        }
    }

    fn a_sharded_stream_resumes_where_it_stopped() {
        let mut stream = options().shard(1, 2).stream(0..100, PLAIN).unwrap();
        let mut seen = samples(stream.by_ref().take(4));
        seen.extend(samples(
            options().shard(1, 2).workers(1).resume(stream.state()).stream(0..100, PLAIN).unwrap(),
        ));
        assert_eq!(seen, expected((1..100).step_by(2)));
    }
);
