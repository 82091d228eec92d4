//! The fax codings of ITU-T T.4 and T.6. The `fax` crate has their code tables, but decodes only two of them.

use fax::maps::{Mode, black, mode, white};
use fax::{BitReader, slice_reader};

use crate::transforms::decoder::DecodeError;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Coding {
    /// Each row is runs, and starts at a whole byte.
    Runs,
    /// Each row is runs, and follows an end-of-line code.
    Group3,
    /// A bit after each end-of-line code says whether the row is runs or refers to the row above.
    Group3Mixed,
    /// Each row refers to the row above.
    Group4,
}

/// Fills zeroed rows of one bit a pixel. A row is decoded as the places where its colour changes.
pub(super) fn unpack(
    coding: Coding,
    stored: &[u8],
    width: usize,
    rows: &mut [u8],
) -> Result<(), DecodeError> {
    // The tables look further ahead than the last code reaches.
    let padded = [stored, &[0; 2]].concat();
    let (mut bits, mut above) = (slice_reader(&padded), Vec::new());
    for (number, row) in rows.chunks_mut(width.div_ceil(8)).enumerate() {
        let Some(changes) = read_row(coding, &mut bits, &above, width) else {
            return Err(DecodeError::damaged(format_args!("row {number} of a strip has a wrong fax code")));
        };
        for run in changes.chunks(2) {
            for place in run[0]..run.get(1).copied().unwrap_or(width) {
                row[place / 8] |= 0x80 >> (place % 8);
            }
        }
        above = changes;
    }
    Ok(())
}

fn bit(bits: &mut impl BitReader) -> Option<bool> {
    let bit = bits.peek(1)?;
    bits.consume(1).ok()?;
    Some(bit == 1)
}

fn read_row(coding: Coding, bits: &mut impl BitReader, above: &[usize], width: usize) -> Option<Vec<usize>> {
    match coding {
        Coding::Runs => bits.consume(bits.bits_to_byte_boundary()).ok()?,
        Coding::Group3 | Coding::Group3Mixed => {
            // An end of line is eleven or more zeros, and a one.
            bits.peek(11).filter(|&zeros| zeros == 0)?;
            while !bit(bits)? {}
        }
        Coding::Group4 => {}
    }
    if coding == Coding::Group4 || (coding == Coding::Group3Mixed && !bit(bits)?) {
        return read_changes(bits, above, width);
    }
    let (mut changes, mut place) = (Vec::new(), 0);
    while place < width {
        place = read_run(bits, &mut changes, place, width)?;
    }
    Some(changes)
}

/// Adds the end of the run that starts at `place` to `changes`, and returns it. A row starts white.
fn read_run(
    bits: &mut impl BitReader,
    changes: &mut Vec<usize>,
    mut place: usize,
    width: usize,
) -> Option<usize> {
    loop {
        let length = if changes.len().is_multiple_of(2) { white::decode(bits) } else { black::decode(bits) }?;
        place += usize::from(length);
        if length < 64 {
            changes.push(place);
            return (place <= width).then_some(place);
        }
    }
}

fn read_changes(bits: &mut impl BitReader, above: &[usize], width: usize) -> Option<Vec<usize>> {
    // The place is `None` before the row's first pixel.
    let (mut changes, mut place) = (Vec::new(), None);
    while place < Some(width) {
        let further = above.partition_point(|&change| Some(change) <= place);
        // The next change above that goes to the same colour as this row's next.
        let next = further + (further + changes.len()) % 2;
        let change_above = |number: usize| above.get(number).copied().unwrap_or(width);
        let start = place.unwrap_or(0);
        place = Some(match mode::decode(bits)? {
            Mode::Pass => change_above(next + 1),
            Mode::Vertical(shift) => {
                let change = change_above(next).checked_add_signed(shift.into())?;
                changes.push(change);
                (start..=width).contains(&change).then_some(change)?
            }
            Mode::Horizontal => {
                let middle = read_run(bits, &mut changes, start, width)?;
                read_run(bits, &mut changes, middle, width)?
            }
            Mode::Extension | Mode::EOF => return None,
        });
    }
    Some(changes)
}
