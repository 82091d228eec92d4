//! Tells a text table's titles and header from its first row of data.

use std::collections::HashSet;

use super::Hints;
use super::cells::number;
use super::columns::LabelPresence;
use super::dialect::{Dialect, Row, is_word};
use super::naming::is_label_name;
use super::spelling::folded;

/// The number of rows in which a header is looked for, if the table has only text.
const TOP_ROWS: usize = 10;

/// What is known about the header beforehand.
pub(super) struct Expected<'a> {
    hints: &'a Hints,
    label: Option<String>,
    /// The training data's columns, folded. A number is left out, since it may stand in any row.
    columns: HashSet<String>,
}

impl<'a> Expected<'a> {
    pub fn new(hints: &'a Hints, labels: LabelPresence) -> Self {
        let columns =
            hints.columns.iter().flatten().filter(|name| labels != LabelPresence::Alone && is_word(name));
        let label = hints.label_column.as_deref().filter(|label| is_word(label)).map(folded);
        Self { hints, label, columns: columns.map(|name| folded(name)).collect() }
    }

    pub fn is_label(&self, cell: &str) -> bool {
        is_label_name(cell) || self.label.as_ref().is_some_and(|label| *label == folded(cell))
    }

    /// The first of the rows that has most of the training data's column names.
    pub fn find_in(&self, head: &[Row], separator: u8) -> Option<usize> {
        if self.columns.is_empty() {
            return None;
        }
        head.iter().position(|row| {
            let names: HashSet<_> = row.unmarked(separator).cells.iter().map(|cell| folded(cell)).collect();
            let found = names.intersection(&self.columns).count();
            2 * found > self.columns.len()
                && (found > 1 || row.cells.len() >= head[head.len() - 1].cells.len())
        })
    }
}

/// Whether a row's cell in `column` comes again in a row that is not a copy of it.
fn recurs(row: &Row, column: usize, head: &[Row]) -> bool {
    head.iter().any(|other| other.cell(column) == row.cell(column) && other.cells != row.cells)
}

impl Dialect {
    /// Sets `header` and `preamble`.
    pub(super) fn find_header(&mut self, head: &[Row], expected: &Expected<'_>) -> Result<(), String> {
        let is_text_only = !self.is_numeric.contains(&true);
        let known = expected.find_in(head, self.separator);
        let found = match known {
            Some(place) => Some(place),
            None if is_text_only => self.header_among_names(head, expected),
            None => self.header_above_numbers(head, expected)?,
        };
        if let Some(place) = found {
            let mut header = head[place].unmarked(self.separator).cells;
            // A name may start with `#`, and `predict` is to find it again.
            if known.is_some() && expected.columns.contains(&folded(head[place].cell(0))) {
                header.clone_from(&head[place].cells);
            }
            // Whatever follows the header must be data, or be reported.
            (self.width, self.header, self.preamble) = (header.len(), Some(header), place + 1);
            return Ok(());
        }
        self.preamble = head.iter().position(|row| !self.is_title(row)).unwrap_or(head.len());
        match head.get(self.preamble) {
            Some(row) if row.cells.len() == 1 && self.width > 2 && self.is_full(row) && row.words() == 1 => {
                Err(format!(
                    "line {} may be a title, or a row with only its first value; remove it, or add a header",
                    row.line
                ))
            }
            _ => Ok(()),
        }
    }

    /// Whether a row at the top of a file with no header is no data.
    fn is_title(&self, row: &Row) -> bool {
        let is_short = row.fields < self.width || 2 * row.cells.len() <= self.width;
        let misfits = row.fields < self.width || self.in_numeric_columns(row).any(is_word);
        self.is_comment(row) || is_short && misfits && row.words() >= row.numbers().max(1)
    }

    /// Finds the header of a table with no column of numbers. It has the label's name, or stands out above
    /// columns that repeat.
    fn header_among_names(&self, head: &[Row], expected: &Expected<'_>) -> Option<usize> {
        let names_labels = |row: &Row| {
            let cells = row.unmarked(self.separator).cells;
            let is_alone = |column| match row.cells.len() {
                1 => head.iter().filter(|other| other.cells == row.cells).count() == 1,
                _ => !recurs(row, column, head),
            };
            cells.len() >= self.width
                && (0..cells.len()).any(|at| expected.is_label(&cells[at]) && is_alone(at))
        };
        if let Some(place) = head.iter().take(TOP_ROWS).position(names_labels) {
            return Some(place);
        }
        let place = head.iter().position(|row| row.cells.len() >= self.width)?;
        let (row, below) = (&head[place], &head[place + 1..]);
        if below.is_empty() && self.width > 1 && expected.hints.width.is_none() {
            return Some(place);
        }
        let repeats = |&column: &usize| {
            let values: HashSet<_> = below.iter().map(|row| row.cell(column)).collect();
            !values.is_empty() && 3 * values.len() <= below.len()
        };
        let stands_out = (0..row.cells.len()).all(|at| row.cell(at).is_empty() || !recurs(row, at, below));
        let is_header = stands_out && (0..self.width).filter(repeats).count() >= 2;
        (is_header || row.is_marked(self.separator) && self.width > 1 && stands_out).then_some(place)
    }

    /// Finds the header among the rows above the data. It is the full row with the most different words.
    fn header_above_numbers(&self, head: &[Row], expected: &Expected<'_>) -> Result<Option<usize>, String> {
        let (mut plain, mut marked) = (Vec::new(), Vec::new());
        for (place, row) in head.iter().enumerate() {
            let is_marked = self.is_comment(row) || row.is_marked(self.separator) && self.is_numeric[0];
            let is_header = !is_marked && self.could_be_header(row, head, expected)?;
            let row = row.unmarked(self.separator);
            if (is_marked || is_header) && row.cells.len() >= self.width {
                let words: HashSet<_> = row.cells.iter().filter(|cell| is_word(cell)).collect();
                if is_marked { &mut marked } else { &mut plain }.push((words.len(), place));
            } else if !is_marked && !is_header && 2 * row.cells.len() > self.width && row.numbers() > 0 {
                break;
            }
        }
        // Of the comments, it can only be the last that has a name for each column.
        let is_exact = |place: usize| head[place].unmarked(self.separator).cells.len() == self.width;
        plain.extend(marked.into_iter().max_by_key(|&(_, place)| (is_exact(place), place)));
        Ok(plain.into_iter().max().map(|(_, place)| place))
    }

    fn could_be_header(&self, row: &Row, head: &[Row], expected: &Expected<'_>) -> Result<bool, String> {
        let numeric: Vec<_> = self.in_numeric_columns(row).collect();
        if numeric.iter().any(|cell| expected.is_label(cell)) {
            return Ok(true);
        }
        let has_label = row.cells.iter().any(|cell| expected.is_label(cell));
        // pandas names columns 0, 1, 2 and so on.
        let numbers: Vec<usize> =
            numeric.iter().skip_while(|cell| cell.is_empty()).map_while(|cell| cell.parse().ok()).collect();
        if numbers.len() >= if has_label { 2 } else { 4 } && numbers.iter().copied().eq(0..numbers.len()) {
            return self.numbers_its_columns(row, head, expected.hints);
        }
        let texts = || (0..self.width).filter(|&at| !self.is_numeric[at] && is_word(row.cell(at)));
        let is_data_below = |at| recurs(row, at, &head[head.len() / 2..]) && !expected.is_label(row.cell(at));
        let words = numeric.iter().filter(|cell| is_word(cell)).count();
        if words == numeric.len() && words > 0 && !(words == 1 && texts().any(is_data_below)) {
            return Ok(true);
        }
        // In a column of text, "y" or "target" may well be a class.
        if texts().any(|at| recurs(row, at, head)) {
            return Ok(false);
        }
        let names_label = texts().any(|at| expected.is_label(row.cell(at)) && row.cell(at).len() > 1);
        let has_fractions = numeric.iter().any(|cell| number(cell).is_some_and(|value| value.fract() != 0.0));
        let has_numbers = numeric.iter().any(|cell| number(cell).is_some());
        let is_top =
            head.iter().find(|row| row.cells.len() >= self.width).is_some_and(|top| top.line == row.line);
        Ok(names_label && is_top && head.len() > TOP_ROWS
            || words > 0 && !has_fractions && (2 * words >= numeric.len() || !has_numbers))
    }

    /// Whether a row that counts up from 0 is a header. It may be data if every column has such values.
    fn numbers_its_columns(&self, row: &Row, head: &[Row], hints: &Hints) -> Result<bool, String> {
        let is_usual = |at: usize| {
            let others = || head.iter().filter(|other| other.cells != row.cells);
            let values = || others().filter_map(|other| number(other.cell(at)));
            match number(row.cell(at)) {
                Some(value) => {
                    values().all(|other| other.fract() == 0.0)
                        && values().any(|other| other <= value)
                        && values().any(|other| other >= value)
                }
                None => recurs(row, at, head),
            }
        };
        if hints.width.is_some() && hints.columns.is_some()
            || hints.is_format_1
            || !(0..self.width).all(is_usual)
        {
            return Ok(true);
        }
        if hints.width.is_some() {
            return Ok(false);
        }
        // So long a run is no chance.
        if self.width > TOP_ROWS {
            return Ok(true);
        }
        Err(format!(
            "line {} may number the columns, as pandas does, or be a row of data; give the columns names",
            row.line
        ))
    }
}
