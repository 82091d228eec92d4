//! Reads rows of one leaf, and passes over the pages between them.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};

use parquet::basic::Encoding;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};

use super::pages::{Chunk, PageLocation, Pages, too_few_rows};
use super::scalar::Leaf;
use super::values::LeafValues;

/// The number of levels that are decoded at once, roughly. Levels take more memory than the values.
const STEP_LEVELS: usize = 1 << 18;

/// Whole rows of one leaf.
#[derive(Default)]
pub(super) struct LeafRows {
    /// The definition level of each value, null and empty list: how many of its optional and repeated ancestors
    /// are there.
    pub defined: Vec<i16>,
    /// The repetition level beside each definition level: the depth of the list that it continues. A row starts
    /// at 0.
    pub repeated: Vec<i16>,
    pub values: LeafValues,
}

/// Hands the library the pages that are sent to it. Each seems to hold whole rows, so that the rest of an
/// earlier row is a record of its own.
pub(super) struct PageFeed(Receiver<Page>);

impl PageFeed {
    pub fn new() -> (Sender<Page>, Box<Self>) {
        let (sender, pages) = mpsc::channel();
        (sender, Box::new(Self(pages)))
    }
}

impl PageReader for PageFeed {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.0.try_recv().ok() {
            // The library would take memory for all that a damaged header claims.
            Some(Page::DictionaryPage { buf, num_values, .. }) if num_values as usize > 8 * buf.len() + 1 => {
                Err(ParquetError::General("its dictionary is damaged".into()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        Ok(Some(PageMetadata { num_rows: None, num_levels: None, is_dict: false }))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page()?;
        Ok(())
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        Ok(true)
    }
}

impl Iterator for PageFeed {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}

/// Goes forward through a chunk. It must not be used after a failure.
pub(super) struct Cursor<'a> {
    chunk: Chunk<'a>,
    leaf: &'a Leaf,
    reader: ColumnReader,
    feed: Sender<Page>,
    has_dictionary: bool,
    /// The number of the page that the reader is in.
    page: Option<usize>,
    /// The records of the current page that the reader has not reached.
    left: Range<usize>,
}

impl<'a> Cursor<'a> {
    pub fn new(chunk: Chunk<'a>, leaf: &'a Leaf) -> Self {
        let (feed, pages) = PageFeed::new();
        let reader = get_column_reader(chunk.about.column_descr_ptr(), pages);
        Self { chunk, leaf, reader, feed, has_dictionary: false, page: None, left: 0..0 }
    }

    fn has_lists(&self) -> bool {
        self.chunk.about.column_descr().max_rep_level() > 0
    }

    /// Where the rows end that are read together with `row`, in a chunk of `all` rows. They depend on the
    /// same pages, so damage to one page spoils no row of another.
    pub fn step_end(&self, pages: &mut Pages, row: usize, all: usize) -> Result<usize> {
        let (_, page) = pages.of_row(self.chunk, row)?;
        let row_levels = (self.chunk.about.num_values() as usize / all).max(1);
        // The last row may go on in the next page.
        let end = (page.rows.end - usize::from(self.has_lists())).min(row + STEP_LEVELS / row_levels);
        Ok(end.max(row + 1))
    }

    /// Reads `rows`, which all start in one page.
    pub fn read(&mut self, pages: &mut Pages, rows: Range<usize>) -> Result<LeafRows> {
        let mut batch = LeafRows::default();
        let (mut number, page) = pages.of_row(self.chunk, rows.start)?;
        self.enter(pages, number, &page)?;
        self.skip(rows.start - page.rows.start + usize::from(page.continues) - self.left.start)?;
        self.take(rows.len(), &mut batch)?;
        while self.has_lists()
            && self.left.is_empty()
            && let Some(next) = pages.get(self.chunk, number + 1)?.filter(|next| next.continues)
        {
            number += 1;
            self.enter(pages, number, &next)?;
            self.take(1, &mut batch)?;
        }
        if self.has_lists() && batch.repeated.iter().filter(|&&level| level == 0).count() != rows.len() {
            return Err(too_few_rows());
        }
        Ok(batch)
    }

    fn enter(&mut self, pages: &Pages, number: usize, place: &PageLocation) -> Result<()> {
        if self.page == Some(number) {
            return Ok(());
        }
        self.skip(self.left.len())?;
        let page = self.chunk.page(&place.bytes)?;
        // Writers give up a dictionary once it is large, and most pages then do without it.
        if !self.has_dictionary
            && matches!(page.encoding(), Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY)
        {
            let lost = || ParquetError::General("its dictionary is missing".into());
            let _ = self.feed.send(self.chunk.page(pages.dictionary.as_ref().ok_or_else(lost)?)?);
            self.has_dictionary = true;
        }
        let _ = self.feed.send(page);
        (self.page, self.left) = (Some(number), 0..place.rows.len() + usize::from(place.continues));
        Ok(())
    }

    fn skip(&mut self, records: usize) -> Result<()> {
        let skipped = match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => reader.skip_records(records),
            ColumnReader::Int32ColumnReader(reader) => reader.skip_records(records),
            ColumnReader::Int64ColumnReader(reader) => reader.skip_records(records),
            ColumnReader::Int96ColumnReader(reader) => reader.skip_records(records),
            ColumnReader::FloatColumnReader(reader) => reader.skip_records(records),
            ColumnReader::DoubleColumnReader(reader) => reader.skip_records(records),
            ColumnReader::ByteArrayColumnReader(reader) => reader.skip_records(records),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => reader.skip_records(records),
        };
        self.left.start += records;
        if skipped? == records { Ok(()) } else { Err(too_few_rows()) }
    }

    fn take(&mut self, records: usize, batch: &mut LeafRows) -> Result<()> {
        let LeafRows { defined, repeated, values } = batch;
        let (leaf, wanted) = (self.leaf, ReadRequest { records, defined, repeated });
        match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => values.add_plain(&wanted.read(reader)?),
            ColumnReader::Int32ColumnReader(reader) => values.add_integers(leaf, &wanted.read(reader)?),
            ColumnReader::Int64ColumnReader(reader) => values.add_integers(leaf, &wanted.read(reader)?),
            ColumnReader::Int96ColumnReader(reader) => values.add_instants(&wanted.read(reader)?),
            ColumnReader::FloatColumnReader(reader) => values.add_plain(&wanted.read(reader)?),
            ColumnReader::DoubleColumnReader(reader) => values.add_plain(&wanted.read(reader)?),
            ColumnReader::ByteArrayColumnReader(reader) => values.add_strings(leaf, &wanted.read(reader)?),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                values.add_strings(leaf, &wanted.read(reader)?)
            }
        }
        self.left.start += records;
        Ok(())
    }
}

/// A number of records to read, and where their levels go.
struct ReadRequest<'a> {
    records: usize,
    defined: &'a mut Vec<i16>,
    repeated: &'a mut Vec<i16>,
}

impl ReadRequest<'_> {
    fn read<T: DataType>(self, reader: &mut ColumnReaderImpl<T>) -> Result<Vec<T::T>> {
        let (mut values, before) = (Vec::new(), self.defined.len());
        let (records, _, levels) =
            reader.read_records(self.records, Some(self.defined), Some(self.repeated), &mut values)?;
        if records != self.records {
            return Err(too_few_rows());
        }
        // Levels that can only be 0 are not stored.
        self.defined.resize(before + levels, 0);
        self.repeated.resize(before + levels, 0);
        Ok(values)
    }
}
