//! A value that one process publishes and others copy. A reader never sees it torn, and the last
//! complete version survives the writer's death.
//!
//! A slow reader can overlap a later write, and then discards its copy. So whatever [`Snapshot::read`] can
//! copy is written with atomics. Only the values beyond that are written in place, by a [`SnapshotWriter`],
//! and only [`Snapshot::read_holding`], which keeps such writers away, copies them.

#[cfg(test)]
mod tests;
mod writer;

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::writer::SnapshotWriter;
use super::protocol::Versions;
use super::{Address, Segment, decode, encode};
use crate::error::{Error, ErrorKind, Result};

const WORD: usize = size_of::<u64>();
/// The versions and the count of slow readers have two cache lines each, and values start on one.
const LINE: usize = 128;
const SLOW_READERS: usize = LINE;
const BUFFERS: usize = 2 * LINE;
/// A reader that has been overtaken this often asks the writer to wait.
const UNAIDED_READS: usize = 2;
/// From then on only a reader that stalls is overtaken, so one that fails this often gives up.
const MAX_READS: usize = 100;
/// The longest that a writer waits for a slow reader, which may be dead: so long, and more for each value.
const PATIENCE: Duration = Duration::from_millis(250);
const PATIENCE_NANOS_PER_VALUE: u64 = 40;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sizes {
    /// The first word holds the header's length.
    header_words: usize,
    values: usize,
    /// The number of leading values that `read` may copy.
    readable: usize,
}

impl Sizes {
    fn buffer_words(self) -> usize {
        self.header_words + (self.values * size_of::<f32>()).next_multiple_of(LINE) / WORD
    }
}

/// What [`Snapshot::attach`] needs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SnapshotAddress(Address, Sizes);

/// A small serialised header with a fixed number of `f32` values, committed together.
///
/// Two processes that publish at once garble a version, though they cause no data race.
pub struct Snapshot<H> {
    segment: Segment,
    sizes: Sizes,
    header: PhantomData<fn(H) -> H>,
}

impl<H: Serialize + DeserializeOwned> Snapshot<H> {
    /// Makes an empty snapshot with room for `header_bytes` of header.
    pub fn create(header_bytes: usize, values: usize) -> Result<Self> {
        Self::with_readable(header_bytes, values, values)
    }

    /// Makes a snapshot of which `read` copies at most the first `readable` values.
    pub fn with_readable(header_bytes: usize, values: usize, readable: usize) -> Result<Self> {
        let header_words = (WORD + header_bytes).next_multiple_of(LINE) / WORD;
        // A reader loads whole words.
        let readable = readable.min(values).next_multiple_of(2).min(values);
        let sizes = Sizes { header_words, values, readable };
        let segment = Segment::create("snapshot", BUFFERS + 2 * sizes.buffer_words() * WORD)?;
        Ok(Self { segment, sizes, header: PhantomData })
    }

    /// Where a process that does not inherit the snapshot finds it.
    pub fn address(&self) -> SnapshotAddress {
        SnapshotAddress(self.segment.address(), self.sizes)
    }

    /// Maps another process's snapshot.
    pub fn attach(SnapshotAddress(address, sizes): SnapshotAddress) -> Result<Self> {
        Ok(Self { segment: Segment::attach(address)?, sizes, header: PhantomData })
    }

    fn versions(&self) -> &Versions {
        self.segment.get(0)
    }

    /// The number of readers that have asked the writer to wait. It guards no memory.
    fn slow_readers(&self) -> &AtomicU64 {
        self.segment.get(SLOW_READERS)
    }

    /// The header's words and the values' words in one of the two buffers.
    fn buffer(&self, index: usize) -> (&[AtomicU64], &[AtomicU64]) {
        let words = self.sizes.buffer_words();
        self.segment.slice(BUFFERS + index * words * WORD, words).split_at(self.sizes.header_words)
    }

    /// The number of commits so far.
    pub fn version(&self) -> u64 {
        self.versions().committed()
    }

    /// The number of values in a version.
    pub fn value_count(&self) -> usize {
        self.sizes.values
    }

    /// Commits a new version.
    pub fn publish(&self, header: &H, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.sizes.values);
        self.wait_for_slow_readers();
        store(bytemuck::cast_slice(values), self.buffer(self.versions().begin()).1, 0);
        self.commit(header)
    }

    fn commit(&self, header: &H) -> Result<()> {
        let mut bytes = Vec::new();
        encode(header, &mut bytes)?;
        let len = bytes.len();
        if len > (self.sizes.header_words - 1) * WORD {
            return Err(Error::invalid(format_args!("a state of {len} bytes is too large to publish")));
        }
        self.versions().write(|index| {
            let words = self.buffer(index).0;
            words[0].store(len as u64, Relaxed);
            store(&bytes, words, WORD);
        });
        Ok(())
    }

    fn wait_for_slow_readers(&self) {
        if self.slow_readers().load(Relaxed) == 0 {
            return;
        }
        let copying = Duration::from_nanos(PATIENCE_NANOS_PER_VALUE * self.sizes.values as u64);
        let limit = Instant::now() + PATIENCE + copying;
        while self.slow_readers().load(Relaxed) != 0 {
            if Instant::now() > limit {
                return self.slow_readers().store(0, Relaxed);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Fills `values` from the start of the newest version and returns its header, if there is one.
    ///
    /// A read never waits, and tries a bounded number of times: a writer that keeps overtaking it is asked to pause.
    pub fn read(&self, values: &mut [f32]) -> Result<Option<H>> {
        assert!(values.len() <= self.sizes.readable);
        self.copy(values)
    }

    /// Copies any values, as `read` does, while writers in place wait. Only the owner should call this,
    /// since a reader that died in it would hold them up for good.
    pub fn read_holding(&self, values: &mut [f32]) -> Result<Option<H>> {
        assert!(values.len() <= self.sizes.values);
        self.versions().hold(|| self.copy(values))
    }

    fn copy(&self, values: &mut [f32]) -> Result<Option<H>> {
        let mut bytes = Vec::new();
        for attempt in 0..MAX_READS {
            let is_slow = attempt >= UNAIDED_READS;
            if is_slow {
                self.slow_readers().fetch_add(1, Relaxed);
            }
            let version = self.versions().try_read(|index| {
                let (header_words, value_words) = self.buffer(index);
                bytes.resize(header_words[0].load(Relaxed) as usize, 0);
                load(&header_words[1..], &mut bytes);
                load(value_words, bytemuck::cast_slice_mut(values));
            });
            if is_slow {
                // A writer that lost patience has cleared the count.
                let _ = self.slow_readers().fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
            }
            match version {
                Some(0) => return Ok(None),
                Some(_) => return decode(&bytes).map(Some),
                None => {}
            }
        }
        let problem =
            format_args!("shared state was overwritten {MAX_READS} times while it was being copied");
        Err(Error::new(ErrorKind::Timeout, format_args!("{problem}; the machine may be short of memory")))
    }

    /// The newest values, where they lie.
    ///
    /// # Safety
    ///
    /// No process may begin the version after next while the result is in use.
    pub unsafe fn newest(&self) -> &[f32] {
        let words = self.buffer((self.version() % 2) as usize).1;
        // SAFETY: in bounds and aligned, and only the version after next is written to this buffer.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), self.sizes.values) }
    }
}

/// Writes `bytes` at byte `offset` of `words`, and keeps the rest of the first and the last word.
fn store(bytes: &[u8], words: &[AtomicU64], offset: usize) {
    let patch = |index: usize, at: usize, part: &[u8]| {
        if !part.is_empty() {
            let mut word = words[index].load(Relaxed).to_ne_bytes();
            word[at..][..part.len()].copy_from_slice(part);
            words[index].store(u64::from_ne_bytes(word), Relaxed);
        }
    };
    let first_whole = offset.div_ceil(WORD);
    let (head, rest) = bytes.split_at(bytes.len().min(first_whole * WORD - offset));
    let (whole, tail) = rest.as_chunks::<WORD>();
    patch(offset / WORD, offset % WORD, head);
    for (word, chunk) in words[first_whole..].iter().zip(whole) {
        word.store(u64::from_ne_bytes(*chunk), Relaxed);
    }
    patch(first_whole + whole.len(), 0, tail);
}

fn load(words: &[AtomicU64], bytes: &mut [u8]) {
    let (whole, rest) = bytes.as_chunks_mut::<WORD>();
    for (word, chunk) in words.iter().zip(whole.iter_mut()) {
        *chunk = word.load(Relaxed).to_ne_bytes();
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&words[whole.len()].load(Relaxed).to_ne_bytes()[..rest.len()]);
    }
}
