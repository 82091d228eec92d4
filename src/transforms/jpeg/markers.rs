//! The segments of a JPEG file.

use std::ops::Range;

pub(super) const BASELINE: u8 = 0xC0;
pub(super) const EXTENDED: u8 = 0xC1;
pub(super) const HUFFMAN_TABLES: u8 = 0xC4;
pub(super) const FIRST_RESTART: u8 = 0xD0;
pub(super) const START_OF_IMAGE: u8 = 0xD8;
pub(super) const END_OF_IMAGE: u8 = 0xD9;
pub(super) const START_OF_SCAN: u8 = 0xDA;
pub(super) const QUANTISATION_TABLES: u8 = 0xDB;
pub(super) const NUMBER_OF_LINES: u8 = 0xDC;
pub(super) const RESTART_INTERVAL: u8 = 0xDD;
pub(super) const JFIF: u8 = 0xE0;
pub(super) const EXIF: u8 = 0xE1;
pub(super) const PROFILE_OR_INDEX: u8 = 0xE2;
pub(super) const PHOTOSHOP: u8 = 0xED;
pub(super) const ADOBE: u8 = 0xEE;
pub(super) const LAST_APPLICATION: u8 = 0xEF;
pub(super) const COMMENT: u8 = 0xFE;

pub struct Segment<'a> {
    pub marker: u8,
    /// The segment's bytes in the file, from the marker on.
    pub place: Range<usize>,
    pub content: &'a [u8],
}

/// The segments up to and with the image's end marker. Coded pixels and stray bytes are passed over.
pub(super) fn segments(bytes: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    let mut place = 0;
    std::iter::from_fn(move || {
        // A stuffed zero, padding, a restart and the start of the image have no length.
        let is_marker = |pair: &[u8]| pair[0] == 0xFF && !matches!(pair[1], 0 | 1 | 0xD0..=0xD8 | 0xFF);
        place += bytes.get(place..)?.windows(2).position(is_marker)?;
        let (marker, start) = (bytes[place + 1], place);
        if marker == END_OF_IMAGE {
            place = bytes.len();
            return Some(Segment { marker, place: start..start + 2, content: &[] });
        }
        let length = u16::from_be_bytes(*bytes[place + 2..].first_chunk()?);
        place = start + 2 + usize::from(length.max(2));
        Some(Segment { marker, place: start..place, content: bytes.get(start + 4..place)? })
    })
}

/// The segments before the first scan.
pub fn headers(bytes: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    segments(bytes).take_while(|segment| segment.marker != START_OF_SCAN)
}
