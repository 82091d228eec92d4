//! One worker's jobs: how many it has, and which wait for it.
//!
//! A job that makes the worker build its environments is the only one that the worker has. So a death makes every
//! job that is under way come back undone, and the consumer knows each environment's last result before it
//! tells the replacement about them.

use std::collections::VecDeque;
use std::ops::Range;

use super::protocol::{Command, Request, Sizes};

/// A [`Command`] that waits for its worker.
pub(super) struct Order {
    pub request: Request,
    pub sizes: Sizes,
    pub envs: Vec<Range<usize>>,
    pub rows: Vec<u8>,
    pub message: Vec<u8>,
}

impl From<Command<'_>> for Order {
    fn from(Command { request, sizes, envs, rows, message, .. }: Command<'_>) -> Self {
        Self { request, sizes, envs, rows: rows.to_vec(), message: message.to_vec() }
    }
}

/// Whether a worker has its environments.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Readiness {
    /// The next job has to build them.
    New,
    /// The next job has to build them in place of lost ones.
    Lost,
    /// The job that builds them is under way.
    Building,
    Built,
}

pub(super) struct JobQueue {
    pub envs: Range<usize>,
    /// The number of jobs that are under way.
    pub jobs: usize,
    pub readiness: Readiness,
    /// How often the environments have been built since all were seeded.
    pub inits: u64,
    pub waiting: VecDeque<Order>,
}

impl JobQueue {
    pub fn new(envs: Range<usize>) -> Self {
        Self { envs, jobs: 0, readiness: Readiness::New, inits: 0, waiting: VecDeque::new() }
    }

    /// The next order, if the worker can take it. It may have up to `depth` jobs.
    pub fn next(&mut self, depth: usize) -> Option<Order> {
        let most = if self.readiness == Readiness::Built { depth } else { 1 };
        self.waiting.pop_front_if(|_| self.jobs < most)
    }

    /// Adds a step of `env`. If it `may_join`, that becomes a part of the step that waits before it.
    pub fn add_step(&mut self, env: usize, (action, message): (&[u8], &[u8]), sizes: Sizes, may_join: bool) {
        let is_step = |order: &&mut Order| may_join && matches!(order.request, Request::Step);
        let Some(order) = self.waiting.back_mut().filter(is_step) else {
            let alone = env..env + 1;
            let (envs, rows, message) = (vec![alone], action.to_vec(), message.to_vec());
            return self.waiting.push_back(Order { request: Request::Step, sizes, envs, rows, message });
        };
        match order.envs.last_mut() {
            Some(run) if run.end == env => run.end += 1,
            _ => order.envs.push(env..env + 1),
        }
        order.rows.extend_from_slice(action);
    }
}
