//! Lookup tables for a file's Huffman codes.
//!
//! A symbol's low four bits are the *size*: the number of bits after its code that hold a coefficient's value. In
//! an AC table, its high four bits are the *run* of zero coefficients before that one. Each lookup has to wait for
//! the one before it, so the AC tables cover several symbols with one entry.

use std::cell::RefCell;
use std::rc::Rc;

/// The number of bits that index [`Symbols::short`].
pub(super) const SYMBOL_BITS: u8 = 10;
/// The number of bits that index [`AcTable::pairs`].
pub(super) const PAIR_BITS: u8 = 11;
/// The number of bits that index [`AcTable::skips`].
pub(super) const SKIP_BITS: u8 = 12;

pub(super) const END_OF_BLOCK: u8 = 0x00;
pub(super) const SIXTEEN_ZEROS: u8 = 0xF0;

/// What the end of a block adds to an entry's `advance`. The symbols before it add less than 64.
pub(super) const ENDED: u8 = 128;
/// The `advance` of an entry whose first symbol has to be read from [`Symbols`].
const UNKNOWN: u8 = ENDED + 64;
/// The largest size that an 8-bit image needs for an AC coefficient. It bounds the bits of an entry.
const LARGEST_SIZE: u8 = 10;

/// A table as a file states it.
#[derive(Clone, Copy)]
pub(super) struct Definition<'a> {
    /// The number of codes of each length from 1 to 16.
    pub counts: &'a [u8; 16],
    /// The symbols in the order of their codes, as many as `counts` add up to.
    pub symbols: &'a [u8],
}

#[derive(Clone, Copy)]
struct Code {
    bits: usize,
    length: u8,
    symbol: u8,
}

impl Definition<'_> {
    /// Whether there is room for all codes. A code of nothing but ones is not allowed.
    pub fn is_sound(self) -> bool {
        let shares = self.counts.iter().zip((0..16).rev()).map(|(&count, spare)| u32::from(count) << spare);
        shares.sum::<u32>() < 1 << 16
    }

    /// The codes, the shortest first.
    fn codes(self) -> Vec<Code> {
        let (mut codes, mut bits) = (Vec::with_capacity(self.symbols.len()), 0);
        for (length, &count) in (1..).zip(self.counts) {
            for &symbol in &self.symbols[codes.len()..][..count.into()] {
                codes.push(Code { bits, length, symbol });
                bits += 1;
            }
            bits <<= 1;
        }
        codes
    }
}

impl Code {
    fn size(self) -> u8 {
        self.symbol & 15
    }

    /// The number of bits of the code and its value.
    fn total(self) -> u8 {
        self.length + self.size()
    }

    /// The lowest 16 bits that are too high to start with the code.
    fn end(self) -> usize {
        (self.bits + 1) << (16 - self.length)
    }

    /// How far the symbol moves along a block, or `None` for one that sound files lack.
    fn advance(self) -> Option<u8> {
        match (self.symbol, self.size()) {
            (END_OF_BLOCK, _) => Some(ENDED),
            (SIXTEEN_ZEROS, _) | (_, 1..=LARGEST_SIZE) => Some((self.symbol >> 4) + 1),
            _ => None,
        }
    }
}

/// The entries of `table` whose index starts with the `length` bits of `prefix`.
fn starting_with<T>(table: &mut [T], prefix: usize, length: u8) -> &mut [T] {
    let count = table.len() >> length;
    &mut table[prefix * count..][..count]
}

/// The coefficient that the lowest `size` of `bits` stand for. A leading zero makes it negative.
#[inline(always)]
pub(super) fn value_of(bits: usize, size: u8) -> i16 {
    let mask = (1 << size) - 1;
    let digits = bits & mask;
    digits.wrapping_sub(std::hint::select_unpredictable(digits <= mask >> 1, mask, 0)) as i16
}

/// One symbol.
#[derive(Clone, Copy, Default)]
pub(super) struct Symbol {
    /// The number of bits of the code and its value, or zero for no symbol.
    pub length: u8,
    pub symbol: u8,
}

/// The table that gives one symbol at a time.
pub(super) struct Symbols {
    /// The symbols whose codes fit into the index.
    pub short: [Symbol; 1 << SYMBOL_BITS],
    /// The other symbols, by 16 bits less `long_start`. Longer codes are higher, so they lie close together.
    long: Vec<Symbol>,
    long_start: usize,
}

impl Symbols {
    pub fn of(definition: Definition) -> Self {
        let (mut short, mut long, mut long_start) = ([Symbol::default(); _], Vec::new(), 0);
        for code in definition.codes() {
            let symbol = Symbol { length: code.total(), symbol: code.symbol };
            if code.length <= SYMBOL_BITS {
                starting_with(&mut short, code.bits, code.length).fill(symbol);
                long_start = code.end();
            } else {
                long.resize(code.end() - long_start, symbol);
            }
        }
        Self { short, long, long_start }
    }

    /// The symbol whose code starts the 16 `bits`, for which `short` has none.
    #[inline(always)]
    pub fn long(&self, bits: usize) -> Option<Symbol> {
        self.long.get(bits - self.long_start).copied()
    }
}

/// One or two AC symbols with their values. A single symbol is the last, and has a zero before it as the first.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct Pair {
    /// The number of bits of the codes and their values.
    pub length: u8,
    /// The number of coefficients that the symbols cover, plus [`ENDED`] if the last ends the block.
    pub advance: u8,
    pub first_run: u8,
    pub first_value: i16,
    /// What makes the last value of the entry's `length` bits. So only that value's sign need be in the index.
    pub last_offset: i16,
}

impl Pair {
    const EMPTY: Self = Self { length: 0, advance: 0, first_run: 0, first_value: 0, last_offset: 0 };

    /// Adds each code that fits to this entry, whose bits are `prefix`, in the `entries` that start with those.
    fn spread(self, prefix: usize, codes: &[Code], entries: &mut [Self]) {
        let room = PAIR_BITS - self.length;
        for code in codes.iter().take_while(|code| code.length <= room) {
            let Some(advance) = code.advance() else { continue };
            let start = ((prefix << code.length | code.bits) << code.size()) as i16;
            let pair = Self {
                length: self.length + code.total(),
                advance: self.advance + advance,
                last_offset: start.wrapping_neg(),
                ..self
            };
            let entries = starting_with(entries, code.bits, code.length);
            if code.size() == 0 {
                entries.fill(pair);
            } else if code.length < room {
                let (negative, positive) = entries.split_at_mut(entries.len() / 2);
                let last_offset = pair.last_offset.wrapping_add(value_of(0, code.size()));
                negative.fill(Self { last_offset, ..pair });
                positive.fill(pair);
            }
        }
    }
}

fn pairs(codes: &[Code]) -> [Pair; 1 << PAIR_BITS] {
    let mut table = [Pair { advance: UNKNOWN, ..Pair::EMPTY }; _];
    Pair::EMPTY.spread(0, codes, &mut table);
    for code in codes.iter().filter(|code| code.total() < PAIR_BITS && code.symbol != END_OF_BLOCK) {
        let Some(advance) = code.advance() else { continue };
        for digits in 0..1 << code.size() {
            let (length, prefix) = (code.total(), code.bits << code.size() | digits);
            let first_value = value_of(digits, code.size());
            let first = Pair { length, advance, first_run: advance - 1, first_value, last_offset: 0 };
            first.spread(prefix, codes, starting_with(&mut table, prefix, length));
        }
    }
    table
}

/// Any number of AC symbols, without their values.
#[derive(Clone, Copy)]
#[repr(C, align(2))]
pub(super) struct Skip {
    /// The number of bits of the codes and their values.
    pub length: u8,
    /// The number of coefficients that the symbols cover, plus [`ENDED`] if the last ends the block.
    pub advance: u8,
}

impl Skip {
    /// This entry and then `rest`, if that is known and both fit into a block.
    fn followed_by(self, rest: Self) -> Self {
        let fits = rest.advance % ENDED < 64 - self.advance;
        let Self { length, advance } = if fits { rest } else { Self { length: 0, advance: 0 } };
        Self { length: self.length + length, advance: self.advance + advance }
    }
}

fn skips(codes: &[Code]) -> [Skip; 1 << SKIP_BITS] {
    // The table for an index of `width` bits lies at `1 << width`, and is made from the narrower ones.
    let mut tables = [Skip { length: 0, advance: UNKNOWN }; 2 << SKIP_BITS];
    for width in 1..=SKIP_BITS {
        let (narrower, table) = tables[..2 << width].split_at_mut(1 << width);
        for code in codes.iter().take_while(|code| code.length <= width) {
            let Some(advance) = code.advance() else { continue };
            let first = Skip { length: code.total(), advance };
            let entries = starting_with(table, code.bits, code.length);
            if first.length >= width || code.symbol == END_OF_BLOCK {
                entries.fill(first);
                continue;
            }
            let count = 1 << (width - first.length);
            for entries in entries.chunks_exact_mut(count) {
                for (entry, &rest) in entries.iter_mut().zip(&narrower[count..]) {
                    *entry = first.followed_by(rest);
                }
            }
        }
    }
    *tables.last_chunk().expect("the widest table is the last")
}

/// The tables for the 63 coefficients after a block's first.
pub(super) struct AcTable {
    pub symbols: Symbols,
    pub pairs: [Pair; 1 << PAIR_BITS],
    pub skips: [Skip; 1 << SKIP_BITS],
}

impl AcTable {
    pub fn of(definition: Definition) -> Self {
        let codes = definition.codes();
        Self { symbols: Symbols::of(definition), pairs: pairs(&codes), skips: skips(&codes) }
    }
}

/// The tables that were used last, the latest first. Most files have the example tables of the standard.
pub(super) struct Recent<T>(RefCell<Vec<(Vec<u8>, Rc<T>)>>);

impl<T> Recent<T> {
    const KEPT: usize = 6;

    pub const fn new() -> Self {
        Self(RefCell::new(Vec::new()))
    }

    /// The table of `definition`, which `build` makes unless it is kept.
    pub fn get(&self, definition: Definition, build: fn(Definition) -> T) -> Rc<T> {
        let (mut tables, key) = (self.0.borrow_mut(), [definition.counts, definition.symbols].concat());
        if let Some(place) = tables.iter().position(|(kept, _)| *kept == key) {
            tables[..=place].rotate_right(1);
        } else {
            tables.truncate(Self::KEPT - 1);
            tables.insert(0, (key, Rc::new(build(definition))));
        }
        Rc::clone(&tables[0].1)
    }
}
