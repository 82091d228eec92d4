//! Supervised training: the owner's side in `trainer`, the learner in `single`.

mod position;
mod report;
mod single;
mod trainer;

#[cfg(feature = "cli")]
pub(crate) use position::Saved;
pub use report::{Event, Progress, Summary};
pub use trainer::Trainer;
