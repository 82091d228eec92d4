//! A Parquet file's footer.

use std::fs::File;
use std::path::Path;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use crate::data::source::damage::catch_damage;
use crate::error::{Error, ReadError, Result};

/// A file whose length is known. The library takes a file for empty if the system cannot tell its length.
struct MeasuredFile {
    file: File,
    len: u64,
}

impl Length for MeasuredFile {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for MeasuredFile {
    type T = <File as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.file.get_bytes(start, length)
    }
}

/// A file's footer, and the file's length.
pub(super) fn read_footer(path: &Path) -> Result<(ParquetMetaData, u64)> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    let len = file.metadata().map_err(|cause| Error::reading(path, cause))?.len();
    let failure =
        match catch_damage(|| ParquetMetaDataReader::new().parse_and_finish(&MeasuredFile { file, len })) {
            Ok(Ok(footer)) => return Ok((footer, len)),
            Ok(Err(cause)) => ReadError::caused_by(&cause, &cause),
            Err(panic) => panic.into(),
        };
    let cause = failure.damage().map_err(|failure| failure.about(path.display()))?;
    Err(Error::in_file(path, format_args!("it is not a whole Parquet file ({cause})")))
}
