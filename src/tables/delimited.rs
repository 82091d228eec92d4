//! The values in CSV and TSV files.

use std::fmt::Display;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::Hints;
use super::array::{Array, Header, MAX_WIDTH};
use super::cells::{Notation, is_missing, shown};
use super::columns::{LabelPresence, TextTable};
use super::contents::{Contents, Reading, Readings};
use super::guess::Guess;
use super::input::{Input, bytes_of};
use super::records::{RowReader, count_lines};
use super::table::{Ids, Table, TextLabels, Values};
use super::tally::Tally;
use super::validate::BadCells;
use crate::error::Result;
use crate::formats::NumberType;
use crate::shm::check_memory;

/// The fewest values that memory is claimed for at once.
const GROWTH: usize = 1 << 20;
/// The most values that are held before the lines are counted, to see whether all of them fit.
const COUNTED_FROM: usize = 1 << 23;

/// What is done with a column's cells.
#[derive(Clone, Copy)]
enum ColumnUse {
    /// The column gives the number at this place of the row.
    Number(usize),
    /// The column gives the text at this place of the row.
    Text(usize),
    Label,
    /// The column has no name, and was empty in the first rows.
    Margin,
    Unused,
}

/// What a pass takes from a text table.
struct PassOptions<'a> {
    /// The column for each place of a row. One that the model does without may be absent.
    features: &'a [Option<usize>],
    label: Option<usize>,
    readings: Readings,
    /// Whether a word among the numbers ends the pass, because its column may turn out to be text.
    is_trial: bool,
    lists_bad_cells: bool,
    /// Whether a line of nothing but separators is a sample, if a row follows it.
    keeps_empty_rows: bool,
    /// The mark that makes a number a bad cell, once it is known to be ambiguous.
    unclear_mark: Option<char>,
}

/// What one pass over the rows has found.
#[derive(Default)]
struct Pass {
    values: Vec<f32>,
    contents: Contents,
    names: TextLabels,
    notation: Notation,
    ids: Xxh3,
    rows: usize,
    bad_cells: BadCells,
    /// Each row's line if bad cells are listed, or 0 where the row's fields are out of place.
    lines: Vec<u64>,
    is_abandoned: bool,
}

struct ParsedRows {
    values: Vec<f32>,
    contents: Contents,
    labels: Option<Result<Values>>,
    ids: Option<Ids>,
    bad_cells: BadCells,
}

impl TextTable<'_> {
    /// Shows `take` each row of data, until it returns false.
    fn for_each_row(&self, mut take: impl FnMut(&RowReader<'_>) -> Result<bool>) -> Result<()> {
        let mut rows = RowReader::new(self.input, self.dialect.separator);
        for _ in 0..self.dialect.preamble {
            rows.advance()?;
        }
        while rows.advance()? && (self.dialect.passes_over(&rows) || take(&rows)?) {}
        Ok(())
    }

    fn roles(&self, options: &PassOptions<'_>) -> Vec<ColumnUse> {
        let is_margin = |column| self.dialect.is_blank[column] && self.name(column).is_none_or(str::is_empty);
        let mut roles: Vec<_> = (0..self.dialect.width)
            .map(|column| if is_margin(column) { ColumnUse::Margin } else { ColumnUse::Unused })
            .collect();
        for (place, column) in options.features.iter().enumerate() {
            let Some(column) = *column else { continue };
            roles[column] = match options.readings.get(&place) {
                None => ColumnUse::Number(place),
                Some(Reading::Text) => ColumnUse::Text(place),
                Some(Reading::Skipped) => ColumnUse::Unused,
            };
        }
        if let Some(label) = options.label {
            roles[label] = ColumnUse::Label;
        }
        roles
    }

    /// Adds the columns of text to `options`, going by all of their cells.
    fn find_texts(&self, options: &mut PassOptions<'_>) -> Result<()> {
        let (roles, mut tallies) = (self.roles(options), vec![Tally::default(); options.features.len()]);
        self.for_each_row(|rows| {
            for (cell, role) in rows.cells().zip(&roles).filter(|_| rows.fields() >= roles.len()) {
                if let ColumnUse::Number(place) = *role {
                    tallies[place].add(cell);
                }
            }
            Ok(true)
        })?;
        let texts = tallies.iter().enumerate().filter(|(_, tally)| tally.is_text());
        options.readings.extend(texts.map(|(place, _)| (place, Reading::Text)));
        Ok(())
    }

    fn make_room(&self, values: &mut Vec<f32>, width: usize) -> Result<()> {
        if values.capacity() - values.len() >= width {
            return Ok(());
        }
        let more = if values.len() < COUNTED_FROM {
            values.len().max(GROWTH)
        } else {
            let lines = count_lines(self.input).map_err(|cause| self.input.error(cause))?;
            lines.saturating_mul(width).saturating_sub(values.len())
        };
        let (more, refuse) = (more.max(width), |cause: &dyn Display| self.input.error(cause));
        check_memory(more.saturating_mul(size_of::<f32>()), "its rows", "save it as a .npy file")
            .map_err(|cause| refuse(&cause))?;
        values.try_reserve_exact(more).map_err(|cause| refuse(&cause))
    }

    fn pass(&self, options: &PassOptions<'_>) -> Result<Pass> {
        let (roles, width) = (self.roles(options), options.features.len());
        let mut pass = Pass { contents: Contents::new(&options.readings), ..Pass::default() };
        pass.notation.is_continental = self.dialect.separator == b';';
        pass.notation.refused = options.unclear_mark;
        self.for_each_row(|rows| {
            if options.keeps_empty_rows {
                for _ in 0..rows.empty_rows {
                    self.take_empty_row(width, &mut pass)?;
                }
            }
            self.make_room(&mut pass.values, width)?;
            pass.values.resize(pass.values.len() + width, f32::NAN);
            let flaw = self.dialect.flaw(rows);
            if options.lists_bad_cells {
                pass.lines.push(if flaw.is_some() { 0 } else { rows.line() });
            }
            match flaw {
                Some(flaw) => {
                    self.note(options, &mut pass, flaw)?;
                    pass.names.push("", rows.line()).map_err(|problem| self.input.error(problem))?;
                }
                None => self.take_row(rows, &roles, options, &mut pass)?,
            }
            if let Some(id) = rows.cells().next() {
                pass.ids.update(id.as_bytes());
                pass.ids.update(b"\n");
            }
            pass.rows += 1;
            Ok(!pass.is_abandoned)
        })?;
        Ok(pass)
    }

    fn take_empty_row(&self, width: usize, pass: &mut Pass) -> Result<()> {
        self.make_room(&mut pass.values, width)?;
        for place in 0..width {
            let gap = pass.contents.take_text(place, "").map_err(|problem| self.input.error(problem))?;
            pass.values.push(gap as f32);
        }
        pass.rows += 1;
        Ok(())
    }

    fn take_row(
        &self,
        rows: &RowReader<'_>,
        roles: &[ColumnUse],
        options: &PassOptions<'_>,
        pass: &mut Pass,
    ) -> Result<()> {
        let (line, start) = (rows.line(), pass.values.len() - options.features.len());
        for (column, (cell, role)) in rows.cells().zip(roles).enumerate() {
            let located = |problem: &dyn Display| format!("line {line}: {} {problem}", self.describe(column));
            match *role {
                ColumnUse::Number(place) => match pass.notation.parse(cell, line).map(|value| value as f32) {
                    Some(value) if value.is_finite() => pass.values[start + place] = value,
                    _ if is_missing(cell) => pass.contents.has_gaps = true,
                    _ if options.is_trial => pass.is_abandoned = true,
                    _ => self.note(options, pass, located(&problem_with(cell, options.unclear_mark)))?,
                },
                ColumnUse::Text(place) => {
                    let code = pass.contents.take_text(place, cell);
                    pass.values[start + place] =
                        code.map_err(|problem| self.input.error(located(&problem)))? as f32;
                }
                ColumnUse::Label => {
                    pass.names.push(cell, line).map_err(|problem| self.input.error(problem))?
                }
                ColumnUse::Margin if !cell.is_empty() => {
                    let problem =
                        format_args!("has `{}`, but has no name and is empty in the first rows", shown(cell));
                    self.note(options, pass, located(&problem))?;
                }
                ColumnUse::Margin | ColumnUse::Unused => {}
            }
        }
        Ok(())
    }

    /// Lists a bad cell of the current row, or fails with it.
    fn note(&self, options: &PassOptions<'_>, pass: &mut Pass, problem: String) -> Result<()> {
        if options.lists_bad_cells {
            pass.bad_cells.add(pass.rows, problem)
        } else {
            Err(self.input.error(problem))
        }
    }

    fn read(&self, mut options: PassOptions<'_>) -> Result<ParsedRows> {
        let mut pass = self.pass(&options)?;
        if pass.is_abandoned {
            drop(pass);
            options.is_trial = false;
            self.find_texts(&mut options)?;
            pass = self.pass(&options)?;
        }
        if options.lists_bad_cells && pass.notation.check().is_err() {
            (options.is_trial, options.unclear_mark) = (false, Some(pass.notation.unclear_mark()));
            drop(pass);
            pass = self.pass(&options)?;
        }
        let Pass { values, contents, mut names, notation, ids, rows, mut bad_cells, lines, .. } = pass;
        if rows == 0 {
            return Err(self.input.error("the file has no rows of numbers"));
        }
        notation.check().map_err(|problem| self.input.error(problem))?;
        if options.lists_bad_cells && options.label.is_some() {
            for (row, problem) in names.replace_bad().into_iter().filter(|(row, _)| lines[*row] > 0) {
                bad_cells.add(row, format!("line {}: {problem}", lines[row]))?;
            }
        }
        let finish = |_| names.finish("line", Some(notation)).map_err(|problem| self.input.error(problem));
        let name = self.name(0).filter(|_| options.label != Some(0));
        let ids = name.map(|name| Ids { name: name.to_lowercase(), hash: ids.digest() });
        Ok(ParsedRows { values, contents, labels: options.label.map(finish), ids, bad_cells })
    }
}

/// What is wrong with a cell in a column of numbers, worded to follow the column's name.
fn problem_with(cell: &str, unclear_mark: Option<char>) -> String {
    let remedy = match unclear_mark.filter(|&mark| cell.contains(mark)) {
        Some(_) => "save the numbers without thousands separators, and with one decimal mark",
        None => "correct it, or name the column in --category-columns or --ignore-columns",
    };
    format!("has `{}`, which is not a plain finite number; {remedy}", shown(cell))
}

pub(super) fn read_table(input: &Input, hints: &Hints, labels: LabelPresence) -> Result<Table> {
    let text_table = TextTable::open(input, hints, labels)?;
    let (features, guess) = text_table.choose(hints, labels)?;
    let label = guess.map(Guess::place);
    check_width(features.len(), hints).map_err(|problem| input.error(problem))?;
    let options = PassOptions {
        features: &features,
        label,
        readings: text_table.readings(hints, &features)?,
        is_trial: hints.width.is_none(),
        // Predictions go with the rows by position, and pandas writes a row of gaps like that.
        keeps_empty_rows: labels == LabelPresence::IfPresent
            && label.is_none()
            && hints.width.is_some()
            && !hints.has_no_rules
            && !hints.lists_bad_cells,
        lists_bad_cells: hints.lists_bad_cells,
        unclear_mark: None,
    };
    let ParsedRows { values, contents, labels: found, ids, bad_cells } = text_table.read(options)?;
    // Rows that are to be predicted often have an empty or partial label column.
    let labels = found.filter(|found| found.is_ok() || labels == LabelPresence::Required).transpose()?;
    let header = Header::native(NumberType::F32, vec![values.len() / features.len(), features.len()]);
    let name = |(place, column): (usize, &Option<usize>)| match column {
        Some(column) => text_table.name(*column).map(String::from),
        None => hints.columns.as_ref().map(|names| names[place].clone()),
    };
    Ok(Table {
        labels,
        ids,
        bad_cells,
        contents: Some(Arc::new(contents)),
        columns: features.iter().enumerate().map(name).collect(),
        column_numbers: features.iter().map(|column| column.map_or(0, |column| column + 1)).collect(),
        label_column: label
            .map(|column| text_table.name(column).map_or((column + 1).to_string(), String::from)),
        is_label_a_guess: matches!(guess, Some(Guess::OnlyText(_))),
        ..Table::new(&input.path, Values::Numbers(Array::new(header, bytes_of(values))))?
    })
}

fn check_width(width: usize, hints: &Hints) -> Result<(), String> {
    let separators = "fields must be separated by commas, semicolons, tabs, bars or spaces";
    match hints.width {
        _ if width == 0 => Err(format!("no rows of numbers with features were found; {separators}")),
        _ if width > MAX_WIDTH => Err(format!("rows have {width} features, and the limit is {MAX_WIDTH}")),
        Some(wanted) if wanted != width && hints.media.window.is_none() => {
            Err(format!("rows have {width} features, where the training data has {wanted}"))
        }
        _ => Ok(()),
    }
}

/// The labels for `table`, from a file that holds only those, or those and an id, and the file's bad cells.
pub(super) fn read_labels(input: &Input, hints: &Hints, table: &Table) -> Result<(Values, BadCells)> {
    let mut text_table = TextTable::open(input, hints, LabelPresence::Alone)?;
    let label = match text_table.columns().collect::<Vec<_>>().as_slice() {
        &[only] => Some(only),
        columns => text_table.label_column(hints, columns, LabelPresence::Required)?.map(Guess::place),
    };
    let options = || PassOptions {
        features: &[],
        label,
        readings: Readings::new(),
        is_trial: false,
        keeps_empty_rows: false,
        lists_bad_cells: hints.lists_bad_cells,
        unclear_mark: None,
    };
    let mut found = text_table.read(options())?;
    if let Some(Ok(labels)) = &found.labels
        && text_table.dialect.header.is_none()
        && labels.rows() == table.rows() + 1
    {
        // One name too many, and the first never comes again: that is a header.
        if !matches!(labels, Values::Names { codes, .. } if !codes[1..].contains(&0)) {
            let problem = format_args!("there is one label more than the {} rows of features", table.rows());
            return Err(
                input.error(format_args!("{problem}; if the first line is a header, make it `label`"))
            );
        }
        text_table.dialect.preamble += 1;
        found = text_table.read(options())?;
    }
    if let (Some(ours), Some(theirs)) = (&found.ids, &table.ids)
        && ours.name == theirs.name
        && ours.hash != theirs.hash
    {
        let problem =
            format_args!("its column `{}` differs from that of {}", ours.name, table.source.display());
        return Err(
            input.error(format_args!("{problem}; labels go with rows by position, so sort both files alike"))
        );
    }
    Ok((found.labels.ok_or_else(|| input.error("the file has no labels"))??, found.bad_cells))
}
