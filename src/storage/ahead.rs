//! Fetches into the cache, in the background, what batches will read soon.
//!
//! Nothing depends on it. A task that fails is dropped, and the read that needs its bytes meets the failure itself.

use std::collections::{HashSet, VecDeque};
use std::sync::Mutex;

use super::CacheNeed;
use super::cache::{Cache, Key};
use super::per_process::PerProcess;
use crate::error::{catch_panic, lock};

/// The most tasks that one process runs at a time.
const THREADS: usize = 16;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    tasks: VecDeque<(Key, Task)>,
    /// The entries that the waiting and the running tasks make.
    pending: HashSet<Key>,
    threads: usize,
    /// The bytes that each of the latest batches has asked for.
    recent: VecDeque<u64>,
}

static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new();

/// The tasks for one batch.
pub struct Ahead {
    tasks: Vec<(Key, Task)>,
    seen: HashSet<Key>,
    /// The bytes that further tasks may bring.
    budget: u64,
    asked: u64,
    batches: usize,
}

impl Ahead {
    /// Starts the tasks of one of so many `batches` in flight. If the cache cannot hold all the data, those batches
    /// together may fill half of it, so that they do not push each other out.
    pub fn new(CacheNeed { bytes, limit }: CacheNeed, batches: usize) -> Self {
        let earlier = || lock(QUEUE.get_or_default()).recent.iter().take(batches.saturating_sub(1)).sum();
        let budget = if (1..limit).contains(&bytes) { limit } else { (limit / 2).saturating_sub(earlier()) };
        Self { tasks: Vec::new(), seen: HashSet::new(), budget, asked: 0, batches }
    }

    /// Adds the task that makes the entry `key` of about `bytes`, unless that is not needed or is too much.
    pub(super) fn add<F>(&mut self, cache: &Cache, key: Key, bytes: u64, task: impl FnOnce() -> F)
    where
        F: FnOnce() + Send + 'static,
    {
        let is_pending = || lock(QUEUE.get_or_default()).pending.contains(&key);
        if bytes <= self.budget && self.seen.insert(key) && !cache.has(key) && !is_pending() {
            (self.budget, self.asked) = (self.budget - bytes, self.asked + bytes);
            self.tasks.push((key, Box::new(task())));
        }
    }

    /// Starts the tasks. Their threads end when there are no more.
    pub fn start(self) {
        let queue = QUEUE.get_or_default();
        let mut held = lock(queue);
        held.recent.push_front(self.asked);
        held.recent.truncate(self.batches);
        for (key, task) in self.tasks {
            if held.pending.insert(key) {
                held.tasks.push_back((key, task));
            }
        }
        while held.threads < held.pending.len().min(THREADS)
            && std::thread::Builder::new().name("rf:fetch".to_owned()).spawn(|| run(queue)).is_ok()
        {
            held.threads += 1;
        }
    }
}

fn run(queue: &Mutex<Queue>) {
    let mut held = lock(queue);
    while let Some((key, task)) = held.tasks.pop_front() {
        drop(held);
        let _ = catch_panic(|| super::remote::impatiently(task));
        held = lock(queue);
        held.pending.remove(&key);
    }
    held.threads -= 1;
}
