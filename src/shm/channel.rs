//! A ring whose messages name blocks of any size, for two processes that may both be replaced.
//!
//! A third process makes the channel, so it outlives both. The blocks lie after the ring, in an area that
//! grows as it is used. The writer takes the start of the area whenever that is free, so the same few pages
//! are used again and again.
//!
//! A block is lent to the reader where it lies. That is sound because each end can be open only once, in all
//! processes together, and only the open [`Reader`] can give a block back. Blocks are numbered from 0, so a
//! count of blocks says how far an end has got.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{MmapOptions, MmapRaw};

use super::claim::Claim;
use super::segment::map_raw;
use super::{Address, Consumer, Producer, Ring, Segment, check_memory};
use crate::error::{Attempt, Error, ErrorKind, Result};

/// A block's offset, in lines, and its length. With its prefix, a message has 16 bytes.
type Message = ([u8; 4], [u8; 4]);
/// Every block starts on a cache line.
const LINE: usize = 64;
const MESSAGE_BYTES: u64 = 16;
const RING_BYTES: usize = 2 << 20;
const WORDS: usize = Ring::<Message>::footprint(RING_BYTES);
/// Where the blocks start. It is a multiple of any page size.
const AREA: usize = RING_BYTES + (64 << 10);
const MIN_AREA_BYTES: usize = 1 << 20;
const MAX_AREA_BYTES: usize = 16 << 30;
const MAX_BLOCK: usize = 1 << 30;
/// Memory is checked once for this many new bytes.
const CREDIT: usize = 16 << 20;

/// The words between the ring and the area.
#[derive(Clone, Copy)]
enum Word {
    /// The blocks that have been read, which may be more than have been released.
    Read,
    /// The blocks that have been written, which may be more than have been published.
    Staged,
    /// 1 once nothing more will come.
    Closed,
    /// 1 if the writer may drop blocks.
    Lossy,
    Dropped,
    /// The claims on the two ends.
    Writer,
    Reader,
}

impl Word {
    fn offset(self) -> usize {
        WORDS + self as usize * 128
    }
}

/// A handle on a channel.
#[derive(Clone)]
pub struct Channel(Arc<Segment>);

impl Channel {
    /// Makes an empty channel that keeps each block until the reader releases it.
    pub fn create() -> Result<Self> {
        Segment::create("channel", AREA).map(Arc::new).map(Self)
    }

    /// Makes an empty channel whose writer may drop the oldest blocks. Its reader gets copies.
    pub fn create_lossy() -> Result<Self> {
        let channel = Self::create()?;
        channel.word(Word::Lossy).store(1, Relaxed);
        Ok(channel)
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
        self.0.get(word.offset())
    }

    fn is_lossy(&self) -> bool {
        self.word(Word::Lossy).load(Relaxed) != 0
    }

    /// The blocks that are published and not released.
    fn span(&self) -> std::ops::Range<u64> {
        let span = self.ring().span();
        span.start / MESSAGE_BYTES..span.end / MESSAGE_BYTES
    }

    /// The number of blocks that have not been read.
    pub fn depth(&self) -> usize {
        let span = self.span();
        span.end.saturating_sub(span.start.max(self.word(Word::Read).load(Acquire))) as usize
    }

    /// The number of blocks that have not been released.
    pub fn held(&self) -> usize {
        let span = self.span();
        (span.end - span.start) as usize
    }

    /// The number of blocks that were ever published.
    pub fn count(&self) -> u64 {
        self.span().end
    }

    /// The number of blocks that the writer has dropped.
    pub fn dropped(&self) -> u64 {
        self.word(Word::Dropped).load(Relaxed)
    }

    /// Whether all that will ever come is published. Pairs with [`Writer::close`].
    pub fn is_closed(&self) -> bool {
        self.word(Word::Closed).load(Acquire) != 0
    }

    /// Opens the writing end, unless it is open. Of what an earlier writer staged, the first `committed`
    /// blocks are published, and the rest are forgotten.
    pub fn writer(&self, committed: u64) -> Result<Writer> {
        let claim = Claim::take(&self.0, Word::Writer.offset(), "a channel's writing end")?;
        let count = committed.min(self.word(Word::Staged).load(Relaxed)).max(self.count());
        self.ring().publish(count * MESSAGE_BYTES);
        self.word(Word::Staged).store(count, Relaxed);
        let mut writer = Writer {
            channel: self.clone(),
            ring: self.ring().producer(),
            area: Area::default(),
            order: VecDeque::new(),
            blocks: BTreeMap::new(),
            bytes: 0,
            checked: 0,
            _claim: claim,
        };
        let mut earlier = self.ring().consumer();
        while let (position, Some(message)) = (earlier.position(), earlier.try_read()?) {
            writer.note(position, place_of(message));
        }
        Ok(writer)
    }

    /// Opens the reading end, unless it is open. It releases the first `committed` blocks, and starts at the
    /// first that is not released.
    pub fn reader(&self, committed: u64) -> Result<Reader> {
        let claim = Claim::take(&self.0, Word::Reader.offset(), "a channel's reading end")?;
        let mut reader = Reader {
            channel: self.clone(),
            ring: self.ring().consumer(),
            area: Area::default(),
            _claim: claim,
        };
        reader.release_first(committed);
        reader.rewind();
        Ok(reader)
    }
}

fn place_of((offset, len): Message) -> (usize, usize) {
    (u32::from_ne_bytes(offset) as usize * LINE, u32::from_ne_bytes(len) as usize)
}

/// One end's mapping of the blocks. It takes address space in proportion to the most that the channel has held.
#[derive(Default)]
struct Area(Option<MmapRaw>);

impl Area {
    fn block(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let map = self.0.as_ref()?;
        (offset.checked_add(len)? <= map.len()).then(|| map.as_mut_ptr().wrapping_add(offset))
    }

    /// Maps all of the area, after making it grow if it has fewer than `bytes`. Only the writer asks for any.
    #[cold]
    fn remap(&mut self, channel: &Channel, bytes: usize) -> Result<()> {
        self.0 = None;
        let file = channel.address().open()?;
        if file.metadata().cannot("inspect shared memory")?.len() < (AREA + bytes) as u64 {
            let grown = (bytes + bytes / 2).next_multiple_of(MIN_AREA_BYTES).min(MAX_AREA_BYTES);
            file.set_len((AREA + grown) as u64).cannot("enlarge a queue")?;
        }
        self.0 = Some(map_raw(MmapOptions::new().offset(AREA as u64), &file)?);
        Ok(())
    }

    /// Finds a block that a message names.
    fn find(&mut self, channel: &Channel, offset: usize, len: usize) -> Result<*mut u8> {
        if self.block(offset, len).is_none() {
            self.remap(channel, 0)?;
        }
        self.block(offset, len).ok_or_else(|| Error::invalid("a block lies outside its channel"))
    }
}

/// The writing end of a channel.
pub struct Writer {
    channel: Channel,
    ring: Producer<Message>,
    area: Area,
    /// The ring position and the offset of each block that may be in use, oldest first.
    order: VecDeque<(u64, usize)>,
    /// The ends of the blocks in use, by their offsets.
    blocks: BTreeMap<usize, usize>,
    /// The sum of the lengths of the blocks in use.
    bytes: usize,
    /// The start of the area, up to here, is known to fit in memory.
    checked: usize,
    _claim: Claim,
}

impl Writer {
    /// The channel that this end belongs to.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    fn note(&mut self, position: u64, (offset, len): (usize, usize)) {
        self.order.push_back((position, offset));
        let room = len.max(1).next_multiple_of(LINE);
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

    /// Finds an offset for a block: at the start, or else after the newest block, or else after all.
    fn find_room(&mut self, len: usize) -> usize {
        self.held_bytes();
        let is_free = |start: usize| {
            self.blocks.range(start..).next().is_none_or(|(&next, _)| start + len.max(1) <= next)
        };
        match self.order.back().map(|(_, offset)| self.blocks[offset]) {
            Some(after_newest) if !is_free(0) && is_free(after_newest) => after_newest,
            Some(_) if !is_free(0) => self.blocks.values().next_back().copied().unwrap_or(0),
            _ => 0,
        }
    }

    /// Writes a block of these parts. The reader sees it after `publish`.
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
                format_args!("a queue can hold {most} items and {MAX_AREA_BYTES} bytes at most"),
            )
        };
        if offset + len > self.checked {
            check_memory(len + CREDIT, "a queue", "lower its capacity")?;
            self.checked = offset + len + CREDIT;
        }
        if self.area.block(offset, len).is_none() {
            self.area.remap(&self.channel, (offset + len).max(1))?;
        }
        let mut place = self.area.block(offset, len).ok_or_else(full)?;
        for part in parts {
            // SAFETY: inside the area, where no block that is lent lies. This is the only writer.
            place = unsafe {
                place.copy_from_nonoverlapping(part.as_ptr(), part.len());
                place.add(part.len())
            };
        }
        if !self.ring.try_stage(&(((offset / LINE) as u32).to_ne_bytes(), (len as u32).to_ne_bytes()))? {
            return Err(full());
        }
        self.note(position, (offset, len));
        self.channel.word(Word::Staged).store(self.count(), Relaxed);
        Ok(())
    }

    /// The number of blocks that were ever staged.
    pub fn count(&self) -> u64 {
        self.ring.end() / MESSAGE_BYTES
    }

    /// Shows the reader all that is staged.
    pub fn publish(&mut self) {
        self.channel.ring().publish(self.ring.end());
    }

    /// Says that nothing will follow what is published.
    pub fn close(&mut self) {
        self.channel.word(Word::Closed).store(1, Release);
    }

    /// Drops the oldest published blocks until `count` are left, if the channel is lossy.
    pub fn keep_newest(&mut self, count: usize) {
        while self.channel.is_lossy()
            && let span = self.channel.span()
            && span.end - span.start > count as u64
        {
            if self.ring.drop_oldest(span.start * MESSAGE_BYTES) {
                self.channel.word(Word::Dropped).fetch_add(1, Relaxed);
            }
        }
    }
}

/// The reading end of a channel.
pub struct Reader {
    channel: Channel,
    ring: Consumer<Message>,
    area: Area,
    _claim: Claim,
}

impl Reader {
    /// The channel that this end belongs to.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Lends the next block, which stays in the channel until it is released. A lossy channel gives a copy of
    /// its oldest block instead, and releases that at once.
    pub fn try_read(&mut self) -> Result<Option<Cow<'_, [u8]>>> {
        if self.channel.is_lossy() {
            return Ok(self.try_copy()?.map(Cow::Owned));
        }
        let Some((offset, len)) = self.ring.try_read()?.map(place_of) else { return Ok(None) };
        self.channel.word(Word::Read).store(self.count(), Release);
        let start = self.area.find(&self.channel, offset, len)?;
        // SAFETY: inside the area. The writer leaves the block alone until it is released, and both that and
        // a new mapping need this reader, which the result borrows.
        Ok(Some(Cow::Borrowed(unsafe { std::slice::from_raw_parts(start, len) })))
    }

    fn try_copy(&mut self) -> Result<Option<Vec<u8>>> {
        let copy = |message| {
            let (offset, len) = place_of(message);
            let start = self.area.find(&self.channel, offset, len)?;
            let mut bytes = vec![0; len];
            // SAFETY: inside the area. A copy that the writer has overlapped is thrown away unread.
            unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
            Ok(bytes)
        };
        self.ring.try_win(copy)?.transpose()
    }

    /// The number of blocks before the next one.
    pub fn count(&self) -> u64 {
        self.ring.position() / MESSAGE_BYTES
    }

    /// Gives back the blocks that have been read.
    pub fn release(&mut self) {
        if !self.channel.is_lossy() {
            self.ring.release();
        }
    }

    /// Gives back the first `count` blocks that were ever published, and skips those among them that are unread.
    pub fn release_first(&mut self, count: u64) {
        if self.channel.is_lossy() {
            return;
        }
        let count = count.min(self.channel.count());
        self.channel.ring().consumer().skip_to(count * MESSAGE_BYTES);
        if count > self.count() {
            self.rewind();
        }
    }

    /// Goes back to the first block that is not released.
    pub fn rewind(&mut self) {
        self.ring = self.channel.ring().consumer();
        self.channel.word(Word::Read).store(self.count(), Release);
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
            let (mut writer, mut reader) = (channel.writer(0).unwrap(), channel.reader(0).unwrap());
            let (mut unreleased, mut read) = (VecDeque::new(), 0);
            for (count, (action, len)) in actions.into_iter().enumerate() {
                match action {
                    0..=2 => {
                        unreleased.push_back(vec![count as u8; len]);
                        writer.stage(&[&unreleased[unreleased.len() - 1]]).unwrap();
                        writer.publish();
                    }
                    3..=5 => {
                        prop_assert_eq!(reader.try_read().unwrap().map(Cow::into_owned), unreleased.get(read).cloned());
                        read = unreleased.len().min(read + 1);
                    }
                    6 => {
                        reader.release();
                        unreleased.drain(..std::mem::take(&mut read));
                    }
                    _ => {
                        writer.stage(&[&[255; 300]]).unwrap();
                        drop((writer, reader));
                        (writer, reader, read) = (channel.writer(0).unwrap(), channel.reader(0).unwrap(), 0);
                    }
                }
                prop_assert_eq!((channel.depth(), channel.held()), (unreleased.len() - read, unreleased.len()));
            }
        }
    }

    #[test]
    fn nothing_but_its_reader_can_free_a_block_that_is_lent() {
        let channel = Channel::create().unwrap();
        let (mut writer, mut reader) = (channel.writer(0).unwrap(), channel.reader(0).unwrap());
        writer.stage(&[b"lent"]).unwrap();
        writer.publish();
        let lent = reader.try_read().unwrap().unwrap();
        let other = Channel::attach(channel.address()).unwrap();
        assert!(other.reader(1).is_err() && other.writer(0).is_err());
        writer.keep_newest(0);
        writer.stage(&[&vec![0; 3 * MIN_AREA_BYTES]]).unwrap();
        assert_eq!((&*lent, channel.held()), (&b"lent"[..], 1));

        // Counts beyond what was written show nothing more, and release nothing more.
        drop((writer, reader));
        assert_eq!(other.writer(99).unwrap().count(), 2);
        assert_eq!(other.reader(1).unwrap().try_read().unwrap().unwrap().len(), 3 * MIN_AREA_BYTES);
        assert_eq!((other.reader(99).unwrap().count(), channel.held()), (2, 0));
    }

    #[test]
    fn a_racing_reader_gets_whole_blocks_and_the_rest_are_counted_as_dropped() {
        let (channel, mut seen) = (Channel::create_lossy().unwrap(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut writer = channel.writer(0).unwrap();
                for number in 0..200_000u32 {
                    writer.stage(&[bytemuck::cast_slice(&[number; 99][number as usize % 50..])]).unwrap();
                    writer.publish();
                    writer.keep_newest(2);
                }
                assert!(writer.blocks.values().all(|&end| end < 1 << 16));
                writer.close();
            });
            let mut reader = channel.reader(0).unwrap();
            while !channel.is_closed() || channel.depth() > 0 {
                if let Some(bytes) = reader.try_read().unwrap() {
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
