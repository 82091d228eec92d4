//! Hands work to workers, retries it when they die, and gives back the results in any order asked.
//!
//! A job's input and output lie in a slot. Each worker has a *lane*: a ring of orders that name a
//! slot, and a ring of reports. The [`Dispatcher`] runs in the consumer and keeps the only ledger.

pub(crate) mod dispatcher;
mod progress;
mod queues;
mod sizes;
pub(crate) mod slots;
pub(crate) mod worker;

pub use dispatcher::{DeathReport, Dispatcher, Outcome};
pub use queues::{QueuesAddress, WorkerQueues};
pub use worker::{Output, Work, serve};
