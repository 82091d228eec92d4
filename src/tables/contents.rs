//! Text and gaps among a table's features. A row is held as numbers: a text is its code in its column's
//! dictionary, and a missing number is NaN. A place is a value's position in such a row, from 0.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::cells::is_missing;
use super::input::MemoryClaim;

/// The most different texts in a column. A 32-bit float holds every code below this exactly.
const MAX_TEXTS: usize = 1 << 24;
/// What a dictionary spends on a text besides its bytes.
const TEXT_OVERHEAD: usize = 96;

/// How a column is read that is not read as numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    Text,
    /// The model does not use the column, so it need not be there.
    Skipped,
}

/// The readings by place.
pub(super) type Readings = BTreeMap<usize, Reading>;

/// The different texts of a column, in the order in which they first came.
#[derive(Clone, Default)]
pub(super) struct Dictionary {
    pub texts: Vec<Arc<str>>,
    codes: HashMap<Arc<str>, u32>,
}

/// What the numbers in a table's rows stand for.
#[derive(Clone, Default)]
pub struct Contents {
    pub(super) dictionaries: BTreeMap<usize, Dictionary>,
    /// The places of the columns that hold a list in each row, in order. A list has no gaps.
    pub(super) lists: Vec<Range<usize>>,
    pub(super) skipped: Vec<usize>,
    /// Whether a number is missing anywhere.
    pub(super) has_gaps: bool,
    claim: MemoryClaim,
}

impl Contents {
    pub(super) fn new(readings: &Readings) -> Self {
        let places = |wanted| readings.iter().filter(move |(_, reading)| **reading == wanted);
        Self {
            dictionaries: places(Reading::Text).map(|(&place, _)| (place, Dictionary::default())).collect(),
            skipped: places(Reading::Skipped).map(|(&place, _)| place).collect(),
            ..Self::default()
        }
    }

    /// Whether every value is a number that is there.
    pub(super) fn is_plain(&self) -> bool {
        !self.has_gaps && self.dictionaries.is_empty() && self.skipped.is_empty()
    }

    /// Whether the model does without the value at `place`.
    pub fn is_skipped(&self, place: usize) -> bool {
        self.skipped.binary_search(&place).is_ok()
    }

    pub(super) fn is_in_list(&self, place: usize) -> bool {
        let next = self.lists.partition_point(|list| list.end <= place);
        self.lists.get(next).is_some_and(|list| list.contains(&place))
    }

    /// The number of the column that the value at `place` comes from.
    pub(super) fn column_at(&self, place: usize) -> usize {
        let earlier = self.lists.iter().filter(|list| list.start < place);
        place - earlier.map(|list| (list.end - 1).min(place) - list.start).sum::<usize>()
    }

    /// The code of a text that has been taken before.
    pub(super) fn code(&self, place: usize, text: &str) -> Option<f64> {
        self.dictionaries.get(&place)?.codes.get(text).map(|&code| code.into())
    }

    /// What stands for `text` at `place`. A failure is worded to follow the column's name.
    pub fn take_text(&mut self, place: usize, text: &str) -> Result<f64, String> {
        let text = text.trim();
        if self.is_skipped(place) {
            return Ok(f64::NAN);
        }
        let Some(Dictionary { texts, codes }) = self.dictionaries.get_mut(&place) else {
            let value = plain_number(text)?;
            self.has_gaps |= value.is_nan();
            return Ok(value);
        };
        if let Some(&code) = codes.get(text) {
            return Ok(code.into());
        }
        let remedy = "leave it out with --ignore-columns";
        if texts.len() == MAX_TEXTS {
            return Err(format!("has more than {MAX_TEXTS} different texts; {remedy}"));
        }
        let claimed = self.claim.add(text.len() + TEXT_OVERHEAD, "its texts", remedy);
        claimed.map_err(|cause| format!("cannot be held: {cause}"))?;
        let (text, code) = (Arc::<str>::from(text), texts.len() as u32);
        codes.insert(Arc::clone(&text), code);
        texts.push(text);
        Ok(code.into())
    }

    /// What stands for a number at `place`, or for a gap if it is NaN.
    pub fn take_number(&mut self, place: usize, value: f64) -> Result<f64, String> {
        if self.dictionaries.contains_key(&place) || self.is_skipped(place) {
            return self.take_text(place, &written(value));
        }
        self.has_gaps |= value.is_nan();
        Ok(value)
    }

    /// The text that `value` stands for at `place`. That of a gap is empty.
    pub(super) fn text(&self, place: usize, value: f64) -> Cow<'_, str> {
        match self.dictionaries.get(&place) {
            Some(dictionary) => dictionary.texts.get(value as usize).map_or("", |text| text).into(),
            None => written(value).into(),
        }
    }

    /// Adds the texts to a hash. Checkpoints store the result, so what is hashed must never change.
    pub(super) fn hash_into(&self, hasher: &mut Xxh3) {
        for text in self.dictionaries.values().flat_map(|dictionary| &dictionary.texts) {
            hasher.update(text.as_bytes());
            hasher.update(&[0]);
        }
    }
}

/// A number as a category's name. That of a gap is empty.
pub(super) fn written(value: f64) -> String {
    if value.is_nan() { String::new() } else { value.to_string() }
}

/// The number in a text that stands alone, so that nothing shows what a comma would mean. A gap is NaN.
pub(super) fn plain_number(text: &str) -> Result<f64, String> {
    match super::cells::number(text) {
        Some(value) if !text.contains(',') => Ok(value),
        _ if is_missing(text) => Ok(f64::NAN),
        _ => Err(format!("has `{}`, which is not a number", super::cells::shown(text))),
    }
}
