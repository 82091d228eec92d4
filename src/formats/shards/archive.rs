//! The files in a tar archive, or in several that were joined with `cat`.
//!
//! An archive ends with blocks of zeros, and so does the readable part of one with a hole. The two are
//! told apart by length: a writer adds two blocks, and perhaps fills up its last record.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use crate::error::{Error, ReadError, Result};
use crate::storage::{ByteSource, Cursor, keep_waiting};

const BLOCK: u64 = 512;
const END_MARKER: u64 = 2 * BLOCK;
/// The record of GNU tar and Python's `tarfile`, unless they are told otherwise.
const RECORD: u64 = 20 * BLOCK;
const MAX_RECORD: u64 = 1 << 20;

/// A member that is meant as a file.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct TarEntry {
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
    /// The start and length of its contents, or what it is if they cannot be read.
    pub place: Result<(u64, u32), String>,
    /// Whether the member is the first file of its archive.
    pub starts_archive: bool,
}

/// A reader that keeps its buffer when the tar crate seeks past a small member.
struct SeekingReader<'a> {
    reader: BufReader<Cursor<&'a ByteSource>>,
    /// The reader's position, counted from the archive's start.
    position: u64,
}

impl Read for SeekingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|&len| self.position += len as u64)
    }
}

impl Seek for SeekingReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(by) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.reader.seek_relative(by)?;
        self.position = self.position.wrapping_add_signed(by);
        Ok(self.position)
    }
}

/// Where an archive lies in its file.
struct Extent {
    start: u64,
    /// The bytes from the end of the archive's last member to the next byte that is not zero, in whole blocks.
    zeros: Range<u64>,
}

impl Extent {
    /// Whether the archive ends with just the zeros that a writer with records of this size leaves.
    fn ends_as_written(&self, record: u64) -> bool {
        (self.zeros.start - self.start + END_MARKER).next_multiple_of(record) == self.zeros.end - self.start
    }

    fn ends_as_usual(&self) -> bool {
        self.ends_as_written(BLOCK) || self.ends_as_written(RECORD)
    }
}

/// The zeros that no writer left, if there are any among the archives of a file.
fn find_hole(extents: &[Extent]) -> Option<&Range<u64>> {
    let (last, earlier) = extents.split_last()?;
    let is_alone = earlier.is_empty();
    if is_alone && last.zeros.end - last.zeros.start < RECORD + END_MARKER {
        return None;
    }
    // A hole ends at a power of two as well, so a file that may be one usual archive is not read so.
    let may_be_one = last.zeros.end.is_multiple_of(RECORD) || last.ends_as_written(BLOCK);
    let mut records = (BLOCK.ilog2()..=MAX_RECORD.ilog2()).map(|power| 1 << power);
    let has_own_record = records.any(|record| extents.iter().all(|extent| extent.ends_as_written(record)));
    if has_own_record && (is_alone || !may_be_one) {
        return None;
    }
    let odd = extents.iter().position(|extent| !extent.ends_as_usual())?;
    // If the last archive's padding does not fit its start, then it did not start there.
    Some(&extents[odd.min(earlier.len().saturating_sub(1))].zeros)
}

/// Whether a member's contents have a whole block of zeros, which in text can only be a hole.
pub(super) fn has_empty_block(contents: &[u8]) -> bool {
    contents.as_chunks().0.contains(&[0; BLOCK as usize])
}

struct Shard<'a> {
    path: &'a Path,
    file: &'a ByteSource,
    len: u64,
}

impl Shard<'_> {
    fn fault(&self, problem: impl std::fmt::Display) -> Error {
        Error::in_file(self.path, problem)
    }

    /// The error that says `problem`, unless `cause` is the system's failure.
    fn damaged(&self, cause: io::Error, problem: impl std::fmt::Display) -> Error {
        match Error::reading(self.path, cause) {
            error if error.is_system_failure() => error,
            _ => self.fault(problem),
        }
    }

    fn hole(&self, zeros: &Range<u64>) -> Error {
        let Range { start, end } = zeros;
        self.fault(format_args!(
            "the shard has a hole: bytes {start} to {end} are zeros, and not the end of an archive; copy it \
             again or, if `tar --ignore-zeros` finds all its members, pack those again"
        ))
    }

    /// Visits the files of the archive at `base`, and returns where its first block of zeros lies.
    fn walk_archive(&self, base: u64, visit: &mut dyn FnMut(TarEntry) -> Result<()>) -> Result<u64> {
        let unread = |cause| Error::reading(self.path, cause);
        let reader = BufReader::with_capacity(4096, Cursor::new(self.file, base));
        let mut archive = tar::Archive::new(SeekingReader { reader, position: 0 });
        let (mut end, mut starts_archive) = (base, true);
        for entry in archive.entries_with_seek().map_err(unread)? {
            let damaged = |cause| match end {
                0 => self.damaged(cause, "it is not a tar file"),
                _ => self.damaged(cause, format_args!("the shard is damaged or cut short after byte {end}")),
            };
            let mut entry = entry.map_err(damaged)?;
            let (start, kind) = (base + entry.raw_file_position(), entry.header().entry_type());
            let size = if kind.is_gnu_sparse() { entry.header().entry_size() } else { Ok(entry.size()) };
            let size = size.map_err(damaged)?;
            let is_file = kind.is_file() || kind.is_contiguous();
            let sparse_name = if is_file { sparse_name(&mut entry).map_err(damaged)? } else { None };
            let is_sparse = kind.is_gnu_sparse() || sparse_name.is_some();
            let name = sparse_name.unwrap_or_else(|| entry.path_bytes().into_owned());
            end = start.checked_add(size).filter(|&end| end <= self.len).ok_or_else(|| {
                self.fault(format_args!("{}: the shard is cut short", String::from_utf8_lossy(&name)))
            })?;
            let place = if is_sparse {
                Err("a sparse file; pack it without `tar --sparse`")
            } else if kind.is_hard_link() || kind.is_symlink() {
                Err("a link; pack it with `tar --dereference --hard-dereference`")
            } else if is_file {
                u32::try_from(size).map(|size| (start, size)).map_err(|_| "larger than the limit of 4 GiB")
            } else {
                continue;
            };
            let place = place.map_err(String::from);
            visit(TarEntry { name, place, starts_archive: std::mem::take(&mut starts_archive) })?;
        }
        // The tar crate stops after a block of zeros, or at the file's end if the copy stopped early.
        let stop = (base + archive.into_inner().position).saturating_sub(BLOCK);
        if stop < end || stop + BLOCK > self.len {
            return Err(self.fault("the shard is cut short"));
        }
        Ok(stop)
    }

    /// The first block from `start` on that is not all zeros, or else the file's end.
    fn end_of_zeros(&self, mut start: u64) -> Result<u64> {
        let mut buffer = vec![0; 1 << 14];
        while start < self.len {
            buffer.truncate(usize::try_from(self.len - start).unwrap_or(usize::MAX));
            self.file.read_exact_at(&mut buffer, start).map_err(|cause| Error::reading(self.path, cause))?;
            if let Some(place) = buffer.iter().position(|&byte| byte != 0) {
                return Ok(start + place as u64 / BLOCK * BLOCK);
            }
            start += buffer.len() as u64;
        }
        Ok(self.len)
    }
}

/// The name of a sparse file in the PAX format, whose header is that of a plain file.
fn sparse_name(entry: &mut tar::Entry<'_, SeekingReader<'_>>) -> io::Result<Option<Vec<u8>>> {
    let mut is_sparse = false;
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if record.key_bytes() == b"GNU.sparse.name" {
            return Ok(Some(record.value_bytes().to_owned()));
        }
        is_sparse |= record.key_bytes().starts_with(b"GNU.sparse.");
    }
    Ok(is_sparse.then(|| entry.path_bytes().into_owned()))
}

/// Every file in the shard at `path`, which is open as `file` and has `len` bytes.
pub(super) fn entries(path: &Path, file: &ByteSource, len: u64) -> Result<Vec<TarEntry>> {
    let (shard, mut head, mut entries) = (Shard { path, file, len }, [0; 6], Vec::new());
    file.read_exact_at(&mut head[..len.clamp(4, 6) as usize], 0)
        .map_err(|cause| shard.damaged(cause, "the file is empty"))?;
    if matches!(
        head,
        [0xfd, b'7', b'z', b'X', ..] | [b'B', b'Z', b'h', _, b'1', b'A'] | [0x04, 0x22, 0x4d, 0x18, ..]
    ) {
        return Err(
            shard.fault("only gzip and zstd are unpacked; decompress it to a .tar, or compress it with zstd")
        );
    }
    let (mut extents, mut start) = (Vec::<Extent>::new(), 0);
    while start < len {
        let mut has_files = false;
        let stop = shard.walk_archive(start, &mut |entry| {
            has_files = true;
            entries.push(entry);
            if entries.len() % 4096 == 0 { keep_waiting().map_err(ReadError::into_error) } else { Ok(()) }
        });
        let stop = match (stop, extents.last()) {
            // The zeros ended inside a member, where no archive starts.
            (Err(error), Some(last)) if !has_files && !error.is_system_failure() && !last.ends_as_usual() => {
                return Err(shard.hole(&last.zeros));
            }
            (stop, _) => stop?,
        };
        let zeros = stop..shard.end_of_zeros(stop)?;
        if zeros.is_empty() {
            return Err(shard.fault("the shard is cut short"));
        }
        if stop == start && zeros.end < len {
            return Err(shard.hole(&zeros));
        }
        let next = zeros.end;
        extents.push(Extent { start, zeros });
        start = next;
    }
    match find_hole(&extents) {
        Some(zeros) => Err(shard.hole(zeros)),
        None => Ok(entries),
    }
}
