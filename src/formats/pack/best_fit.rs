//! Best-fit packing, as a table of spans in the cache.
//!
//! A document that is longer than a row gives whole rows and a rest. Each window of such parts is placed longest
//! first, each part in the row that it leaves the least room in. Loader states rely on the result, so it must never
//! change.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::{Packed, Span};
use crate::error::{Attempt, Result};
use crate::storage::{Draft, Entry, Held, MappedNumbers, Poll, cache_folder, open_or_write, write_footer};

/// The number of parts that are packed together. It bounds the memory that packing takes.
const WINDOW: usize = 1 << 18;

/// Two numbers for each span, and then the number of spans up to each row's end.
pub(super) struct Plan {
    numbers: MappedNumbers,
    spans: usize,
}

impl Plan {
    /// Opens the plan of `packed`, which is made if the cache at `cache` lacks it.
    pub fn open(packed: &Packed, cache: Option<&Path>, poll: &mut Poll<'_>) -> Result<Self> {
        let (mut hasher, options) = (Xxh3::new(), packed.options);
        packed.input.hash_version(&mut hasher);
        hasher.update(format!("{} {:?}", options.length, options.end_token).as_bytes());
        let folder = cache_folder(cache, "best-fit-1")?;
        let _held = Held::folder(&folder);
        let path = folder.join(format!("{:032x}", hasher.digest128()));
        let open = || match Entry::<usize>::open(&path)? {
            Some(entry) => Ok(Some(Self { numbers: entry.map()?, spans: entry.footer })),
            None => Ok(None),
        };
        open_or_write(&path, poll, open, |draft, poll| write(packed, &folder, draft, poll))
    }

    pub fn rows(&self) -> usize {
        self.numbers.len() - 2 * self.spans
    }

    pub fn spans(&self, row: usize) -> impl Iterator<Item = Span> {
        let (spans, ends) = self.numbers.split_at(2 * self.spans);
        let first = row.checked_sub(1).map_or(0, |before| ends[before]);
        let spans = &spans.as_chunks().0[first as usize..ends[row] as usize];
        spans.iter().map(|&[start, rest]| Span { start, len: (rest >> 1) as u32, adds_end: rest & 1 == 1 })
    }
}

fn write(packed: &Packed, folder: &Path, draft: &mut Draft, poll: &mut Poll<'_>) -> Result<()> {
    let (length, mut row_ends) =
        (packed.options.length, BufWriter::new(tempfile::tempfile_in(folder).writing(folder)?));
    let (mut window, mut start, mut spans) = (Vec::new(), 0, 0usize);
    let mut flush = |window: &mut Vec<Span>| -> Result<()> {
        for row in arrange(window, length as u32).chunk_by(|first, second| first.0 == second.0) {
            for &(_, part) in row {
                let Span { start, len, adds_end } = window[part as usize];
                draft.write(bytemuck::bytes_of(&[start, u64::from(len) << 1 | u64::from(adds_end)]))?;
            }
            spans += row.len();
            draft.checked(row_ends.write_all(&(spans as u64).to_ne_bytes()))?;
        }
        window.clear();
        Ok(())
    };
    packed.input.each_end(packed.options.end_token, poll, |end, poll| {
        let mut left = end - start + u64::from(packed.adds_end);
        while left > 0 {
            let len = left.min(length as u64);
            left -= len;
            window.push(Span { start, len: len as u32, adds_end: packed.adds_end && left == 0 });
            start += len;
            if window.len() == WINDOW {
                poll()?;
                flush(&mut window)?;
            }
        }
        start = end;
        Ok(())
    })?;
    flush(&mut window)?;
    let copied = row_ends.rewind().and_then(|()| io::copy(row_ends.get_mut(), &mut draft.file));
    draft.checked(copied)?;
    write_footer(draft, 0, &spans)
}

/// Puts `parts` into rows of `length`. Returns a row's name and a part's number for each part, sorted. A row is
/// named for its earliest part, so the rows keep roughly to the order of the data.
fn arrange(parts: &[Span], length: u32) -> Vec<(u32, u32)> {
    let mut longest_first: Vec<_> =
        parts.iter().zip(0..).map(|(part, number)| (Reverse(part.len), number)).collect();
    longest_first.sort_unstable();
    let mut rows_by_room = BTreeMap::<u32, Vec<u32>>::new();
    let (mut names, mut placed) = (Vec::new(), Vec::with_capacity(parts.len()));
    for (Reverse(len), number) in longest_first {
        let (room, row) = match rows_by_room.range_mut(len..).next() {
            Some((&room, rows)) => {
                let row = rows.pop().expect("an empty list is removed");
                if rows.is_empty() {
                    rows_by_room.remove(&room);
                }
                (room, row)
            }
            None => {
                names.push(number);
                (length, names.len() as u32 - 1)
            }
        };
        if room > len {
            rows_by_room.entry(room - len).or_default().push(row);
        }
        names[row as usize] = names[row as usize].min(number);
        placed.push((row, number));
    }
    for (row, _) in &mut placed {
        *row = names[*row as usize];
    }
    placed.sort_unstable();
    placed
}
