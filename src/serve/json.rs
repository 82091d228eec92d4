//! Rows from JSON or CSV, and answers as JSON.

use std::fmt;

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserializer, Serialize};
use serde_json::Value;

use crate::tables::{Contents, Encoding, Matcher, Rows, Target};

const KEYS: [&str; 2] = ["inputs", "instances"];

/// Flattens nested lists as they are read, so that a number costs eight bytes and no tree is built.
struct Flattener<'a> {
    values: Vec<f64>,
    /// The length of the lists at each depth, once the first there has ended.
    shape: Vec<Option<usize>>,
    /// The depth that the numbers lie at.
    number_depth: Option<usize>,
    /// What finds a key's column, once a row has had keys.
    columns: Option<Matcher>,
    contents: Contents,
    /// The values in a row.
    width: usize,
    /// Whether a number may be a category, or be left out.
    has_rules: bool,
    encoding: &'a Encoding,
}

struct Level<'a, 'b>(&'a mut Flattener<'b>, usize);

pub(crate) fn rows(body: &[u8], encoding: &Encoding) -> Result<Rows, String> {
    let body = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
    if !body.trim_ascii_start().starts_with(b"[")
        && !body.trim_ascii_start().starts_with(b"{")
        && body.iter().any(|byte| b",;\t\n".contains(byte))
        && let Ok(text) = str::from_utf8(body)
    {
        return Rows::of_text(text, encoding);
    }
    let (contents, width) = (encoding.contents(), encoding.width());
    let mut found = Flattener {
        values: Vec::new(),
        shape: Vec::new(),
        number_depth: None,
        columns: None,
        contents,
        width,
        has_rules: !encoding.rules().is_empty(),
        encoding,
    };
    let mut reader = serde_json::Deserializer::from_slice(body);
    let read = Level(&mut found, 0).deserialize(&mut reader).and_then(|()| reader.end());
    read.map_err(|cause| format!("the body is neither .npy nor rows in JSON or CSV: {cause}"))?;
    Rows::of_values(found.values, found.shape.into_iter().flatten().collect(), found.contents, encoding)
}

impl Flattener<'_> {
    fn check_depth<E: Error>(&mut self, depth: usize) -> Result<(), E> {
        if *self.number_depth.get_or_insert(depth) != depth {
            return Err(E::custom("the lists are not equally deep"));
        }
        Ok(())
    }

    fn check_len<E: Error>(&mut self, depth: usize, len: usize) -> Result<(), E> {
        self.shape.resize(self.shape.len().max(depth + 1), None);
        match *self.shape[depth].get_or_insert(len) {
            first if first == len => Ok(()),
            first => {
                Err(E::custom(format_args!("this list has {len} entries, and an earlier one has {first}")))
            }
        }
    }

    /// Finds the column for a key. As in a table's header, spelling counts only where it tells columns apart.
    fn column(&mut self, names: &[String], name: &str) -> Option<usize> {
        let matcher = self.columns.get_or_insert_with(|| Matcher::new(names));
        matcher.find(name).or_else(|| matcher.find(name.trim()))
    }

    /// The number that stands for a cell in `column`. A failure is worded to follow the column's name.
    fn take(&mut self, column: usize, cell: &Value) -> Result<f64, String> {
        match cell {
            Value::Null => self.contents.take_number(column, f64::NAN),
            Value::String(text) => self.contents.take_text(column, text),
            Value::Bool(truth) => self.contents.take_text(column, &truth.to_string()),
            _ if let Some(number) = cell.as_f64() => self.contents.take_number(column, number),
            _ if self.contents.is_skipped(column) => Ok(f64::NAN),
            _ => Err("is neither a number nor text".to_owned()),
        }
    }
}

impl Level<'_, '_> {
    /// Adds a number that a rule may apply to. Not inlined, to keep the loop over plain numbers small.
    #[inline(never)]
    fn push_number<E: Error>(self, value: f64) -> Result<(), E> {
        self.push_cell(&value.into(), Unexpected::Float(value))
    }

    /// Adds an entry of a list, if the model is a table's.
    fn push_cell<E: Error>(self, cell: &Value, kind: Unexpected<'_>) -> Result<(), E> {
        if !self.0.encoding.takes_cells() {
            return Err(E::invalid_type(kind, &self));
        }
        let Self(found, depth) = self;
        let column = found.values.len() % found.width;
        let value = found.take(column, cell);
        found
            .values
            .push(value.map_err(|problem| E::custom(format_args!("value {column} (from 0) {problem}")))?);
        found.check_depth(depth)
    }
}

impl<'de> DeserializeSeed<'de> for Level<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a list")
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        if self.0.has_rules {
            return self.push_number(value);
        }
        self.0.values.push(value);
        self.0.check_depth(self.1)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.visit_f64(value as f64)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.visit_f64(value as f64)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.visit_f64(value.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.push_cell(&text.into(), Unexpected::Str(text))
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.push_cell(&Value::Null, Unexpected::Unit)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let (Self(found, depth), mut len) = (self, 0);
        while entries.next_element_seed(Level(found, depth + 1))?.is_some() {
            len += 1;
        }
        if len == 0 { Err(Error::custom("a list is empty")) } else { found.check_len(depth, len) }
    }

    /// The object around the rows, or a row with named columns. Other keys are ignored.
    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Self(found, depth) = self;
        let names = found.encoding.columns.as_deref().filter(|names| names.len() == found.width);
        let (mut row, mut has_rows) = (vec![None; names.map_or(0, <[_]>::len)], false);
        while let Some(key) = entries.next_key::<String>()? {
            if let Some(column) = names.and_then(|names| found.column(names, &key)) {
                let value = found.take(column, &entries.next_value()?);
                row[column] =
                    Some(value.map_err(|problem| Error::custom(format_args!("`{key}` {problem}")))?);
            } else if depth == 0 && KEYS.contains(&key.as_str()) && found.number_depth.is_none() {
                entries.next_value_seed(Level(found, 0))?;
                has_rows = true;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        let Some(names) = names.filter(|_| !has_rows) else {
            if has_rows {
                return Ok(());
            }
            return Err(Error::custom(if depth == 0 {
                "the object has no `inputs`"
            } else {
                "a row must be a list"
            }));
        };
        for (column, (value, name)) in row.into_iter().zip(names).enumerate() {
            if value.is_none() && !found.contents.is_skipped(column) {
                return Err(Error::custom(format_args!(
                    "a row has no `{name}`; give null if it is not known"
                )));
            }
            found.values.push(value.unwrap_or(f64::NAN));
        }
        found.check_depth(depth + 1)?;
        found.check_len(depth, names.len())
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Answer<'a> {
    Classes { predictions: Vec<&'a str>, probabilities: Vec<f32> },
    Numbers { predictions: &'a [f64] },
    Rows { predictions: Vec<&'a [f64]> },
}

pub(super) fn answer(answers: &[f64], encoding: &Encoding) -> Vec<u8> {
    let rows = answers.chunks_exact(encoding.answer_width());
    let answer = match &encoding.target {
        Target::Classes(classes) => {
            let (predictions, probabilities) =
                rows.map(|row| (classes[row[0] as usize].as_str(), row[1] as f32)).unzip();
            Answer::Classes { predictions, probabilities }
        }
        Target::Targets(_) if encoding.outputs() == 1 => Answer::Numbers { predictions: answers },
        Target::Targets(_) => Answer::Rows { predictions: rows.collect() },
    };
    serde_json::to_vec(&answer).expect("its keys are strings")
}
