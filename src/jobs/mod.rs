//! Independent jobs on a worker group: a stated number of retries, backups for stragglers, and cancelling.
//!
//! The [`Scheduler`] applies those rules, and moves only bytes. [`Pool`], the Python package's pool and the
//! prediction service each put a queue in front of it, and run the loop of [`SharedScheduler::tend`] in a thread.

mod builder;
mod pool;
mod scheduler;
mod status;
mod task;
mod tending;

pub use builder::PoolBuilder;
pub use pool::{Job, Pool};
use scheduler::RetryPolicy;
pub use scheduler::{JobResult, Scheduler};
pub use status::{PoolStatus, WorkerStatus};
#[cfg(feature = "cli")]
pub(crate) use status::{nearest_rank, percentile};
pub use task::{Attempted, Task};
pub use tending::SharedScheduler;
