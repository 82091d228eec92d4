//! Flat files of token numbers, cut into windows.

use std::fs::File;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::files::{Files, Stamp};
use super::npy::{MAGIC, Npy};
use super::store::{Cell, Column, Kind, Store};
use crate::error::{Error, ReadError, Result};
use crate::tensor::DType;

/// The header of llm.c's shards, and the numbers that it starts with for 16 and 32 bits.
const LLM_C_BYTES: u64 = 1024;
const LLM_C: [(u32, DType); 2] = [(20240520, DType::U16), (20240801, DType::U32)];

#[derive(Clone, Copy, Debug)]
pub struct Windows {
    /// The type in files that have no header.
    pub dtype: Option<DType>,
    pub length: usize,
    pub stride: usize,
}

pub(super) struct Tokens {
    files: Files,
    /// Each file's first token's place, and its type.
    formats: Vec<(u64, DType)>,
    windows: Windows,
    columns: [Column; 1],
}

impl Tokens {
    pub fn open(paths: &[PathBuf], windows: Windows) -> Result<Self> {
        let Windows { length, stride, .. } = windows;
        if length == 0 || stride == 0 {
            return Err(Error::invalid("a window's length and stride must be at least 1"));
        }
        let (mut files, mut formats) = (Files::default(), Vec::new());
        for path in paths {
            let (start, dtype, count) = measure(path, windows.dtype.unwrap_or(DType::U16))
                .map_err(|failure| failure.about(path.display()))?;
            files.push(
                path,
                Stamp::of(&File::open(path).map_err(|cause| Error::reading(path, cause))?)
                    .map_err(|cause| Error::reading(path, cause))?,
                count.checked_sub(length).map_or(0, |rest| rest / stride + 1),
            );
            formats.push((start, dtype));
        }
        if files.rows() == 0 {
            return Err(Error::in_file(
                &paths[0],
                format_args!("there are too few tokens for a window of {length}"),
            ));
        }
        Ok(Self { files, formats, windows, columns: [Column::new("tokens", Kind::Numbers(DType::I64))] })
    }
}

/// Where a file's tokens start, their type and their number.
fn measure(path: &Path, plain: DType) -> Result<(u64, DType, usize), ReadError> {
    let file = File::open(path)?;
    let (len, mut head) = (file.metadata()?.len(), Cell::default());
    head.fill(&file, 0, len.min(1 << 16))?;
    let word = |at: usize| head.bytes.as_chunks().0.get(at).copied().map(u32::from_le_bytes);
    let (start, dtype, declared) = if head.bytes.starts_with(MAGIC) {
        match Npy::read(&head.bytes).map_err(|problem| format!("it is {problem}"))? {
            Npy { kind: Kind::Numbers(dtype), start, len, .. } => (start as u64, dtype, Some(len as u64)),
            _ => return Err("it holds booleans, not tokens".into()),
        }
    } else if let Some(&(_, dtype)) = LLM_C.iter().find(|(magic, _)| word(0) == Some(*magic)) {
        (LLM_C_BYTES, dtype, word(2).map(|count| u64::from(count) * dtype.size() as u64))
    } else {
        (0, plain, None)
    };
    let (bytes, size) = (len.saturating_sub(start), dtype.size() as u64);
    if matches!(dtype, DType::F16 | DType::Bf16 | DType::F32 | DType::F64) {
        Err(format!("tokens must be whole numbers, not {dtype}").into())
    } else if let Some(declared) = declared.filter(|&declared| declared != bytes) {
        Err(format!("it declares {declared} bytes of tokens and has {bytes}").into())
    } else if bytes % size != 0 {
        Err(format!("its {bytes} bytes are not a whole number of {dtype} tokens").into())
    } else {
        Ok((start, dtype, (bytes / size) as usize))
    }
}

impl Store for Tokens {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn read(&self, row: usize, _: usize, cell: &mut Cell) -> Result<(), ReadError> {
        let (Windows { length, stride, .. }, (file, window)) = (self.windows, self.files.find(row));
        let (start, dtype) = self.formats[file];
        let size = dtype.size();
        self.files.read(file, start + (window * stride * size) as u64, (length * size) as u64, cell)?;
        macro_rules! widen {
            ($type:ty) => {
                cell.widen(|token| i64::from(<$type>::from_le_bytes(token)).to_ne_bytes())
            };
        }
        match dtype {
            DType::U8 => widen!(u8),
            DType::I8 => widen!(i8),
            DType::U16 => widen!(u16),
            DType::I16 => widen!(i16),
            DType::U32 => widen!(u32),
            DType::I32 => widen!(i32),
            _ => {}
        }
        cell.shape.push(length);
        Ok(())
    }

    fn describe(&self, row: usize) -> String {
        self.files.describe("window", row)
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_into(hasher)
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
