//! Where each part of a batch lies in its memory.

use std::ops::Range;

use super::Layout;

/// Columns start on cache lines, which also suits every vector instruction.
const ALIGNMENT: usize = 64;

/// One contiguous array, with an entry for each sample.
#[derive(Clone, Copy, Debug)]
struct Column {
    start: usize,
    row_bytes: usize,
}

impl Column {
    #[inline]
    fn range(self, rows: Range<usize>) -> Range<usize> {
        self.start + rows.start * self.row_bytes..self.start + rows.end * self.row_bytes
    }
}

/// The offsets in a batch with room for `capacity` samples. First come the samples' indices, then a column
/// for each field, then a column of lengths for each padded field.
///
/// While the batch is built, each row of a padded field has room for the greatest length that the layout
/// allows. [`pad`](Self::pad) then closes the gaps.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub layout: Layout,
    pub capacity: usize,
    fields: Vec<Column>,
    /// Each field's column of lengths, if it is padded.
    lengths: Vec<Option<Column>>,
    size: usize,
}

impl Placement {
    pub fn new(layout: Layout, capacity: usize) -> Self {
        let mut size = capacity * size_of::<u64>();
        let mut add_column = |row_bytes| {
            let start = size.next_multiple_of(ALIGNMENT);
            size = start + capacity * row_bytes;
            Column { start, row_bytes }
        };
        let fields = layout.fields.iter().map(|field| add_column(field.bytes())).collect();
        let pads = layout.fields.iter().map(|field| field.pad.as_ref());
        let lengths = pads.map(|pad| pad.map(|_| add_column(size_of::<usize>()))).collect();
        Self { layout, capacity, fields, lengths, size }
    }

    /// The bytes that the whole batch takes.
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn index_range(rows: Range<usize>) -> Range<usize> {
        rows.start * size_of::<u64>()..rows.end * size_of::<u64>()
    }

    /// Records which samples the rows from `row` on hold.
    pub fn write_indices(bytes: &mut [u8], row: usize, indices: &[u64]) {
        bytes[Self::index_range(row..row + indices.len())].copy_from_slice(bytemuck::cast_slice(indices));
    }

    #[inline]
    pub(super) fn is_padded(&self, field: usize) -> bool {
        self.lengths[field].is_some()
    }

    /// The lengths of `rows` in a field, if it is padded.
    #[inline]
    pub(super) fn lengths<'a>(
        &self,
        bytes: &'a [u8],
        field: usize,
        rows: Range<usize>,
    ) -> Option<&'a [usize]> {
        Some(bytemuck::cast_slice(&bytes[self.lengths[field]?.range(rows)]))
    }

    /// Records a row's length in a padded field.
    pub(super) fn write_length(&self, bytes: &mut [u8], field: usize, row: usize, length: usize) {
        let column = self.lengths[field].expect("the field is padded");
        bytes[column.range(row..row + 1)].copy_from_slice(&length.to_ne_bytes());
    }

    /// The greatest length of the first `rows` in a field, if it is padded.
    pub(super) fn longest(&self, bytes: &[u8], field: usize, rows: usize) -> Option<usize> {
        Some(self.lengths(bytes, field, 0..rows)?.iter().copied().max().unwrap_or(0))
    }

    /// Where a row's values lie in a batch that is being built. In a padded field, its length must have been
    /// written.
    #[inline]
    pub(super) fn row_range(&self, bytes: &[u8], field: usize, row: usize) -> Range<usize> {
        let room = self.fields[field].range(row..row + 1);
        match self.lengths(bytes, field, row..row + 1) {
            Some(length) => room.start..room.start + length[0] * self.layout.fields[field].step_bytes(),
            None => room,
        }
    }

    /// Where a field lies in a finished batch of `rows` samples.
    pub(super) fn field_range(&self, bytes: &[u8], field: usize, rows: usize) -> Range<usize> {
        let mut column = self.fields[field];
        if let Some(longest) = self.longest(bytes, field, rows) {
            column.row_bytes = longest * self.layout.fields[field].step_bytes();
        }
        column.range(0..rows)
    }

    /// Finishes a batch of `rows` samples: moves the rows of each padded field together, and pads them to
    /// the longest.
    pub fn pad(&self, bytes: &mut [u8], rows: usize) {
        for (field, definition) in self.layout.fields.iter().enumerate() {
            let (Some(pad), Some(longest)) = (&definition.pad, self.longest(bytes, field, rows)) else {
                continue;
            };
            // A row never moves up, nor reaches into the room of a later one.
            let finished = Column { row_bytes: longest * definition.step_bytes(), ..self.fields[field] };
            for row in 0..rows {
                let (values, target) = (self.row_range(bytes, field, row), finished.range(row..row + 1));
                let padding = target.start + values.len()..target.end;
                bytes.copy_within(values, target.start);
                fill_with_copies(&mut bytes[padding], pad);
            }
        }
    }

    /// Moves `rows` samples of an unfinished batch from where `smaller` puts them to where `self` does.
    pub fn spread_from(&self, smaller: &Self, rows: usize, bytes: &mut [u8]) {
        for (old, new) in smaller.columns_from_the_end().zip(self.columns_from_the_end()) {
            bytes.copy_within(old.range(0..rows), new.start);
        }
    }

    fn columns_from_the_end(&self) -> impl Iterator<Item = &Column> {
        self.fields.iter().chain(self.lengths.iter().flatten()).rev()
    }
}

/// Fills `target`, which holds a whole number of elements, with `element`.
fn fill_with_copies(target: &mut [u8], element: &[u8]) {
    let Some(first) = target.get_mut(..element.len()) else { return };
    first.copy_from_slice(element);
    let mut filled = element.len();
    while filled < target.len() {
        let more = filled.min(target.len() - filled);
        target.copy_within(..more, filled);
        filled += more;
    }
}
