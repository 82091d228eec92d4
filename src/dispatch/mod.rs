//! Hands jobs to workers, retries them when workers die, and gives back the results in any order asked.
//!
//! A job's input and output lie in a slot. Each worker has a *queue*: a ring of orders that name a slot, and
//! a ring of reports. The *consumer* is the process that submits the jobs, and only its dispatcher knows
//! their states. A [`WorkerGroup`] joins the queues, the dispatcher and a supervisor.
//!
//! The consumer's work for one job does not grow with the number of workers.

mod dispatcher;
mod group;
mod loads;
#[cfg(test)]
mod model_test;
mod nested;
mod progress;
mod queues;
mod sizes;
mod slots;
mod worker;

pub(crate) use dispatcher::Dispatcher;
pub use dispatcher::{DeathReport, Outcome, Taken};
pub use group::{GroupSpec, WorkerBody, WorkerGroup};
pub(crate) use nested::NestedGroup;
pub use queues::{QueuesAddress, WorkerQueues};
pub(crate) use slots::Slots;
pub(crate) use worker::free_if_large;
pub use worker::{Output, Work, WorkerHandle, serve};
