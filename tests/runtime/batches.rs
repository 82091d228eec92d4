//! What an undisturbed loader delivers.

use std::collections::BTreeSet;

use ringfeed::{BoxError, Dataset, Delivery, ErrorKind, Layout, Loader, LoaderBuilder, Sample};

use crate::support::*;

fn shuffled() -> LoaderBuilder {
    Loader::builder().batch_size(8).shuffle(true).seed(5)
}

fn indices(batches: &[Rows]) -> Vec<u64> {
    batches.concat().into_iter().map(|(index, _)| index).collect()
}

tests!(
    fn without_shuffling_the_samples_come_in_order() {
        let mut loader = Loader::builder().batch_size(4).workers(2).open(numbers(10)).unwrap();
        let batches: Vec<_> = loader.epoch().map(Result::unwrap).collect();
        let shapes: Vec<_> =
            batches.iter().map(|batch| batch.view::<u32>("value").unwrap().shape().to_vec()).collect();
        assert_eq!(shapes, [[4, 2, 3], [4, 2, 3], [2, 2, 3]]);
        assert_eq!(indices(&batches.iter().map(rows).collect::<Vec<_>>()), Vec::from_iter(0..10));
        assert_eq!((batches[2].epoch(), batches[2].number(), loader.state().epoch()), (0, 2, 1));

        let mut loader = Loader::builder().batch_size(4).drop_last(true).open(numbers(10)).unwrap();
        assert_eq!(indices(&all_rows(loader.epoch())), Vec::from_iter(0..8));
    }

    fn batches_do_not_depend_on_the_number_of_workers() {
        let two_epochs = |workers| {
            let mut loader = shuffled().workers(workers).open(numbers(101)).unwrap();
            [all_rows(loader.epoch()), all_rows(loader.epoch())]
        };
        let expected = two_epochs(0);
        for workers in [1, 2, 5] {
            assert_eq!(two_epochs(workers), expected);
        }
        assert_ne!(indices(&expected[0]), indices(&expected[1]));
        assert!(expected.iter().all(|epoch| BTreeSet::from_iter(indices(epoch)).into_iter().eq(0..101)));
        assert_eq!(BTreeSet::from_iter(expected.concat().concat().iter().map(|row| row.1)).len(), 202);
    }

    fn ranks_split_an_epoch_between_them() {
        let epoch_of = |rank| all_rows(shuffled().shard(rank, 3).open(numbers(99)).unwrap().epoch());
        let all = [epoch_of(0), epoch_of(1), epoch_of(2)].concat();
        assert_eq!((all.len(), indices(&all).len()), (15, 99));
        assert!(BTreeSet::from_iter(indices(&all)).into_iter().eq(0..99));
    }

    fn a_state_resumes_at_any_worker_count_without_reading_what_is_behind() {
        let mut loader = shuffled().workers(2).open(numbers(101)).unwrap();
        loader.epoch().for_each(drop);
        let behind = indices(&all_rows(loader.epoch().take(5)));
        let state = serde_json::to_string(&loader.state()).unwrap();
        let rest = all_rows(loader.epoch());
        assert!(state.len() < 200 && rest.len() == 8, "{state}");

        let unread =
            hooked(
                101,
                move |index| if behind.contains(&(index as u64)) { Err("read again".into()) } else { Ok(()) },
            );
        for (workers, data) in [(0, unread), (3, numbers(101))] {
            let mut resumed =
                shuffled().workers(workers).resume(serde_json::from_str(&state).unwrap()).open(data).unwrap();
            assert_eq!(all_rows(resumed.epoch()), rest);
        }
        let error = shuffled().batch_size(9).resume(loader.state()).open(numbers(101)).unwrap_err();
        assert_eq!(error.to_string(), "cannot resume from this state: the batch size was 8 and is now 9");
    }

    fn a_state_of_format_1_still_gives_the_same_samples_and_seeds() {
        let state = serde_json::from_str(include_str!("../fixtures/loader-state-v1.json")).unwrap();
        let expected: Vec<Rows> =
            serde_json::from_str(include_str!("../fixtures/loader-rows-v1.json")).unwrap();
        assert_eq!(all_rows(shuffled().resume(state).open(numbers(20)).unwrap().epoch()), expected);
    }

    fn an_epoch_that_was_left_early_can_be_started_again() {
        let mut loader = shuffled().workers(2).open(numbers(101)).unwrap();
        let epochs = [(); 3].map(|()| all_rows(loader.epoch()));
        for epoch in [1, 1, 0, 2] {
            loader.set_epoch(epoch).unwrap();
            assert_eq!(all_rows(loader.epoch().take(4)), epochs[epoch as usize][..4]);
        }
    }

    fn first_ready_delivery_passes_a_stuck_batch_and_resumes_with_it() {
        let (gate, reads) = (Counter::new(), Counter::new());
        let slow = hooked(80, move |index| {
            gate.wait_for((index == 0 && reads.bump() == 0).into());
            // Or a worker that starts late could leave the first read to the next epoch.
            reads.wait_for(1);
            Ok(())
        });
        let options = Loader::builder().batch_size(8).workers(2).delivery(Delivery::FirstReady);
        let mut loader = options.open(slow).unwrap();
        // This includes batches that were first queued behind the stuck one.
        let mut early: Vec<_> = loader.epoch().take(9).map(|batch| batch.unwrap().number()).collect();
        early.sort_unstable();
        assert_eq!(early, Vec::from_iter(1..10));

        let mut resumed = options.workers(1).resume(loader.state()).open(numbers(80)).unwrap();
        gate.bump();
        for loader in [&mut loader, &mut resumed] {
            assert_eq!(indices(&all_rows(loader.epoch())), Vec::from_iter(0..8));
            assert_eq!(all_rows(loader.epoch()).len(), 10);
        }
    }

    fn batches_of_77_mb_need_no_room_in_dev_shm() {
        if mount_private("/dev/shm".as_ref(), 64) {
            let large = || Numbers { width: 3 * 224 * 224, ..numbers(3 * 128) };
            let batches = |workers| {
                all_rows(
                    Loader::builder()
                        .batch_size(128)
                        .workers(workers)
                        .prefetch(1)
                        .open(large())
                        .unwrap()
                        .epoch(),
                )
            };
            assert_eq!(indices(&batches(2)), Vec::from_iter(0..3 * 128));
            // With no room at all, even for the status board.
            assert!(std::fs::write("/dev/shm/filler", vec![1; 65 << 20]).is_err());
            assert_eq!(batches(1).len(), 3);
        }
    }

    fn unusable_options_are_refused_with_the_reason() {
        let refusal = |options: LoaderBuilder, data| options.open(data).unwrap_err().to_string();
        assert!(refusal(Loader::builder().batch_size(0), numbers(5)).contains("batch size"));
        assert!(refusal(Loader::builder().shard(2, 2), numbers(5)).contains("rank 2"));
        assert!(refusal(Loader::builder().shard(0, 0), numbers(5)).contains("world size 0"));
        assert!(refusal(Loader::builder().workers(100_000), numbers(5)).contains("at most 4096"));
        assert!(
            refusal(Loader::builder().batch_size(6).drop_last(true), numbers(5)).contains("no full batch")
        );
        assert!(refusal(Loader::builder(), numbers(0)).contains("empty"));
        assert!(
            refusal(Loader::builder(), Numbers { width: usize::MAX / 2, ..numbers(5) }).contains("too large")
        );

        let error =
            Loader::builder().batch_size(1000).open(Numbers { width: 1 << 32, ..numbers(1000) }).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memory);
        assert!(
            ["are needed", "are free", "batch size"].iter().all(|part| error.to_string().contains(part)),
            "{error}"
        );
    }

    fn a_sample_that_does_not_match_its_layout_is_an_error() {
        struct Careless;
        impl Dataset for Careless {
            fn len(&self) -> usize {
                4
            }

            fn layout(&self) -> Layout {
                Layout::new().field::<f32>("x", &[2])
            }

            fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
                Ok(match index {
                    0 => Ok(()),
                    1 => sample.set("x", &[1u8, 2]),
                    2 => sample.set("z", &[1f32, 2.0]),
                    _ => sample.set("x", &[1f32]),
                }?)
            }
        }
        let mut loader = Loader::builder().open(Careless).unwrap();
        let expected = ["`x` was not written", "holds f32, not u8", "no field `z`", "has 2 elements, not 1"];
        let errors: Vec<_> = loader.epoch().map(|batch| batch.unwrap_err().to_string()).collect();
        assert!(
            errors.len() == 4 && errors.iter().zip(expected).all(|(error, part)| error.contains(part)),
            "{errors:?}"
        );
    }
);
