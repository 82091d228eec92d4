//! PNG, WebP and BMP, whose colours the `image` crate decodes.

use std::io::Cursor;
use std::ops::Range;

use image::error::UnsupportedErrorKind;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::decoder::{Channel, DecodeError, Decoder, mapped, packed_sample, pixels};
use super::raster::{Raster, Region, Size};
use crate::tensor::DType;

/// The most bytes that a decoder may allocate, which are enough for four channels of 16 bits.
const MOST_BYTES: usize = 8 * Size::MAX_PIXELS;

impl From<ImageError> for DecodeError {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::IoError(cause) => cause.into(),
            ImageError::Unsupported(cause) => match cause.kind() {
                UnsupportedErrorKind::GenericFeature(feature) => Self::unsupported(feature),
                _ => Self::unsupported(cause),
            },
            _ => Self::damaged(error),
        }
    }
}

pub(super) struct ImageCrateDecoder<'a> {
    bytes: &'a [u8],
    format: ImageFormat,
    decoder: Box<dyn ImageDecoder + 'a>,
}

impl<'a> ImageCrateDecoder<'a> {
    pub fn open(bytes: &'a [u8], format: ImageFormat) -> Result<Self, DecodeError> {
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        let mut limits = Limits::default();
        limits.max_alloc = Some(MOST_BYTES as u64);
        reader.limits(limits);
        Ok(Self { bytes, format, decoder: Box::new(reader.into_decoder()?) })
    }

    fn rgb(self) -> Result<Raster, DecodeError> {
        Ok(Raster::of(self.size(), DynamicImage::from_decoder(self.decoder)?.into_rgba8().into_raw()))
    }
}

impl Decoder for ImageCrateDecoder<'_> {
    fn size(&self) -> Size {
        let (width, height) = self.decoder.dimensions();
        Size::new(height as usize, width as usize)
    }

    fn channel(&self) -> Option<Channel> {
        match self.format {
            ImageFormat::Png => png_channel(self.bytes),
            ImageFormat::Bmp => BmpPalette::of(self.bytes)?.channel(self.bytes),
            _ => None,
        }
    }

    fn colours(self: Box<Self>, _: &Region) -> Result<Raster, DecodeError> {
        self.rgb()
    }

    fn values(self: Box<Self>) -> Result<Raster, DecodeError> {
        match self.channel() {
            Some(Channel::Indices) if self.format == ImageFormat::Png => png_indices(self.bytes, self.size()),
            Some(Channel::Indices) => bmp_indices(self.bytes),
            Some(Channel::Bits) => Ok(mapped(self.rgb()?, |[grey, ..]| [grey & 1, 0, 0, 0])),
            Some(Channel::Grey(DType::U16)) => {
                let mut raster = Raster::new(self.size());
                let values = DynamicImage::from_decoder(self.decoder)?.into_luma16();
                for (pixel, &value) in pixels(&mut raster).iter_mut().zip(values.iter()) {
                    *pixel = u32::from(value).to_le_bytes();
                }
                Ok(raster)
            }
            _ => Ok(mapped(self.rgb()?, |[grey, ..]| [grey, 0, 0, 0])),
        }
    }
}

/// What a PNG's values mean. The decoder hides the stored bit depth and colour type, which have fixed places in
/// the file.
fn png_channel(bytes: &[u8]) -> Option<Channel> {
    match bytes.get(24..26)? {
        [_, 3] => Some(Channel::Indices),
        [1, 0] => Some(Channel::Bits),
        [16, 0] => Some(Channel::Grey(DType::U16)),
        [_, 0] => Some(Channel::Grey(DType::U8)),
        _ => None,
    }
}

fn png_indices(bytes: &[u8], size: Size) -> Result<Raster, DecodeError> {
    let decoder = png::Decoder::new_with_limits(Cursor::new(bytes), png::Limits { bytes: MOST_BYTES });
    let mut reader = decoder.read_info().map_err(DecodeError::damaged)?;
    let mut packed = vec![0; reader.output_buffer_size().unwrap_or_default()];
    let frame = reader.next_frame(&mut packed).map_err(DecodeError::damaged)?;
    if Size::new(frame.height as usize, frame.width as usize) != size {
        return Err(DecodeError::damaged("its first frame does not have the image's size"));
    }
    let mut raster = Raster::new(size);
    for (row, packed) in pixels(&mut raster).chunks_mut(size.width).zip(packed.chunks(frame.line_size)) {
        for (place, pixel) in row.iter_mut().enumerate() {
            *pixel = [packed_sample(packed, place, frame.bit_depth as usize), 0, 0, 0];
        }
    }
    Ok(raster)
}

/// Where a BMP file keeps its palette.
struct BmpPalette {
    place: Range<usize>,
    entry_bytes: usize,
}

impl BmpPalette {
    fn of(bytes: &[u8]) -> Option<Self> {
        let number = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
        let header = number(14)?;
        let (bits, used, entry_bytes) =
            if header == 12 { (*bytes.get(24)?, 0, 3) } else { (*bytes.get(28)?, number(46)?, 4) };
        if !(1..=8).contains(&bits) {
            return None;
        }
        let entries = if used == 0 { 1 << bits } else { used.min(256) };
        let place = 14 + header..14 + header + entries * entry_bytes;
        (place.end <= bytes.len()).then_some(Self { place, entry_bytes })
    }

    /// What a BMP's values mean. The format has no grey but by a palette, which Pillow recognises.
    fn channel(&self, bytes: &[u8]) -> Option<Channel> {
        let entries = bytes.get(self.place.clone())?.chunks(self.entry_bytes);
        let (channel, step) =
            if entries.len() == 2 { (Channel::Bits, 255) } else { (Channel::Grey(DType::U8), 1) };
        let is_grey = entries.enumerate().all(|(index, entry)| entry[..3] == [index as u8 * step; 3]);
        Some(if is_grey { channel } else { Channel::Indices })
    }
}

/// Decodes a BMP's indices. The decoder gives them only for plain rows of 8 bits, so it gets a palette that
/// changes nothing.
fn bmp_indices(bytes: &[u8]) -> Result<Raster, DecodeError> {
    let palette = BmpPalette::of(bytes).ok_or_else(DecodeError::cut_short)?;
    let mut bytes = bytes.to_vec();
    for (index, entry) in bytes[palette.place].chunks_mut(palette.entry_bytes).enumerate() {
        entry.fill(index as u8);
    }
    Ok(mapped(ImageCrateDecoder::open(&bytes, ImageFormat::Bmp)?.rgb()?, |[index, ..]| [index, 0, 0, 0]))
}
