//! Checkpoints: `checkpoints/step-N.safetensors`, of which the newest three are kept.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::TensorFile;
use super::folder::CHECKPOINTS_FOLDER;
use super::tensors::damaged;
use crate::error::{Attempt, Error, Result};

const KEPT: usize = 3;

#[derive(Serialize, Deserialize)]
struct Header {
    /// The state as JSON, kept as text so that the checksum does not depend on how numbers are printed.
    state: String,
    /// The length of the one tensor, `values`.
    count: usize,
    /// CRC-32C of the state's JSON followed by the values.
    checksum: u32,
}

fn checksum(state: &str, values: &[f32]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(state.as_bytes()), bytemuck::cast_slice(values))
}

/// All that a run needs to go on: a state, and the parameters followed by the optimiser's numbers.
pub(crate) struct Checkpoint<S> {
    pub state: S,
    pub values: Vec<f32>,
}

/// The checkpoints of the run in `folder` with their steps, oldest first.
pub(super) fn list(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let step_of = |path: &Path| {
        path.file_name()?.to_str()?.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()
    };
    let folder = folder.join(CHECKPOINTS_FOLDER);
    let entries = fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = match entries.map_err(|cause| Error::reading(&folder, cause)) {
        Err(error) if error.is_system_failure() => return Err(error),
        entries => entries.unwrap_or_default(),
    };
    let paths = entries.iter().map(fs::DirEntry::path);
    let mut found: Vec<_> = paths.filter_map(|path| Some((step_of(&path)?, path))).collect();
    found.sort();
    Ok(found)
}

impl<S: Serialize + DeserializeOwned> Checkpoint<S> {
    /// Writes a checkpoint and, only then, deletes old ones. Returns its path.
    pub fn write(folder: &Path, step: u64, state: &S, values: &[f32]) -> Result<PathBuf> {
        let checkpoints = folder.join(CHECKPOINTS_FOLDER);
        fs::create_dir_all(&checkpoints).writing(&checkpoints)?;
        let path = checkpoints.join(format!("step-{step:09}.safetensors"));
        let state = serde_json::to_string(state).writing(&path)?;
        let header = Header { checksum: checksum(&state, values), state, count: values.len() };
        TensorFile::write(&path, &header, &[("values", &[values.len()], values)])?;
        // Later steps can only be damaged files that a resume passed over.
        let earlier = list(folder).unwrap_or_default().into_iter().filter(|(other, _)| *other <= step);
        for (_, old) in earlier.rev().skip(KEPT) {
            let _ = fs::remove_file(old);
        }
        Ok(path)
    }

    /// The newest whole checkpoint. Damaged ones are passed to `warn`, unless all are damaged.
    pub fn read_latest(folder: &Path, warn: &mut dyn FnMut(String)) -> Result<Option<Self>> {
        let mut problems = Vec::new();
        for (_, path) in list(folder)?.into_iter().rev() {
            // Falling back past a file that is merely unreadable here would throw progress away.
            let bytes = fs::read(&path).map_err(|cause| Error::reading(&path, cause))?;
            let file = TensorFile::parse(&path, bytes);
            if let Ok(file) = &file {
                file.check_version()?;
            }
            match file.and_then(|file| Self::verified(&file, &path)) {
                Ok(checkpoint) => {
                    for problem in problems {
                        warn(format!("{problem}; using an earlier checkpoint"));
                    }
                    return Ok(Some(checkpoint));
                }
                Err(problem) => problems.push(problem),
            }
        }
        match problems.into_iter().next() {
            Some(problem) => Err(problem),
            None => Ok(None),
        }
    }

    fn verified(file: &TensorFile, path: &Path) -> Result<Self> {
        let header: Header = file.header()?;
        let values = file.tensor("values", &[header.count])?;
        if checksum(&header.state, &values) != header.checksum {
            return Err(damaged(path, "its checksum is wrong"));
        }
        let state = serde_json::from_str(&header.state).map_err(|cause| damaged(path, cause))?;
        Ok(Self { state, values })
    }
}
