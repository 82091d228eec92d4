//! Counts the rows in a page of lists, which its header does not say.
//!
//! A row starts at each repetition level of 0. Those levels come first in a page, so little of it is needed.

use std::io::Read;

use parquet::basic::{Compression, Encoding};
use parquet::column::page::Page;

use super::snappy;

/// What a page holds of rows.
#[derive(Clone, Copy, Default)]
pub(super) struct RowCount {
    /// The number of rows that start in the page.
    pub rows: usize,
    /// Whether the page starts with the rest of an earlier row.
    pub continues: bool,
}

/// Counts the rows of a page whose contents are still in `compression`, and may be cut short. Returns `None`
/// if too little of it is there, if it is damaged, or if the compression allows no look at its start.
pub(super) fn count_rows(page: &Page, compression: Compression, max_level: i16) -> Option<RowCount> {
    let (stored, levels) = (page.buffer(), page.num_values() as usize);
    let mut counter =
        Counter { bits: (max_level.ilog2() + 1) as usize, levels, seen: 0, count: RowCount::default() };
    match page {
        Page::DataPageV2 { rep_levels_byte_len, .. } => {
            counter.add_hybrid(stored.get(..*rep_levels_byte_len as usize)?)?;
        }
        Page::DataPage { rep_level_encoding: Encoding::RLE, .. } => {
            let len = u32::from_le_bytes(*decompress_start(stored, compression, 4)?.first_chunk()?);
            counter.add_hybrid(&decompress_start(stored, compression, 4 + len as usize)?[4..])?;
        }
        _ => counter.add_packed(&decompress_start(stored, compression, (levels * counter.bits).div_ceil(8))?),
    }
    Some(counter.count)
}

fn decompress_start(stored: &[u8], compression: Compression, wanted: usize) -> Option<Vec<u8>> {
    let stream: Box<dyn Read> = match compression {
        Compression::UNCOMPRESSED => Box::new(stored),
        Compression::SNAPPY => return snappy::decompress_start(stored, wanted),
        Compression::GZIP(_) => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        Compression::ZSTD(_) => Box::new(zstd::Decoder::with_buffer(stored).ok()?),
        _ => return None,
    };
    let mut plain = Vec::new();
    stream.take(wanted as u64).read_to_end(&mut plain).ok()?;
    (plain.len() == wanted).then_some(plain)
}

struct Counter {
    /// The width of a packed level.
    bits: usize,
    /// The number of levels in the page.
    levels: usize,
    seen: usize,
    count: RowCount,
}

impl Counter {
    fn add(&mut self, is_zero: bool, times: usize) {
        let times = times.min(self.levels - self.seen);
        if self.seen == 0 {
            self.count.continues = !is_zero;
        }
        if is_zero {
            self.count.rows += times;
        }
        self.seen += times;
    }

    fn add_packed(&mut self, bytes: &[u8]) {
        let (mut waiting, mut bits) = (0u32, 0);
        for &byte in bytes {
            waiting |= u32::from(byte) << bits;
            bits += 8;
            while bits >= self.bits {
                self.add(waiting & ((1 << self.bits) - 1) == 0, 1);
                waiting >>= self.bits;
                bits -= self.bits;
            }
        }
    }

    /// Adds levels in Parquet's hybrid encoding, where each run is one repeated level, or groups of eight
    /// packed ones.
    fn add_hybrid(&mut self, mut bytes: &[u8]) -> Option<()> {
        while self.seen < self.levels {
            let header = u32::try_from(prost::encoding::decode_varint(&mut bytes).ok()?).ok()? as usize;
            if header & 1 == 1 {
                // Some writers leave out the padding of the last group.
                self.add_packed(bytes.split_off(..bytes.len().min((header >> 1) * self.bits))?);
            } else {
                let level = bytes.split_off(..self.bits.div_ceil(8))?;
                self.add(level.iter().all(|&byte| byte == 0), header >> 1);
            }
        }
        Some(())
    }
}
