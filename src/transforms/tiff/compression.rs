//! From a TIFF strip or tile as it is stored to its rows of samples.

use std::borrow::Cow;
use std::io::Read;

use flate2::bufread::ZlibDecoder;
use weezl::{BitOrder, LzwStatus};

use super::fax::{self, Coding};
use crate::transforms::decoder::{DecodeError, zeroed};
use crate::transforms::ifd::Directory;
use crate::transforms::jpeg;
use crate::transforms::raster::Size;

const COMPRESSION: u16 = 259;
const FILL_ORDER: u16 = 266;
const GROUP_3_OPTIONS: u16 = 292;
const JPEG_TABLES: u16 = 347;

/// What is wanted of a tile.
#[derive(Clone, Copy)]
pub(super) struct TileShape {
    /// The rows that lie within the image.
    pub rows: usize,
    pub tile: Size,
    pub channels: usize,
    pub bits: usize,
}

impl TileShape {
    pub fn row_bytes(self) -> usize {
        (self.tile.width * self.channels * self.bits).div_ceil(8)
    }
}

#[derive(Clone, Copy)]
enum Method<'a> {
    None,
    Fax(Coding),
    Lzw,
    /// The tiles may share their tables.
    Jpeg {
        tables: Option<&'a [u8]>,
    },
    Deflate,
    PackBits,
}

#[derive(Clone, Copy)]
pub(super) struct Compression<'a> {
    method: Method<'a>,
    has_low_bits_first: bool,
}

fn unsupported(code: usize) -> DecodeError {
    let name = match code {
        6 => "old-style JPEG",
        33003 | 33005 | 34712 => "JPEG 2000",
        34676 | 34677 => "SGI Log",
        34887 => "LERC",
        34925 => "LZMA",
        50000 => "Zstandard",
        50001 => "WebP",
        50002 | 52546 => "JPEG XL",
        _ => return DecodeError::unsupported(format_args!("compression {code}")),
    };
    DecodeError::unsupported(format_args!("{name} compression"))
}

impl<'a> Compression<'a> {
    pub fn of(tags: &Directory<'a>) -> Result<Self, DecodeError> {
        let method = match tags.whole(COMPRESSION).unwrap_or(1) {
            1 => Method::None,
            2 => Method::Fax(Coding::Runs),
            3 if tags.whole(GROUP_3_OPTIONS).unwrap_or(0) & 1 == 0 => Method::Fax(Coding::Group3),
            3 => Method::Fax(Coding::Group3Mixed),
            4 => Method::Fax(Coding::Group4),
            5 => Method::Lzw,
            7 => Method::Jpeg { tables: tags.field(JPEG_TABLES).map(|tables| tables.bytes) },
            8 | 32946 => Method::Deflate,
            32773 => Method::PackBits,
            other => return Err(unsupported(other)),
        };
        Ok(Self { method, has_low_bits_first: tags.whole(FILL_ORDER) == Some(2) })
    }

    pub fn is_jpeg(self) -> bool {
        matches!(self.method, Method::Jpeg { .. })
    }

    /// Whether the predictor tag counts.
    pub fn has_predictor(self) -> bool {
        matches!(self.method, Method::Lzw | Method::Deflate)
    }

    /// Decompresses a tile. `rest` is the file from the tile's start on, and `length` is the tile's stated
    /// number of bytes.
    pub fn unpack(
        self,
        rest: &[u8],
        length: Option<usize>,
        shape: TileShape,
    ) -> Result<Vec<u8>, DecodeError> {
        let wanted = shape.rows * shape.row_bytes();
        let length = match self.method {
            Method::None => wanted,
            _ => length.ok_or_else(|| super::missing("strips' lengths"))?,
        };
        let mut stored = Cow::from(rest.get(..length).ok_or_else(DecodeError::cut_short)?);
        if self.has_low_bits_first && !self.is_jpeg() {
            stored = stored.iter().map(|byte| byte.reverse_bits()).collect();
        }
        let mut rows = zeroed(wanted)?;
        match self.method {
            Method::None => rows.copy_from_slice(&stored),
            Method::Fax(_) if shape.channels * shape.bits != 1 => {
                return Err(DecodeError::damaged("it has fax compression, but more than one bit a pixel"));
            }
            Method::Fax(coding) => fax::unpack(coding, &stored, shape.tile.width, &mut rows)?,
            Method::Lzw => lzw(&stored, &mut rows)?,
            Method::Jpeg { tables } => jpeg_tile(tables, &stored, shape, &mut rows)?,
            Method::Deflate => {
                let mut decoder = ZlibDecoder::new(&stored[..]);
                decoder.read_exact(&mut rows)?;
                // The checksum is compared on reading past the end.
                decoder.take(1).read_to_end(&mut Vec::new())?;
            }
            Method::PackBits => pack_bits(&stored, &mut rows).ok_or_else(DecodeError::cut_short)?,
        }
        Ok(rows)
    }
}

fn lzw(mut stored: &[u8], mut rows: &mut [u8]) -> Result<(), DecodeError> {
    let configuration = match stored {
        // Before version 6 of the format, the codes had their low bits first.
        [0, second, ..] if second & 1 == 1 => weezl::decode::Configuration::new(BitOrder::Lsb, 8),
        _ => weezl::decode::Configuration::with_tiff_size_switch(BitOrder::Msb, 8),
    };
    let mut decoder = configuration.with_yield_on_full_buffer(true).build();
    while !rows.is_empty() {
        let step = decoder.decode_bytes(stored, rows);
        (stored, rows) = (&stored[step.consumed_in..], &mut rows[step.consumed_out..]);
        let goes_on = matches!(step.status.map_err(DecodeError::damaged)?, LzwStatus::Ok);
        if !goes_on && !rows.is_empty() {
            return Err(DecodeError::cut_short());
        }
    }
    Ok(())
}

fn pack_bits(mut stored: &[u8], mut rows: &mut [u8]) -> Option<()> {
    while !rows.is_empty() {
        let (code, room) = (usize::from(*stored.split_off_first()?), rows.len());
        if code < 128 {
            let count = room.min(code + 1);
            rows.split_off_mut(..count)?.copy_from_slice(stored.split_off(..count)?);
        } else if code > 128 {
            rows.split_off_mut(..room.min(257 - code))?.fill(*stored.split_off_first()?);
        }
    }
    Some(())
}

fn jpeg_tile(
    tables: Option<&[u8]>,
    stored: &[u8],
    shape: TileShape,
    rows: &mut [u8],
) -> Result<(), DecodeError> {
    // The tables' end marker and the tile's start marker go.
    let whole = match tables.and_then(|tables| tables.strip_suffix(b"\xFF\xD9")) {
        Some(tables) => Cow::from([tables, stored.get(2..).unwrap_or_default()].concat()),
        None => Cow::from(stored),
    };
    let fits = |size: Size, channels| {
        (size.width, channels, shape.bits) == (shape.tile.width, shape.channels, 8)
            && (shape.rows..=shape.tile.height.next_multiple_of(16)).contains(&size.height)
    };
    rows.copy_from_slice(jpeg::samples(&whole, fits)?.get(..rows.len()).ok_or_else(DecodeError::cut_short)?);
    Ok(())
}
