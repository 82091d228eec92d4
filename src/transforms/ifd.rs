//! The first directory of tags in a TIFF file, or in EXIF data, which has the same form.

/// The tags of a file's first image.
#[derive(Clone, Copy)]
pub(super) struct Directory<'a> {
    bytes: &'a [u8],
    entries: &'a [u8],
    pub is_big_endian: bool,
    /// The bytes of an offset or a count: 4, or 8 in BigTIFF.
    word: usize,
}

/// The values of one tag.
#[derive(Clone, Copy)]
pub(super) struct TagValues<'a> {
    pub bytes: &'a [u8],
    kind: u64,
    is_big_endian: bool,
}

/// The unsigned number in up to eight bytes.
pub(super) fn unsigned(bytes: &[u8], is_big_endian: bool) -> u64 {
    let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
    if is_big_endian { bytes.iter().fold(0, append) } else { bytes.iter().rev().fold(0, append) }
}

/// The bytes of one value of a field's type.
fn value_bytes(kind: u64) -> Option<usize> {
    match kind {
        1 | 2 | 6 | 7 => Some(1),
        3 | 8 => Some(2),
        4 | 9 | 11 | 13 => Some(4),
        5 | 10 | 12 | 16..=18 => Some(8),
        _ => None,
    }
}

impl<'a> Directory<'a> {
    /// Finds a file's first directory. One that is cut short keeps the entries that are whole.
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let (is_big_endian, word) = match bytes.first_chunk()? {
            b"II*\0" | b"II\0*" => (false, 4),
            b"MM\0*" | b"MM*\0" => (true, 4),
            b"II+\0" => (false, 8),
            b"MM\0+" => (true, 8),
            _ => return None,
        };
        let start = unsigned(bytes.get(word..2 * word)?, is_big_endian) as usize;
        let (count, rest) = bytes.get(start..)?.split_at_checked(if word == 4 { 2 } else { 8 })?;
        let length = (unsigned(count, is_big_endian) as usize).saturating_mul(4 + 2 * word);
        Some(Self { bytes, entries: &rest[..length.min(rest.len())], is_big_endian, word })
    }

    /// The values of a tag, or `None` if it is missing, is empty or lies outside the file.
    pub fn field(&self, tag: u16) -> Option<TagValues<'a>> {
        let number = |bytes| unsigned(bytes, self.is_big_endian);
        let entries = self.entries.chunks_exact(4 + 2 * self.word);
        entries.filter(|entry| number(&entry[..2]) == u64::from(tag)).find_map(|entry| {
            let (kind, (count, value)) = (number(&entry[2..4]), entry[4..].split_at(self.word));
            let length = (number(count) as usize).checked_mul(value_bytes(kind)?)?;
            let place = if length <= self.word { value } else { self.bytes.get(number(value) as usize..)? };
            let field = TagValues { bytes: place.get(..length)?, kind, is_big_endian: self.is_big_endian };
            (length > 0).then_some(field)
        })
    }

    /// The first value of a tag that holds whole numbers.
    pub fn whole(&self, tag: u16) -> Option<usize> {
        Some(self.field(tag)?.number(0)? as usize)
    }
}

impl TagValues<'_> {
    pub fn count(&self) -> usize {
        value_bytes(self.kind).map_or(0, |bytes| self.bytes.len() / bytes)
    }

    /// The value at `place`. Text has no numbers.
    pub fn number(&self, place: usize) -> Option<f64> {
        let bytes = self.bytes.chunks_exact(value_bytes(self.kind)?).nth(place)?;
        let number = |bytes| unsigned(bytes, self.is_big_endian);
        match self.kind {
            2 | 7 => None,
            5 | 10 => Some(number(&bytes[..4]) as f64 / number(&bytes[4..]) as f64),
            11 => Some(f32::from_bits(number(bytes) as u32).into()),
            12 => Some(f64::from_bits(number(bytes))),
            _ => Some(number(bytes) as f64),
        }
    }
}
