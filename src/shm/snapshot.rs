//! A value that one process publishes and others copy. A reader never sees it torn, and the last
//! complete version survives the writer's death.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::Versions;
use super::{Segment, decode, encode};
use crate::error::{Error, Result};

const WORD: usize = size_of::<u64>();

/// A small serialised header with a fixed number of `f32` values, committed together.
///
/// Make it before forking. One process at a time may publish.
pub struct Snapshot<H> {
    segment: Segment,
    header_words: usize,
    values: usize,
    header: std::marker::PhantomData<fn(H) -> H>,
}

impl<H: Serialize + DeserializeOwned> Snapshot<H> {
    /// Makes an empty snapshot with room for `header_bytes` of header.
    pub fn create(header_bytes: usize, values: usize) -> Result<Self> {
        let header_words = header_bytes.div_ceil(WORD);
        let len = size_of::<Versions>() + 2 * (header_words + values.div_ceil(2)) * WORD;
        let segment = Segment::create("snapshot", len)?;
        Ok(Self { segment, header_words, values, header: std::marker::PhantomData })
    }

    /// The header's words and the values' words in one of the two buffers.
    fn buffer(&self, index: usize) -> (&[AtomicU64], &[AtomicU64]) {
        let words = self.header_words + self.values.div_ceil(2);
        self.segment.slice(size_of::<Versions>() + index * words * WORD, words).split_at(self.header_words)
    }

    /// Commits a new version.
    pub fn publish(&self, header: &H, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.values);
        let mut bytes = Vec::new();
        encode(header, &mut bytes)?;
        if bytes.len() > self.header_words * WORD {
            return Err(Error::invalid(format_args!(
                "a state of {} bytes is too large to publish",
                bytes.len()
            )));
        }
        self.segment.get::<Versions>(0).write(|index| {
            let (header_words, value_words) = self.buffer(index);
            store(&bytes, header_words);
            store(bytemuck::cast_slice(values), value_words);
        });
        Ok(())
    }

    /// How many values it holds.
    pub fn value_count(&self) -> usize {
        self.values
    }

    /// Fills `values` from the start of the newest version and returns its header, if there is one.
    pub fn read(&self, values: &mut [f32]) -> Result<Option<H>> {
        assert!(values.len() <= self.values);
        let mut bytes = vec![0; self.header_words * WORD];
        loop {
            let version = self.segment.get::<Versions>(0).try_read(|index| {
                let (header_words, value_words) = self.buffer(index);
                load(header_words, &mut bytes);
                load(value_words, bytemuck::cast_slice_mut(values));
            });
            match version {
                Some(0) => return Ok(None),
                Some(_) => return decode(&bytes).map(Some),
                None => {}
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
