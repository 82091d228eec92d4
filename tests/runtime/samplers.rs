//! Samplers of the user's own, and the weighted one.

use std::collections::BTreeSet;

use nix::sys::signal::{Signal, raise};
use ringfeed::{
    BoxError, Delivery, Loader, LoaderBuilder, LoaderState, OnError, Result, Sampler, WeightedSampler,
};

use crate::support::*;

type List = fn(u64) -> Vec<usize>;

/// A sampler whose list depends only on the epoch.
struct Listed {
    list: List,
    is_shuffled: bool,
}

impl Sampler for Listed {
    fn indices(&self, _: usize, epoch: u64, _: u64) -> Result<Vec<usize>, BoxError> {
        Ok((self.list)(epoch))
    }

    fn is_shuffled(&self) -> bool {
        self.is_shuffled
    }
}

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(4).workers(2)
}

fn listed(list: List) -> LoaderBuilder {
    options().sampler(Listed { list, is_shuffled: false })
}

/// 50 draws from 30 samples, of which every third has the weight 0.
fn weighted() -> LoaderBuilder {
    options().sampler(WeightedSampler::new((0..30).map(|index| index % 3), 50).unwrap())
}

fn indices(loader: &mut Loader) -> Vec<Vec<u64>> {
    let batches = all_rows(loader.epoch());
    batches.iter().map(|rows| rows.iter().map(|&(index, _)| index).collect()).collect()
}

fn stored(state: &LoaderState) -> LoaderState {
    let as_json = serde_json::from_str(&serde_json::to_string(state).unwrap()).unwrap();
    let (as_bytes, after) = postcard::from_bytes(&postcard::to_stdvec(&(state, 77u8)).unwrap()).unwrap();
    assert_eq!(([&as_json, &as_bytes], after), ([state; 2], 77u8));
    as_json
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

tests!(
    fn batches_follow_the_samplers_list_for_each_epoch() {
        let options = listed(|epoch| vec![9, 9, 3, 0, 7, epoch as usize]);
        let mut loader = options.open(numbers(10)).unwrap();
        assert_eq!(loader.batches_per_epoch(), 2);
        for epoch in 0..4 {
            assert_eq!(indices(&mut loader), [vec![9, 9, 3, 0], vec![7, epoch]]);
        }
        loader.set_epoch(2).unwrap();
        assert_eq!(indices(&mut loader)[1], [7, 2]);
        assert_eq!(indices(&mut options.drop_last(true).open(numbers(10)).unwrap()), [[9, 9, 3, 0]]);
    }

    fn ranks_share_a_samplers_list_evenly() {
        let options = listed(|_| vec![8, 6, 4, 2, 0]).batch_size(2);
        let share = |rank| indices(&mut options.clone().shard(rank, 2).open(numbers(10)).unwrap());
        assert_eq!([share(0), share(1)], [[vec![8, 4], vec![0]], [vec![6, 2], vec![8]]]);
    }

    fn weighted_batches_are_the_same_whatever_the_workers_kills_or_resumes() {
        let mut plain = weighted().workers(0).open(numbers(30)).unwrap();
        let epochs = [(); 3].map(|()| all_rows(plain.epoch()));
        assert!(epochs[0] != epochs[1] && epochs.concat().concat().iter().all(|(index, _)| index % 3 != 0));
        assert_ne!(all_rows(weighted().seed(1).open(numbers(30)).unwrap().epoch()), epochs[0]);

        let reads = Counter::new();
        let dying = hooked(30, move |_| {
            if reads.bump() % 45 == 20 {
                raise(Signal::SIGKILL)?;
            }
            Ok(())
        });
        let mut loader = weighted().workers(3).open(dying).unwrap();
        assert_eq!(all_rows(loader.epoch()), epochs[0]);
        let between = stored(&loader.state());
        assert_eq!(all_rows(loader.epoch().take(11)), epochs[1][..11]);
        assert!(loader.restarts() >= 2);
        let inside = stored(&loader.state());

        let mut resumed = weighted().resume(inside).open_with(|len| Ok(numbers(len)), 30).unwrap();
        kill_own("rf:prefetch-1");
        assert_eq!(all_rows(resumed.epoch()), epochs[1][11..]);
        assert_eq!(all_rows(resumed.epoch()), epochs[2]);
        let mut resumed =
            weighted().delivery(Delivery::FirstReady).resume(between).open(numbers(30)).unwrap();
        assert_eq!(BTreeSet::from_iter(all_rows(resumed.epoch())), BTreeSet::from_iter(epochs[1].clone()));
    }

    fn draws_follow_the_weights() {
        let weights = [0.0, 1e300, 3e300, 0.0, 6e300, 0.0];
        let chi_squared = |draws: Vec<usize>| {
            let count = |index| draws.iter().filter(|&&drawn| drawn == index).count() as f64;
            assert_eq!(count(1) + count(2) + count(4), 5000.0);
            [(1, 500.0), (2, 1500.0), (4, 3000.0)].map(|(index, due)| (count(index) - due).powi(2) / due)
        };
        let repeating = WeightedSampler::new(weights, 5000).unwrap().indices(6, 0, 0).unwrap();
        let distinct = WeightedSampler::without_replacement(weights, 3).unwrap();
        let first_draw = |seed| {
            let draws = distinct.indices(6, 0, seed).unwrap();
            assert_eq!(BTreeSet::from_iter(draws.clone()), [1, 2, 4].into());
            draws[0]
        };
        for draws in [repeating, (0..5000).map(first_draw).collect()] {
            // The 99.9th percentile for 2 degrees of freedom is 13.8.
            assert!(chi_squared(draws).iter().sum::<f64>() < 13.8);
        }
    }

    fn a_state_is_refused_for_another_sampler() {
        let state = |options: LoaderBuilder, batches| {
            let mut loader = options.workers(0).open(numbers(30)).unwrap();
            loader.epoch().take(batches).for_each(drop);
            stored(&loader.state())
        };
        let other = options().sampler(WeightedSampler::new([1.0; 30], 50).unwrap());
        for batches in [0, 2, 13] {
            let saved = state(weighted(), batches);
            assert_fails(other.clone().resume(saved.clone()).open(numbers(30)), "other indices for epoch 0");
            assert_fails(options().resume(saved.clone()).open(numbers(50)), "saved with a sampler");
            assert_fails(weighted().seed(1).resume(saved.clone()).open(numbers(30)), "the seed was 0");
            let resumed = other.clone().resume_unchecked(saved.clone()).open(numbers(30)).unwrap();
            assert_eq!(resumed.state().delivered(), saved.delivered());
        }
        let all = || listed(|_| Vec::from_iter(0..30));
        assert_fails(all().resume(state(options(), 1)).open(numbers(30)), "saved without a sampler");
        assert_fails(all().resume(state(all(), 1)).open(numbers(31)), "another length");

        let mut loader = listed(|epoch| vec![epoch as usize; 8]).open(numbers(30)).unwrap();
        loader.set_epoch(3).unwrap();
        loader.epoch().next().unwrap().unwrap();
        let same_at_first = listed(|_| vec![0; 8]).resume(loader.state());
        assert_fails(same_at_first.open(numbers(30)), "other indices for epoch 3");
    }

    fn a_substitute_is_one_of_the_samplers_own() {
        let data = || {
            hooked(100, |index| {
                if index == 11 {
                    crash();
                }
                if (10..30).contains(&index) { Err("torn".into()) } else { Ok(()) }
            })
        };
        let list = |_| vec![20, 21, 22, 23, 1, 10, 11, 2, 3, 4, 5, 12, 24, 25, 26, 27, 28, 29];
        let epoch = |is_shuffled| {
            let options = options().sampler(Listed { list, is_shuffled }).on_error(OnError::Skip(13));
            indices(&mut options.open(data()).unwrap())
        };
        assert_eq!(epoch(true), [[1, 1, 1, 1], [1, 2, 2, 2], [3, 4, 5, 3], [3, 3, 3, 3]]);
        assert_eq!(epoch(false), [&[1, 2][..], &[3, 4, 5]]);
    }

    fn a_bad_list_ends_the_loader_after_the_epochs_before_it() {
        let cases: [(List, _); 2] = [
            (|epoch| vec![9 + epoch as usize], "index 10 for epoch 1, but the data set has 10 samples"),
            (|epoch| vec![9; 1 + epoch as usize], "2 indices for epoch 1 and 1 for epoch 0"),
        ];
        for (list, words) in cases {
            let mut loader = listed(list).open(numbers(10)).unwrap();
            for _ in 0..2 {
                assert_eq!(indices(&mut loader), [[9]]);
                let mut outcomes = Vec::from_iter(loader.epoch());
                assert_eq!(outcomes.len(), 1);
                assert_fails(outcomes.remove(0), words);
                loader.set_epoch(0).unwrap();
            }
        }
    }

    fn a_sampler_that_failed_is_asked_again_by_the_next_epoch() {
        struct Flaky(Counter);
        impl Sampler for Flaky {
            fn indices(&self, _: usize, epoch: u64, _: u64) -> Result<Vec<usize>, BoxError> {
                if epoch == 1 && self.0.bump() == 0 {
                    return Err(std::io::Error::from_raw_os_error(libc::EIO).into());
                }
                Ok(vec![epoch as usize])
            }
        }
        let mut loader = options().sampler(Flaky(Counter::new())).open(numbers(100)).unwrap();
        assert_eq!(indices(&mut loader), [[0]]);
        assert_eq!(loader.epoch().next().unwrap().unwrap_err().raw_os_error(), Some(libc::EIO));
        assert_eq!(indices(&mut loader), [[1]]);
    }

    fn unusable_samplers_are_refused_with_the_reason() {
        for weight in [-1.0, f64::NAN, f64::INFINITY] {
            assert_fails(
                WeightedSampler::new([1.0, weight], 5),
                &format!("sample 1 has the weight {weight}"),
            );
        }
        assert_fails(WeightedSampler::new([0.0; 3], 5), "no sample has a weight above 0");
        assert_fails(WeightedSampler::new([1.0], 0), "at least 1 draw");
        assert_fails(WeightedSampler::new([1.0], usize::MAX), "fewer draws");
        assert_fails(WeightedSampler::without_replacement([1.0, 0.0], 2), "only 1 have a weight");
        assert_fails(weighted().open(numbers(31)), "30 weights for 31 samples");
        assert_fails(weighted().shuffle(true).open(numbers(30)), "turn shuffle off");
        assert_fails(listed(|_| vec![]).open(numbers(30)), "no indices");
        assert_fails(listed(|_| vec![30]).open(numbers(30)), "index 30");
        assert!(serde_json::to_string(&weighted()).unwrap_err().to_string().contains("sampler"));
    }

    fn an_epoch_hints_at_the_batches_that_are_left() {
        let mut loader = options().open(numbers(10)).unwrap();
        let mut epoch = loader.epoch();
        for left in [3, 2, 1, 0] {
            assert_eq!(epoch.size_hint().1, Some(left));
            assert_eq!(epoch.next().is_some(), left > 0);
        }
        loader.epoch().next().unwrap().unwrap();
        let mut resumed = options().resume(loader.state()).open(numbers(10)).unwrap();
        assert_eq!(resumed.epoch().size_hint().1, Some(2));
    }
);
