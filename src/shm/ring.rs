//! The ring: an ordered queue of small messages from one process to one other.
//!
//! - A message becomes visible whole, with one store, or not at all.
//! - A message stays in the ring until it is released, so a consumer's replacement reads again
//!   whatever its predecessor had not finished with.
//! - Neither end ever blocks; callers wait on a `Bell`.
//! - A ring may instead drop its oldest message, with `drop_oldest` at one end and `try_win` at the other.
//! - An end may be opened again only after the process that held it has been reaped. Two live holders of one end
//!   would garble messages, but nothing worse, since the ring is made of atomic words.
//!
//! Tensors do not travel in the ring itself: a message names the `Slot` that holds them.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::Cursors;
use super::{Segment, decode, encode};
use crate::error::{Error, Result};

const WORD: usize = size_of::<u64>();

/// The room that a message of `len` bytes takes: a word with its length, and then whole words.
const fn room_for(len: usize) -> usize {
    WORD + len.next_multiple_of(WORD)
}

/// The place of a ring of `T` in a segment.
pub struct Ring<T> {
    segment: Arc<Segment>,
    offset: usize,
    /// The capacity in bytes, a power of two.
    capacity: usize,
    message: PhantomData<fn(T) -> T>,
}

impl<T> Ring<T> {
    /// The bytes that a ring of this capacity takes in its segment.
    pub const fn footprint(capacity: usize) -> usize {
        size_of::<Cursors>() + capacity
    }

    /// The ring at `offset`. Zeroed memory is an empty ring.
    pub fn at(segment: &Arc<Segment>, offset: usize, capacity: usize) -> Self {
        assert!(capacity.is_power_of_two() && offset + Self::footprint(capacity) <= segment.size());
        Self { segment: Arc::clone(segment), offset, capacity, message: PhantomData }
    }

    /// Opens the writing end.
    pub fn producer(self) -> Producer<T> {
        let (published, released) = (self.cursors().published(), self.cursors().released());
        Producer { ring: self, published, released, scratch: Vec::new() }
    }

    /// Opens the reading end, at the first message that was not released.
    pub fn consumer(self) -> Consumer<T> {
        let position = self.cursors().released();
        Consumer { ring: self, position, scratch: Vec::new() }
    }

    /// The positions from the start of the first unreleased message to the end of the last.
    pub fn span(&self) -> std::ops::Range<u64> {
        self.cursors().released()..self.cursors().published()
    }

    /// Shows the messages that were staged before `position`. It is for the producer, or one who takes its place.
    pub fn publish(&self, position: u64) {
        self.cursors().publish(position);
    }

    fn cursors(&self) -> &Cursors {
        self.segment.get(self.offset)
    }

    /// All words of the ring, from the one at `position` on.
    fn words(&self, position: u64) -> impl Iterator<Item = &AtomicU64> {
        let words = self.segment.slice(self.offset + size_of::<Cursors>(), self.capacity / WORD);
        let (before, after) = words.split_at((position as usize & (self.capacity - 1)) / WORD);
        after.iter().chain(before)
    }

    /// The length of the message at `position`. One that is being overwritten may have any.
    fn len_at(&self, position: u64) -> usize {
        let len = self.words(position).next().map_or(0, |word| word.load(Relaxed));
        (len as usize).min(self.capacity - WORD)
    }
}

/// The writing end of a ring.
pub struct Producer<T> {
    ring: Ring<T>,
    published: u64,
    /// A copy of the consumer's cursor, which may be behind. It is read again only when the ring looks full.
    released: u64,
    scratch: Vec<u8>,
}

impl<T: Serialize> Producer<T> {
    /// Publishes `message`, or returns false if there is no room for it now.
    pub fn try_push(&mut self, message: &T) -> Result<bool> {
        let has_room = self.try_stage(message)?;
        if has_room {
            self.ring.publish(self.published);
        }
        Ok(has_room)
    }

    /// Writes `message` if there is room. It shows only once the ring is published up to `end`.
    pub fn try_stage(&mut self, message: &T) -> Result<bool> {
        encode(message, &mut self.scratch)?;
        let (len, capacity) = (self.scratch.len(), self.ring.capacity);
        if room_for(len) > capacity {
            return Err(Error::invalid(format_args!(
                "a message of {len} bytes exceeds the ring's {capacity}"
            )));
        }
        let end = self.published + room_for(len) as u64;
        if end - self.released > capacity as u64 {
            self.released = self.ring.cursors().released();
            if end - self.released > capacity as u64 {
                return Ok(false);
            }
        }
        self.scratch.resize(len.next_multiple_of(WORD), 0);
        let message = self.scratch.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        for (value, word) in std::iter::once(len as u64).chain(message).zip(self.ring.words(self.published)) {
            word.store(value, Relaxed);
        }
        self.published = end;
        Ok(true)
    }

    /// Where the last message that was pushed or staged ends.
    pub fn end(&self) -> u64 {
        self.published
    }

    /// Releases the message at `position`, unless the consumer gets it first. Returns whether it did.
    pub fn drop_oldest(&self, position: u64) -> bool {
        self.ring.cursors().win(position, position + room_for(self.ring.len_at(position)) as u64)
    }

    /// Where the oldest message that has not been released starts.
    pub fn released(&self) -> u64 {
        self.ring.cursors().released()
    }

    /// Whether any room has been given back since `try_push` last returned false.
    pub fn has_room_again(&self) -> bool {
        self.ring.cursors().released() != self.released
    }

    /// Whether more than half of the ring is taken.
    pub fn is_filling(&self) -> bool {
        self.published - self.ring.cursors().released() > self.ring.capacity as u64 / 2
    }
}

/// The reading end of a ring.
pub struct Consumer<T> {
    ring: Ring<T>,
    /// Where the next message starts: between the released cursor and the published one.
    position: u64,
    scratch: Vec<u8>,
}

impl<T: DeserializeOwned> Consumer<T> {
    /// Whether `try_read` would return a message.
    pub fn is_ready(&self) -> bool {
        self.published() != self.position
    }

    /// Reads the next message, which stays in the ring until `release`.
    pub fn try_read(&mut self) -> Result<Option<T>> {
        if !self.is_ready() {
            return Ok(None);
        }
        let len = self.ring.len_at(self.position);
        self.scratch.resize(len.next_multiple_of(WORD), 0);
        for (bytes, word) in
            self.scratch.as_chunks_mut().0.iter_mut().zip(self.ring.words(self.position + WORD as u64))
        {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        self.position += room_for(len) as u64;
        decode(&self.scratch[..len]).map(Some)
    }

    /// Gives back the room of everything read so far.
    pub fn release(&self) {
        self.ring.cursors().release(self.position);
    }

    /// Reads and releases the oldest message of a ring whose producer drops messages. What `copy` makes of
    /// it counts only if the message was still there afterwards.
    pub fn try_win<U>(&mut self, mut copy: impl FnMut(T) -> U) -> Result<Option<U>> {
        loop {
            let start = self.ring.cursors().released();
            self.position = start;
            let Some(read) = self.try_read().transpose() else { return Ok(None) };
            let copied = read.map(&mut copy);
            if self.ring.cursors().win(start, self.position) {
                return copied.map(Some);
            }
        }
    }

    /// Reads and releases the next message.
    pub fn try_pop(&mut self) -> Result<Option<T>> {
        Ok(self.try_read()?.inspect(|_| self.release()))
    }

    /// Whether more than half of the ring waits to be read.
    pub fn is_filling(&self) -> bool {
        self.published() - self.position > self.ring.capacity as u64 / 2
    }

    /// Where the next message starts.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Where the last published message ends.
    pub fn published(&self) -> u64 {
        self.ring.cursors().published()
    }

    /// Releases everything before `position`, which a predecessor's `position` returned.
    pub fn skip_to(&mut self, position: u64) {
        self.position = self.position.max(position);
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    fn segment() -> Arc<Segment> {
        Arc::new(Segment::create("test", Ring::<()>::footprint(128)).unwrap())
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_ring_behaves_as_a_queue_whose_ends_can_be_reopened(
            actions in prop::collection::vec((0..5u8, prop::collection::vec(any::<u8>(), 0..60)), 0..200),
        ) {
            let segment = segment();
            let ring = || Ring::<Vec<u8>>::at(&segment, 0, 128);
            let (mut producer, mut consumer) = (ring().producer(), ring().consumer());
            let (mut unreleased, mut read) = (VecDeque::<Vec<u8>>::new(), 0);
            for (action, message) in actions {
                match action {
                    0 | 1 => {
                        let used: usize = unreleased.iter().chain([&message]).map(|m| 8 + (1 + m.len()).div_ceil(8) * 8).sum();
                        prop_assert_eq!(producer.try_push(&message).unwrap(), used <= 128);
                        if used <= 128 {
                            unreleased.push_back(message);
                        }
                    }
                    2 => {
                        prop_assert_eq!(consumer.try_read().unwrap(), unreleased.get(read).cloned());
                        read = unreleased.len().min(read + 1);
                    }
                    3 => {
                        consumer.release();
                        unreleased.drain(..std::mem::take(&mut read));
                    }
                    _ => (producer, consumer, read) = (ring().producer(), ring().consumer(), 0),
                }
            }
        }
    }

    #[test]
    fn a_message_that_can_never_fit_is_an_error() {
        let mut producer = Ring::at(&segment(), 0, 128).producer();
        assert!(producer.try_push(&vec![0u8; 200]).unwrap_err().to_string().contains("exceeds"));
    }
}
