//! The values in CSV and TSV files.

use xxhash_rust::xxh3::Xxh3;

use super::Hints;
use super::array::{Array, Header, Number};
use super::cells::{Notation, is_missing};
use super::columns::{Labels, Sheet};
use super::dialect::{Dialect, Rows, is_comment};
use super::input::{Bytes, Input};
use super::table::{Ids, Names, Table, Values};
use crate::error::Result;
use crate::shm::check_memory;

/// Memory is claimed in steps of at least this many values.
const GROWTH: usize = 1 << 20;

struct Contents {
    values: Vec<f32>,
    labels: Option<Result<Values>>,
    ids: Option<Ids>,
}

impl Sheet<'_> {
    /// Reads every row's `features`, in that order, and its label.
    fn read(&self, features: &[usize], label: Option<usize>) -> Result<Contents> {
        let Dialect { separator, width, ref header, preamble, ref is_blank, .. } = self.dialect;
        let mut places = vec![None; width];
        features.iter().enumerate().for_each(|(place, &column)| places[column] = Some(place));
        let (mut values, mut names, mut notation) =
            (Vec::<f32>::new(), Names::default(), Notation::default());
        let mut ids = Xxh3::new();
        notation.is_continental = separator == b';';

        let (mut rows, mut count) = (Rows::new(self.input, separator), 0);
        (0..preamble).try_for_each(|_| rows.advance().map(drop))?;
        while rows.advance()? {
            let line = rows.line();
            let refuse =
                |problem: &dyn std::fmt::Display| self.input.error(format_args!("line {line}: {problem}"));
            let is_remark = rows.cells().next().is_some_and(|first| {
                first.starts_with('#') && is_comment(first, rows.cells().count(), width)
            });
            // Files that were joined end to end repeat their header.
            if is_remark || header.as_ref().is_some_and(|header| rows.cells().take(width).eq(header)) {
                continue;
            }
            if values.capacity() - values.len() < features.len() {
                let more = (values.len() / 4).max(GROWTH).max(features.len());
                check_memory(more * size_of::<f32>(), "its rows", "save it as a .npy file")
                    .map_err(|cause| refuse(&cause))?;
                values.reserve_exact(more);
            }
            let (start, mut found) = (values.len(), 0);
            values.resize(start + features.len(), 0.0);
            for (column, cell) in rows.cells().enumerate() {
                found += usize::from(column < width || !cell.is_empty());
                if let Some(&Some(place)) = places.get(column) {
                    let value = notation
                        .parse(cell, line)
                        .map(|value| value as f32)
                        .filter(|value| value.is_finite());
                    values[start + place] = value.ok_or_else(|| refuse(&self.complaint(column, cell)))?;
                } else if Some(column) == label {
                    names.push(cell, line);
                } else if column < width
                    && is_blank[column]
                    && !cell.is_empty()
                    && self.name(column).is_none_or(str::is_empty)
                {
                    return Err(refuse(&format_args!(
                        "{} has `{cell}`, but is empty in the first rows",
                        self.describe(column)
                    )));
                }
            }
            if found != width {
                return Err(refuse(&format_args!("there are {found} fields, where other rows have {width}")));
            }
            rows.cells().take(1).flat_map(|id| [id, "\n"]).for_each(|text| ids.update(text.as_bytes()));
            count += 1;
        }
        if count == 0 {
            return Err(self.input.error("the file has no rows of numbers"));
        }
        notation.check().map_err(|problem| self.input.error(problem))?;
        let labels =
            label.map(|_| names.finish("line", Some(notation)).map_err(|problem| self.input.error(problem)));
        let name = self.name(0).filter(|_| label != Some(0));
        Ok(Contents {
            values,
            labels,
            ids: name.map(|name| Ids { name: name.to_lowercase(), hash: ids.digest() }),
        })
    }

    fn complaint(&self, column: usize, cell: &str) -> String {
        let (name, shown): (_, String) = (self.describe(column), cell.chars().take(40).collect());
        match is_missing(cell) {
            true => format!(
                "{name} has no value (`{shown}`); fill it in, remove the row, or use --ignore-columns"
            ),
            false => format!(
                "{name} has `{shown}`, which is not a plain finite number; correct it, or use --ignore-columns"
            ),
        }
    }
}

pub(super) fn read_table(input: &Input, hints: &Hints, labels: Labels) -> Result<Table> {
    let sheet = Sheet::open(input, hints)?;
    let (features, label) = sheet.choose(hints, labels)?;
    if features.is_empty() {
        let remedy = "fields must be separated by commas, semicolons, tabs, bars or spaces";
        return Err(input.error(format_args!("no rows of numbers with features were found; {remedy}")));
    }
    let Contents { values, labels: found, ids } = sheet.read(&features, label)?;
    // Rows that are to be predicted often have an empty or partial label column.
    let labels = found.filter(|found| found.is_ok() || labels == Labels::Required).transpose()?;
    let header = Header::native(Number::Float(4), vec![values.len() / features.len(), features.len()]);
    Ok(Table {
        labels,
        ids,
        columns: features.iter().map(|&column| sheet.name(column).map(String::from)).collect(),
        label_column: label.map(|column| sheet.name(column).map_or((column + 1).to_string(), String::from)),
        ..Table::new(&input.path, Values::Numbers(Array::new(header, Bytes::of(values))))?
    })
}

/// The labels for `table`, from a file that holds only those, or those and an id.
pub(super) fn read_labels(input: &Input, hints: &Hints, table: &Table) -> Result<Values> {
    let mut sheet = Sheet::open(input, hints)?;
    let label = match sheet.columns().collect::<Vec<_>>().as_slice() {
        &[only] => Some(only),
        columns => sheet.label_column(hints, columns, Labels::Required)?,
    };
    let mut contents = sheet.read(&[], label)?;
    if let Some(Ok(found)) = &contents.labels
        && sheet.dialect.header.is_none()
        && found.rows() == table.rows() + 1
    {
        // One name too many, and the first never comes again: that is a header.
        if !matches!(found, Values::Names { codes, .. } if !codes[1..].contains(&0)) {
            let problem = format_args!("there is one label more than the {} rows of features", table.rows());
            return Err(
                input.error(format_args!("{problem}; if the first line is a header, make it `label`"))
            );
        }
        sheet.dialect.preamble += 1;
        contents = sheet.read(&[], label)?;
    }
    if let (Some(ours), Some(theirs)) = (&contents.ids, &table.ids)
        && ours.name == theirs.name
        && ours.hash != theirs.hash
    {
        let problem =
            format_args!("its column `{}` differs from that of {}", ours.name, table.source.display());
        return Err(
            input.error(format_args!("{problem}; labels go with rows by position, so sort both files alike"))
        );
    }
    contents.labels.ok_or_else(|| input.error("the file has no labels"))?
}
