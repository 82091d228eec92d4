//! Safetensors files whose tensors count the samples along their first axis.

use std::fs::File;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::Xxh3;

use super::files::{Files, Stamp};
use super::store::{Cell, Column, Kind, Store};
use crate::error::{Error, ReadError, Result};
use crate::shm::map_file;
use crate::tensor::DType;

/// One file's tensor.
struct Tensor {
    column: Column,
    start: u64,
    rows: usize,
    /// Of one row.
    shape: Vec<usize>,
    row_bytes: u64,
    /// NumPy has no such type, so it is widened, which loses nothing.
    is_bf16: bool,
}

pub(super) struct Tensors {
    files: Files,
    /// For each file, its tensors in the columns' order.
    tensors: Vec<Vec<Tensor>>,
    columns: Vec<Column>,
}

fn kind_of(dtype: Dtype) -> Kind {
    Kind::Numbers(match dtype {
        Dtype::BOOL => return Kind::Flags,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 | Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        other => return Kind::Unreadable(format!("a tensor of {other}")),
    })
}

/// The tensors that have an axis, by name.
fn read_header(path: &Path) -> Result<Vec<Tensor>> {
    let map =
        File::open(path).and_then(|file| map_file(&file)).map_err(|cause| Error::reading(path, cause))?;
    let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|cause| {
        Error::in_file(path, format_args!("it is not a whole safetensors file ({cause})"))
    })?;
    let tensors = metadata.tensors().into_iter().filter_map(|(name, info)| {
        let ((&rows, shape), (start, end)) = (info.shape.split_first()?, info.data_offsets);
        Some(Tensor {
            column: Column::new(&name, kind_of(info.dtype)),
            start: (size_of::<u64>() + header + start) as u64,
            rows,
            shape: shape.to_vec(),
            row_bytes: ((end - start) / rows.max(1)) as u64,
            is_bf16: info.dtype == Dtype::BF16,
        })
    });
    let mut tensors: Vec<_> = tensors.collect();
    tensors.sort_by(|one, other| one.column.name.cmp(&other.column.name));
    Ok(tensors)
}

/// The names of a file's tensors.
pub fn tensor_names(path: &Path) -> Result<Vec<String>> {
    Ok(read_header(path)?.into_iter().map(|tensor| tensor.column.name).collect())
}

impl Tensors {
    /// Only the `wanted` tensors have to agree in length.
    pub fn open(paths: &[PathBuf], wanted: Option<&[String]>) -> Result<Self> {
        let mut all = Self { files: Files::default(), tensors: Vec::new(), columns: Vec::new() };
        for path in paths {
            let mut tensors = read_header(path)?;
            let has = |name: &String| tensors.iter().any(|tensor| tensor.column.name == *name);
            if let Some(wanted) = wanted.filter(|wanted| wanted.iter().all(has)) {
                tensors.retain(|tensor| wanted.contains(&tensor.column.name));
            }
            let first = tensors.first().ok_or_else(|| Error::in_file(path, "it holds no arrays"))?;
            if let Some(other) = tensors.iter().find(|other| other.rows != first.rows) {
                let [first, other] =
                    [first, other].map(|tensor| format!("`{}` has {}", tensor.column.name, tensor.rows));
                let problem = format_args!("{first} rows and {other}; choose `columns` of one length");
                return Err(Error::in_file(path, problem));
            }
            let columns: Vec<_> = tensors.iter().map(|tensor| tensor.column.clone()).collect();
            if !all.tensors.is_empty() && columns != all.columns {
                let problem =
                    format_args!("its tensors' names or types differ from those of {}", paths[0].display());
                return Err(Error::in_file(path, problem));
            }
            all.files.push(
                path,
                Stamp::of(&File::open(path).map_err(|cause| Error::reading(path, cause))?)
                    .map_err(|cause| Error::reading(path, cause))?,
                first.rows,
            );
            all.columns = columns;
            all.tensors.push(tensors);
        }
        Ok(all)
    }
}

impl Store for Tensors {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let (file, row) = self.files.find(row);
        let Tensor { start, shape, row_bytes, is_bf16, .. } = &self.tensors[file][column];
        self.files.read(file, start + row as u64 * row_bytes, *row_bytes, cell)?;
        if *is_bf16 {
            cell.widen(|element| half::bf16::from_le_bytes(element).to_f32().to_ne_bytes());
        }
        cell.shape.extend(shape);
        Ok(())
    }

    fn describe(&self, row: usize) -> String {
        self.files.describe("row", row)
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_into(hasher)
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
