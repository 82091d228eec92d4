//! Splits a text file into rows of cells.

use std::io::{self, Read};

use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::array::MAX_WIDTH;
use super::input::Input;
use crate::error::Result;

const MAX_ROW_BYTES: usize = 64 << 20;
/// Room in a row for a label, ignored columns and margins.
const SPARE_FIELDS: usize = 1 << 14;

/// Makes every line end in one `\n`, so that the CSV reader's line numbers are an editor's.
struct Lines<R> {
    text: R,
    after_return: bool,
    separator: u8,
    /// The bytes since the last row was taken, and the separators among them.
    pending: usize,
    separators: usize,
}

impl<R> Lines<R> {
    /// The count is off by what the reader has buffered, so a row that is barely too wide passes here.
    fn is_too_wide(&self) -> bool {
        self.separators > MAX_WIDTH + SPARE_FIELDS
    }
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (read, mut kept) = (self.text.read(buffer)?, 0);
            if self.pending > MAX_ROW_BYTES {
                return Err(io::Error::other("a row is longer than 64 MiB; is a quote left open?"));
            }
            if self.is_too_wide() {
                let limit = format!("a row has more fields than the limit of {MAX_WIDTH} features");
                return Err(io::Error::other(format!("{limit}; each sample needs a line of its own")));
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
            // Only a row that is longer than a whole buffer can be too wide, and counting takes time.
            if self.pending > 0 {
                self.separators += buffer[..kept].iter().filter(|&&byte| byte == self.separator).count();
            }
            self.pending += read;
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

/// A file's rows that are not blank.
pub(super) struct RowReader<'a> {
    /// The lines of nothing but separators between the current row and the one before it.
    pub empty_rows: usize,
    input: &'a Input,
    reader: csv::Reader<Lines<Box<dyn Read + 'a>>>,
    separator: u8,
    record: StringRecord,
}

impl<'a> RowReader<'a> {
    pub fn new(input: &'a Input, separator: u8) -> Self {
        let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(input.reader()).chain(&b"\n"[..]);
        let text = Box::new(text) as Box<dyn Read>;
        let lines = Lines { text, after_return: false, separator, pending: 0, separators: 0 };
        let reader = csv::ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .from_reader(lines);
        Self { empty_rows: 0, input, reader, separator, record: StringRecord::new() }
    }

    /// The line on which the current row ends.
    pub fn line(&self) -> u64 {
        self.reader.position().line().saturating_sub(1)
    }

    /// Whether `advance` failed because the row has too many fields.
    pub fn is_too_wide(&self) -> bool {
        self.reader.get_ref().is_too_wide()
    }

    /// The number of the current row's cells, empty ones included.
    pub fn fields(&self) -> usize {
        if self.separator == b' ' { self.cells().count() } else { self.record.len() }
    }

    /// The current row without its quotes, if a quoted cell in it runs over several lines.
    pub fn spanning_text(&self) -> Option<String> {
        let is_spanning = self.record.as_slice().contains('\n');
        is_spanning.then(|| Vec::from_iter(&self.record).join(&char::from(self.separator).to_string()))
    }

    /// Moves to the next row, and returns whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        self.empty_rows = 0;
        loop {
            let lines = self.reader.get_mut();
            (lines.pending, lines.separators) = (0, 0);
            match self.reader.read_record(&mut self.record) {
                Ok(true) if self.cells().all(str::is_empty) => {
                    self.empty_rows += usize::from(self.fields() > 1)
                }
                Ok(found) => return Ok(found),
                Err(cause) if cause.is_io_error() => {
                    return Err(self.input.error(format_args!("line {}: {cause}", self.line() + 1)));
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

/// The number of lines that have anything on them.
pub(super) fn count_lines(input: &Input) -> io::Result<usize> {
    let mut text = DecodeReaderBytesBuilder::new().build(input.reader());
    let (mut buffer, mut lines, mut was_end) = (vec![0; 1 << 16], 0, true);
    loop {
        let read = text.read(&mut buffer)?;
        if read == 0 {
            return Ok(lines);
        }
        for &byte in &buffer[..read] {
            let is_end = byte == b'\n' || byte == b'\r';
            lines += usize::from(was_end && !is_end);
            was_end = is_end;
        }
    }
}
