//! The dispatcher and its slots under random histories, against a plain model.
//!
//! No signal can be aimed between two instructions, so these workers are stepped by the test, and die by being dropped.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use proptest::prelude::*;

use super::queues::Order;
use super::worker::Worker;
use super::{GroupSpec, Outcome, Output, Taken, Work, WorkerGroup, WorkerQueues};
use crate::error::Result;
use crate::process::{Board, Heartbeat, OWNER, ProcessHandle};
use crate::shm::Lease;

/// Where a worker dies on its next order.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Lives,
    AfterClaim,
    InWork,
    AfterWork,
    AfterReport,
}

#[derive(Clone, Debug)]
enum Action {
    Submit { pin: Option<usize>, len: usize },
    Step(usize, Fate),
    Take { is_oldest: bool, is_held: bool },
    Withdraw(usize),
    DropLease(usize),
    Rebalance,
    Unstick,
    UseWorkers(usize),
    SetWindow(usize),
    Clear,
    ReplaceConsumer,
}

fn action() -> impl Strategy<Value = Action> {
    use Fate::*;
    let len = prop::sample::select(vec![1, 3000, 70_000, 70_000, 1_200_000]);
    let fate =
        prop::sample::select(vec![Lives, Lives, Lives, Lives, AfterClaim, InWork, AfterWork, AfterReport]);
    prop_oneof![
        30 => (prop::option::weighted(0.2, any::<usize>()), len).prop_map(|(pin, len)| Action::Submit { pin, len }),
        50 => (any::<usize>(), fate).prop_map(|(worker, fate)| Action::Step(worker, fate)),
        30 => (any::<bool>(), any::<bool>()).prop_map(|(is_oldest, is_held)| Action::Take { is_oldest, is_held }),
        3 => any::<usize>().prop_map(Action::Withdraw),
        3 => any::<usize>().prop_map(Action::DropLease),
        8 => Just(Action::Rebalance),
        4 => Just(Action::Unstick),
        2 => (1..80usize).prop_map(Action::UseWorkers),
        2 => (1..60usize).prop_map(Action::SetWindow),
        1 => prop::sample::select(vec![Action::Clear, Action::ReplaceConsumer]),
    ]
}

/// Fills the output with the key's low byte, and records who finished which job.
struct Fill<'a> {
    worker: usize,
    dies: bool,
    finished: &'a mut HashMap<u64, Vec<usize>>,
}

impl Work for Fill<'_> {
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        _: &mut Vec<u8>,
        _: Heartbeat<'_>,
    ) -> Result<usize> {
        let [key, len]: [u64; 2] = bytemuck::pod_read_unaligned(input);
        output.bytes_mut(len as usize)?.fill(if self.dies { !key as u8 } else { key as u8 });
        if self.dies {
            std::panic::resume_unwind(Box::new(()));
        }
        self.finished.entry(key).or_default().push(self.worker);
        Ok(len as usize)
    }
}

struct Model {
    board: Board,
    spec: GroupSpec,
    queues: WorkerQueues,
    group: WorkerGroup,
    /// The pin and the length of each job that is owed.
    open: BTreeMap<u64, (Option<usize>, usize)>,
    finished: HashMap<u64, Vec<usize>>,
    held: Vec<(u64, Lease)>,
    submitted: u64,
    window: usize,
}

impl Model {
    fn new(workers: usize, window: usize) -> Self {
        let (board, spec) = (
            Board::unlisted(workers, usize::MAX).unwrap(),
            GroupSpec::prefetchers(workers, window, "").growing_to(0, 2 * window),
        );
        let queues = WorkerQueues::create(&spec, OWNER + 1, OWNER).unwrap();
        let group = WorkerGroup::join(spec.clone(), &queues, &ProcessHandle::new(&board, OWNER));
        let (open, finished, held) = Default::default();
        Self { board, spec, queues, group, open, finished, held, submitted: 0, window }
    }

    fn workers_with_orders(&self) -> Vec<usize> {
        (0..self.spec.workers).filter(|&worker| !self.queues.orders(worker).span().is_empty()).collect()
    }

    fn step(&mut self, number: usize, fate: Fate) {
        let process = ProcessHandle::new(&self.board, self.queues.process_of(number));
        let mut work = Fill { worker: number, dies: fate == Fate::InWork, finished: &mut self.finished };
        let mut worker = Worker::new(&self.queues, &process, &mut work);
        let Some(Order::Job(order)) = worker.orders.try_read().unwrap() else { return };
        if fate == Fate::AfterClaim {
            self.queues.claim(order.slot, order.ticket);
            return;
        }
        let Ok(report) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker.obey(order))) else {
            return;
        };
        match (report, fate) {
            (_, Fate::AfterWork) => {}
            (Some(report), Fate::AfterReport) => assert!(worker.reports.try_push(&report).unwrap()),
            (report, _) => worker.finish(report).unwrap(),
        }
    }

    fn take(&mut self, is_oldest: bool, is_held: bool) {
        let end = self.open.keys().next().filter(|_| is_oldest).map_or(u64::MAX, |key| key + 1);
        let Some(Taken { key, outcome, .. }) = self.group.take(0..end).unwrap() else { return };
        let (pin, len) = self.open.remove(&key).expect("the job is owed");
        let Outcome::Done { bytes, note } = outcome else { panic!("job {key} has no result") };
        assert!(key < end && note == len && *bytes == *vec![key as u8; len]);
        let [worker] = self.finished[&key][..] else { panic!("job {key} ran to its end twice") };
        assert!(pin.is_none_or(|pin| pin == worker));
        if is_held {
            self.held.push((key, bytes));
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Submit { pin, len } if self.open.len() < self.window => {
                let (key, pin) = (self.submitted, pin.map(|pin| pin % self.spec.workers));
                self.group.submit(pin, key, &mut bytemuck::bytes_of(&[key, len as u64]).to_vec()).unwrap();
                self.open.insert(key, (pin, len));
                self.submitted += 1;
            }
            Action::Submit { .. } => assert!(!self.group.dispatcher.has_room()),
            Action::Step(choice, fate) => {
                let workers = self.workers_with_orders();
                if !workers.is_empty() {
                    self.step(workers[choice % workers.len()], fate);
                }
            }
            Action::Take { is_oldest, is_held } => self.take(is_oldest, is_held),
            Action::Withdraw(choice) => {
                let key = self.open.keys().nth(choice % self.open.len().max(1)).copied().unwrap_or(0);
                if self.group.dispatcher.withdraw(key) {
                    assert!(self.open.remove(&key).is_some() && !self.finished.contains_key(&key));
                }
            }
            Action::DropLease(choice) if !self.held.is_empty() => {
                drop(self.held.swap_remove(choice % self.held.len()))
            }
            Action::DropLease(_) => {}
            Action::Rebalance => self.group.dispatcher.rebalance(),
            Action::Unstick => self.group.dispatcher.unstick(),
            Action::UseWorkers(count) => self.group.use_workers(count),
            Action::SetWindow(window) => {
                self.window = window.clamp(self.spec.window, self.spec.largest_window);
                self.group.set_window(window);
            }
            Action::Clear => {
                self.group.clear();
                self.open.clear();
            }
            Action::ReplaceConsumer => {
                self.group = WorkerGroup::join(
                    self.spec.clone(),
                    &self.queues,
                    &ProcessHandle::new(&self.board, OWNER),
                );
                self.window = self.spec.window;
                self.open.clear();
            }
        }
        assert!(self.group.keys().eq(self.open.keys().copied()));
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn every_job_ends_once_with_its_own_bytes_and_a_held_result_never_changes(
        workers in prop::sample::select(vec![1, 2, 5, 9, 70]),
        window in 1..24usize,
        actions in prop::collection::vec(action(), 0..500),
    ) {
        let mut model = Model::new(workers, window);
        for action in actions {
            model.act(action);
        }
        for _ in 0..1000 {
            if model.open.is_empty() {
                break;
            }
            for worker in model.workers_with_orders() {
                model.step(worker, Fate::Lives);
            }
            model.take(true, false);
        }
        prop_assert!(model.open.is_empty());
        let held = std::mem::take(&mut model.held);
        drop(model);
        prop_assert!(held.iter().all(|(key, bytes)| **bytes == *vec![*key as u8; bytes.len()]));
    }
}

#[test]
fn an_idle_worker_gets_the_oldest_job_that_waits_behind_another() {
    let mut model = Model::new(3, 6);
    for _ in 0..6 {
        model.act(Action::Submit { pin: None, len: 1 });
    }
    for _ in 0..2 {
        model.step(2, Fate::Lives);
    }
    model.take(false, false);
    model.group.wait(Some(Duration::ZERO)).unwrap();
    model.step(2, Fate::Lives);
    assert_eq!(model.finished, HashMap::from([2, 5, 3].map(|key| (key, vec![2]))));
}

#[test]
fn a_parked_worker_finishes_its_job_and_gets_only_pinned_ones() {
    let mut model = Model::new(2, 8);
    for action in [None, None].map(|pin| Action::Submit { pin, len: 1 }) {
        model.act(action);
    }
    model.act(Action::UseWorkers(1));
    for pin in [None, None, Some(1), None] {
        model.act(Action::Submit { pin, len: 1 });
    }
    for _ in 0..6 {
        model.step(1, Fate::Lives);
        model.act(Action::Rebalance);
    }
    assert_eq!(model.finished, HashMap::from([1, 4].map(|key| (key, vec![1]))));
}
