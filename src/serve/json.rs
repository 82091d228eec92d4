//! Rows from JSON, and answers as JSON.

use std::collections::HashMap;
use std::fmt;

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, Serialize};

use crate::data::files::{Encoding, Rows, Target};

const KEYS: [&str; 2] = ["inputs", "instances"];

/// Flattens nested lists as they are read, so that a number costs eight bytes and no tree is built.
struct Flattener<'a> {
    values: Vec<f64>,
    /// The length of the lists at each depth, once the first there has ended.
    shape: Vec<Option<usize>>,
    /// The depth that the numbers lie at.
    floor: Option<usize>,
    columns: HashMap<String, usize>,
    encoding: &'a Encoding,
}

struct Level<'a, 'b>(&'a mut Flattener<'b>, usize);

pub(crate) fn rows(body: &[u8], encoding: &Encoding) -> Result<Rows, String> {
    let mut found =
        Flattener { values: Vec::new(), shape: Vec::new(), floor: None, columns: HashMap::new(), encoding };
    let mut reader = serde_json::Deserializer::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body));
    let read = Level(&mut found, 0).deserialize(&mut reader).and_then(|()| reader.end());
    read.map_err(|cause| format!("the body is neither .npy nor rows in JSON: {cause}"))?;
    Rows::of_numbers(found.values, found.shape.into_iter().flatten().collect(), encoding)
}

impl Flattener<'_> {
    fn reach<E: Error>(&mut self, depth: usize) -> Result<(), E> {
        let is_level = *self.floor.get_or_insert(depth) == depth;
        is_level.then_some(()).ok_or_else(|| E::custom("the lists are not equally deep"))
    }

    fn close<E: Error>(&mut self, depth: usize, len: usize) -> Result<(), E> {
        self.shape.resize(self.shape.len().max(depth + 1), None);
        match *self.shape[depth].get_or_insert(len) {
            first if first == len => Ok(()),
            first => {
                Err(E::custom(format_args!("this list has {len} entries, and an earlier one has {first}")))
            }
        }
    }

    /// As in a table's header, letter case counts only where it tells columns apart.
    fn column(&mut self, name: &str) -> Option<usize> {
        if self.columns.is_empty() {
            let names = || self.encoding.columns.iter().flatten();
            self.columns
                .extend(names().map(|name| name.to_lowercase()).zip(0..).chain(names().cloned().zip(0..)));
        }
        self.columns.get(name).or_else(|| self.columns.get(&name.trim().to_lowercase())).copied()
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
        self.0.values.push(value);
        self.0.reach(self.1)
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

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let (Self(found, depth), mut len) = (self, 0);
        while entries.next_element_seed(Level(found, depth + 1))?.is_some() {
            len += 1;
        }
        if len == 0 { Err(Error::custom("a list is empty")) } else { found.close(depth, len) }
    }

    /// The object around the rows, or a row with named columns. Other keys are ignored.
    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Self(found, depth) = self;
        let names = found.encoding.columns.as_deref().filter(|names| names.len() == found.encoding.inputs);
        let (mut row, mut has_rows) = (vec![None; names.map_or(0, <[_]>::len)], false);
        while let Some(key) = entries.next_key::<String>()? {
            if let Some(column) = names.and_then(|_| found.column(&key)) {
                let value: serde_json::Value = entries.next_value()?;
                let number = value.as_f64().or(value.as_bool().map(f64::from));
                row[column] =
                    Some(number.ok_or_else(|| Error::custom(format_args!("`{key}` is not a number")))?);
            } else if depth == 0 && KEYS.contains(&key.as_str()) && found.floor.is_none() {
                entries.next_value_seed(Level(found, 0))?;
                has_rows = true;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        let Some(names) = names.filter(|_| !has_rows) else {
            let problem = if depth == 0 { "the object has no `inputs`" } else { "a row must be a list" };
            return has_rows.then_some(()).ok_or_else(|| Error::custom(problem));
        };
        for (value, name) in row.into_iter().zip(names) {
            found.values.push(value.ok_or_else(|| Error::custom(format_args!("a row has no `{name}`")))?);
        }
        found.reach(depth + 1).and_then(|()| found.close(depth, names.len()))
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
