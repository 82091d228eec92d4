use std::sync::atomic::AtomicBool;

use super::writer::PIECE;
use super::*;

/// Calls `write` with rising numbers on another thread, until `read` has returned 200 different ones.
fn race(mut write: impl FnMut(u32) + Send, mut read: impl FnMut() -> u32) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| (1..).take_while(|_| !is_done.load(Relaxed)).for_each(&mut write));
        let outcome = crate::error::catch_panic(|| {
            let (mut last, mut changes) = (0, 0);
            while changes < 200 {
                let number = read();
                assert!(number >= last);
                changes += usize::from(number > last);
                last = number;
            }
        });
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_reader_sees_whole_versions_while_the_writer_races_it() {
    let snapshot = Snapshot::<u32>::create(8, 1001).unwrap();
    let mut values = [0.0; 1001];
    assert_eq!(snapshot.read(&mut values).unwrap(), None);
    let read = || {
        let number = snapshot.read(&mut values).unwrap().unwrap_or(0);
        assert!(values.iter().all(|&value| value == number as f32));
        number
    };
    race(|number| snapshot.publish(&number, &[number as f32; 1001]).unwrap(), read);
}

#[test]
fn a_writer_that_is_far_quicker_than_a_reader_does_not_starve_it() {
    let snapshot = Snapshot::<u32>::with_readable(8, 1 << 15, 0).unwrap();
    let mut values = vec![0.0; 1 << 15];
    // A commit of the header alone makes the writer thousands of times quicker.
    let write = |number| {
        snapshot.wait_for_slow_readers();
        snapshot.commit(&number).unwrap();
    };
    race(write, || snapshot.copy(&mut values).unwrap().unwrap_or(0));
}

#[test]
fn a_slow_reader_that_died_holds_the_writer_up_only_once() {
    let snapshot = Snapshot::<u32>::create(8, 0).unwrap();
    snapshot.slow_readers().fetch_add(1, Relaxed);
    snapshot.publish(&7, &[]).unwrap();
    assert_eq!((snapshot.slow_readers().load(Relaxed), snapshot.read(&mut []).unwrap()), (0, Some(7)));
}

#[test]
fn updates_reach_both_kinds_of_reader_whole_when_parts_share_a_word() {
    const ROW: usize = PIECE + 3;
    let snapshot = Snapshot::<u32>::with_readable(8, 3 * ROW, ROW).unwrap();
    let mut values: Vec<_> = (0..3 * ROW).map(|at| at as f32).collect();
    snapshot.publish(&0, &values).unwrap();
    // SAFETY: it is the only writer from here on.
    let mut writer = unsafe { snapshot.writer() };
    let write = |number: u32| {
        let rows = [0, 1, 2].map(|row| row * ROW..(row + 1) * ROW);
        writer.begin(|| Ok(())).unwrap().update(rows, |_, pieces| {
            for (old, new) in pieces {
                for (old, new) in old.iter().zip(new) {
                    *new = old + 1.0;
                }
            }
        });
        writer.commit(&number).unwrap();
    };
    let is_version = |values: &[f32], number: Option<u32>| {
        values.iter().zip(number.unwrap()..).all(|(&value, expected)| value == expected as f32)
    };
    race(write, || {
        let number = snapshot.read(&mut values[..ROW]).unwrap();
        assert!(is_version(&values[..ROW], number));
        let number = snapshot.read_holding(&mut values).unwrap();
        assert!(is_version(&values, number));
        number.unwrap()
    });
}

#[test]
fn a_writer_that_waits_for_a_holder_can_be_stopped() {
    let snapshot = Snapshot::<u32>::with_readable(8, 4, 0).unwrap();
    // SAFETY: it is the only writer.
    let mut writer = unsafe { snapshot.writer() };
    let stop = || Err(Error::new(ErrorKind::Interrupted, "stop"));
    assert!(snapshot.versions().hold(|| writer.begin(stop).is_err()));
    assert!(writer.begin(stop).is_ok());
}
