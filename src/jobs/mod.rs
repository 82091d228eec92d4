//! Independent jobs on a dispatcher: a stated number of retries, backups for stragglers, and cancelling.
//!
//! [`Scheduler`] is the ledger, and moves only bytes. [`Pool`], the Python package's pool and the prediction
//! service each put a queue and a thread in front of it.

mod builder;
mod pool;
mod scheduler;
mod status;
mod task;

pub use builder::PoolBuilder;
pub use pool::{Job, Pool};
pub use scheduler::{JobResult, JobWaiter, RetryPolicy, Scheduler};
pub use status::{PoolStatus, WorkerStatus};
#[cfg(feature = "cli")]
pub(crate) use status::{nearest_rank, percentile};
pub use task::{Attempted, Task, run_jobs};
