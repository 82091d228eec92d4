//! Supervised training: the owner's side in `trainer` and `session`, the learner in `single`.

mod position;
mod report;
mod session;
mod single;
mod trainer;

#[cfg(feature = "cli")]
pub(crate) use position::Saved;
pub use report::{Event, Progress, Status, Summary};
pub use trainer::Trainer;
