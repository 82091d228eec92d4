//! What `train` and `rl` share: a run's folder with its settings, checkpoints and final model, and the
//! sequence that starts its processes and sees them to the end.

mod checkpoint;
mod folder;
mod launch;
mod replace;
mod session;
#[cfg(feature = "cli")]
pub(crate) mod settings;
mod tensors;
mod worker;

pub(crate) use checkpoint::Checkpoint;
pub use folder::Start;
pub(crate) use folder::{CONFIG_FILE, MACHINE_FILE, MODEL_FILE, RunFolder};
pub(crate) use launch::{Launch, RunPlan, RunPosition, Saved};
pub(crate) use replace::{write_atomically, write_output};
pub use session::Status;
pub(crate) use session::{Observer, RunEvent, RunOutcome, Session};
pub(crate) use tensors::TensorFile;
pub(crate) use worker::{LearnerClock, RunAddress, RunShared, WorkerContext};
