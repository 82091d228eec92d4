//! A run's folder: its configuration, checkpoints and final model.

mod checkpoint;
mod folder;
mod replace;
mod session;
#[cfg(feature = "cli")]
pub(crate) mod settings;
mod tensors;

pub(crate) use checkpoint::Checkpoint;
pub(crate) use folder::{CONFIG_FILE, MACHINE_FILE, MODEL_FILE, RunFolder};
pub use folder::{Start, lock};
pub(crate) use replace::{write_atomically, write_output};
pub use session::Status;
pub(crate) use session::{RunEvent, RunOutcome, RunPosition, Saved, Session};
pub(crate) use tensors::TensorFile;
