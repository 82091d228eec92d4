//! A Parquet table's features, which may be text and may have gaps.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;

use super::array::{Array, Header};
use super::contents::{Contents, Reading, Readings, plain_number, written};
use super::features::{Features, for_each_number, is_held};
use super::input::bytes_of;
use super::tally::FEW;
use crate::error::{Error, ReadError, Result};
use crate::formats::{ColumnKind, Nested, NumberType};
use crate::loader::source::{Field, Reader};
use crate::storage::Cell;

/// How many of the numbers in a column of text are compared, to see whether they repeat.
const COMPARED: usize = 10_000;

/// Columns, and where their values go in a row.
#[derive(Clone)]
pub(super) struct Typed {
    pub reader: Reader,
    /// The first place of each of the reader's fields.
    places: Arc<[usize]>,
    /// What each field's numbers are multiplied by.
    factors: Arc<[f64]>,
    pub width: usize,
    pub contents: Arc<Contents>,
}

/// A cell that holds one value.
enum SingleValue<'a> {
    Text(&'a str),
    /// A number, or NaN for a null.
    Number(f64),
}

/// Whether a field that holds neither numbers nor text has no value in any row.
pub(super) fn has_only_nulls(reader: &Reader, place: usize) -> Result<bool> {
    let is_nested = reader.fields()[place].kind == ColumnKind::Nested;
    for row in 0..reader.rows() {
        let is_null =
            match reader.stored(row, place, |cell| Ok(is_nested && Nested::of(cell) == Nested::Null)) {
                Err(ReadError::Corrupt { .. }) => reader.lacks(row, place),
                read => read,
            };
        if !is_null.map_err(|failure| reader.error(row, failure))? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether a field of text holds only numbers, of which most differ, as a column of amounts does that was
/// never converted. Codes that come again and again stay text.
pub(super) fn has_written_numbers(reader: &Reader, place: usize) -> Result<bool> {
    let (mut numbers, mut different, mut has_fractions) = (0, HashSet::new(), false);
    for row in 0..reader.rows() {
        let number = |cell: &Cell| Ok(plain_number(String::from_utf8_lossy(&cell.bytes).trim()).ok());
        match reader.stored(row, place, number) {
            Ok(None) => return Ok(false),
            Ok(Some(number)) if !number.is_nan() && numbers < COMPARED => {
                numbers += 1;
                different.insert(number.to_bits());
                has_fractions |= number.fract() != 0.0;
            }
            Err(failure @ ReadError::Unavailable { .. }) => return Err(reader.error(row, failure)),
            _ => {}
        }
    }
    Ok(different.len() > FEW && (has_fractions || different.len() * 2 > numbers))
}

/// The values in each of a field's cells, if they are lists.
fn list_length(reader: &Reader, place: usize) -> Result<Option<usize>> {
    let field = &reader.fields()[place];
    match &field.shape {
        Ok(shape) => Ok((!shape.is_empty()).then(|| shape.iter().product())),
        // A column may start with more nulls than the reader has looked past.
        Err(_) if reader.lacks(0, place).map_err(ReadError::into_error)? => Ok(None),
        Err(problem) => Err(Error::invalid(problem)),
    }
}

impl Typed {
    /// Lays the columns out in a row. `is_read` says for each of the table's columns whether `reader` has it.
    /// Those for which `is_text` holds, given their field and their place, are categories.
    pub fn new(
        reader: Reader,
        factors: Arc<[f64]>,
        is_read: &[bool],
        is_text: impl Fn(&Field, usize) -> bool,
    ) -> Result<Self> {
        let (mut places, mut lists, mut readings, mut width) = (Vec::new(), Vec::new(), Readings::new(), 0);
        for &is_read in is_read {
            let length = if is_read { list_length(&reader, places.len())? } else { None };
            match length {
                _ if !is_read => {
                    readings.insert(width, Reading::Skipped);
                }
                Some(length) => lists.push(width..width + length),
                None if is_text(&reader.fields()[places.len()], width) => {
                    readings.insert(width, Reading::Text);
                }
                None => {}
            }
            if is_read {
                places.push(width);
            }
            width += length.unwrap_or(1);
        }
        lists.retain(|list| !list.is_empty());
        let mut contents = Contents::new(&readings);
        contents.lists = lists;
        Ok(Self { reader, factors, places: places.into(), width, contents: Arc::new(contents) })
    }

    /// Fills `out` with a row, in which `code` says what stands for each single value.
    fn fill(
        &self,
        row: usize,
        out: &mut [f64],
        mut code: impl FnMut(usize, SingleValue<'_>) -> Result<f64, String>,
    ) -> Result<(), ReadError> {
        out.fill(f64::NAN);
        for (index, (field, &place)) in self.reader.fields().iter().zip(&*self.places).enumerate() {
            let is_list = field.shape.as_ref().is_ok_and(|shape| !shape.is_empty());
            let mut code = |value: SingleValue<'_>| {
                code(place, value)
                    .map_err(|problem| ReadError::from(format!("its `{}` {problem}", field.name)))
            };
            let take = |cell: &Cell| {
                if field.kind == ColumnKind::Text {
                    out[place] = code(SingleValue::Text(String::from_utf8_lossy(&cell.bytes).trim()))?;
                    return Ok(());
                }
                // Such a column is a feature only if it has nothing but nulls.
                if field.kind == ColumnKind::Nested {
                    out[place] = code(SingleValue::Number(f64::NAN))?;
                    return Ok(());
                }
                if is_list || !cell.shape.is_empty() {
                    field.expect(&cell.shape)?;
                }
                let mut slots = out[place..].iter_mut();
                for_each_number(field, cell, |number| {
                    if let Some(slot) = slots.next() {
                        *slot = number * self.factors[index];
                    }
                });
                if !is_list {
                    out[place] = code(SingleValue::Number(out[place]))?;
                }
                Ok(())
            };
            match self.reader.stored(row, index, take) {
                Err(ReadError::Corrupt { .. }) if !is_list && self.reader.lacks(row, index)? => {
                    out[place] = code(SingleValue::Number(f64::NAN))?;
                }
                read => read?,
            }
        }
        Ok(())
    }

    /// A row again, once `into_features` has seen them all.
    pub fn read(&self, row: usize, out: &mut [f64]) -> Result<(), ReadError> {
        let known = |place, text: &str| self.contents.code(place, text).ok_or("has changed".to_owned());
        self.fill(row, out, |place, value| match (value, self.contents.dictionaries.contains_key(&place)) {
            (SingleValue::Text(text), true) => known(place, text),
            (SingleValue::Number(number), true) => known(place, &written(number)),
            (SingleValue::Text(text), false) => plain_number(text),
            (SingleValue::Number(number), false) => Ok(number),
        })
    }

    /// Reads every row. Those that cannot be read go into `unreadable`, and nothing may use their values.
    pub fn into_features(
        mut self,
        unreadable: &mut BTreeMap<usize, String>,
    ) -> Result<(Features, Arc<Contents>)> {
        let (rows, width, mut contents) = (self.reader.rows(), self.width, Contents::clone(&self.contents));
        let is_held = is_held(rows, width);
        let (mut held, mut values) =
            (Vec::with_capacity(usize::from(is_held) * rows * width), vec![0.0; width]);
        for row in 0..rows {
            let read = self.fill(row, &mut values, |place, value| match value {
                SingleValue::Text(text) => contents.take_text(place, text),
                SingleValue::Number(number) => contents.take_number(place, number),
            });
            if let Err(failure) = read {
                let problem = failure.damage_in(self.reader.describe(row))?;
                unreadable.insert(row, problem);
            }
            if is_held {
                held.extend(values.iter().map(|&value| value as f32));
            }
        }
        self.contents = Arc::new(contents);
        let (contents, plain) = (Arc::clone(&self.contents), Features::Columns(self.reader.clone()));
        let array =
            |number, bytes| Features::Array(Array::new(Header::native(number, vec![rows, width]), bytes));
        let is_as_stored = self.reader.fields().iter().all(|field| field.dtype.is_some())
            && self.factors.iter().all(|&factor| factor == 1.0);
        let features = match (is_held, contents.is_plain() && is_as_stored) {
            (false, true) => plain,
            (false, false) => Features::Typed(self),
            (true, true) if plain.is_bytes() => array(
                NumberType::U8,
                Bytes::from_owner(Vec::from_iter(held.iter().map(|&value| value as u8))),
            ),
            (true, _) => array(NumberType::F32, bytes_of(held)),
        };
        Ok((features, contents))
    }
}
