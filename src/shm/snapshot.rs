//! A value that one process publishes and others copy. A reader never sees it torn, and the last
//! complete version survives the writer's death.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::Versions;
use super::{Segment, decode, encode};
use crate::error::{Error, Result};

const WORD: usize = size_of::<u64>();
/// The versions and the hold have two cache lines each, and values start on one.
const LINE: usize = 128;
const HOLD: usize = LINE;
const BUFFERS: usize = 2 * LINE;

/// What [`Snapshot::attach`] needs.
#[derive(Clone, Copy, Serialize, serde::Deserialize)]
pub struct SnapshotAddress(super::Address, usize, usize);

/// A small serialised header with a fixed number of `f32` values, committed together.
///
/// One process at a time may commit.
pub struct Snapshot<H> {
    segment: Segment,
    /// The first holds the header's length.
    header_words: usize,
    values: usize,
    header: std::marker::PhantomData<fn(H) -> H>,
}

impl<H: Serialize + DeserializeOwned> Snapshot<H> {
    /// Makes an empty snapshot with room for `header_bytes` of header.
    pub fn create(header_bytes: usize, values: usize) -> Result<Self> {
        let header_words = (WORD + header_bytes).next_multiple_of(LINE) / WORD;
        let len = BUFFERS + 2 * (header_words * WORD + (values * size_of::<f32>()).next_multiple_of(LINE));
        let segment = Segment::create("snapshot", len)?;
        Ok(Self { segment, header_words, values, header: std::marker::PhantomData })
    }

    /// For a process that does not inherit it.
    pub fn address(&self) -> SnapshotAddress {
        SnapshotAddress(self.segment.address(), self.header_words, self.values)
    }

    /// Maps another process's snapshot.
    pub fn attach(SnapshotAddress(address, header_words, values): SnapshotAddress) -> Result<Self> {
        Ok(Self {
            segment: Segment::attach(address)?,
            header_words,
            values,
            header: std::marker::PhantomData,
        })
    }

    fn versions(&self) -> &Versions {
        self.segment.get(0)
    }

    /// The header's words and the values' words in one of the two buffers.
    fn buffer(&self, index: usize) -> (&[AtomicU64], &[AtomicU64]) {
        let words = self.header_words + (self.values * size_of::<f32>()).next_multiple_of(LINE) / WORD;
        self.segment.slice(BUFFERS + index * words * WORD, words).split_at(self.header_words)
    }

    fn values_of(&self, index: usize) -> *mut f32 {
        self.buffer(index).1.as_ptr().cast_mut().cast()
    }

    /// The number of commits so far.
    pub fn version(&self) -> u64 {
        self.versions().committed()
    }

    /// Commits a new version.
    pub fn publish(&self, header: &H, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.values);
        store(bytemuck::cast_slice(values), self.buffer(self.versions().begin()).1);
        self.commit(header)
    }

    /// The newest values where they lie. The caller must know that the version after next is not
    /// begun while it holds them: it is the writer, or the writer waits for it.
    pub fn newest(&self) -> &[f32] {
        // SAFETY: in bounds and aligned, and the caller's protocol keeps writers away.
        unsafe { std::slice::from_raw_parts(self.values_of((self.version() % 2) as usize), self.values) }
    }

    /// Shows `fill` the newest values and the next version's in each of `parts`, which are in rising order.
    /// Several processes may prepare one version, each in parts of its own, before one commits it.
    pub fn prepare<const N: usize, T>(
        &self,
        parts: [Range<usize>; N],
        fill: impl FnOnce([(&[f32], &mut [f32]); N]) -> T,
    ) -> T {
        assert!(parts.iter().flat_map(|part| [part.start, part.end]).chain([self.values]).is_sorted());
        let (newest, spare) = (self.newest(), self.values_of(self.versions().begin()));
        fill(parts.map(|part| {
            // SAFETY: in bounds and apart. A reader that overlaps the write discards what it copied.
            let next = unsafe { std::slice::from_raw_parts_mut(spare.add(part.start), part.len()) };
            (&newest[part], next)
        }))
    }

    /// Commits the values that have been prepared, with one store.
    pub fn commit(&self, header: &H) -> Result<()> {
        let mut bytes = Vec::new();
        encode(header, &mut bytes)?;
        if bytes.len() > (self.header_words - 1) * WORD {
            return Err(Error::invalid(format_args!(
                "a state of {} bytes is too large to publish",
                bytes.len()
            )));
        }
        self.versions().write(|index| {
            let (len, words) = self.buffer(index).0.split_at(1);
            len[0].store(bytes.len() as u64, Relaxed);
            store(&bytes, words);
        });
        Ok(())
    }

    /// How many values it holds.
    pub fn value_count(&self) -> usize {
        self.values
    }

    /// Fills `values` from the start of the newest version and returns its header, if there is one.
    pub fn read(&self, values: &mut [f32]) -> Result<Option<H>> {
        self.read_noting(values, || ())
    }

    /// Like `read`, but if the writer overtakes it, it asks the writer to wait. Only the owner may call
    /// this, since a reader that died would hold the writer up for good.
    pub fn read_holding(&self, values: &mut [f32]) -> Result<Option<H>> {
        let hold = self.segment.get::<AtomicU64>(HOLD);
        let header = self.read_noting(values, || hold.store(1, Relaxed));
        hold.store(0, Relaxed);
        header
    }

    /// Whether a writer that commits at every step should wait before it begins a version.
    pub fn is_held(&self) -> bool {
        self.segment.get::<AtomicU64>(HOLD).load(Relaxed) != 0
    }

    fn read_noting(&self, values: &mut [f32], on_retry: impl Fn()) -> Result<Option<H>> {
        assert!(values.len() <= self.values);
        let mut bytes = Vec::new();
        loop {
            let version = self.versions().try_read(|index| {
                let (header_words, value_words) = self.buffer(index);
                bytes.resize(header_words[0].load(Relaxed) as usize, 0);
                load(&header_words[1..], &mut bytes);
                load(value_words, bytemuck::cast_slice_mut(values));
            });
            match version {
                Some(0) => return Ok(None),
                Some(_) => return decode(&bytes).map(Some),
                None => on_retry(),
            }
        }
    }
}

fn store(bytes: &[u8], words: &[AtomicU64]) {
    let (whole, rest) = bytes.as_chunks::<WORD>();
    for (word, chunk) in words.iter().zip(whole) {
        word.store(u64::from_ne_bytes(*chunk), Relaxed);
    }
    if !rest.is_empty() {
        let mut last = [0; WORD];
        last[..rest.len()].copy_from_slice(rest);
        words[whole.len()].store(u64::from_ne_bytes(last), Relaxed);
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_sees_whole_versions_while_the_writer_races_it() {
        let snapshot = Snapshot::<u32>::create(8, 1001).unwrap();
        let mut values = [0.0; 1001];
        assert_eq!(snapshot.read(&mut values).unwrap(), None);
        std::thread::scope(|scope| {
            scope.spawn(|| (1..=20_000).for_each(|n| snapshot.publish(&n, &[n as f32; 1001]).unwrap()));
            let mut seen = 0;
            while seen < 20_000 {
                if let Some(n) = snapshot.read(&mut values).unwrap() {
                    assert!(n >= seen && values.iter().all(|&value| value == n as f32));
                    seen = n;
                }
            }
        });
    }
}
