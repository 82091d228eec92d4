//! Pipelines of a program's own routines. The command's tests cover files, the built-in types and `ctl`.

use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use ringfeed::BoxError;
use ringfeed::pipeline::{Item, Pipeline, Queue, Routine, Spec, Turn, Value};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::Deserialize;

use crate::support::*;

#[derive(Deserialize)]
struct Count {
    from: i64,
    to: i64,
}

impl Routine for Count {
    fn is_source(&self) -> bool {
        true
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        match self.from + turn.number() as i64 {
            row if row < self.to => turn.emit(Item::new().with("row", row)),
            _ => turn.end(),
        }
        Ok(())
    }
}

/// Adds a running sum to each item, after showing its row to the hook.
struct Sum<'a>(i64, &'a dyn Fn(i64) -> Result<(), BoxError>);

impl Routine for Sum<'_> {
    fn set_up(&mut self, saved: &[u8]) -> Result<(), BoxError> {
        self.0 = saved.try_into().map_or(0, i64::from_ne_bytes);
        Ok(())
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let item = turn.take()?;
        let row = item.get("row")?.tensor()?.to_array::<i64>()?.sum();
        turn.emit(item.with("sum", self.0 + row));
        self.1(row).map(|()| self.0 += row)
    }

    fn save(&self) -> Vec<u8> {
        self.0.to_ne_bytes().into()
    }
}

#[derive(Deserialize)]
struct Nothing {}

/// `count` to `sum`, and on to `batch` and `write` in one component.
fn chain<'a>(
    file: &Path,
    rows: i64,
    sum: Spec,
    hook: &'a dyn Fn(i64) -> Result<(), BoxError>,
) -> Pipeline<'a> {
    Pipeline::new()
        .register("count", |count: Count| Ok(count))
        .register("sum", move |Nothing {}| Ok(Sum(0, hook)))
        .queue("rows", Queue::new(5))
        .queue("sums", Queue::new(3))
        .queue("batches", Queue::new(1))
        .routine("count", Spec::new("count").set("from", 0).set("to", rows).output("rows"))
        .routine("sum", sum.input("rows").output("sums"))
        .routine("out.batch", Spec::new("batch").set("size", 7).input("sums").output("batches"))
        .routine("out.write", Spec::new("write").set("path", file).input("batches"))
}

fn written(file: &Path) -> Vec<(i64, i64)> {
    let text = std::fs::read_to_string(file).unwrap();
    let rows = text.strip_prefix("row,sum\n").unwrap().lines().map(|line| line.split_once(',').unwrap());
    rows.map(|(row, sum)| (row.parse().unwrap(), sum.parse().unwrap())).collect()
}

fn sums(rows: impl Iterator<Item = i64>) -> Vec<(i64, i64)> {
    let add = |sum: &mut i64, row| {
        *sum += row;
        Some((row, *sum))
    };
    rows.scan(0, add).collect()
}

tests!(
    fn killed_components_neither_lose_nor_repeat_an_item_nor_a_routines_state() {
        let (file, progress) = (tempfile::NamedTempFile::new().unwrap(), Counter::new());
        let owner = fork(|| {
            let hook = |_| {
                progress.bump();
                Ok(())
            };
            let report = chain(file.path(), i64::MAX, Spec::new("sum"), &hook).run().unwrap();
            assert!(report.restarts >= 150 && report.signal == Some(libc::SIGINT));
            assert_eq!(report.routines[0].steps, written(file.path()).len() as u64);
        });
        for victim in ["rf:count", "rf:sum", "rf:out"].repeat(50) {
            progress.wait_for(progress.get() + 50);
            kill_own(victim);
        }
        progress.wait_for(progress.get() + 50);
        nix::sys::signal::kill(owner, Signal::SIGINT).unwrap();
        succeeds(owner);
        let found = written(file.path());
        assert!(found.len() > 7000 && found == sums(0..found.len() as i64));
    }

    fn a_pipeline_runs_in_little_address_space_and_its_queues_grow_with_their_items() {
        struct Inflate;
        impl Routine for Inflate {
            fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
                let item =
                    turn.take()?.with("bytes", Value::Bytes(vec![7; turn.number() as usize * 500_000]));
                turn.emit(item);
                Ok(())
            }
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        succeeds(fork(|| {
            let limit = Some(1 << 30);
            setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
            let pipeline = chain(file.path(), 20, Spec::new("sum"), &|_| Ok(()))
                .register("inflate", |Nothing {}| Ok(Inflate))
                .queue("small", Queue::new(5))
                .routine("count", Spec::new("count").set("from", 0).set("to", 20).output("small"))
                .routine("inflate", Spec::new("inflate").input("small").output("rows"));
            assert_eq!(pipeline.run().unwrap().restarts, 0);
        }));
        assert_eq!(written(file.path()), sums(0..20));
    }

    fn an_item_that_fails_panics_crashes_or_hangs_is_skipped_or_stops_the_component() {
        let hook = |row| match row {
            10 => Err("torn".into()),
            20 => panic!("twenty"),
            30 | 31 => {
                crash();
                Ok(())
            }
            40 => hang(),
            _ => Ok(()),
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        let skipping = chain(file.path(), 50, Spec::new("sum").skip_errors(), &hook)
            .deadline(Duration::from_millis(500));
        assert_eq!(skipping.run().unwrap().routines[3].skipped, 5);
        assert_eq!(written(file.path()), sums((0..50).filter(|row| ![10, 20, 30, 31, 40].contains(row))));

        let error = chain(file.path(), i64::MAX, Spec::new("sum"), &hook).run().unwrap_err();
        assert!(error.to_string().starts_with("routine `sum.sum` on row 10 failed: torn"), "{error}");
        assert_eq!(written(file.path()), sums(0..10));
        let error = chain(file.path(), 50, Spec::new("sum"), &|row| hook(row + 25)).run().unwrap_err();
        assert!(error.to_string().contains("on row 5 died of SIGSEGV 3 times"), "{error}");
    }

    fn a_queue_with_two_writers_ends_after_both_and_a_second_output_gets_everything() {
        let [file, copy] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let more = Spec::new("count").set("from", 1000).set("to", 3000).output("rows");
        let pipeline =
            chain(file.path(), 10, Spec::new("sum").output("copies"), &|_| Ok(())).routine("more", more);
        let second = Spec::new("write").set("path", copy.path()).input("copies");
        pipeline.queue("copies", Queue::new(1)).routine("copy", second).run().unwrap();
        let (few, many): (Vec<_>, Vec<_>) =
            written(file.path()).iter().map(|(row, _)| *row).partition(|&row| row < 10);
        assert!(few.into_iter().eq(0..10) && many.into_iter().eq(1000..3000));
        assert_eq!(written(file.path()), written(copy.path()));
    }

    fn a_live_queue_drops_its_oldest_items_while_its_reader_is_suspended() {
        let (file, first) = (tempfile::NamedTempFile::new().unwrap(), Counter::new());
        let hook = |_| if first.bump() == 0 { Ok(raise(Signal::SIGSTOP)?) } else { Ok(()) };
        let pipeline =
            chain(file.path(), 20_000, Spec::new("sum"), &hook).queue("rows", Queue::new(4).drop_oldest());
        let report = pipeline.deadline(Duration::from_secs(2)).run().unwrap();
        let rows: Vec<_> = written(file.path()).iter().map(|(row, _)| *row).collect();
        assert!(rows.is_sorted() && rows.ends_with(&[19_996, 19_997, 19_998, 19_999]), "{rows:?}");
        // The item that was in its hands is lost with it.
        assert_eq!(report.queues[1].dropped + rows.len() as u64, 19_999);
        assert!(report.queues[1].dropped > 0);
    }

    fn a_routines_hooks_run_in_order() {
        struct Diary(std::fs::File);
        macro_rules! entries {
            ($($method:ident($($type:ty)?))*) => {$(
                fn $method(&mut self $(, _: $type)?) -> Result<(), BoxError> {
                    Ok(std::io::Write::write_all(&mut self.0, concat!(stringify!($method), " ").as_bytes())?)
                }
            )*};
        }
        impl Routine for Diary {
            entries!(set_up(&[u8]) before_step(&mut Turn) step(&mut Turn) after_step(&mut Turn) flush(&mut Turn) clean_up());
        }
        let [file, diary] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let pipeline = chain(file.path(), 2, Spec::new("diary"), &|_| Ok(()));
        pipeline.register("diary", |Nothing {}| Ok(Diary(diary.reopen()?))).run().unwrap();
        let expected = format!("set_up {}flush clean_up ", "before_step step after_step ".repeat(2));
        assert_eq!(std::fs::read_to_string(diary).unwrap(), expected);
    }
);
