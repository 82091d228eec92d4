//! The first image of a TIFF file, in strips or in tiles.
//!
//! The `tiff` crate reads no palette, CIELAB or Group 3 fax, all of which Pillow writes. So this module
//! lays out the pixels itself, and leaves only the decompression to libraries.

mod compression;
mod fax;
mod samples;

use self::compression::{Compression, TileShape};
use self::samples::{ColourModel, Predictor, SampleStorage};
use super::colour;
use super::decoder::{Channel, DecodeError, Decoder, pixels, zeroed};
use super::ifd::{Directory, TagValues};
use super::raster::{Raster, Region, Size};

const WIDTH: u16 = 256;
const HEIGHT: u16 = 257;
const STRIP_OFFSETS: u16 = 273;
const ROWS_PER_STRIP: u16 = 278;
const STRIP_LENGTHS: u16 = 279;
const PLANAR_CONFIGURATION: u16 = 284;
const TILE_WIDTH: u16 = 322;
const TILE_HEIGHT: u16 = 323;
const TILE_OFFSETS: u16 = 324;
const TILE_LENGTHS: u16 = 325;

pub(super) struct Tiff<'a> {
    bytes: &'a [u8],
    size: Size,
    /// The size of a tile. A strip is a tile as wide as the image.
    tile: Size,
    offsets: TagValues<'a>,
    lengths: Option<TagValues<'a>>,
    /// 1, or the number of channels if each has tiles of its own.
    planes: usize,
    compression: Compression<'a>,
    predictor: Predictor,
    storage: SampleStorage,
    colour_model: ColourModel,
}

fn missing(what: &str) -> DecodeError {
    DecodeError::damaged(format_args!("it is cut short, or does not state its {what}"))
}

fn is_planar(tags: &Directory) -> bool {
    tags.whole(PLANAR_CONFIGURATION) == Some(2)
}

impl<'a> Tiff<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let tags = Directory::first(bytes).ok_or_else(DecodeError::cut_short)?;
        let size = tags.whole(HEIGHT).zip(tags.whole(WIDTH)).ok_or_else(|| missing("size"))?;
        let size = Size::new(size.0, size.1);
        let (tile, lengths) = match tags.whole(TILE_HEIGHT).zip(tags.whole(TILE_WIDTH)) {
            Some((height, width)) => (Size::new(height, width), tags.field(TILE_LENGTHS)),
            None => {
                let rows = tags.whole(ROWS_PER_STRIP).filter(|&rows| rows > 0).unwrap_or(size.height);
                (Size::new(rows.min(size.height), size.width), None)
            }
        };
        let offsets = tags.field(TILE_OFFSETS).or_else(|| tags.field(STRIP_OFFSETS));
        let (compression, storage) = (Compression::of(&tags)?, SampleStorage::of(&tags)?);
        Ok(Self {
            bytes,
            size,
            tile,
            offsets: offsets.ok_or_else(|| missing("strips or tiles"))?,
            lengths: lengths.or_else(|| tags.field(STRIP_LENGTHS)),
            planes: if is_planar(&tags) { storage.channels } else { 1 },
            predictor: if compression.has_predictor() { Predictor::of(&tags)? } else { Predictor::None },
            colour_model: ColourModel::of(&tags, storage, compression.is_jpeg())?,
            compression,
            storage,
        })
    }

    /// The number of tiles down and across. Tiles may jut out of the image, but not without bound.
    fn grid(&self) -> Result<(usize, usize), DecodeError> {
        let tile = self
            .tile
            .checked()
            .map_err(|_| DecodeError::damaged(format_args!("its tiles are {}", self.tile)))?;
        let (down, across) = (self.size.height.div_ceil(tile.height), self.size.width.div_ceil(tile.width));
        if down * across * tile.height * tile.width > 2 * Size::MAX_PIXELS {
            return Err(DecodeError::damaged(format_args!("its tiles are {tile}")));
        }
        Ok((down, across))
    }

    /// The first rows of a tile, decompressed.
    fn unpack(&self, number: usize, shape: TileShape) -> Result<Vec<u8>, DecodeError> {
        let offset = self.offsets.number(number).ok_or_else(|| missing("strips or tiles"))? as usize;
        let length = self.lengths.and_then(|lengths| lengths.number(number)).map(|length| length as usize);
        if (offset, length) == (0, Some(0)) {
            return Err(DecodeError::unsupported("strips or tiles that are left out"));
        }
        self.compression.unpack(self.bytes.get(offset..).ok_or_else(DecodeError::cut_short)?, length, shape)
    }

    /// Grey values or indices if it has them, and otherwise colours.
    fn read(&self) -> Result<Raster, DecodeError> {
        let ((down, across), Self { size, tile, storage, .. }) = (self.grid()?, self);
        let channels = storage.channels / self.planes;
        let mut raster = Raster::new(*size);
        for number in 0..down * across {
            let (top, left) = (number / across * tile.height, number % across * tile.width);
            let (height, width) = (tile.height.min(size.height - top), tile.width.min(size.width - left));
            let shape = TileShape { rows: height, tile: *tile, channels, bits: storage.bits };
            let planes = (0..self.planes).map(|plane| self.unpack(plane * down * across + number, shape));
            let mut planes = planes.collect::<Result<Vec<_>, _>>()?;
            let mut samples =
                planes.iter().map(|_| zeroed(width * channels)).collect::<Result<Vec<_>, _>>()?;
            for row in 0..height {
                for (plane, samples) in planes.iter_mut().zip(&mut samples) {
                    let bytes = &mut plane[row * shape.row_bytes()..][..shape.row_bytes()];
                    storage.read_row(bytes, channels, self.predictor, samples);
                }
                let row = &mut pixels(&mut raster)[(top + row) * size.width + left..][..width];
                for (place, pixel) in row.iter_mut().enumerate() {
                    *pixel = match &samples[..] {
                        [samples] => {
                            self.colour_model.pixel(*storage, |channel| samples[place * channels + channel])
                        }
                        planes => self.colour_model.pixel(*storage, |channel| planes[channel][place]),
                    };
                }
            }
        }
        Ok(raster)
    }
}

impl Decoder for Tiff<'_> {
    fn size(&self) -> Size {
        self.size
    }

    fn channel(&self) -> Option<Channel> {
        self.colour_model.channel().filter(|_| self.storage.channels == 1)
    }

    fn colours(self: Box<Self>, _: &Region) -> Result<Raster, DecodeError> {
        Ok(match &self.colour_model {
            ColourModel::Indices(palette) => colour::from_indices(self.read()?, palette),
            ColourModel::Grey { channel, .. } => colour::from_grey(self.read()?, *channel),
            _ => self.read()?,
        })
    }

    fn values(self: Box<Self>) -> Result<Raster, DecodeError> {
        let mut values = self.read()?;
        if self.storage.is_unsigned_32() && pixels(&mut values).iter().any(|value| value[3] > 127) {
            return Err(DecodeError::unsupported("unsigned values of 2147483648 or more"));
        }
        Ok(values)
    }
}
