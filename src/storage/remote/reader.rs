//! Reads a remote file by position, from the cache or into it.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use super::Object;
use super::download::Download;
use super::retry::Attempts;
use crate::error::{ReadError, lock};
use crate::storage::Access;
use crate::storage::cache::{Claim, EntryWriter, Key};
use crate::storage::wait::keep_waiting;

/// A file up to this size is fetched whole even for its header.
const SMALL_FILE: u64 = 64 << 10;
/// The most blocks that one request asks for.
const BLOCKS_PER_REQUEST: u64 = 64;

/// Some bytes of a file, in a file of their own.
struct Part {
    bytes: Range<u64>,
    file: File,
}

#[derive(Default)]
struct ReaderState {
    /// The part that was read last. It can be read on even if the cache gives it up.
    last: Option<Part>,
    /// A download that has more than that part.
    download: Option<Download>,
    /// How far the reads are expected to go on in order.
    expected_end: u64,
    /// Whether this read has passed over a block, as over a large member of a shard. The next may do so again.
    has_jumped: bool,
    /// Whether the server ignores ranges, so that a new download would start from the beginning.
    is_sent_whole: bool,
}

/// An open remote file.
pub struct ObjectReader {
    pub object: Arc<Object>,
    access: Access,
    state: Mutex<ReaderState>,
}

impl ObjectReader {
    pub(super) fn new(object: Arc<Object>, access: Access) -> Self {
        Self { object, access, state: Mutex::default() }
    }

    pub fn expect_reads_up_to(&self, end: u64) {
        lock(&self.state).expected_end = end;
    }

    pub fn read_at(&self, buffer: &mut [u8], start: u64) -> Result<usize, ReadError> {
        let wanted = start..self.object.len().min(start.saturating_add(buffer.len() as u64));
        if wanted.is_empty() {
            return Ok(0);
        }
        // An exact read is never divided, so that it finds its own entry whichever blocks are cached.
        let last_needed = if self.access == Access::Exact { wanted.end - 1 } else { start };
        let is_of_use = |last: &Part| last.bytes.start <= start && last_needed < last.bytes.end;
        let state = &mut *lock(&self.state);
        state.has_jumped = state
            .last
            .as_ref()
            .is_some_and(|last| start >= last.bytes.end + self.object.cache().block_size());
        let part = match state.last.take().filter(is_of_use) {
            Some(last) => last,
            None => self.part_with(&wanted, state)?,
        };
        let len = (wanted.end.min(part.bytes.end) - start) as usize;
        part.file.read_exact_at(&mut buffer[..len], start - part.bytes.start).map_err(|cause| {
            let problem = format!("the cache cannot be read ({cause})");
            ReadError::Unavailable { problem, errno: libc::EIO }
        })?;
        state.last = Some(part);
        Ok(len)
    }

    /// The cache's entry for these bytes, unless it is missing or has been cut short.
    fn cached(&self, bytes: &Range<u64>, key: Key) -> Option<Part> {
        let (file, len) = self.object.cache().get(key)?;
        if len != bytes.end - bytes.start {
            let _ = self.object.cache().remove(key);
            return None;
        }
        Some(Part { bytes: bytes.clone(), file })
    }

    /// A part that starts with or before the `wanted` bytes.
    fn part_with(&self, wanted: &Range<u64>, state: &mut ReaderState) -> Result<Part, ReadError> {
        let object = &self.object;
        let (mut bytes, mut key) = object.block_at(wanted.start);
        let is_exact = self.access == Access::Exact && object.len() > SMALL_FILE;
        if is_exact
            && ![key, object.block_at(wanted.end - 1).1].into_iter().all(|key| object.cache().has(key))
        {
            (bytes, key) = (wanted.clone(), object.key_of(wanted));
        }
        if let Some(part) = self.cached(&bytes, key) {
            return Ok(part);
        }
        // If another process is failing to fetch these bytes, then its time counts as this one's.
        let waited = Attempts::new();
        let mut entry = match object.cache().claim(key)? {
            Claim::Present(file) => return Ok(Part { bytes, file }),
            Claim::Granted(entry) => entry,
        };
        if !entry.reserve(bytes.end - bytes.start)? && state.expected_end < bytes.end {
            // No later read would find the rest of the block.
            bytes = wanted.clone();
        }
        let Some(mut download) = self.download_of(&bytes, wanted.end, waited, state)? else {
            drop(entry);
            return self.part_of_whole(wanted.start);
        };
        let part = fill(entry, bytes, &mut download)?;
        state.download = Some(download).filter(|download| !download.left.is_empty());
        Ok(part)
    }

    /// A download that goes on with `bytes`, for a read up to `end`. There is none if the whole file has to be cached.
    fn download_of(
        &self,
        bytes: &Range<u64>,
        end: u64,
        waited: Attempts,
        state: &mut ReaderState,
    ) -> Result<Option<Download>, ReadError> {
        let object = &self.object;
        match state.download.take() {
            Some(kept) if kept.left.start == bytes.start && kept.left.end >= bytes.end => {
                return Ok(Some(kept));
            }
            Some(mut kept) if state.is_sent_whole && kept.left.start <= bytes.start => {
                return copy(&(0..bytes.start), &mut kept, &mut std::io::sink()).map(|()| Some(kept));
            }
            _ => {}
        }
        let end = if state.has_jumped { end } else { end.max(state.expected_end) };
        let mut download =
            Download::new(Arc::clone(object), bytes.start..self.request_end(bytes, end), Some(waited));
        state.is_sent_whole = download.is_sent_whole()?;
        if state.is_sent_whole && *bytes != (0..object.len()) {
            let is_in_order = bytes.start == 0 || state.expected_end >= object.len();
            if object.fits_whole() || !is_in_order {
                return Ok(None);
            }
            download.left.end = object.len();
        }
        Ok(Some(download))
    }

    /// Where a request that starts with `bytes` ends: with the missing blocks that follow, as far as `end`.
    fn request_end(&self, bytes: &Range<u64>, end: u64) -> u64 {
        let (object, mut request_end) = (&self.object, bytes.end);
        for _ in 1..BLOCKS_PER_REQUEST {
            let (next, key) = object.block_at(request_end.min(object.len() - 1));
            if next.start != request_end || next.start >= end || object.cache().has(key) {
                break;
            }
            request_end = next.end;
        }
        request_end
    }

    /// The block at `position` from a server that ignores ranges. One process fetches the whole file for all.
    fn part_of_whole(&self, position: u64) -> Result<Part, ReadError> {
        let (object, cache) = (&self.object, self.object.cache());
        if !object.fits_whole() {
            let problem = "the server ignores requests for a range of bytes, and the cache is too small to hold the \
                           whole file; raise `cache_bytes`, or use another server";
            return Err(ReadError::Unavailable { problem: problem.to_owned(), errno: libc::ENOSPC });
        }
        // This entry is never published. Its draft is only a lock.
        let _alone = cache.claim(object.key_of(&(0..0)))?;
        let (bytes, key) = object.block_at(position);
        if let Some(part) = self.cached(&bytes, key) {
            return Ok(part);
        }
        let (mut download, mut found) = (object.download(0..object.len()), None);
        while !download.left.is_empty() {
            let (block, key) = object.block_at(download.left.start);
            let is_wanted = block == bytes;
            match cache.claim(key)? {
                Claim::Granted(entry) => {
                    found = Some(fill(entry, block, &mut download)?).filter(|_| is_wanted).or(found)
                }
                Claim::Present(file) => {
                    copy(&block, &mut download, &mut std::io::sink())?;
                    found = Some(Part { bytes: block, file }).filter(|_| is_wanted).or(found);
                }
            }
        }
        Ok(found.expect("the block is one of the file's"))
    }
}

fn copy(bytes: &Range<u64>, download: &mut Download, to: &mut impl Write) -> Result<(), ReadError> {
    while download.left.start < bytes.end {
        to.write_all(&download.next((bytes.end - download.left.start) as usize)?)?;
    }
    keep_waiting()
}

/// Writes `bytes`, with which `download` goes on, to `entry`.
fn fill(mut entry: EntryWriter<'_>, bytes: Range<u64>, download: &mut Download) -> Result<Part, ReadError> {
    entry.reserve(bytes.end - bytes.start)?;
    copy(&bytes, download, &mut entry)?;
    Ok(Part { bytes, file: entry.finish()? })
}
