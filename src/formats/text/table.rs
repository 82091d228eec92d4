//! Parquet files of text. A piece is one or more of the blocks of rows that are decoded together.

use serde::{Serialize, Serializer};

use super::units::{PieceEnd, PieceReader, Take, TextFile};
use super::{DocumentKind, TextOptions, json};
use crate::error::{Error, ReadError, Result};
use crate::formats::documents::Place;
use crate::formats::parquet::Parquet;
use crate::formats::progress::ProgressThrottle;
use crate::formats::store::Store;
use crate::formats::{ColumnKind, Nested, find_column, guard_decoder};
use crate::storage::Cell;

/// The most pieces of a file, and the fewest of its bytes in one.
const PIECES: u64 = 64;
const PIECE_BYTES: u64 = 1 << 20;

pub(super) struct TableReader<'a> {
    file: &'a TextFile,
    options: &'a TextOptions,
}

impl<'a> TableReader<'a> {
    pub fn new(file: &'a TextFile, options: &'a TextOptions) -> Self {
        Self { file, options }
    }

    /// The document in a row, or what is wrong with the row. A failure is one of the file.
    fn document<'c>(
        &self,
        (table, row): (&Parquet, usize),
        (column, tools): (usize, Option<usize>),
        cell: &'c mut Cell,
    ) -> Result<Result<&'c str, String>, ReadError> {
        let name = self.options.column();
        let kind = &table.columns()[column].kind;
        if self.options.kind == DocumentKind::Conversation {
            let messages = value(table, row, column, cell)?;
            if !matches!(messages, Nested::List(_)) {
                return Ok(Err(json::no_messages(name, &AsJson(&messages).value())));
            }
            let mut record = vec![(name.to_owned(), messages)];
            if let Some(tools) = tools {
                record.push(("tools".to_owned(), value(table, row, tools, cell)?));
            }
            cell.bytes =
                serde_json::to_vec(&AsJson(&Nested::Struct(record))).map_err(|cause| cause.to_string())?;
        } else if !matches!(kind, ColumnKind::Text | ColumnKind::Bytes) || !read(table, row, column, cell)? {
            return Ok(Err(json::no_text(name, &AsJson(&value(table, row, column, cell)?).value())));
        }
        Ok(str::from_utf8(&cell.bytes).map_err(|cause| format!("its `{name}` is not UTF-8 ({cause})")))
    }
}

/// Fills `cell`, unless the row has a null.
fn read(table: &Parquet, row: usize, column: usize, cell: &mut Cell) -> Result<bool, ReadError> {
    cell.shape.clear();
    guard_decoder(|| match table.read(row, column, cell) {
        Err(_) if !table.has(row, column)? => Ok(false),
        read => read.map(|()| true),
    })
}

/// A cell's value. Of a column of numbers, only the kind of value matters.
fn value(table: &Parquet, row: usize, column: usize, cell: &mut Cell) -> Result<Nested, ReadError> {
    if !read(table, row, column, cell)? {
        return Ok(Nested::Null);
    }
    Ok(match table.columns()[column].kind {
        ColumnKind::Nested => Nested::of(cell),
        ColumnKind::Text | ColumnKind::Bytes => Nested::Bytes(cell.bytes.clone()),
        _ if cell.shape.is_empty() => Nested::Integer(0),
        _ => Nested::List(Vec::new()),
    })
}

/// Writes a value as JSON, with its fields in their order.
struct AsJson<'a>(&'a Nested);

impl AsJson<'_> {
    fn value(&self) -> serde_json::Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}

impl Serialize for AsJson<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Nested::Null => json.serialize_unit(),
            Nested::Flag(flag) => flag.serialize(json),
            Nested::Integer(number) => number.serialize(json),
            Nested::Float(number) => number.serialize(json),
            Nested::Text(text) => text.serialize(json),
            Nested::Image(bytes) | Nested::Bytes(bytes) => String::from_utf8_lossy(bytes).serialize(json),
            Nested::List(items) => json.collect_seq(items.iter().map(AsJson)),
            Nested::Struct(fields) => {
                // A table gives each struct the fields of all, so a null is a field that it never had.
                let own = fields.iter().filter(|(_, field)| *field != Nested::Null);
                json.collect_map(own.map(|(name, field)| (name, AsJson(field))))
            }
        }
    }
}

impl PieceReader for TableReader<'_> {
    fn read(&mut self, number: Option<u32>, take: &mut Take<'_>) -> Result<PieceEnd> {
        // A table keeps the rows that it has decoded, so each piece has a new one.
        let (files, names) = (std::slice::from_ref(&self.file.location), [self.options.column().to_owned()]);
        let table = Parquet::open(
            &[files[0].path.clone()],
            files,
            Some(&names),
            &mut ProgressThrottle::new(&mut |_| Ok(())),
        )?;
        let column = find_column(table.columns(), &names[0]);
        let column = column.map_err(|problem| Error::in_file(&self.file.location.path, problem))?;
        let tools = table.columns().iter().position(|column| column.name == "tools");
        let (ends, len) = (table.block_ends(), self.file.stamp.len());
        let pieces = if number.is_some() { (len / PIECE_BYTES).clamp(1, PIECES) } else { 1 };
        let (blocks, number) = (ends.len().div_ceil(pieces as usize), number.unwrap_or(0) as usize);
        let start =
            |piece: usize| (piece * blocks).min(ends.len()).checked_sub(1).map_or(0, |last| ends[last]);
        let (rows, mut cell) = (start(number)..start(number + 1), Cell::default());
        for (row, line) in rows.clone().zip(0..) {
            let document = self.document((&table, row), (column, tools), &mut cell);
            take(Some((
                Place { file: 0, line },
                document.map_err(|failure| failure.about(table.describe(row)))?,
            )))?;
        }
        let next =
            (rows.end < table.rows()).then(|| (len as f64 * rows.end as f64 / table.rows() as f64) as u64);
        Ok(PieceEnd { lines: rows.len() as u64, next })
    }
}
