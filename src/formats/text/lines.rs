//! Files of lines, compressed or not. A piece has the lines that start in its stretch of the decoded bytes.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::units::{Format, PieceEnd, PieceReader, Take, TextFile};
use super::{DocumentKind, TextOptions, json};
use crate::error::{Error, ReadError, Result};
use crate::formats::documents::Place;
use crate::storage::{ByteSource, Compression, Cursor};

/// A file is cut into about this many pieces, within these sizes.
const PIECES: u64 = 32;
const PIECE_BYTES: (u64, u64) = (2 << 20, 64 << 20);
/// How many times as long as its file a compressed text is taken to be.
const COMPRESSION: u64 = 4;
const BUFFER: usize = 128 << 10;
const MAX_DOCUMENT: u64 = 1 << 30;

/// A file whose clones share one position.
#[derive(Clone)]
struct SharedCursor(Rc<RefCell<Cursor<Rc<ByteSource>>>>);

impl Read for SharedCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.borrow_mut().read(buffer)
    }
}

impl Seek for SharedCursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.borrow_mut().seek(to)
    }
}

pub(super) struct LineReader<'a> {
    file: &'a TextFile,
    options: &'a TextOptions,
    /// The file that `decoded` reads.
    raw: SharedCursor,
    decoded: BufReader<Box<dyn Read>>,
    /// Whether the decoded bytes are the file's own.
    can_seek: bool,
    /// The number of decoded bytes before the next line.
    position: u64,
    piece_bytes: u64,
}

impl<'a> LineReader<'a> {
    pub fn open(file: &'a TextFile, options: &'a TextOptions) -> Result<Self> {
        let open = Rc::new(file.open()?);
        open.expect_reads_up_to(file.stamp.len());
        let raw = SharedCursor(Rc::new(RefCell::new(Cursor::new(Rc::clone(&open), 0))));
        let (decoded, can_seek) =
            decode(&open, raw.clone()).map_err(|cause| Error::reading(&file.location.path, cause))?;
        let bytes = file.stamp.len().saturating_mul(if can_seek { 1 } else { COMPRESSION });
        let piece_bytes = (bytes / PIECES).clamp(PIECE_BYTES.0, PIECE_BYTES.1);
        let decoded = BufReader::with_capacity(BUFFER, decoded);
        Ok(Self { file, options, raw, decoded, can_seek, position: 0, piece_bytes })
    }

    fn failed(&self, cause: io::Error) -> Error {
        if self.can_seek || ReadError::caused_by(&cause, "").errno().is_some() {
            return Error::reading(&self.file.location.path, cause);
        }
        Error::in_file(&self.file.location.path, format_args!("it is damaged or cut short ({cause})"))
    }

    /// Goes to the first line that starts at `start` or later.
    fn skip_to(&mut self, start: u64, take: &mut Take<'_>) -> Result<()> {
        if self.position >= start {
            return Ok(());
        }
        if self.can_seek {
            self.decoded.consume(self.decoded.buffer().len());
            self.position = self.raw.seek(SeekFrom::Start(start - 1)).map_err(|cause| self.failed(cause))?;
        }
        while self.position < start - 1 {
            take(None)?;
            let filled = self.decoded.fill_buf().map(<[u8]>::len);
            let passed =
                filled.map_err(|cause| self.failed(cause))?.min((start - 1 - self.position) as usize);
            if passed == 0 {
                return Ok(());
            }
            self.decoded.consume(passed);
            self.position += passed as u64;
        }
        self.position += self.decoded.skip_until(b'\n').map_err(|cause| self.failed(cause))? as u64;
        Ok(())
    }

    /// Fills `bytes` with the next line, or the whole file if that is a document. Returns the bytes that it passed.
    fn next(&mut self, bytes: &mut Vec<u8>) -> io::Result<u64> {
        bytes.clear();
        let mut limited = self.decoded.by_ref().take(MAX_DOCUMENT);
        if self.options.kind == DocumentKind::File {
            limited.read_to_end(bytes)?;
            return Ok(bytes.len() as u64 + io::copy(&mut self.decoded, &mut io::sink())?);
        }
        let mut len = limited.read_until(b'\n', bytes)? as u64;
        if len == MAX_DOCUMENT && bytes.last() != Some(&b'\n') {
            len += self.decoded.skip_until(b'\n')? as u64;
        }
        Ok(len)
    }

    /// The document in a line's `bytes`, unless the line is blank. `scratch` may come to hold it.
    fn document<'b>(&self, bytes: &'b [u8], scratch: &'b mut String) -> Result<Option<&'b str>, String> {
        if bytes.len() as u64 == MAX_DOCUMENT {
            return Err(format!("it has {MAX_DOCUMENT} bytes or more"));
        }
        let text = str::from_utf8(bytes).map_err(|cause| format!("it is not UTF-8 ({cause})"))?;
        // Files that were joined have byte-order marks in the middle too.
        let text = text.trim_start_matches('\u{feff}');
        if text.trim_ascii_start().is_empty() {
            return Ok(None);
        }
        if self.file.format == Format::JsonLines {
            return json::document(text, self.options, scratch).map(Some);
        }
        if memchr::memchr(0, bytes).is_some() {
            return Err("it has a zero byte, so it is binary, or UTF-16 with no byte-order mark".to_owned());
        }
        if self.options.kind == DocumentKind::File {
            *scratch = text.replace("\r\n", "\n").replace('\r', "\n");
            return Ok(Some(scratch));
        }
        Ok(Some(text.trim_end_matches('\n')))
    }
}

/// The text of `file`, which `own` reads, and whether that is the file's own bytes.
fn decode(file: &ByteSource, own: SharedCursor) -> io::Result<(Box<dyn Read>, bool)> {
    let mut magic = [0; 4];
    file.read_at(&mut magic, 0)?;
    let bytes = match (Compression::of(&magic), magic) {
        (Some(compression), _) => compression.decoder(own)?,
        (None, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => Box::new(own),
        _ => return Ok((Box::new(own), true)),
    };
    Ok((Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(bytes)), false))
}

impl PieceReader for LineReader<'_> {
    fn read(&mut self, number: Option<u32>, take: &mut Take<'_>) -> Result<PieceEnd> {
        let start = u64::from(number.unwrap_or(0)) * self.piece_bytes;
        let end = if number.is_some() { start + self.piece_bytes } else { u64::MAX };
        self.skip_to(start, take)?;
        let (mut bytes, mut scratch, mut lines) = (Vec::new(), String::new(), 0);
        while self.position < end {
            let len = self.next(&mut bytes).map_err(|cause| self.failed(cause))?;
            if len == 0 {
                return Ok(PieceEnd { lines, next: None });
            }
            let place = Place { file: 0, line: lines as u32 };
            match self.document(&bytes, &mut scratch).transpose() {
                // A carriage return by itself ends a line too, as it does for Python.
                Some(Ok(text))
                    if self.file.format == Format::Plain && self.options.kind == DocumentKind::Line =>
                {
                    for part in text.split('\r').filter(|part| !part.trim_ascii_start().is_empty()) {
                        take(Some((place, Ok(part))))?;
                    }
                }
                document => take(document.map(|document| (place, document)))?,
            }
            self.position += len;
            lines += 1;
        }
        Ok(PieceEnd { lines, next: Some(self.raw.stream_position().map_err(|cause| self.failed(cause))?) })
    }
}
