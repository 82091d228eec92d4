//! A Parquet table's features, which may be text and may have gaps.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::array::{Array, Header, Number};
use super::contents::{Contents, Reading, Readings, plain_number, written};
use super::features::{Features, for_each_number, is_held};
use super::input::Bytes;
use crate::data::source::{Cell, Field, Kind, Reader};
use crate::error::{Error, ReadError, Result};

/// Columns, and where their values go in a row.
#[derive(Clone)]
pub(super) struct Typed {
    pub reader: Reader,
    /// The first place of each of the reader's fields.
    places: Arc<[usize]>,
    pub width: usize,
    pub contents: Arc<Contents>,
}

/// A cell that holds one value.
enum Single<'a> {
    Text(&'a str),
    /// NaN for a null.
    Number(f64),
}

/// Whether a cell could not be read only because the row has no value for it.
pub fn is_null(reader: &Reader, row: usize, field: &Field, failure: &ReadError) -> Result<bool, ReadError> {
    let ReadError::Corrupt { problem, .. } = failure else { return Ok(false) };
    if problem.ends_with("is missing") {
        return Ok(true);
    }
    let columns = reader.store().columns();
    match columns.iter().position(|column| column.is_optional && column.name == field.name) {
        Some(column) => Ok(!reader.store().has(row, column)?),
        None => Ok(false),
    }
}

/// The values in each of a field's cells, if they are lists.
fn list_length(reader: &Reader, place: usize) -> Result<Option<usize>> {
    let field = &reader.fields()[place];
    match &field.shape {
        Ok(shape) => Ok((!shape.is_empty()).then(|| shape.iter().product())),
        Err(problem) => match reader.stored(0, place, |_| Ok(())) {
            // A column may start with more nulls than the reader has looked past.
            Err(failure) if is_null(reader, 0, field, &failure).map_err(ReadError::into_error)? => Ok(None),
            _ => Err(Error::invalid(problem)),
        },
    }
}

impl Typed {
    /// `is_read` says for each of the table's columns whether `reader` has it. Those for which `is_text`
    /// holds, given their field and their place, are categories.
    pub fn new(reader: Reader, is_read: &[bool], is_text: impl Fn(&Field, usize) -> bool) -> Result<Self> {
        let (mut places, mut lists, mut readings, mut width) = (Vec::new(), Vec::new(), Readings::new(), 0);
        for &is_read in is_read {
            let length = if is_read { list_length(&reader, places.len())? } else { None };
            match length {
                _ if !is_read => drop(readings.insert(width, Reading::Skipped)),
                Some(length) => lists.push(width..width + length),
                None if is_text(&reader.fields()[places.len()], width) => {
                    readings.insert(width, Reading::Text);
                }
                None => {}
            }
            places.extend(is_read.then_some(width));
            width += length.unwrap_or(1);
        }
        lists.retain(|list| !list.is_empty());
        let mut contents = Contents::new(&readings);
        contents.lists = lists;
        Ok(Self { reader, places: places.into(), width, contents: Arc::new(contents) })
    }

    /// Fills `out` with a row, in which `code` says what stands for each single value.
    fn fill(
        &self,
        row: usize,
        out: &mut [f64],
        mut code: impl FnMut(usize, Single<'_>) -> Result<f64, String>,
    ) -> Result<(), ReadError> {
        out.fill(f64::NAN);
        for (index, (field, &place)) in self.reader.fields().iter().zip(&*self.places).enumerate() {
            let is_list = field.shape.as_ref().is_ok_and(|shape| !shape.is_empty());
            let mut code = |value: Single<'_>| {
                code(place, value)
                    .map_err(|problem| ReadError::from(format!("its `{}` {problem}", field.name)))
            };
            let take = |cell: &Cell| {
                if field.kind == Kind::Text {
                    out[place] = code(Single::Text(String::from_utf8_lossy(&cell.bytes).trim()))?;
                    return Ok(());
                }
                if is_list || !cell.shape.is_empty() {
                    field.expect(&cell.shape)?;
                }
                let mut slots = out[place..].iter_mut();
                for_each_number(field, cell, |number| {
                    slots.next().into_iter().for_each(|slot| *slot = number)
                });
                if !is_list {
                    out[place] = code(Single::Number(out[place]))?;
                }
                Ok(())
            };
            match self.reader.stored(row, index, take) {
                Err(failure) if !is_list && is_null(&self.reader, row, field, &failure)? => {
                    out[place] = code(Single::Number(f64::NAN))?;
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
            (Single::Text(text), true) => known(place, text),
            (Single::Number(number), true) => known(place, &written(number)),
            (Single::Text(text), false) => plain_number(text),
            (Single::Number(number), false) => Ok(number),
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
                Single::Text(text) => contents.take_text(place, text),
                Single::Number(number) => contents.take_number(place, number),
            });
            if let Err(failure) = read {
                let problem = failure.damage().map_err(|failure| failure.about(self.reader.describe(row)))?;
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
        let features = match (is_held, contents.is_plain()) {
            (false, true) => plain,
            (false, false) => Features::Typed(self),
            (true, true) if plain.is_bytes() => {
                array(Number::Unsigned(1), Bytes::new(Vec::from_iter(held.iter().map(|&value| value as u8))))
            }
            (true, _) => array(Number::Float(4), Bytes::of(held)),
        };
        Ok((features, contents))
    }
}
