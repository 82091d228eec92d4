//! Supervised training. `trainer` has the options, `launch` starts the processes, and `single`,
//! `sync`, `server` and `importance` are the strategies.

mod clerk;
mod contribution;
mod importance;
mod launch;
mod position;
mod report;
mod server;
mod single;
mod strategy;
mod sync;
mod trainer;

pub use importance::Importance;
#[cfg(feature = "cli")]
pub(crate) use position::Saved;
pub use report::{Event, Progress, Summary};
pub use server::ParameterServer;
#[cfg(feature = "cli")]
pub(crate) use strategy::Choice;
pub use strategy::Strategy;
pub use trainer::Trainer;
