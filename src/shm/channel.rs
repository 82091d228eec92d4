//! A ring whose messages name blocks of any size, for two processes that may both be replaced.
//!
//! A third process makes it, so it outlives both. The blocks lie after the ring, in an area of which only
//! the part in use has pages. The writer takes the start of it whenever that is free, so the same few
//! pages are used again and again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Address, Consumer, Producer, Ring, Segment, check_memory};
use crate::error::{Error, ErrorKind, Result};

/// A block's offset and length. With its prefix, a message has 16 bytes.
type Message = ([u8; 8], [u8; 4]);
const MESSAGE_BYTES: u64 = 16;
const RING_BYTES: usize = 2 << 20;
const WORDS: usize = Ring::<Message>::footprint(RING_BYTES);
const AREA: usize = 2 * RING_BYTES;
const AREA_BYTES: usize = 16 << 30;
const MAX_BLOCK: usize = 1 << 30;
/// Memory is checked once for this many new bytes.
const CREDIT: usize = 16 << 20;

#[derive(Clone, Copy)]
enum Word {
    /// How far the reader has got, which may be beyond what it has released.
    Read,
    /// The poison pill: 1 once nothing more will come.
    Pill,
    Dropped,
}

/// A handle on a channel.
#[derive(Clone)]
pub struct Channel(Arc<Segment>);

impl Channel {
    /// Makes an empty one.
    pub fn create() -> Result<Self> {
        Segment::create("channel", AREA + AREA_BYTES).map(Arc::new).map(Self)
    }

    /// What `attach` needs.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// Maps another process's channel.
    pub fn attach(address: Address) -> Result<Self> {
        Segment::attach(address).map(Arc::new).map(Self)
    }

    fn ring(&self) -> Ring<Message> {
        Ring::at(&self.0, 0, RING_BYTES)
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        self.0.get(WORDS + word as usize * 128)
    }

    fn block(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= AREA_BYTES).then(|| self.0.as_ptr().wrapping_add(AREA + offset))
    }

    /// The blocks that have not been read.
    pub fn depth(&self) -> usize {
        let span = self.ring().span();
        (span.end.saturating_sub(span.start.max(self.word(Word::Read).load(Acquire))) / MESSAGE_BYTES)
            as usize
    }

    /// The blocks that have not been released.
    pub fn held(&self) -> usize {
        let span = self.ring().span();
        ((span.end - span.start) / MESSAGE_BYTES) as usize
    }

    /// The blocks that were ever published.
    pub fn count(&self) -> u64 {
        self.ring().span().end / MESSAGE_BYTES
    }

    /// Gives back the first `count` of those.
    pub fn release_first(&self, count: u64) {
        self.release(count * MESSAGE_BYTES);
    }

    /// The blocks that the writer has dropped.
    pub fn dropped(&self) -> u64 {
        self.word(Word::Dropped).load(Relaxed)
    }

    /// Shows the reader what was staged before `end`.
    pub fn publish(&self, end: u64) {
        self.ring().publish(end);
    }

    /// Gives back what lies before `position`.
    pub fn release(&self, position: u64) {
        self.ring().consumer().skip_to(position);
    }

    /// Says that nothing will follow what is published.
    pub fn close(&self) {
        self.word(Word::Pill).store(1, Release);
    }

    /// Whether all that will ever come is published. Pairs with `close`.
    pub fn is_closed(&self) -> bool {
        self.word(Word::Pill).load(Acquire) != 0
    }

    /// Opens the writing end, after the last block that is published.
    pub fn writer(&self) -> Result<Writer> {
        let (order, blocks) = Default::default();
        let mut writer = Writer {
            channel: self.clone(),
            ring: self.ring().producer(),
            order,
            blocks,
            bytes: 0,
            checked: 0,
        };
        let mut earlier = self.ring().consumer();
        while let (position, Some(message)) = (earlier.position(), earlier.try_read()?) {
            writer.note(position, place_of(message));
        }
        Ok(writer)
    }

    /// Opens the reading end, at the first block that was not released.
    pub fn reader(&self) -> Reader {
        let ring = self.ring().consumer();
        self.word(Word::Read).store(ring.position(), Release);
        Reader { channel: self.clone(), ring }
    }
}

fn place_of((offset, len): Message) -> (usize, usize) {
    (u64::from_ne_bytes(offset) as usize, u32::from_ne_bytes(len) as usize)
}

/// The writing end of a channel.
pub struct Writer {
    pub channel: Channel,
    ring: Producer<Message>,
    /// The ring position and the offset of each block that may be in use, oldest first.
    order: VecDeque<(u64, usize)>,
    /// Their ends, by their offsets.
    blocks: BTreeMap<usize, usize>,
    /// The sum of their lengths.
    bytes: usize,
    /// The start of the area, up to here, is known to fit in memory.
    checked: usize,
}

impl Writer {
    fn note(&mut self, position: u64, (offset, len): (usize, usize)) {
        self.order.push_back((position, offset));
        let room = len.max(1).next_multiple_of(64);
        self.blocks.insert(offset, offset + room);
        self.bytes += room;
    }

    /// The bytes of the blocks that have not been released.
    pub fn held_bytes(&mut self) -> usize {
        let released = self.ring.released();
        while let Some((_, offset)) = self.order.pop_front_if(|(position, _)| *position < released) {
            self.bytes -= self.blocks.remove(&offset).map_or(0, |end| end - offset);
        }
        self.bytes
    }

    /// At the start, or else after the newest block, or else after all.
    fn find_room(&mut self, len: usize) -> usize {
        self.held_bytes();
        let is_free = |start: &usize| {
            self.blocks.range(start..).next().is_none_or(|(&next, _)| start + len.max(1) <= next)
        };
        let after_newest = self.order.back().map(|(_, offset)| self.blocks[offset]);
        [0].into_iter()
            .chain(after_newest)
            .find(is_free)
            .or(self.blocks.values().next_back().copied())
            .unwrap_or(0)
    }

    /// Writes a block of these parts, which shows once the channel is published up to `end`.
    pub fn stage(&mut self, parts: &[&[u8]]) -> Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > MAX_BLOCK {
            return Err(Error::invalid(format_args!(
                "an item of {len} bytes exceeds the limit of {MAX_BLOCK}"
            )));
        }
        let (offset, position) = (self.find_room(len), self.ring.end());
        let most = RING_BYTES as u64 / MESSAGE_BYTES;
        let full = || {
            Error::new(
                ErrorKind::Memory,
                format_args!("a queue can hold {most} items and {AREA_BYTES} bytes at most"),
            )
        };
        let mut place = self.channel.block(offset, len).ok_or_else(full)?;
        if offset + len > self.checked {
            check_memory(len + CREDIT, "a queue", "lower its capacity")?;
            self.checked = offset + len + CREDIT;
        }
        for part in parts {
            // SAFETY: inside the area, where no message that counts points to.
            place = unsafe {
                place.copy_from_nonoverlapping(part.as_ptr(), part.len());
                place.add(part.len())
            };
        }
        let message = ((offset as u64).to_ne_bytes(), (len as u32).to_ne_bytes());
        self.ring.try_stage(&message)?.then(|| self.note(position, (offset, len))).ok_or_else(full)
    }

    /// Where the last block that was staged ends.
    pub fn end(&self) -> u64 {
        self.ring.end()
    }

    /// Drops the oldest published blocks until `count` are left. The reader must use `try_win`.
    pub fn keep_newest(&self, count: usize) {
        while let span = self.channel.ring().span()
            && span.end - span.start > count as u64 * MESSAGE_BYTES
        {
            if self.ring.drop_oldest(span.start) {
                self.channel.word(Word::Dropped).fetch_add(1, Relaxed);
            }
        }
    }
}

/// The reading end of a channel.
pub struct Reader {
    pub channel: Channel,
    ring: Consumer<Message>,
}

impl Reader {
    /// The next block where it lies. It stays in the channel until that is released up to `position`.
    pub fn try_read(&mut self) -> Result<Option<&[u8]>> {
        let Some((offset, len)) = self.ring.try_read()?.map(place_of) else { return Ok(None) };
        self.channel.word(Word::Read).store(self.ring.position(), Release);
        // SAFETY: inside the area, and the writer leaves it alone until the reader has released it.
        Ok(self.channel.block(offset, len).map(|start| unsafe { std::slice::from_raw_parts(start, len) }))
    }

    /// Takes a copy of the oldest block that the writer has not dropped.
    pub fn try_win(&mut self) -> Result<Option<Vec<u8>>> {
        let copy = |message| {
            let (offset, len) = place_of(message);
            let (start, mut bytes) =
                (self.channel.block(offset, len.min(MAX_BLOCK))?, vec![0; len.min(MAX_BLOCK)]);
            // SAFETY: inside the area. A copy that the writer has overlapped is thrown away unread.
            unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
            Some(bytes)
        };
        Ok(self.ring.try_win(copy)?.flatten())
    }

    /// Passes over what has been released by other means.
    pub fn skip_released(&mut self) {
        if self.channel.ring().span().start > self.ring.position() {
            self.ring = self.channel.ring().consumer();
        }
    }

    /// The blocks before the next.
    pub fn count(&self) -> u64 {
        self.ring.position() / MESSAGE_BYTES
    }

    /// Where the next block's message starts.
    pub fn position(&self) -> u64 {
        self.ring.position()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn blocks_arrive_whole_and_in_order_whichever_end_is_opened_again(
            actions in prop::collection::vec((0..8u8, 0..700usize), 0..300),
        ) {
            let channel = Channel::create().unwrap();
            let (mut writer, mut reader) = (channel.writer().unwrap(), channel.reader());
            let (mut unreleased, mut read) = (VecDeque::new(), 0);
            for (count, (action, len)) in actions.into_iter().enumerate() {
                match action {
                    0..=2 => {
                        unreleased.push_back(vec![count as u8; len]);
                        writer.stage(&[&unreleased[unreleased.len() - 1]]).unwrap();
                        channel.publish(writer.end());
                    }
                    3..=5 => {
                        prop_assert_eq!(reader.try_read().unwrap(), unreleased.get(read).map(Vec::as_slice));
                        read = unreleased.len().min(read + 1);
                    }
                    6 => {
                        channel.release(reader.position());
                        unreleased.drain(..std::mem::take(&mut read));
                    }
                    _ => {
                        writer.stage(&[&[255; 300]]).unwrap();
                        (writer, reader, read) = (channel.writer().unwrap(), channel.reader(), 0);
                    }
                }
                prop_assert_eq!((channel.depth(), channel.held()), (unreleased.len() - read, unreleased.len()));
            }
        }
    }

    #[test]
    fn a_racing_reader_gets_whole_blocks_and_the_rest_are_counted_as_dropped() {
        let (channel, mut seen) = (Channel::create().unwrap(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut writer = channel.writer().unwrap();
                for number in 0..200_000u32 {
                    writer.stage(&[bytemuck::cast_slice(&[number; 99][number as usize % 50..])]).unwrap();
                    channel.publish(writer.end());
                    writer.keep_newest(2);
                }
                assert!(writer.blocks.values().all(|&end| end < 1 << 16));
                channel.close();
            });
            let mut reader = channel.reader();
            while !channel.is_closed() || channel.depth() > 0 {
                if let Some(bytes) = reader.try_win().unwrap() {
                    let numbers: Vec<u32> = bytemuck::pod_collect_to_vec(&bytes);
                    assert_eq!(numbers, [numbers[0]; 99][numbers[0] as usize % 50..]);
                    seen.push(numbers[0]);
                }
            }
        });
        assert!(seen.is_sorted_by(|earlier, later| earlier < later) && seen.last() == Some(&199_999));
        assert_eq!(seen.len() as u64 + channel.dropped(), 200_000);
    }
}
