//! Safetensors files whose tensors count the samples along their first axis.

use std::collections::HashSet;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use xxhash_rust::xxh3::Xxh3;

use super::find_column;
use super::store::{Column, ColumnKind, Store};
use crate::error::{Error, ReadError, Result};
use crate::storage::{Access, Ahead, ByteSource, Cell, Files, Location, Stamp, map_in_order};
use crate::tensor::DType;

/// The format's limit for the length of a header.
const MAX_HEADER: u64 = 100_000_000;

/// One file's tensor.
struct StoredTensor {
    column: Column,
    start: u64,
    /// The extent of its first axis, if it has one.
    rows: Option<usize>,
    /// The shape of one row.
    shape: Vec<usize>,
    row_bytes: u64,
    /// Whether the elements are `bf16`. NumPy has no such type, so they are widened, which loses nothing.
    is_bf16: bool,
}

pub(super) struct Safetensors {
    files: Files,
    /// Each file's tensors, in the columns' order.
    tensors: Vec<Vec<StoredTensor>>,
    columns: Vec<Column>,
}

fn kind_of(dtype: Dtype) -> ColumnKind {
    ColumnKind::Numbers(match dtype {
        Dtype::BOOL => return ColumnKind::Flags,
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
        other => return ColumnKind::Unreadable(format!("a tensor of {other}")),
    })
}

/// The header of a file, and the offset of the first tensor's bytes.
fn read_metadata(file: &ByteSource) -> Result<(Metadata, u64), ReadError> {
    let (file_len, prefix, mut cell) = (file.len()?, size_of::<u64>() as u64, Cell::default());
    cell.fill(file, 0, prefix)?;
    let header_len = u64::from_le(bytemuck::pod_read_unaligned(&cell.bytes));
    if header_len > MAX_HEADER.min(file_len) {
        return Err("its header is too long".into());
    }
    cell.fill(file, prefix, header_len)?;
    let metadata: Metadata = serde_json::from_slice(&cell.bytes).map_err(|cause| cause.to_string())?;
    let data_start = prefix + header_len;
    if data_start.checked_add(metadata.data_len() as u64) != Some(file_len) {
        return Err("its length is not the one that its header states".into());
    }
    Ok((metadata, data_start))
}

/// A file's tensors, by name, and how the file was before they were read.
fn read_header(location: &Location) -> Result<(Vec<StoredTensor>, Stamp)> {
    let ((file, stamp), path) = (location.open(Access::Exact)?, &location.path);
    let (metadata, data_start) = match read_metadata(&file) {
        Ok(found) => found,
        Err(failure) => {
            let cause = failure.damage_in(path.display())?;
            return Err(Error::in_file(path, format_args!("it is not a whole safetensors file ({cause})")));
        }
    };
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (rows, (start, end)) = (info.shape.first().copied(), info.data_offsets);
        let kind = match rows {
            Some(_) => kind_of(info.dtype),
            None => {
                ColumnKind::Unreadable("a single number, with no axis that counts the samples".to_owned())
            }
        };
        StoredTensor {
            column: Column::new(&name, kind),
            start: data_start + start as u64,
            rows,
            shape: info.shape.iter().skip(1).copied().collect(),
            row_bytes: ((end - start) / rows.unwrap_or(1).max(1)) as u64,
            is_bf16: info.dtype == Dtype::BF16,
        }
    });
    let mut tensors: Vec<_> = tensors.collect();
    tensors.sort_by(|one, other| one.column.name.cmp(&other.column.name));
    Ok((tensors, stamp))
}

/// The names of a file's tensors.
pub fn tensor_names(file: &Location) -> Result<Vec<String>> {
    let (tensors, _) = read_header(file)?;
    Ok(tensors.into_iter().map(|tensor| tensor.column.name).collect())
}

fn columns_of(tensors: &[StoredTensor]) -> Vec<Column> {
    tensors.iter().map(|tensor| tensor.column.clone()).collect()
}

/// Leaves out the tensors that are not `wanted`.
fn keep(tensors: &mut Vec<StoredTensor>, wanted: &[String]) -> Result<(), String> {
    let columns = columns_of(tensors);
    let find = |name: &String| Ok(&columns[find_column(&columns, name)?].name);
    let names = wanted.iter().map(find).collect::<Result<HashSet<_>, String>>()?;
    tensors.retain(|tensor| names.contains(&tensor.column.name));
    Ok(())
}

/// The number of rows that the tensors share.
fn rows_of(tensors: &[StoredTensor]) -> Result<usize, String> {
    let mut lengths = tensors.iter().filter_map(|tensor| Some((&tensor.column.name, tensor.rows?)));
    let (first, rows) = lengths.next().ok_or("it holds no arrays")?;
    match lengths.find(|&(_, others)| others != rows) {
        Some((other, others)) => Err(format!(
            "`{first}` has {rows} rows and `{other}` has {others}; choose `columns` of one length"
        )),
        None => Ok(rows),
    }
}

/// Fails unless a file's `columns` are the `expected` ones, which the file at `first` has.
fn check_alike(columns: &[Column], expected: &[Column], first: &Path) -> Result<(), String> {
    if columns == expected {
        return Ok(());
    }
    let lacks = |columns: &[Column], name: &str| columns.iter().all(|column| column.name != name);
    let first = first.display();
    let problem = if let Some(lost) = expected.iter().find(|column| lacks(columns, &column.name)) {
        format!("it lacks the tensor `{}`, which {first} has", lost.name)
    } else {
        let Some(Column { name, .. }) = columns.iter().find(|column| !expected.contains(column)) else {
            return Ok(());
        };
        if lacks(expected, name) {
            format!("it has a tensor `{name}`, which {first} lacks")
        } else {
            format!("its tensor `{name}` has another type than in {first}")
        }
    };
    Err(format!("{problem}; choose `columns` that all the files share"))
}

impl Safetensors {
    /// Reads the files' headers. Only the `wanted` tensors have to agree in length, and to be in every file.
    pub fn open(locations: &[Location], wanted: Option<&[String]>) -> Result<Self> {
        let mut all = Self { files: Files::default(), tensors: Vec::new(), columns: Vec::new() };
        map_in_order(locations, Location::threads_for(locations), read_header, |read| {
            let Some((location, (mut tensors, stamp))) = read else { return Ok(()) };
            let fault = |problem: String| Error::in_file(&location.path, problem);
            if let Some(wanted) = wanted {
                keep(&mut tensors, wanted).map_err(fault)?;
            }
            if all.tensors.is_empty() {
                all.columns = columns_of(&tensors);
            }
            check_alike(&columns_of(&tensors), &all.columns, &locations[0].path).map_err(fault)?;
            all.files.push(location, stamp, rows_of(&tensors).map_err(fault)?);
            all.tensors.push(tensors);
            Ok(())
        })?;
        Ok(all)
    }
}

impl Store for Safetensors {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let (file, row) = self.files.find(row);
        let StoredTensor { start, shape, row_bytes, is_bf16, .. } = &self.tensors[file][column];
        self.files.read(file, start + row as u64 * row_bytes, *row_bytes, cell)?;
        if *is_bf16 {
            cell.widen(|element| half::bf16::from_le_bytes(element).to_f32().to_ne_bytes());
        }
        cell.shape.extend(shape);
        Ok(())
    }

    fn fetch_ahead(&self, row: usize, column: usize, ahead: &mut Ahead) {
        let (file, row) = self.files.find(row);
        let StoredTensor { start, row_bytes, .. } = self.tensors[file][column];
        let start = start + row as u64 * row_bytes;
        self.files.fetch_ahead(file, start..start + row_bytes, ahead);
    }

    fn files(&self) -> Option<&Files> {
        Some(&self.files)
    }

    fn describe(&self, row: usize) -> String {
        self.files.describe("row", row)
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_into(hasher)
    }

    fn shards(&self, _: &[usize], _: u64) -> Option<super::ShardTable> {
        Some(super::ShardTable::of_files(self.files.sizes()))
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
