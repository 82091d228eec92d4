//! Independent jobs on a dispatcher: a stated number of retries, backups for stragglers, and cancelling.
//!
//! [`Jobs`] is the ledger, and moves only bytes. [`Pool`], the Python package's pool and the prediction
//! service each put a queue and a thread in front of it.

mod builder;
mod ledger;
mod status;
mod task;
mod typed;

pub use builder::PoolBuilder;
pub use ledger::{Doorbell, Ending, Jobs, Terms};
pub use status::{PoolStatus, WorkerStatus};
pub use task::{Attempted, Task, work_off};
pub use typed::{Job, Pool};
