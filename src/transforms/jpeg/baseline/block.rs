//! Reads the coefficients of one block, or passes over them. Both find the same damage.

use super::bits::Bits;
use super::huffman::{
    AcTable, END_OF_BLOCK, ENDED, PAIR_BITS, Pair, SIXTEEN_ZEROS, SKIP_BITS, SYMBOL_BITS, Symbols, value_of,
};
use super::idct::PLACES;

/// A block's coefficients and what follows them. Any `u8` is a place in it, which saves checking places.
pub(super) type Target = [i16; 256];

/// Reads one symbol and its value. Returns `None` for bits that are no code.
#[inline(always)]
fn read_symbol(bits: &mut Bits, table: &Symbols) -> Option<(u8, i16)> {
    let mut found = table.short[bits.peek(SYMBOL_BITS)];
    bits.refill();
    if found.length == 0 {
        found = table.long(bits.peek(16))?;
    }
    let value = value_of(bits.peek(found.length), found.symbol & 15);
    bits.consume(found.length);
    Some((found.symbol, value))
}

/// Reads how much a block's first coefficient differs from that of the component's block before.
#[inline(always)]
pub(super) fn read_dc(bits: &mut Bits, table: &Symbols) -> Option<i16> {
    Some(read_symbol(bits, table)?.1)
}

/// Reads the AC symbol at the coefficient `next`. Returns the coefficient after it, and the value before that.
#[inline(always)]
fn read_single(bits: &mut Bits, table: &AcTable, next: usize) -> Option<(usize, i16)> {
    let (symbol, value) = read_symbol(bits, &table.symbols)?;
    if symbol == END_OF_BLOCK {
        return Some((64, 0));
    }
    let end = next + usize::from(symbol >> 4) + 1;
    (end <= 64 && (value != 0 || symbol == SIXTEEN_ZEROS)).then_some((end, value))
}

/// Whether an entry that advances to `end` holds the rest of a block and no more. A block whose last coefficient
/// is coded has no end symbol, so what the entry took for further symbols belongs to the next block.
#[inline(always)]
fn completes_block(end: usize) -> bool {
    (end == 64) | (end / 64 == usize::from(ENDED) / 64)
}

#[inline(always)]
fn take_pair(bits: &mut Bits, pair: &Pair, next: usize, block: &mut Target) {
    let last_value = (bits.peek(pair.length) as i16).wrapping_add(pair.last_offset);
    bits.consume(pair.length);
    block[usize::from(PLACES[next + usize::from(pair.first_run)])] = pair.first_value;
    block[usize::from(PLACES[next + usize::from(pair.advance) - 1])] = last_value;
}

/// Reads a block's AC coefficients into `block`, where they must be zero. Returns `None` for damaged data.
#[inline(always)]
pub(super) fn read_ac(bits: &mut Bits, table: &AcTable, block: &mut Target) -> Option<()> {
    let mut next = 1;
    while next < 64 {
        let mut pair = &table.pairs[bits.peek(PAIR_BITS)];
        bits.refill();
        if next + usize::from(pair.advance) < 64 {
            take_pair(bits, pair, next, block);
            next += usize::from(pair.advance);
            // One refill lasts for two entries.
            pair = &table.pairs[bits.peek(PAIR_BITS)];
            if next + usize::from(pair.advance) < 64 {
                take_pair(bits, pair, next, block);
                next += usize::from(pair.advance);
                continue;
            }
        }
        if completes_block(next + usize::from(pair.advance)) {
            take_pair(bits, pair, next, block);
            break;
        }
        let (end, value) = read_single(bits, table, next)?;
        block[usize::from(PLACES[end - 1])] = value;
        next = end;
    }
    Some(())
}

/// Passes over a block's AC coefficients. Returns `None` for damaged data.
#[inline(always)]
pub(super) fn skip_ac(bits: &mut Bits, table: &AcTable) -> Option<()> {
    let mut next = 1;
    while next < 64 {
        let mut skip = &table.skips[bits.peek(SKIP_BITS)];
        bits.refill();
        if next + usize::from(skip.advance) < 64 {
            bits.consume(skip.length);
            next += usize::from(skip.advance);
            // One refill lasts for two entries.
            skip = &table.skips[bits.peek(SKIP_BITS)];
            if next + usize::from(skip.advance) < 64 {
                bits.consume(skip.length);
                next += usize::from(skip.advance);
                continue;
            }
        }
        if completes_block(next + usize::from(skip.advance)) {
            bits.consume(skip.length);
            break;
        }
        next = read_single(bits, table, next)?.0;
    }
    Some(())
}
