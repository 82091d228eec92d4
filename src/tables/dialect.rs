//! Finds a text table's separator and columns from its first rows, and tells comments from data.

use super::Hints;
use super::cells::{is_missing, number};
use super::columns::LabelPresence;
use super::header::Expected;
use super::input::Input;
use super::records::RowReader;
use crate::error::Result;
use crate::shm::check_memory;

/// The separators that are tried. Ties go to the earlier one, so that decimal commas do not pass for
/// separators.
const SEPARATORS: [u8; 5] = *b"\t;|, ";
/// The rows that decide the dialect, not counting comments.
const HEAD_ROWS: usize = 60;
const HEAD_BYTES: usize = 64 << 20;
/// What a cell of those rows takes besides its text.
const CELL_BYTES: usize = 64;
/// What is kept about each column while a file is read.
const COLUMN_BYTES: usize = 512;

/// How a file is laid out.
pub(super) struct Dialect {
    pub separator: u8,
    /// The columns, not counting empty ones at the end.
    pub width: usize,
    pub header: Option<Vec<String>>,
    /// The rows before the data: titles, comments and the header.
    pub preamble: usize,
    /// Whether each column's first rows are mostly numbers.
    pub is_numeric: Vec<bool>,
    /// Whether each column's first rows are all empty.
    pub is_blank: Vec<bool>,
    /// Whether a row that is marked like a comment is one, even if it could be data.
    trusts_marks: bool,
    is_format_1: bool,
}

/// One of a file's first rows.
#[derive(Clone)]
pub(super) struct Row {
    /// The cells up to the last that is not empty.
    pub cells: Vec<String>,
    /// The number of cells, with the empty ones at the end.
    pub fields: usize,
    pub line: u64,
}

impl Row {
    fn of(rows: &RowReader<'_>) -> Self {
        let mut cells: Vec<_> = rows.cells().map(String::from).collect();
        let fields = cells.len();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        Self { cells, fields, line: rows.line() }
    }

    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    pub fn numbers(&self) -> usize {
        self.cells.iter().filter(|cell| number(cell).is_some()).count()
    }

    pub fn words(&self) -> usize {
        self.cells.iter().filter(|cell| is_word(cell)).count()
    }

    /// Whether the row starts with `#` and a space.
    pub fn is_marked(&self, separator: u8) -> bool {
        self.cell(0).starts_with("# ") || separator == b' ' && self.cell(0) == "#"
    }

    /// The row without the `#` at its start. `numpy.savetxt` writes its header as a comment.
    pub fn unmarked(&self, separator: u8) -> Self {
        let mut row = self.clone();
        row.cells[0] = row.cell(0).trim_start_matches(['#', ' ']).to_owned();
        if separator == b' ' && row.cell(0).is_empty() {
            row.cells.remove(0);
            row.fields -= 1;
        }
        row
    }

    /// Whether the row reads like a comment, whatever the table's columns are.
    fn is_prose(&self, separator: u8) -> bool {
        if !self.cell(0).starts_with('#') {
            return false;
        }
        let text = self.unmarked(separator);
        self.fields == 1 || self.is_marked(separator) && text.words() > text.numbers()
    }
}

pub(super) fn is_word(cell: &str) -> bool {
    number(cell).is_none() && !is_missing(cell)
}

/// The first rows. The outer error is a limit's, and the inner one may be the fault of a wrong separator.
fn head(input: &Input, separator: u8) -> Result<Result<Vec<Row>>> {
    let (mut rows, mut head) = (RowReader::new(input, separator), Vec::new());
    let (mut counted, mut bytes) = (0, 0);
    while counted < HEAD_ROWS && (bytes < HEAD_BYTES || head.len() < 4) {
        match rows.advance() {
            Ok(true) => {}
            Ok(false) => break,
            Err(error) if rows.is_too_wide() => return Err(error),
            Err(error) => return Ok(Err(error)),
        }
        if rows.fields() * CELL_BYTES > HEAD_BYTES / 16 {
            let (what, remedy) = (format!("{} columns", rows.fields()), "save it as a .npy file");
            check_memory(rows.fields() * COLUMN_BYTES, &what, remedy).map_err(|cause| input.error(cause))?;
        }
        let row = Row::of(&rows);
        bytes += row.cells.iter().map(|cell| CELL_BYTES + cell.len()).sum::<usize>();
        counted += usize::from(!row.is_prose(separator));
        head.push(row);
    }
    Ok(Ok(head))
}

/// The rows that are the likeliest to be data: the later ones, and no comments.
fn body(head: &[Row], separator: u8) -> Vec<&Row> {
    let is_comment = |row: &Row| row.is_prose(separator) && (row.fields == 1 || row.numbers() == 0);
    let mut body: Vec<_> = head.iter().filter(|row| !is_comment(row)).collect();
    if body.is_empty() {
        body.extend(head);
    }
    body.split_off(body.len() / 2)
}

fn median(values: impl Iterator<Item = usize>) -> Option<usize> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied()
}

/// What speaks for a separator, the weightiest first.
#[derive(PartialEq, PartialOrd)]
struct SeparatorScore {
    shows_known_header: bool,
    /// Whether the separator cuts most rows into equally many fields.
    is_even: bool,
    numbers: usize,
    shows_label_name: bool,
}

fn score(head: &[Row], separator: u8, expected: &Expected<'_>, is_list: bool) -> SeparatorScore {
    let data = || head.iter().filter(|row| !row.is_prose(separator));
    let numbers: usize = data().map(Row::numbers).sum();
    // A stray number in a title says nothing about a file of names.
    let numbers = numbers * usize::from(4 * numbers >= data().count());
    let body = body(head, separator);
    let fields = median(body.iter().map(|row| row.fields)).unwrap_or(0);
    let is_even = fields > 1 && 5 * body.iter().filter(|row| row.fields == fields).count() >= 4 * body.len();
    // Names have spaces in them, and those in a list of labels may have anything.
    let may_separate = !is_list && (separator != b' ' || numbers > 0);
    SeparatorScore {
        shows_known_header: expected.find_in(head, separator).is_some(),
        is_even: is_even && may_separate,
        numbers,
        shows_label_name: head.iter().flat_map(|row| &row.cells).any(|cell| expected.is_label(cell)),
    }
}

impl Dialect {
    pub fn of(input: &Input, hints: &Hints, labels: LabelPresence) -> Result<Self> {
        let (expected, is_list) = (Expected::new(hints, labels), labels == LabelPresence::Alone);
        let mut best: Option<(SeparatorScore, u8, Vec<Row>)> = None;
        for separator in SEPARATORS {
            let Ok(head) = head(input, separator)? else { continue };
            let score = score(&head, separator, &expected, is_list);
            if best.as_ref().is_none_or(|(most, ..)| score > *most) {
                best = Some((score, separator, head));
            }
        }
        let (separator, head) = match best {
            Some((_, separator, head)) => (separator, head),
            None => (b',', head(input, b',')??),
        };
        let body = body(&head, separator);
        let usual = median(body.iter().map(|row| row.cells.len()));
        let width = usual.ok_or_else(|| input.error("the file has no rows"))?;
        let mut dialect = Self {
            separator,
            width,
            header: None,
            preamble: 0,
            is_numeric: numeric_columns(&body, width),
            is_blank: Vec::new(),
            // The labels are counted against the features, so none can be lost unnoticed.
            trusts_marks: is_list && width == 1,
            is_format_1: hints.is_format_1,
        };
        dialect.find_header(&head, &expected).map_err(|problem| input.error(problem))?;
        let data: Vec<_> = head[dialect.preamble..].iter().filter(|row| !dialect.is_comment(row)).collect();
        if data.is_empty() {
            return Err(input.error("the file has no rows of numbers or text below its header"));
        }
        // The last columns may be mostly gaps.
        let fields = median(data.iter().map(|row| row.fields));
        let longest = data.iter().filter(|row| Some(row.fields) == fields).map(|row| row.cells.len()).max();
        dialect.width = dialect.header.as_ref().map_or(longest.unwrap_or(width), Vec::len);
        if let (None, Some(wanted)) = (&dialect.header, hints.width) {
            dialect.width = dialect.width.max(wanted.min(fields.unwrap_or(0)));
        }
        let columns = 0..dialect.width;
        dialect.is_blank = columns.map(|at| data.iter().all(|row| row.cell(at).is_empty())).collect();
        dialect.is_numeric = numeric_columns(&data[data.len() / 2..], dialect.width);
        Ok(dialect)
    }

    /// The row's cells that stand in columns of numbers.
    pub fn in_numeric_columns<'a>(&self, row: &'a Row) -> impl Iterator<Item = &'a str> {
        let cells = row.cells.iter().zip(&self.is_numeric);
        cells.filter(|(_, is_numeric)| **is_numeric).map(|(cell, _)| cell.as_str())
    }

    /// Whether `row` has a field for each column, and nothing beyond them.
    pub fn is_full(&self, row: &Row) -> bool {
        row.fields >= self.width && row.cells.len() <= self.width
    }

    /// Whether a row is a comment. One that could be data is not, so it is read, or refused by its line.
    pub fn is_comment(&self, row: &Row) -> bool {
        let (first, is_marked) = (row.cell(0), row.is_marked(self.separator));
        if !first.starts_with('#') {
            return false;
        }
        if self.is_format_1 {
            return is_marked || first == "#" || row.fields < self.width;
        }
        if !self.is_full(row) || self.trusts_marks && is_marked {
            return row.cells.len() == 1 || row.is_prose(self.separator);
        }
        let text = row.unmarked(self.separator);
        let words = self.in_numeric_columns(&text).filter(|cell| is_word(cell)).count();
        is_marked && words > self.in_numeric_columns(&text).filter(|cell| number(cell).is_some()).count()
    }

    /// Whether the current row is a comment, or the header again, as where files were joined end to end.
    pub fn passes_over(&self, rows: &RowReader<'_>) -> bool {
        rows.cells().next().is_some_and(|first| first.starts_with('#')) && self.is_comment(&Row::of(rows))
            || self.header.as_ref().is_some_and(|header| rows.cells().take(self.width).eq(header))
    }

    /// What is wrong with the current row as a whole, with its line.
    pub fn flaw(&self, rows: &RowReader<'_>) -> Option<String> {
        let (width, line) = (self.width, rows.line());
        if let Some(text) = rows.spanning_text()
            && self.could_be_rows(&text)
        {
            // A quote that is never closed takes in the last line's end too.
            let start =
                line.saturating_sub(text.strip_suffix('\n').unwrap_or(&text).matches('\n').count() as u64);
            return Some(format!(
                "line {start}: a quote opens a cell that takes in the rows below it; \
                 if it is part of a value, write it twice and put the value in quotes"
            ));
        }
        let mut found = rows.fields();
        if found > width {
            found = width + rows.cells().skip(width).filter(|cell| !cell.is_empty()).count();
        }
        (found != width)
            .then(|| format!("line {line}: there are {found} fields, where other rows have {width}"))
    }

    /// Whether most of the lines would be rows if they were not in quotes.
    fn could_be_rows(&self, text: &str) -> bool {
        let could_be_row = |line: &&str| {
            let cells = || line.split(char::from(self.separator)).map(str::trim);
            let fits = |(cell, is_numeric): (&str, &bool)| !is_numeric || !is_word(cell);
            cells().count() == self.width && cells().zip(&self.is_numeric).all(fits)
        };
        let lines = || text.lines().filter(|line| !line.is_empty());
        let rows = lines().filter(could_be_row).count();
        self.width > 1 && rows > 1 && 2 * rows > lines().count()
    }
}

fn numeric_columns(rows: &[&Row], width: usize) -> Vec<bool> {
    let is_numeric = |at| {
        let count = |holds: fn(&str) -> bool| rows.iter().filter(|row| holds(row.cell(at))).count();
        count(|cell| number(cell).is_some()) > count(is_word)
    };
    (0..width).map(is_numeric).collect()
}
