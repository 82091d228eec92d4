//! What you hold is yours.

use nix::unistd::getpid;
use ringfeed::{Batch, ErrorKind, Loader};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::*;

/// Batches of 80 kB, which are too large to be copied out.
fn wide_loader(batches: usize) -> Loader {
    Loader::builder()
        .batch_size(2)
        .workers(2)
        .open(Numbers { width: 10_000, ..numbers(2 * batches) })
        .unwrap()
}

fn assert_in_order(batches: &[Batch]) {
    assert!(
        batches
            .iter()
            .flat_map(rows)
            .map(|row| row.0)
            .eq(0..batches.iter().map(|batch| batch.len() as u64).sum())
    );
}

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) }).unwrap();
}

tests!(
    fn thousands_of_held_batches_need_few_descriptors_and_outlive_the_loader() {
        limit(Resource::Nofile, 64);
        let held: Vec<_> = wide_loader(2000).epoch().map(Result::unwrap).collect();
        assert!(descendants(getpid()).is_empty());
        assert_in_order(&held);
        assert_eq!(mapped_slots(getpid()), 2000);
        std::thread::spawn(move || drop(held)).join().unwrap();
        assert_eq!(mapped_slots(getpid()), 0);
    }

    fn a_deep_prefetch_and_several_loaders_fit_a_hard_limit_on_descriptors() {
        limit(Resource::Nofile, 128);
        let open = || {
            let numbers = Numbers { width: 10_000, ..numbers(1000) };
            Loader::builder().batch_size(2).workers(2).prefetch(64).open(numbers).unwrap()
        };
        let mut loaders = [open(), open(), open()];
        for loader in &mut loaders {
            let held: Vec<_> = loader.epoch().map(Result::unwrap).collect();
            assert_eq!(held.len(), 500);
            assert_in_order(&held);
        }
    }

    fn more_small_batches_can_be_held_than_a_process_has_mappings() {
        let held: Vec<_> =
            Loader::builder().open(numbers(70_000)).unwrap().epoch().map(Result::unwrap).collect();
        assert_in_order(&held);
        assert!(held.len() == 70_000 && mapped_slots(getpid()) < 50);
    }

    fn holding_more_than_memory_allows_is_an_error_that_can_be_recovered_from() {
        let mut loader = Loader::builder()
            .batch_size(8)
            .workers(1)
            .open(Numbers { width: 1 << 20, ..numbers(8 * 40) })
            .unwrap();
        loader.epoch().next().unwrap().unwrap();
        let pages: u64 =
            std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse().unwrap();
        limit(Resource::As, pages * 4096 + (300 << 20));
        let (held, errors): (Vec<_>, Vec<_>) = loader.epoch().partition(Result::is_ok);
        assert!(matches!(&errors[..], [Err(error)] if error.kind() == ErrorKind::Memory), "{errors:?}");
        let next = 1 + held.len() as u64;
        drop(held);
        assert!(loader.epoch().map(|batch| batch.unwrap().number()).eq(next..40));
    }

    fn slots_are_reused_across_epochs() {
        let mut loader = wide_loader(20);
        let mut places = std::collections::HashSet::new();
        for _ in 0..10 {
            places.extend(loader.epoch().map(|batch| batch.unwrap().indices().as_ptr()));
        }
        assert!(places.len() <= 2 * 3 + 1 && mapped_slots(getpid()) <= 2 * 3 + 1);
    }

    fn a_batch_can_be_changed_in_place_and_stays_so() {
        let mut loader = wide_loader(100);
        let mut first = loader.epoch().next().unwrap().unwrap();
        first.view_mut::<u32>("value").unwrap().fill(777);
        assert_eq!(all_rows(loader.epoch()).len(), 99);
        assert!(first.slice::<u32>("value").unwrap().iter().all(|&value| value == 777));
    }

    fn a_batch_does_not_change_under_a_child_forked_while_it_was_held() {
        let (mut loader, moved_on) = (wide_loader(100), Counter::new());
        let mut held = Some(loader.epoch().next().unwrap().unwrap());
        let child = fork(|| {
            moved_on.wait_for(1);
            assert_eq!(mapped_slots(getpid()), 1);
            assert_in_order(&[held.take().unwrap()]);
        });
        drop(held);
        assert_eq!(all_rows(loader.epoch()).len(), 99);
        moved_on.bump();
        succeeds(child);
    }

    fn after_a_fork_each_side_changes_only_its_own_batch() {
        let (mut batch, steps) = (wide_loader(1).epoch().next().unwrap().unwrap(), Counter::new());
        let child = fork(|| {
            batch.slice_mut::<u32>("value").unwrap()[0] = 5;
            steps.bump();
            steps.wait_for(2);
            assert_eq!(batch.slice::<u32>("value").unwrap()[..2], [5, 0]);
        });
        steps.wait_for(1);
        batch.slice_mut::<u32>("value").unwrap()[1] = 6;
        steps.bump();
        assert_eq!(batch.slice::<u32>("value").unwrap()[..2], [0, 6]);
        succeeds(child);
    }

    fn a_forked_child_can_neither_use_nor_end_the_loader() {
        let mut loader = Some(wide_loader(100));
        let held = loader.as_mut().unwrap().epoch().next().unwrap().unwrap();
        succeeds(fork(|| {
            let mut loader = loader.take().unwrap();
            assert!(
                loader
                    .epoch()
                    .next()
                    .unwrap()
                    .unwrap_err()
                    .to_string()
                    .contains("open another after forking")
            );
        }));
        let rest = loader.unwrap().epoch().map(Result::unwrap).collect::<Vec<_>>();
        assert_in_order(&[held].into_iter().chain(rest).collect::<Vec<_>>());
    }

    fn a_second_loader_pins_none_of_the_first_ones_slots() {
        let mut first = wide_loader(20);
        first.epoch().for_each(drop);
        let _second = wide_loader(20);
        drop(first);
        find(getpid(), "rf:prefetch-1");
        for (pid, _) in descendants(getpid()) {
            let files = std::fs::read_dir(format!("/proc/{pid}/fd"))
                .unwrap()
                .flatten()
                .flat_map(|fd| fd.path().read_link());
            assert_eq!(files.filter(|file| file.to_string_lossy().contains("memfd:ringfeed")).count(), 0);
            assert_eq!(mapped_slots(pid), 0);
        }
    }
);
