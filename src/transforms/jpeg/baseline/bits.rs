//! The coded data of a scan, and a reader of its bits.

use crate::transforms::jpeg::markers::{END_OF_IMAGE, FIRST_RESTART};

/// The number of zero bytes after the unstuffed data, so that a word can be loaded at its last bit.
const PADDING: usize = 16;
/// The most bytes of coded data. A reader can run far past them, and its place still fits into a `u32`.
const MOST_BYTES: usize = 1 << 31;

/// The coded data at the start of `bytes`, if it has exactly `restarts` restart markers, in their order, and the
/// next marker ends the image.
pub(super) fn coded_data(bytes: &[u8], restarts: usize) -> Option<&[u8]> {
    let mut place = 0;
    for number in 0..restarts {
        place += next_marker(&bytes[place..])? + 2;
        if bytes[place - 1] != FIRST_RESTART + (number % 8) as u8 {
            return None;
        }
    }
    place += next_marker(&bytes[place..])?;
    (bytes[place + 1] == END_OF_IMAGE && place <= MOST_BYTES).then_some(&bytes[..place])
}

/// The place of the first 0xFF that has a byte other than zero after it.
fn next_marker(bytes: &[u8]) -> Option<usize> {
    const STEP: usize = 64;
    let is_marker = |first: u8, second: u8| (first == 0xFF) & (second != 0);
    let mut start = 0;
    // With no early exit within a step, the compiler tests its bytes at once.
    while let Some(part) = bytes[start..].first_chunk::<{ STEP + 1 }>()
        && !(0..STEP).fold(false, |is_found, at| is_found | is_marker(part[at], part[at + 1]))
    {
        start += STEP;
    }
    Some(start + bytes[start..].windows(2).position(|pair| is_marker(pair[0], pair[1]))?)
}

/// Coded data without its stuffed zeros and restart markers.
pub(super) struct Unstuffed {
    bytes: Vec<u8>,
    /// The place in `bytes` at which each restart interval ends. A scan without restarts is one interval.
    pub interval_ends: Vec<usize>,
}

impl Unstuffed {
    /// Copies what [`coded_data`] has returned.
    pub fn of(data: &[u8]) -> Self {
        let (mut bytes, mut interval_ends) = (Vec::with_capacity(data.len() + PADDING), Vec::new());
        let mut start = 0;
        for at in memchr::memchr_iter(0xFF, data) {
            if data[at + 1] == 0 {
                bytes.extend_from_slice(&data[start..=at]);
            } else {
                bytes.extend_from_slice(&data[start..at]);
                interval_ends.push(bytes.len());
            }
            start = at + 2;
        }
        bytes.extend_from_slice(&data[start..]);
        interval_ends.push(bytes.len());
        bytes.extend_from_slice(&[0; PADDING]);
        Self { bytes, interval_ends }
    }

    /// A reader that starts at the byte `start`.
    pub fn bits_from(&self, start: usize) -> Bits<'_> {
        let mut bits = Bits { bytes: &self.bytes, next: start as u32, window: 0, count: 0 };
        bits.refill();
        bits
    }
}

/// Reads bits, the highest first. Past the end of the data it reads zeros, so its user checks `bytes_begun`.
///
/// Up to 56 bits may be consumed between two refills, and the top of what is left of 64 may be looked at. A table
/// lookup that comes before a refill does not have to wait for it.
#[derive(Clone, Copy)]
pub(super) struct Bits<'a> {
    bytes: &'a [u8],
    /// The first byte that `count` does not cover. As a `u32`, it needs no check for overflow.
    next: u32,
    /// The coming bits, from the top.
    window: u64,
    /// The number of bits in `window` that lie before `next`, from 0 to 63.
    count: u64,
}

impl Bits<'_> {
    #[inline(always)]
    pub fn refill(&mut self) {
        let next = self.next as usize;
        if let Some(word) = self.bytes.get(next..next + 8).and_then(<[u8]>::first_chunk) {
            self.window |= u64::from_be_bytes(*word) >> self.count;
        } else {
            std::hint::cold_path();
        }
        self.next += 7 - (self.count >> 3) as u32;
        self.count |= 56;
    }

    /// The next `count` bits, which must be at least one.
    #[inline(always)]
    pub fn peek(&self, count: u8) -> usize {
        self.window.wrapping_shr(u32::from(count).wrapping_neg()) as usize
    }

    #[inline(always)]
    pub fn consume(&mut self, count: u8) {
        self.window <<= count;
        self.count -= u64::from(count);
    }

    /// The number of bytes, from the start of the data, of which a bit has been consumed.
    pub fn bytes_begun(&self) -> usize {
        self.next as usize - (self.count >> 3) as usize
    }
}
