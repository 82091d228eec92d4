//! Waits for a store or for another process, and how they are ended.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Attempt, Error, ReadError, Result, catch_panic, lock};

/// The longest time between two looks at whether a wait should end.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// How many results for each thread may wait for an earlier one.
const RESULTS_AHEAD: usize = 4;

type ShouldStop = Option<Rc<dyn Fn() -> bool>>;

thread_local! {
    static SHOULD_STOP: RefCell<ShouldStop> = const { RefCell::new(None) };
}

/// Runs `code` so that its waits for storage fail as soon as `should_stop` says so.
pub fn interruptible<T>(should_stop: impl Fn() -> bool + 'static, code: impl FnOnce() -> T) -> T {
    struct Restore(ShouldStop);
    impl Drop for Restore {
        fn drop(&mut self) {
            SHOULD_STOP.set(self.0.take());
        }
    }
    let _restore = Restore(SHOULD_STOP.replace(Some(Rc::new(should_stop))));
    code()
}

/// Is called often during a wait, and fails if the wait should end.
///
/// It keeps a worker's heartbeat going. A deadline would otherwise blame the sample for an outage of its store.
pub fn keep_waiting() -> Result<(), ReadError> {
    if crate::process::beat()
        && !SHOULD_STOP.with_borrow(Clone::clone).is_some_and(|should_stop| should_stop())
    {
        return Ok(());
    }
    Err(ReadError::Unavailable { problem: "the wait for it was ended".to_owned(), errno: libc::ECANCELED })
}

/// Sleeps, unless the wait is ended.
pub(super) fn sleep(time: Duration) -> Result<(), ReadError> {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        std::thread::sleep(left.min(TICK));
        keep_waiting()?;
    }
    keep_waiting()
}

struct Results<T> {
    started: usize,
    taken: usize,
    done: BTreeMap<usize, Result<T>>,
}

/// Does `work` for each item on so many threads, or with 0 on this one, and gives `take` the results in order.
/// It is given `None` now and then while it waits. The first error ends all work, and no thread outlives the call.
pub fn map_in_order<'a, I: Sync, T: Send>(
    items: &'a [I],
    threads: usize,
    work: impl Fn(&I) -> Result<T> + Sync,
    mut take: impl FnMut(Option<(&'a I, T)>) -> Result<()>,
) -> Result<()> {
    if threads == 0 {
        return items.iter().try_for_each(|item| take(Some((item, work(item)?))));
    }
    let results = Mutex::new(Results { started: 0, taken: 0, done: BTreeMap::new() });
    let (has_room, has_result, is_stopped) =
        (Condvar::new(), Condvar::new(), Arc::new(AtomicBool::new(false)));
    let next = || {
        let is_full = |now: &mut Results<T>| {
            now.started >= now.taken + RESULTS_AHEAD * threads && !is_stopped.load(Relaxed)
        };
        let mut now = has_room.wait_while(lock(&results), is_full).unwrap_or_else(PoisonError::into_inner);
        now.started += 1;
        Some(now.started - 1).filter(|&number| number < items.len() && !is_stopped.load(Relaxed))
    };
    let run = || {
        let work_on_all = || {
            while let Some(number) = next() {
                let result =
                    catch_panic(|| work(&items[number])).unwrap_or_else(|panic| Err(Error::invalid(panic)));
                lock(&results).done.insert(number, result);
                has_result.notify_one();
            }
        };
        let is_stopped = Arc::clone(&is_stopped);
        interruptible(move || is_stopped.load(Relaxed), work_on_all);
    };
    let mut take_all = || {
        for (number, item) in items.iter().enumerate() {
            let result = loop {
                let is_missing = |now: &mut Results<T>| !now.done.contains_key(&number);
                let waited = has_result.wait_timeout_while(lock(&results), TICK, is_missing);
                let mut now = waited.unwrap_or_else(PoisonError::into_inner).0;
                if let Some(result) = now.done.remove(&number) {
                    now.taken += 1;
                    has_room.notify_one();
                    break result;
                }
                drop(now);
                keep_waiting().map_err(ReadError::into_error)?;
                take(None)?;
            };
            take(Some((item, result?)))?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().name("rf:open".to_owned()).spawn_scoped(scope, run);
        let (started, failed): (Vec<_>, Vec<_>) =
            (0..threads.min(items.len())).map(start).partition(Result::is_ok);
        let outcome = match failed.into_iter().next() {
            Some(failure) if started.is_empty() => Ok(failure.map(drop).cannot("start a thread")),
            _ => std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut take_all)),
        };
        let held = lock(&results);
        is_stopped.store(true, Relaxed);
        has_room.notify_all();
        drop(held);
        // A scope alone would not wait until the threads have exited, and the program may fork next.
        started.into_iter().flatten().for_each(|thread| drop(thread.join()));
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
