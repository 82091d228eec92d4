//! How many jobs each worker has been given, so that the next job can go to the least busy one.
//!
//! A job that is pinned to its worker leaves no choice, and is not counted.

use std::collections::{BTreeSet, VecDeque};

#[derive(Default)]
struct Load {
    /// The keys of the worker's jobs, in the order that it will run them.
    keys: VecDeque<u64>,
    is_stuck: bool,
    /// A parked worker finishes the jobs that it has, and gets no more.
    is_parked: bool,
}

pub(super) struct Loads {
    loads: Vec<Load>,
    /// Of each worker that is not parked: whether it is stuck, its number of jobs, and its number.
    ranking: BTreeSet<(bool, usize, usize)>,
    /// The keys of the jobs that wait behind another of their worker's.
    backlog: BTreeSet<u64>,
}

impl Loads {
    pub fn new(workers: usize) -> Self {
        Self {
            loads: (0..workers).map(|_| Load::default()).collect(),
            ranking: (0..workers).map(|worker| (false, 0, worker)).collect(),
            backlog: BTreeSet::new(),
        }
    }

    fn change(&mut self, worker: usize, change: impl FnOnce(&mut Load)) {
        let load = &mut self.loads[worker];
        self.ranking.remove(&(load.is_stuck, load.keys.len(), worker));
        change(load);
        if !load.is_parked {
            self.ranking.insert((load.is_stuck, load.keys.len(), worker));
        }
    }

    /// Parks all workers but the first `count`.
    pub fn use_first(&mut self, count: usize) {
        for worker in 0..self.loads.len() {
            self.change(worker, |load| load.is_parked = worker >= count);
        }
    }

    /// Forgets every job.
    pub fn clear(&mut self) {
        for worker in 0..self.loads.len() {
            self.change(worker, |load| *load = Load { is_parked: load.is_parked, ..Load::default() });
        }
        self.backlog.clear();
    }

    pub fn add(&mut self, worker: usize, key: u64) {
        if self.count(worker) > 0 {
            self.backlog.insert(key);
        }
        self.change(worker, |load| load.keys.push_back(key));
    }

    pub fn remove(&mut self, worker: usize, key: u64) {
        self.change(worker, |load| {
            let place = load.keys.iter().position(|&other| other == key).expect("the worker has the job");
            load.keys.remove(place);
        });
        self.backlog.remove(&key);
        if let Some(first) = self.loads[worker].keys.front() {
            self.backlog.remove(first);
        }
    }

    pub fn count(&self, worker: usize) -> usize {
        self.loads[worker].keys.len()
    }

    pub fn is_stuck(&self, worker: usize) -> bool {
        self.loads[worker].is_stuck
    }

    pub fn set_stuck(&mut self, worker: usize, is_stuck: bool) {
        if self.is_stuck(worker) != is_stuck {
            self.change(worker, |load| load.is_stuck = is_stuck);
        }
    }

    /// The workers from the least busy to the busiest, and then those that are stuck.
    pub fn lightest_first(&self) -> impl Iterator<Item = usize> {
        self.ranking.iter().map(|&(.., worker)| worker)
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The lowest key of a job that waits behind another. Each key is given only once.
    pub fn pop_backlog(&mut self) -> Option<u64> {
        self.backlog.pop_first()
    }
}
