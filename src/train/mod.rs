//! Supervised training. `trainer` has the options, `start` starts the processes, and `single`,
//! `sync`, `server` and `importance` are the strategies.

mod bookkeeping;
#[cfg(feature = "cli")]
pub(crate) mod config;
mod contribution;
mod importance;
mod position;
mod report;
mod server;
mod single;
mod start;
mod strategy;
mod sync;
mod trainer;
mod workers;

pub use importance::Importance;
#[cfg(feature = "cli")]
pub(crate) use position::Saved;
pub use report::{Event, Progress, Summary};
pub use server::ParameterServer;
#[cfg(feature = "cli")]
pub(crate) use strategy::Choice;
pub use strategy::Strategy;
pub use trainer::Trainer;
