//! Hands work to workers, retries it when they die, and gives back the results in any order asked.
//!
//! A job's input and output lie in a slot. Each worker has a *lane*: a ring of orders that name a
//! slot, and a ring of reports. The [`Dispatcher`] runs in the consumer and keeps the only ledger.

mod dispatcher;
mod jobs;
mod lanes;
mod progress;
mod sizes;
mod slots;
mod worker;

pub use dispatcher::{Dispatcher, Fatality, Outcome};
pub use jobs::{
    Attempted, Doorbell, Ending, Job, Jobs, Pool, PoolBuilder, PoolStatus, Task, Terms, WorkerStatus,
    work_off,
};
pub use lanes::{Lanes, LanesAddress};
pub use worker::{Output, Work, serve};
