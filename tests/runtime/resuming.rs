//! What a saved state accepts, and what it refuses.

use std::collections::{HashMap, HashSet};
use std::marker::PhantomData;
use std::path::Path;

use ringfeed::{
    BoxError, DType, Delivery, Emitter, Layout, Loader, LoaderBuilder, LoaderState, Preprocess, Result,
    Source,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::*;

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(4).workers(0)
}

fn stored(state: &LoaderState) -> LoaderState {
    let as_json = serde_json::from_str(&serde_json::to_string(state).unwrap()).unwrap();
    let as_bytes = postcard::from_bytes(&postcard::to_stdvec(state).unwrap()).unwrap();
    assert_eq!([&as_json, &as_bytes], [state; 2]);
    as_json
}

fn tokens(path: &Path, values: impl Iterator<Item = u16>) -> Source {
    std::fs::write(path, values.flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    Source::tokens([path], DType::U16, 100, 100).open().unwrap()
}

/// One empty sample for each item.
struct Count<T>(PhantomData<T>);

impl<T: Serialize + DeserializeOwned> Preprocess for Count<T> {
    type Item = T;

    fn layout(&self) -> Layout {
        Layout::new().field::<u8>("zero", &[])
    }

    fn process(&self, _: T, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        Ok(samples.push()?.set("zero", &[0u8])?)
    }
}

/// The items' positions in up to `batches` batches, and the state after them.
fn streamed<T: Serialize + DeserializeOwned + Send + 'static>(
    options: &LoaderBuilder,
    items: impl Iterator<Item = T>,
    batches: usize,
) -> Result<(Vec<u64>, LoaderState)> {
    let (mut stream, mut positions) = (options.stream(items, Count(PhantomData))?, Vec::new());
    for batch in stream.by_ref().take(batches) {
        positions.extend(batch?.indices());
    }
    Ok((positions, stored(&stream.state())))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.starts_with("cannot resume") && message.contains(words), "{message}");
}

tests!(
    fn a_state_follows_a_source_that_moved_and_is_refused_on_one_that_was_rewritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tokens.bin");
        let mut loader = options().open(tokens(&path, 0..9000)).unwrap();
        loader.set_epoch(1).unwrap();
        loader.epoch().next().unwrap().unwrap();
        let rewritten = tokens(&path, (0..5000).chain((5000..9000).rev()));
        let state = stored(&loader.state());
        assert_refused(options().resume(state.clone()).open(rewritten.clone()), "files have changed");
        let next =
            |loader: Result<Loader>| loader.unwrap().epoch().next().unwrap().unwrap().indices().to_vec();
        let moved = tokens(&folder.path().join("moved.bin"), 0..9000);
        assert_eq!(next(options().resume(state.clone()).open(moved)), [4, 5, 6, 7]);
        assert_eq!(next(options().resume_unchecked(state).open(rewritten)), [4, 5, 6, 7]);
    }

    fn a_state_of_format_1_resumes_from_a_format_that_names_no_fields() {
        // The version, the sampler, the epoch, the next batch, two empty sets, and the user's own next value.
        let bytes = [1, 20, 8, 1, 0, 5, 1, 3, 1, 0, 0, 77];
        let (state, after): (LoaderState, u8) = postcard::from_bytes(&bytes).unwrap();
        let expected: Vec<Rows> =
            serde_json::from_str(include_str!("../fixtures/loader-rows-v1.json")).unwrap();
        let options = options().batch_size(8).shuffle(true).seed(5).resume(stored(&state));
        assert_eq!((all_rows(options.open(numbers(20)).unwrap().epoch()), after), (expected, 77));
    }

    fn a_state_is_refused_at_another_world_size_and_after_first_ready_delivery_at_another_rank() {
        let state = |delivery| {
            let mut loader = options().shard(0, 2).delivery(delivery).open(numbers(40)).unwrap();
            loader.epoch().next().unwrap().unwrap();
            stored(&loader.state())
        };
        let resumed = |state, rank, world| options().shard(rank, world).resume(state).open(numbers(40));
        assert_refused(resumed(state(Delivery::Ordered), 0, 3), "world size was 2");
        assert_refused(resumed(state(Delivery::FirstReady), 1, 2), "rank 0's");
        assert_eq!(resumed(state(Delivery::FirstReady), 0, 2).unwrap().epoch().count(), 4);
        let (_, state) = streamed(&options().shard(0, 2), 0..40, 1).unwrap();
        assert_refused(streamed(&options().resume(state), 0..40, 1), "world size was 2");
    }

    fn a_replay_that_differs_from_what_was_delivered_is_an_error() {
        for workers in [0, 2] {
            let options = options().workers(workers);
            let (_, state) = streamed(&options, 0..40, 3).unwrap();
            let resuming = options.clone().resume(state.clone());
            assert_refused(streamed(&resuming, [1, 0].into_iter().chain(2..40), 1), "batch 0");
            assert_refused(streamed(&resuming, (0..11).chain(12..40), 1), "batch 2");
            assert_refused(streamed(&resuming, 0..10, 1), "resume_unchecked");
            // A state that is saved again before any batch still knows what was delivered.
            assert_eq!(streamed(&resuming, 0..40, 0).unwrap().1, state);
            assert!(streamed(&resuming, 0..40, 99).unwrap().0.into_iter().eq(12..40));
            assert_eq!(streamed(&options.resume_unchecked(state), 7..47, 1).unwrap().0, [12, 13, 14, 15]);
        }
    }

    fn a_live_source_is_not_drained_before_it_is_refused() {
        let (_, state) = streamed(&options(), 0u32.., 100).unwrap();
        let mut live = 400u32..;
        assert_refused(streamed(&options().resume(state), live.by_ref(), 1), "batch 0");
        assert_eq!(live.next(), Some(404));
    }

    fn any_rank_checks_a_replay_and_the_order_of_maps_and_sets_changes_nothing() {
        let records = |shift: u32| {
            (0..40u32).map(move |item| {
                let counts: HashMap<_, _> = (0..9).map(|key| (key.to_string(), (key + shift) % 9)).collect();
                (counts, HashSet::<_>::from_iter(item..item + 9))
            })
        };
        let (_, state) = streamed(&options().shard(1, 2), records(0), 2).unwrap();
        let other_rank = options().shard(0, 2).resume(state);
        assert_eq!(streamed(&other_rank, records(0), 1).unwrap().0, [16, 18, 20, 22]);
        assert_refused(streamed(&other_rank, records(1), 1), "batch 0");
    }
);
