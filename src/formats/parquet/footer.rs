//! A Parquet file's footer, and the reads by position that the library makes through this module.

use std::io::BufReader;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use crate::error::{Error, ReadError, Result};
use crate::formats::panic_guard::catch_decoder_panic;
use crate::storage::{Access, ByteSource, Cursor, Location, Stamp};

/// The size of the buffer for a page's header, which most headers fit into.
const HEADER_BYTES: usize = 512;

/// A file as the library reads it.
#[derive(Clone, Copy)]
pub(super) struct OpenFile<'a> {
    pub file: &'a ByteSource,
    pub len: u64,
}

impl OpenFile<'_> {
    /// Fails for bytes past the end of the file. The system would refuse an absurd offset, which would look
    /// like a failure of its own.
    fn check(&self, start: u64, length: usize) -> Result<(), ParquetError> {
        if start.saturating_add(length as u64) > self.len {
            return Err(ParquetError::EOF("it lies past the end of the file".into()));
        }
        Ok(())
    }
}

impl Length for OpenFile<'_> {
    fn len(&self) -> u64 {
        self.len
    }
}

impl<'a> ChunkReader for OpenFile<'a> {
    type T = BufReader<Cursor<&'a ByteSource>>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.check(start, 0)?;
        Ok(BufReader::with_capacity(HEADER_BYTES, Cursor::new(self.file, start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.check(start, length)?;
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}

/// Runs code of the library, whose panics are damage like its errors.
pub(super) fn attempt<T>(code: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, ReadError> {
    catch_decoder_panic(code)?.map_err(|cause| ReadError::caused_by(&cause, &cause))
}

/// A file's footer, and how the file was before that was read.
pub(super) fn read_footer(location: &Location) -> Result<(ParquetMetaData, Stamp)> {
    let ((file, stamp), path) = (location.open(Access::Exact)?, &location.path);
    let open = OpenFile { file: &file, len: stamp.len() };
    let failure = match attempt(|| ParquetMetaDataReader::new().parse_and_finish(&open)) {
        Ok(footer) => return Ok((footer, stamp)),
        Err(failure) => failure,
    };
    let cause = failure.damage_in(path.display())?;
    Err(Error::in_file(path, format_args!("it is not a whole Parquet file ({cause})")))
}
