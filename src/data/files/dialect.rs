//! Reads the rows of a text table, and finds its separator and its header from the first of them.

use std::collections::HashSet;
use std::io::{self, Read};

use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::cells::{is_missing, number};
use super::input::Input;
use super::names::is_label_name;
use crate::error::Result;

/// Ties go to the earlier one, so that decimal commas do not pass for separators.
const SEPARATORS: [u8; 5] = *b"\t;|, ";
/// The rows that decide the dialect.
const HEAD_ROWS: usize = 60;
const HEAD_CELLS: usize = 1 << 20;
const MAX_ROW_BYTES: usize = 64 << 20;

/// Makes every line end in one `\n`, so that the CSV reader's line numbers are an editor's.
struct Lines<R> {
    text: R,
    after_return: bool,
    /// The bytes since the last row was taken.
    pending: usize,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (read, mut kept) = (self.text.read(buffer)?, 0);
            if self.pending > MAX_ROW_BYTES {
                return Err(io::Error::other("a row is longer than 64 MiB; is a quote left open?"));
            }
            if !self.after_return && !buffer[..read].contains(&b'\r') {
                kept = read;
            } else {
                for at in 0..read {
                    let byte = buffer[at];
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += usize::from(!(byte == b'\n' && self.after_return));
                    self.after_return = byte == b'\r';
                }
            }
            self.pending += read;
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

/// A file's rows that are not blank.
pub(super) struct Rows<'a> {
    input: &'a Input,
    reader: csv::Reader<Lines<Box<dyn Read + 'a>>>,
    separator: u8,
    record: StringRecord,
}

impl<'a> Rows<'a> {
    pub fn new(input: &'a Input, separator: u8) -> Self {
        let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(input.reader()).chain(&b"\n"[..]);
        let lines = Lines { text: Box::new(text) as Box<dyn Read>, after_return: false, pending: 0 };
        let reader = csv::ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .from_reader(lines);
        Self { input, reader, separator, record: StringRecord::new() }
    }

    /// The line on which the current row ends.
    pub fn line(&self) -> u64 {
        self.reader.position().line().saturating_sub(1)
    }

    /// Moves to the next row, and returns whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            self.reader.get_mut().pending = 0;
            match self.reader.read_record(&mut self.record) {
                Ok(true) if self.cells().all(str::is_empty) => {}
                Ok(found) => return Ok(found),
                Err(cause) if cause.is_io_error() => {
                    return Err(self.input.error(format_args!("after line {}: {cause}", self.line())));
                }
                Err(_) => {
                    let formats = "ringfeed reads IDX, .npy, .npz, and CSV or TSV saved as UTF-8";
                    return Err(self
                        .input
                        .error(format_args!("line {} is not UTF-8 text; {formats}", self.line())));
                }
            }
        }
    }

    /// The current row's cells, trimmed.
    pub fn cells(&self) -> impl Iterator<Item = &str> {
        // The CSV reader takes quotes literally when a space precedes them.
        fn unquoted(cell: &str) -> &str {
            cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
        }
        self.record
            .iter()
            .filter(|cell| self.separator != b' ' || !cell.is_empty())
            .map(|cell| unquoted(cell.trim()))
    }
}

/// How a file is laid out.
pub(super) struct Dialect {
    pub separator: u8,
    /// The columns, not counting empty ones at the end.
    pub width: usize,
    pub header: Option<Vec<String>>,
    /// The rows before the data: titles, comments and the header.
    pub preamble: usize,
    /// For each column, whether its first rows are mostly numbers.
    pub is_numeric: Vec<bool>,
    /// For each column, whether its first rows are all empty.
    pub is_blank: Vec<bool>,
}

type Row = Vec<String>;

fn head(input: &Input, separator: u8) -> Result<Vec<Row>> {
    let (mut rows, mut head, mut cells) = (Rows::new(input, separator), Vec::new(), 0);
    while head.len() < HEAD_ROWS && (cells < HEAD_CELLS || head.len() < 4) && rows.advance()? {
        let mut row: Row = rows.cells().take(super::array::MAX_WIDTH + 2).map(String::from).collect();
        row.truncate(row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        cells += row.len();
        head.push(row);
    }
    Ok(head)
}

/// Whether a row of `cells` cells that starts with `first` is a remark. `#N/A` starts none.
pub(super) fn is_comment(first: &str, cells: usize, width: usize) -> bool {
    first.starts_with("# ") || first.starts_with('#') && (cells < width || first == "#")
}

fn is_word(cell: &str) -> bool {
    number(cell).is_none() && !is_missing(cell)
}

fn numbers_in(row: &Row) -> usize {
    row.iter().filter(|cell| number(cell).is_some()).count()
}

impl Dialect {
    /// `label` is the name that the label column is expected to have.
    pub fn of(input: &Input, label: Option<&str>) -> Result<Self> {
        // A number may be a column's place, and stand in any row.
        let label = label.filter(|label| is_word(label));
        let heads =
            SEPARATORS.iter().rev().filter_map(|&separator| Some((separator, head(input, separator).ok()?)));
        let is_label = |cell: &String| {
            is_label_name(cell) || label.is_some_and(|label| label.eq_ignore_ascii_case(cell))
        };
        // The right separator is the one that sets the most numbers free, or else the label's name.
        let best = heads.max_by_key(|(_, head)| {
            let numbers: usize = head.iter().map(numbers_in).sum();
            // A stray number in a title says nothing about a file of names.
            (numbers * usize::from(4 * numbers >= head.len()), head.iter().flatten().any(is_label))
        });
        let (separator, head) = best.map_or_else(|| head(input, b',').map(|head| (b',', head)), Ok)?;

        // Later rows are the likeliest to be data. Comments are not.
        let mut body: Vec<_> = head.iter().filter(|row| !row[0].starts_with('#')).collect();
        body.drain(..body.len() / 2);
        let mut widths: Vec<_> = body.iter().map(|row| row.len()).collect();
        widths.sort_unstable();
        let &width = widths.get(widths.len() / 2).ok_or_else(|| input.error("the file has no rows"))?;
        let column = |at: usize| body.iter().map(move |row| row.get(at).map_or("", String::as_str));
        let is_numeric: Vec<_> = (0..width)
            .map(|at| {
                2 * column(at).filter(|cell| number(cell).is_some()).count()
                    > column(at).filter(|cell| !is_missing(cell)).count()
            })
            .collect();
        let is_blank = (0..width).map(|at| column(at).all(str::is_empty)).collect();
        let mut dialect = Self { separator, width, header: None, preamble: 0, is_numeric, is_blank };
        dialect.find_header(&head, &is_label);
        Ok(dialect)
    }

    fn find_header(&mut self, head: &[Row], is_label: &dyn Fn(&String) -> bool) {
        let is_text_only = !self.is_numeric.contains(&true);
        let is_data = |row: &Row| {
            let numeric = || {
                row.iter().zip(&self.is_numeric).filter(|(_, is_numeric)| **is_numeric).map(|(cell, _)| cell)
            };
            let words = numeric().filter(|cell| is_word(cell)).count();
            // pandas names columns 0, 1, 2 and so on.
            let numbers =
                || numeric().skip_while(|cell| cell.is_empty()).map_while(|cell| cell.parse::<usize>().ok());
            let enough = if row.iter().any(is_label) { 2 } else { 4 };
            let counts_up =
                numbers().count() >= enough && numbers().zip(0..).all(|(number, place)| number == place);
            let has_numbers = 2 * words < numeric().count() && numeric().any(|cell| number(cell).is_some());
            // In a column of text, "y" or "target" may well be a class.
            let is_header = counts_up || numeric().any(is_label);
            let is_remark = 2 * row.len() <= self.width || is_comment(&row[0], row.len(), self.width);
            (has_numbers || is_text_only) && !is_header && !is_remark
        };
        // Among names alone, nothing but the label's name tells a title from data.
        let is_unique = |cell: &String| head.iter().flatten().filter(|other| *other == cell).count() == 1;
        let names_labels =
            |row: &Row| is_text_only && row.iter().any(|cell| is_label(cell) && is_unique(cell));
        let named = head.iter().take(10).position(names_labels);
        self.preamble =
            named.map_or_else(|| head.iter().position(is_data).unwrap_or(head.len()), |header| header + 1);
        let distinct = |row: &&Row| row.iter().filter(|cell| is_word(cell)).collect::<HashSet<_>>().len();
        let unmarked = |row: &Row| {
            let mut row = row.clone();
            // `numpy.savetxt` writes its header as a comment.
            row[0] = row[0].trim_start_matches(['#', ' ']).to_owned();
            row.drain(..usize::from(self.separator == b' ' && row[0].is_empty()));
            row
        };
        let above: Vec<_> = head[..self.preamble].iter().map(unmarked).collect();
        self.header = above[named.unwrap_or(0)..]
            .iter()
            .filter(|row| row.len() >= self.width)
            .max_by_key(distinct)
            .cloned();
        if let Some(header) = &self.header {
            // Whatever follows the header must be data, or be reported.
            self.preamble = 1 + above.iter().rposition(|row| row == header).unwrap_or(0);
            self.width = header.len();
            self.is_numeric.resize(self.width, false);
            self.is_blank.resize(self.width, true);
        }
    }
}
