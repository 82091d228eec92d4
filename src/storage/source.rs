//! [`ByteSource`], through which every format reads a file, wherever it is.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Deref;
use std::os::unix::fs::FileExt;

use super::remote::ObjectReader;

/// How a remote file is fetched. It makes no difference to a local one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// In the cache's blocks, for samples.
    Blocks,
    /// Only the bytes that are read, for a header or a footer.
    Exact,
}

/// An open file, which is read by position. A failure of its store is an error that holds a
/// [`ReadError`](crate::error::ReadError).
pub enum ByteSource {
    Local(File),
    Remote(Box<ObjectReader>),
}

impl ByteSource {
    pub fn len(&self) -> io::Result<u64> {
        match self {
            Self::Local(file) => Ok(file.metadata()?.len()),
            Self::Remote(reader) => Ok(reader.object.len()),
        }
    }

    /// Reads some bytes from `start` on. It reads none only at the file's end.
    pub fn read_at(&self, buffer: &mut [u8], start: u64) -> io::Result<usize> {
        match self {
            Self::Local(file) => file.read_at(buffer, start),
            Self::Remote(reader) => Ok(reader.read_at(buffer, start)?),
        }
    }

    #[inline]
    pub fn read_exact_at(&self, buffer: &mut [u8], start: u64) -> io::Result<()> {
        match self {
            Self::Local(file) => file.read_exact_at(buffer, start),
            Self::Remote(_) => Cursor::new(self, start).read_exact(buffer),
        }
    }

    /// Says that the reads will go on in order up to `end`, so that one request may serve many of them.
    pub fn expect_reads_up_to(&self, end: u64) {
        if let Self::Remote(reader) = self {
            reader.expect_reads_up_to(end);
        }
    }
}

/// Reads a [`ByteSource`] in order. It does not use the descriptor's offset, which forked workers share.
pub struct Cursor<S> {
    source: S,
    position: u64,
}

impl<S: Deref<Target = ByteSource>> Cursor<S> {
    pub fn new(source: S, position: u64) -> Self {
        Self { source, position }
    }
}

impl<S: Deref<Target = ByteSource>> Read for Cursor<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read_at(buffer, self.position)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl<S: Deref<Target = ByteSource>> Seek for Cursor<S> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
            SeekFrom::End(by) => self.source.len()?.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
