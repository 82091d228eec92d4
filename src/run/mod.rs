//! A run's folder: its configuration, checkpoints and final model.

mod checkpoint;
#[cfg(feature = "cli")]
pub(crate) mod config;
mod folder;
mod tensors;

pub(crate) use checkpoint::Checkpoint;
pub use folder::Start;
pub(crate) use folder::{CONFIG_FILE, MACHINE_FILE, MODEL_FILE, RunFolder, write_atomically};
pub(crate) use tensors::TensorFile;
