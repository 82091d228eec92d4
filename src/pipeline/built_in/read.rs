//! `read`: an item for each row of any data that the command takes.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Number, Value as Json};

use crate::error::{BoxError, ReadError};
use crate::formats::{ColumnKind, Nested};
use crate::loader::source::Reader;
use crate::pipeline::{Item, Routine, Turn, Value};
use crate::serve::Predictor;
use crate::shm::{decode, encode};
use crate::tables::{self, Hints, Purpose, Raw, Table, for_each_number};
use crate::tensor::Tensor;

#[derive(Deserialize)]
pub(super) struct Read {
    path: PathBuf,
    /// A run whose training data the data is read like.
    run: Option<PathBuf>,
    label_column: Option<String>,
    #[serde(default)]
    ignore_columns: Vec<String>,
    /// The shard's number and the number of shards: it reads every so many rows, from this one on.
    shard: Option<(usize, usize)>,
    #[serde(default)]
    repeat: bool,
    #[serde(skip)]
    data: Option<Data>,
    /// The number of the step that read the first row.
    #[serde(skip)]
    first: Option<u64>,
}

enum Data {
    Columns(Reader),
    Features(Box<Table>),
}

impl Read {
    pub fn checked(self) -> Result<Self, BoxError> {
        match self.shard {
            Some((rank, count)) if rank >= count => {
                Err("a shard is [its number from 0, the number of shards]".into())
            }
            _ => Ok(self),
        }
    }

    /// The parameters whose change makes it start from the first row again.
    fn subject(&self) -> String {
        format!("{:?} {:?}", self.path, self.shard)
    }
}

impl Routine for Read {
    fn is_source(&self) -> bool {
        true
    }

    fn set_up(&mut self, saved: &[u8]) -> Result<(), BoxError> {
        crate::storage::Finder::of_command().hide_secrets([&mut self.path])?;
        if let Ok((subject, first)) = decode::<(String, Option<u64>)>(saved)
            && subject == self.subject()
        {
            self.first = first;
        }
        let hints = match &self.run {
            Some(run) => Predictor::load(run)?.encoding.hints(),
            None => Hints::new(self.label_column.clone(), self.ignore_columns.clone()),
        };
        let wants_columns = self.run.is_none() || hints.media.transform.is_some();
        let parts =
            if wants_columns { tables::parts(&self.path, &hints, Purpose::Predicting)? } else { Vec::new() };
        self.data = Some(match parts.first() {
            Some(part) => Data::Columns(part.everything(&hints)?),
            None => {
                Data::Features(tables::open(Some(&self.path), None, &hints, Purpose::Predicting)?.main.into())
            }
        });
        Ok(())
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let (data, (rank, shards)) =
            (self.data.as_ref().ok_or("it is not set up")?, self.shard.unwrap_or((0, 1)));
        let rows = match data {
            Data::Columns(reader) => reader.rows(),
            Data::Features(table) => table.rows(),
        };
        let place = (turn.number() - *self.first.get_or_insert(turn.number())) as usize;
        let places = rows.saturating_sub(rank).div_ceil(shards);
        if place < places || self.repeat && places > 0 {
            let row = rank + place % places * shards;
            turn.emit(match data {
                Data::Columns(reader) => {
                    columns(reader, row).map_err(|failure| failure.about(reader.describe(row)))
                }
                Data::Features(table) => {
                    features(table, row).map_err(|failure| failure.about(table.describe(row)))
                }
            }?);
        }
        if place + 1 >= places && !self.repeat || places == 0 {
            turn.end();
        }
        Ok(())
    }

    fn save(&self) -> Vec<u8> {
        let mut saved = Vec::new();
        encode(&(self.subject(), self.first), &mut saved).map(|()| saved).unwrap_or_default()
    }
}

fn columns(reader: &Reader, row: usize) -> Result<Item, ReadError> {
    let mut item = match reader.fields().iter().any(|field| field.kind == ColumnKind::Image) {
        true => Item::new().with("file", reader.describe(row).as_str()),
        false => Item::new().with("row", row as i64),
    };
    for (place, field) in reader.fields().iter().enumerate() {
        if !reader.has(row, place)? {
            let is_binary = matches!(field.kind, ColumnKind::Image | ColumnKind::Bytes);
            let nothing = if is_binary { Value::Bytes(Vec::new()) } else { Value::Text(String::new()) };
            item = item.with(&field.name, nothing);
            continue;
        }
        let value =
            reader.stored(row, place, |cell| match (&field.kind, field.dtype, reader.classes(place)) {
                (ColumnKind::Text, ..) => Ok(Value::Text(String::from_utf8_lossy(&cell.bytes).into_owned())),
                (ColumnKind::Nested, ..) => Ok(Value::Text(match Nested::of(cell) {
                    Nested::Null => String::new(),
                    value => json(value).to_string(),
                })),
                (ColumnKind::Image, ..) | (_, None, _) => Ok(Value::Bytes(cell.bytes.clone())),
                (_, _, classes) if !classes.is_empty() && cell.shape.is_empty() => {
                    let mut class = None;
                    for_each_number(field, cell, |number| {
                        class = classes.get(number as usize).filter(|_| number >= 0.0)
                    });
                    Ok(Value::Text(class.cloned().unwrap_or_default()))
                }
                (_, Some(dtype), _) => Tensor::from_bytes(dtype, &cell.shape, cell.bytes.clone())
                    .map(Value::from)
                    .map_err(|error| error.to_string().into()),
            });
        item = item.with(&field.name, value?);
    }
    Ok(item)
}

/// Bytes become lists of numbers, and a number that is not finite becomes null.
fn json(value: Nested) -> Json {
    match value {
        Nested::Null => Json::Null,
        Nested::Flag(flag) => flag.into(),
        Nested::Integer(number) => Number::from_i128(number).map_or((number as f64).into(), Json::Number),
        Nested::Float(number) => number.into(),
        Nested::Text(text) => text.into(),
        Nested::Image(bytes) | Nested::Bytes(bytes) => bytes.into(),
        Nested::List(items) => items.into_iter().map(json).collect(),
        Nested::Struct(fields) => fields.into_iter().map(|(name, value)| (name, json(value))).collect(),
    }
}

fn features(table: &Table, row: usize) -> Result<Item, ReadError> {
    let item = Item::new().with("row", row as i64);
    let item = match table.raw(row)? {
        Raw::Image(bytes) => item.with("image", Value::Bytes(bytes)),
        Raw::Cells(cells) => item.with("x", Value::List(cells.into_iter().map(Value::Text).collect())),
        Raw::Numbers(values) => item.with("x", Tensor::from(ndarray::aview1(&values))),
    };
    Ok(match table.label(row) {
        Some(label) => item.with("label", Value::Text(label)),
        None => item,
    })
}
