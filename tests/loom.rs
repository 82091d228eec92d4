//! Model-checks `src/shm/protocol.rs` under every interleaving and memory ordering that loom explores.
//!
//! The futex here never times out, so a lost wake-up is reported as a deadlock.

#[path = "../src/shm/protocol.rs"]
mod protocol;

mod sync {
    pub use loom::sync::atomic::{AtomicU64, fence};
    use loom::sync::{Condvar, Mutex};

    /// A word together with the kernel's queue of its sleepers.
    #[derive(Default)]
    pub struct AtomicU32 {
        word: loom::sync::atomic::AtomicU32,
        queue: Mutex<()>,
        woken: Condvar,
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.word
        }
    }

    pub fn futex_wait(word: &AtomicU32, expected: u32, _limit: std::time::Duration) {
        let queue = word.queue.lock().unwrap();
        if word.load(std::sync::atomic::Ordering::Relaxed) == expected {
            drop(word.woken.wait(queue).unwrap());
        }
    }

    pub fn futex_wake_all(word: &AtomicU32) {
        let _queue = word.queue.lock().unwrap();
        word.woken.notify_all();
    }
}

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use loom::cell::Cell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicBool;
use loom::thread;
use protocol::{Bell, Cursors, Versions};
use sync::AtomicU64;

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

fn wait_until(bell: &Bell, ready: impl Fn() -> bool) {
    while !ready() {
        bell.sleep_unless(&ready, Duration::MAX);
    }
}

/// loom's cells fail on any access that is not ordered after the last one.
#[derive(Default)]
struct Ring {
    cursors: Cursors,
    cells: [Cell<u64>; 2],
    producer: Bell,
    consumer: Bell,
}

impl Ring {
    fn push(&self, value: u64) {
        let position = self.cursors.published();
        wait_until(&self.producer, || position - self.cursors.released() < 2);
        self.cells[position as usize % 2].set(value);
        self.cursors.publish(position + 1);
        self.consumer.ring();
    }

    fn pop(&self) -> u64 {
        let position = self.cursors.released();
        wait_until(&self.consumer, || self.cursors.published() > position);
        let value = self.cells[position as usize % 2].get();
        self.cursors.release(position + 1);
        self.producer.ring();
        value
    }
}

#[test]
fn a_ring_that_wraps_delivers_in_order_and_never_sleeps_for_ever() {
    check(3, || {
        let ring = Arc::new(Ring::default());
        let producer = Arc::clone(&ring);
        let producer = thread::spawn(move || (10..13).for_each(|value| producer.push(value)));
        assert_eq!([ring.pop(), ring.pop(), ring.pop()], [10, 11, 12]);
        producer.join().unwrap();
    });
}

#[test]
fn a_message_is_either_dropped_or_read_before_it_is_overwritten() {
    check(4, || {
        let shared = Arc::new((Cursors::default(), AtomicU64::new(10)));
        shared.0.publish(1);
        let other = Arc::clone(&shared);
        let producer = thread::spawn(move || {
            let is_dropped = other.0.win(0, 1);
            other.1.store(11, Relaxed);
            is_dropped
        });
        let value = shared.1.load(Relaxed);
        let read = shared.0.win(0, 1).then_some(value);
        assert_eq!(read, (!producer.join().unwrap()).then_some(10));
    });
}

/// There is no bell here, whose fences could hide a weak ordering.
#[test]
fn the_cursors_alone_order_every_access_to_a_cell() {
    check(4, || {
        let ring = Arc::new(Ring::default());
        let producer = Arc::clone(&ring);
        let producer = thread::spawn(move || {
            for position in 0..2 {
                if producer.cursors.released() == position {
                    producer.cells[0].set(position + 10);
                    producer.cursors.publish(position + 1);
                }
            }
        });
        for position in 0..2 {
            if ring.cursors.published() > position {
                assert_eq!(ring.cells[0].get(), position + 10);
                ring.cursors.release(position + 1);
            }
        }
        producer.join().unwrap();
    });
}

#[test]
fn a_producer_that_dies_midway_shows_nothing_and_its_replacement_goes_on() {
    check(3, || {
        let ring = Arc::new(Ring::default());
        let shared = Arc::clone(&ring);
        let supervisor = thread::spawn(move || {
            let dying = Arc::clone(&shared);
            let dying = thread::spawn(move || {
                dying.push(1);
                dying.cells[1].set(666);
            });
            dying.join().unwrap();
            shared.push(2);
        });
        assert_eq!([ring.pop(), ring.pop()], [1, 2]);
        supervisor.join().unwrap();
    });
}

#[derive(Default)]
struct Flags {
    bell: Bell,
    raised: [AtomicBool; 2],
}

impl Flags {
    fn raise(&self, flag: usize) {
        self.raised[flag].store(true, Release);
        self.bell.ring();
    }

    fn wait_for(&self, flag: usize) {
        wait_until(&self.bell, || self.raised[flag].load(Acquire));
    }
}

/// Runs `theirs(0)` and `theirs(1)` on two threads, and `ours` for both flags on this one.
fn two_against_one(theirs: fn(&Flags, usize), ours: fn(&Flags, usize)) {
    check(3, move || {
        let flags = Arc::new(Flags::default());
        let threads = [0, 1].map(|flag| {
            let flags = Arc::clone(&flags);
            thread::spawn(move || theirs(&flags, flag))
        });
        (0..2).for_each(|flag| ours(&flags, flag));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_sleeper_hears_each_of_two_ringers() {
    two_against_one(Flags::raise, Flags::wait_for);
}

#[test]
fn two_sleepers_on_one_bell_both_wake() {
    two_against_one(Flags::wait_for, Flags::raise);
}

#[test]
fn a_snapshot_is_never_read_torn() {
    check(3, || {
        let shared = Arc::new((Versions::default(), <[[AtomicU64; 2]; 2]>::default()));
        let writer = Arc::clone(&shared);
        let writer = thread::spawn(move || {
            for version in 1..=3 {
                writer
                    .0
                    .write(|buffer| writer.1[buffer].iter().for_each(|word| word.store(version, Relaxed)));
            }
        });
        let mut copy = [0; 2];
        if let Some(version) =
            shared.0.try_read(|buffer| copy = shared.1[buffer].each_ref().map(|word| word.load(Relaxed)))
        {
            assert_eq!(copy, [version; 2]);
        }
        writer.join().unwrap();
    });
}

/// A snapshot as the trainers use it. `read` may copy the word, and the cells are written in place.
#[derive(Default)]
struct InPlace {
    versions: Versions,
    words: [AtomicU64; 2],
    cells: [[Cell<u64>; 2]; 2],
}

impl InPlace {
    /// Writes one cell of the next version from the newest, unless the snapshot is held.
    fn update(&self, part: usize) -> Option<usize> {
        let spare = self.versions.begin_unless_held()?;
        self.cells[spare][part].set(self.cells[1 - spare][part].get() + 1);
        Some(spare)
    }

    fn check_holding(&self) {
        let mut copy = [0; 2];
        let read = |buffer: usize| copy = self.cells[buffer].each_ref().map(Cell::get);
        let version = self.versions.hold(|| self.versions.try_read(read));
        assert_eq!(copy, [version.expect("a holder is never overtaken"); 2]);
    }
}

#[test]
fn a_writer_in_place_races_neither_a_holder_nor_a_reader_of_its_atomic_part() {
    check(3, || {
        let snapshot = Arc::new(InPlace::default());
        let (writer, reader) = (Arc::clone(&snapshot), Arc::clone(&snapshot));
        let writer = thread::spawn(move || {
            for version in 1..=2 {
                let Some(spare) = writer.update(0) else { return };
                writer.cells[spare][1].set(version);
                writer.words[spare].store(version, Relaxed);
                writer.versions.write(|_| ());
            }
        });
        let reader = thread::spawn(move || {
            let mut copy = 0;
            if let Some(version) =
                reader.versions.try_read(|buffer| copy = reader.words[buffer].load(Relaxed))
            {
                assert_eq!(copy, version);
            }
        });
        snapshot.check_holding();
        writer.join().unwrap();
        reader.join().unwrap();
    });
}

#[test]
fn a_holder_keeps_away_a_writer_that_did_not_make_the_last_commit() {
    check(3, || {
        let snapshot = Arc::new(InPlace::default());
        snapshot.update(1);
        let (leader, follower) = (Arc::clone(&snapshot), Arc::clone(&snapshot));
        let leader = thread::spawn(move || {
            if leader.update(0).is_some() {
                leader.versions.write(|_| ());
            }
        });
        let follower = thread::spawn(move || {
            if follower.versions.committed() == 1 {
                follower.update(1);
            }
        });
        snapshot.check_holding();
        leader.join().unwrap();
        follower.join().unwrap();
    });
}
