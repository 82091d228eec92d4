//! Taking a run's folder, and writing files into it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use ndarray::ArrayD;

use super::write_atomically;
use crate::error::{Attempt, Error, Result};
use crate::log::{EVENTS_FILE, LOGS_FOLDER, METRICS_FILE, lock_folder};

pub(crate) const CONFIG_FILE: &str = "config.toml";
pub(crate) const MODEL_FILE: &str = "model.safetensors";
pub(crate) const MACHINE_FILE: &str = "machine.json";
pub(super) const CHECKPOINTS_FOLDER: &str = "checkpoints";
const RUN_FILES: [&str; 7] =
    [MODEL_FILE, METRICS_FILE, CHECKPOINTS_FOLDER, EVENTS_FILE, LOGS_FOLDER, MACHINE_FILE, CONFIG_FILE];

/// What to do about a run that is already in the folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// Refuse to touch it.
    #[default]
    New,
    /// Continue from its last checkpoint, or start from the beginning if there is no run yet.
    Resume,
    /// Delete its files, and only those.
    Overwrite,
}

/// A folder that this run alone may write to, until its last process is gone.
pub(crate) struct RunFolder {
    pub path: PathBuf,
    lock: File,
}

impl RunFolder {
    pub fn open(path: &Path, start: Start) -> Result<Self> {
        let refuse_existing = || match RUN_FILES.iter().find(|name| path.join(name).exists()) {
            Some(name) if start == Start::New => Err(Error::in_file(
                path,
                format_args!(
                    "a run is already here (it has {name}); resume it, overwrite it, or choose another folder"
                ),
            )),
            _ => Ok(()),
        };
        refuse_existing()?;
        fs::create_dir_all(path).cannot(format_args!("create {}", path.display()))?;
        let folder = Self { path: path.to_owned(), lock: lock_folder(path)? };
        // Another run may have come and gone while this one waited for the lock.
        refuse_existing()?;
        let has_results = [MODEL_FILE, METRICS_FILE].iter().any(|name| path.join(name).exists());
        if start == Start::Overwrite {
            folder.clear().cannot(format_args!("clear {}", path.display()))?;
        } else if has_results && super::checkpoint::list(path)?.is_empty() {
            return Err(Error::in_file(path, "cannot resume: the run's checkpoints are gone"));
        }
        Ok(folder)
    }

    /// Lets a supervisor that inherits nothing join the lock. Another run still cannot take it.
    pub fn share_lock(&self) {
        // This fails only where there are no locks.
        let _ = self.lock.try_lock_shared();
    }

    fn clear(&self) -> io::Result<()> {
        let mut files: Vec<_> =
            RUN_FILES.iter().map(|name| self.path.join(name)).filter(|file| file.is_file()).collect();
        for (folder, prefix) in [(CHECKPOINTS_FOLDER, "step-"), (LOGS_FOLDER, "ringfeed_")] {
            let entries = fs::read_dir(self.path.join(folder)).into_iter().flatten().flatten();
            let own =
                entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
            files.extend(own.map(|entry| entry.path()));
        }
        files.iter().try_for_each(fs::remove_file)
    }

    /// Writes `model.safetensors`. `metadata` says what a user of the tensors needs to know.
    pub fn write_model(&self, metadata: &serde_json::Value, tensors: &[(String, ArrayD<f32>)]) -> Result<()> {
        let arrays: Vec<_> = tensors.iter().map(|(_, array)| array.as_standard_layout()).collect();
        let tensors = tensors.iter().zip(&arrays).map(|((name, _), array)| {
            (name.as_str(), array.shape(), array.as_slice().expect("the layout is standard"))
        });
        let header = serde_json::json!({"model": metadata});
        super::TensorFile::write(&self.path.join(MODEL_FILE), &header, &tensors.collect::<Vec<_>>())
    }

    pub fn write_text(&self, name: &str, text: &str) -> Result<()> {
        write_atomically(&self.path.join(name), |file| file.write_all(text.as_bytes()))
    }
}
