//! A file's bytes: mapped where possible, and otherwise decompressed or read into memory once.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result};
use crate::formats::NPY_MAGIC;
use crate::shm::check_memory;
use crate::storage::{Access, ByteSource, Finder};

/// The bytes of `numbers`, without a copy.
pub(super) fn bytes_of<T: bytemuck::Pod + Send>(numbers: Vec<T>) -> Bytes {
    struct Owner<T>(Vec<T>);
    impl<T: bytemuck::Pod> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    Bytes::from_owner(Owner(numbers))
}

/// Memory that is taken a little at a time, and checked for in large steps before it is.
#[derive(Clone, Default)]
pub struct MemoryClaim {
    taken: usize,
    checked: usize,
}

impl MemoryClaim {
    /// The bytes that are taken without a check.
    const FREE: usize = 8 << 20;

    /// Fails if there would soon be no room for `what`.
    pub fn add(&mut self, bytes: usize, what: &str, remedy: &str) -> Result<()> {
        self.taken += bytes;
        if self.taken > self.checked.max(Self::FREE) {
            // A collection that grows doubles its memory.
            check_memory(self.taken, what, remedy)?;
            self.checked = self.taken + self.taken / 4;
        }
        Ok(())
    }
}

/// What a file's first bytes say it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TableFormat {
    Npy,
    Npz,
    Idx,
    Text,
}

pub(super) struct Input {
    pub path: PathBuf,
    pub bytes: Bytes,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let location = Finder::of_command().file(path)?;
        let read = || -> io::Result<Bytes> {
            let mut file = match location.try_open(Access::Blocks)? {
                ByteSource::Local(file) => file,
                remote => {
                    let len = remote.len()? as usize;
                    check_memory(len, "a remote table", "download it first").map_err(io::Error::other)?;
                    let mut bytes = vec![0; len];
                    return remote.read_exact_at(&mut bytes, 0).map(|()| Bytes::from_owner(bytes));
                }
            };
            if file.metadata()?.is_file() {
                // SAFETY: this rests on the user, who must not change a table's file while the command reads it. No
                // lock could prevent that, and a copy would limit tables to the size of the memory. The bytes are
                // only copied out as numbers or text, so a write gives wrong values, and truncation gives SIGBUS.
                #[allow(unsafe_code)]
                return unsafe { memmap2::Mmap::map(&file) }.map(Bytes::from_owner);
            }
            // A pipe, as in `ringfeed predict RUN <(...)`.
            let mut bytes = Vec::new();
            while file.by_ref().take(64 << 20).read_to_end(&mut bytes)? > 0 {
                check_memory(bytes.len(), "piped data", "give a file instead").map_err(io::Error::other)?;
            }
            Ok(Bytes::from_owner(bytes))
        };
        Ok(Self { path: path.to_owned(), bytes: read().map_err(|cause| Error::reading(path, cause))? })
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::in_file(&self.path, problem)
    }

    fn is_gzip(&self) -> bool {
        self.bytes.starts_with(&[0x1f, 0x8b])
    }

    /// The contents from their start, decompressed if need be.
    pub fn reader(&self) -> Box<dyn Read + '_> {
        if self.is_gzip() { Box::new(MultiGzDecoder::new(&*self.bytes)) } else { Box::new(&*self.bytes) }
    }

    pub fn format(&self) -> Result<TableFormat> {
        let mut start = Vec::new();
        self.reader().take(6).read_to_end(&mut start).map_err(|cause| self.error(cause))?;
        match start.as_slice() {
            [] => Err(self.error("the file is empty")),
            NPY_MAGIC => Ok(TableFormat::Npy),
            [b'P', b'K', 3 | 5, 4 | 6, ..] => Ok(TableFormat::Npz),
            [0, 0, 8..=14, 1..=255, ..] => Ok(TableFormat::Idx),
            _ => Ok(TableFormat::Text),
        }
    }

    /// The `len` bytes that follow a header of `header` bytes and end the file.
    pub fn body(&self, header: usize, len: usize) -> Result<Bytes, String> {
        if self.is_gzip() {
            let mut reader = self.reader();
            io::copy(&mut reader.by_ref().take(header as u64), &mut io::sink())
                .map_err(|cause| cause.to_string())?;
            return read_body(reader, len);
        }
        check_length(self.bytes.len() - header, len)?;
        Ok(self.bytes.slice(header..))
    }
}

/// Reads the `len` bytes that end a compressed stream.
pub(super) fn read_body(reader: impl Read, len: usize) -> Result<Bytes, String> {
    check_memory(len, "its contents", "save it as an uncompressed .npy file")
        .map_err(|cause| cause.to_string())?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len + 1).map_err(|cause| cause.to_string())?;
    // Asking for one byte more reaches the end, where the decompressor verifies its checksum.
    reader
        .take(len as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| format!("the file is damaged ({cause})"))?;
    check_length(bytes.len(), len).map(|()| Bytes::from_owner(bytes))
}

fn check_length(found: usize, declared: usize) -> Result<(), String> {
    match found.cmp(&declared) {
        std::cmp::Ordering::Less => {
            Err(format!("the file is cut short: it declares {declared} bytes of data and has {found}"))
        }
        std::cmp::Ordering::Greater => {
            Err(format!("the file has more than the {declared} bytes of data that it declares"))
        }
        std::cmp::Ordering::Equal => Ok(()),
    }
}
