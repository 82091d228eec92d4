//! safetensors files of `f32` tensors, with a versioned JSON header under the key `ringfeed`.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::write_atomically;
use crate::error::{Error, Result};

/// The only metadata key: safetensors writes several in a random order, and files must be
/// byte-identical from run to run.
const KEY: &str = "ringfeed";
const VERSION: u64 = 1;

const _: () = assert!(cfg!(target_endian = "little"), "tensors are written as they lie in memory");

/// A file that has been read into memory.
pub(crate) struct TensorFile {
    path: PathBuf,
    bytes: Vec<u8>,
    header: Value,
}

impl TensorFile {
    /// Writes `(name, shape, values)` tensors atomically. `header` must serialise as an object.
    pub fn write(path: &Path, header: &impl Serialize, tensors: &[(&str, &[usize], &[f32])]) -> Result<()> {
        write_atomically(path, |file| {
            let mut header = serde_json::to_value(header)?;
            header["version"] = VERSION.into();
            let mut end = 0;
            let index = tensors.iter().map(|&(name, shape, values)| {
                let start = end;
                end += size_of_val(values);
                (
                    name.to_owned(),
                    TensorInfo { dtype: Dtype::F32, shape: shape.to_vec(), data_offsets: (start, end) },
                )
            });
            // The library's own writers either copy all the data first or do not sync.
            let metadata =
                Metadata::new(Some(HashMap::from([(KEY.to_owned(), header.to_string())])), index.collect());
            let mut index = serde_json::to_vec(&metadata.map_err(io::Error::other)?)?;
            index.resize(index.len().next_multiple_of(8), b' ');
            file.write_all(&(index.len() as u64).to_le_bytes())?;
            file.write_all(&index)?;
            tensors.iter().try_for_each(|(.., values)| file.write_all(bytemuck::cast_slice(values)))
        })
    }

    #[cfg(feature = "cli")]
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|cause| Error::in_file(path, cause))?;
        Self::parse(path, bytes)
    }

    pub(super) fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let (_, index) = SafeTensors::read_metadata(&bytes).map_err(|cause| damaged(path, cause))?;
        let text = index.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let text = text.ok_or_else(|| Error::in_file(path, "this file was not written by ringfeed"))?;
        let header = serde_json::from_str(text).map_err(|cause| damaged(path, cause))?;
        Ok(Self { path: path.to_owned(), bytes, header })
    }

    pub(super) fn check_version(&self) -> Result<()> {
        match self.header["version"].as_u64() {
            Some(VERSION) => Ok(()),
            _ => Err(Error::in_file(
                &self.path,
                format_args!("format {} needs a newer ringfeed", self.header["version"]),
            )),
        }
    }

    pub fn header<H: DeserializeOwned>(&self) -> Result<H> {
        self.check_version()?;
        H::deserialize(&self.header).map_err(|cause| damaged(&self.path, cause))
    }

    /// The values of tensor `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = SafeTensors::deserialize(&self.bytes).and_then(|tensors| tensors.tensor(name));
        let tensor = tensor.map_err(|cause| damaged(&self.path, cause))?;
        if (tensor.dtype(), tensor.shape()) != (Dtype::F32, shape) {
            return Err(damaged(&self.path, format_args!("`{name}` is not f32 of shape {shape:?}")));
        }
        Ok(tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }
}

pub(super) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::in_file(path, format_args!("the file is damaged, or is no model or checkpoint ({cause})"))
}
