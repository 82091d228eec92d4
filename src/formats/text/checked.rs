//! Compares the crate with the user's own tokenizer on every character that a text has.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::tokenizer::{Encoded, Encoder, Native, ids_of};
use crate::error::Result;

/// The crate, except for a text with a character that the user's tokenizer treats differently.
///
/// Each has Unicode's tables in its own version, so they may disagree on any character that is younger than those.
pub(super) struct Checked<'a> {
    native: Native,
    own: &'a dyn Encoder,
    /// For each character, whether they are known to agree or to differ on it.
    verdicts: Vec<AtomicU8>,
}

const UNKNOWN: u8 = 0;
const AGREE: u8 = 1;
const DIFFER: u8 = 2;

impl<'a> Checked<'a> {
    pub fn new(native: Native, own: &'a dyn Encoder) -> Self {
        Self { native, own, verdicts: (0..=u32::from(char::MAX)).map(|_| UNKNOWN.into()).collect() }
    }

    /// Whether the two agree on all the characters of `text`. They are compared on each when it is first seen.
    fn is_agreed(&self, text: &str) -> Result<bool> {
        let mut new = Vec::new();
        for letter in beyond_ascii(text) {
            match self.verdicts[letter as usize].load(Relaxed) {
                UNKNOWN => new.push(letter),
                DIFFER => return Ok(false),
                _ => {}
            }
        }
        if new.is_empty() {
            return Ok(true);
        }
        new.sort_unstable();
        new.dedup();
        // A character stands among letters, by itself, before a digit, and between two accents.
        let probes = Vec::from_iter(new.iter().map(|c| format!("a{c}b {c}{c}1 \u{301}{c}\u{323}'{c}")));
        let (ours, theirs) = (ids_of(&self.native, &probes)?, ids_of(self.own, &probes)?);
        for (&letter, (ours, theirs)) in new.iter().zip(ours.iter().zip(&theirs)) {
            self.verdicts[letter as usize].store(if ours == theirs { AGREE } else { DIFFER }, Relaxed);
        }
        Ok(ours == theirs)
    }
}

fn beyond_ascii(text: &str) -> impl Iterator<Item = char> {
    const RUN: usize = 64;
    let runs = text.as_bytes().chunks(RUN).zip((0..).step_by(RUN)).filter(|(run, _)| !run.is_ascii());
    let parts =
        runs.map(|(run, start)| text.ceil_char_boundary(start)..text.ceil_char_boundary(start + run.len()));
    parts.flat_map(|part| text[part].chars()).filter(|letter| !letter.is_ascii())
}

impl Encoder for Checked<'_> {
    fn encode(&self, texts: &[&str], take: &mut Encoded<'_>) -> Result<()> {
        let mut start = 0;
        for (place, text) in texts.iter().enumerate() {
            if !self.is_agreed(text)? {
                self.native.encode(&texts[start..place], take)?;
                self.own.encode(&[text], take)?;
                start = place + 1;
            }
        }
        self.native.encode(&texts[start..], take)
    }
}
