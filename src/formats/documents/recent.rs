//! The stored tokens that a thread has lately read. A batch's labels are made of the same tokens as its ids, in the
//! same order, so they need no second system call.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use super::View;

/// The most bytes that are kept.
const KEPT: usize = 4 << 20;

/// A corpus's digest, and the numbers of some of its tokens. The same key always has the same tokens.
pub(super) type Key = (u64, Range<u64>);

#[derive(Default)]
struct Recent {
    bytes: Vec<u8>,
    /// What was read for ids and not yet for labels, oldest first, with its place among the bytes.
    waiting: VecDeque<(Key, Range<usize>)>,
}

thread_local! {
    static RECENT: RefCell<Recent> = RefCell::default();
}

/// Shows `then` the `len` bytes of the tokens at `key`, which `read` fills in unless they are still here.
pub(super) fn with_stored(
    (key, view): (Key, View),
    len: usize,
    read: impl FnOnce(&mut [u8]) -> io::Result<()>,
    then: impl FnOnce(&[u8]),
) -> io::Result<()> {
    RECENT.with_borrow_mut(|Recent { bytes, waiting }| {
        if view == View::Labels
            && let Some((_, place)) =
                waiting.pop_front_if(|(first, place)| *first == key && place.len() == len)
        {
            then(&bytes[place]);
            return Ok(());
        }
        if view != View::IdsBeforeLabels || waiting.back().is_some_and(|(_, last)| last.end + len > KEPT) {
            waiting.clear();
        }
        let start = waiting.back().map_or(0, |(_, last)| last.end);
        bytes.resize(bytes.len().max(start + len), 0);
        read(&mut bytes[start..start + len])?;
        then(&bytes[start..start + len]);
        if view == View::IdsBeforeLabels {
            waiting.push_back((key, start..start + len));
        }
        Ok(())
    })
}
