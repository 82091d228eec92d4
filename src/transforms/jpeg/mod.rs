//! JPEG, decoded only as far down as it is needed. [`baseline`] takes ordinary files, zune-jpeg most others and
//! damaged ones, and [`rare`] the rest.

mod baseline;
mod frame;
mod markers;
mod rare;

use std::ops::Range;

use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus, ScanlineStatus};

use self::baseline::Outcome;
pub use self::baseline::PlainJpeg;
use self::frame::Frame;
pub(super) use self::markers::headers;
use self::markers::{END_OF_IMAGE, NUMBER_OF_LINES, START_OF_SCAN};
use self::rare::RareJpeg;
use super::decoder::{Channel, DecodeError, Decoder, mapped};
use super::raster::{PIXEL, Raster, Region, Size};
use crate::tensor::DType;

struct Jpeg<'a> {
    bytes: &'a [u8],
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
}

/// An ordinary JPEG, with its file for the decoder that judges damage.
struct Ordinary<'a> {
    bytes: &'a [u8],
    jpeg: PlainJpeg<'a>,
}

fn reason(error: DecodeErrors) -> DecodeError {
    match error {
        _ if error.is_recoverable_eof() => DecodeError::cut_short(),
        // The frame header has ruled out the other codings that the decoder lacks.
        DecodeErrors::Unsupported(_) => {
            DecodeError::unsupported("lossless coding with subsampling, CMYK or several scans")
        }
        _ => DecodeError::damaged(error.to_string().replace('"', "")),
    }
}

/// Chooses the decoder by what the headers say.
pub(super) fn open(bytes: &[u8]) -> Result<Box<dyn Decoder + '_>, DecodeError> {
    match PlainJpeg::open_ignoring_metadata(bytes) {
        Some(jpeg) => Ok(Box::new(Ordinary { bytes, jpeg })),
        None => open_any(bytes),
    }
}

/// Chooses among the decoders that take more than ordinary files.
fn open_any(bytes: &[u8]) -> Result<Box<dyn Decoder + '_>, DecodeError> {
    let Some(frame) = Frame::of(bytes) else { return Ok(Box::new(Jpeg::open(bytes)?)) };
    frame.check_support()?;
    if frame.components.len() == 2 {
        return Err(DecodeError::unsupported("2 components"));
    }
    if frame.has_usual_sampling()
        && frame.size.height > 0
        && !frame.is_lossless()
        && let Ok(jpeg) = Jpeg::open(bytes)
    {
        return Ok(Box::new(jpeg));
    }
    Ok(Box::new(RareJpeg::open(bytes, frame)?))
}

/// The components as they are stored, pixel by pixel, if their size and number are as `fits` wants them.
pub(super) fn samples(bytes: &[u8], fits: impl Fn(Size, usize) -> bool) -> Result<Vec<u8>, DecodeError> {
    let frame = Frame::of(bytes).ok_or_else(|| DecodeError::damaged("a strip or tile is no JPEG"))?;
    frame.check_support()?;
    if !frame.has_usual_sampling() {
        return Err(DecodeError::unsupported("JPEG compression with rare sampling factors"));
    }
    if !fits(frame.size, frame.components.len()) {
        return Err(DecodeError::damaged("a strip or tile has the wrong size"));
    }
    let mut decoder = Jpeg::open(bytes)?.decoder;
    if let Some(stored) = decoder.input_colorspace() {
        decoder.set_options(decoder.options().jpeg_set_out_colorspace(stored));
    }
    decoder.decode().map_err(reason)
}

fn grey_values(decoder: Box<impl Decoder>) -> Result<Raster, DecodeError> {
    let whole = Region::whole(decoder.size());
    Ok(mapped(decoder.colours(&whole)?, |[grey, ..]| [grey, 0, 0, 0]))
}

impl Decoder for Ordinary<'_> {
    fn size(&self) -> Size {
        self.jpeg.size()
    }

    fn channel(&self) -> Option<Channel> {
        self.jpeg.is_grey().then_some(Channel::Grey(DType::U8))
    }

    fn colours(self: Box<Self>, region: &Region) -> Result<Raster, DecodeError> {
        let (mut raster, outcome) = self.jpeg.decode_leniently(region);
        let Outcome::Damaged { first_row } = outcome else { return Ok(raster) };
        // The other decoder may get past the damage. The rows above it stay as a region that ends there has them.
        let mut rest = open_any(self.bytes)?.colours(region)?;
        let start = PIXEL * first_row * self.size().width;
        raster.bytes_mut()[start..].copy_from_slice(&rest.bytes_mut()[start..]);
        Ok(raster)
    }

    fn values(self: Box<Self>) -> Result<Raster, DecodeError> {
        grey_values(self)
    }
}

impl<'a> Jpeg<'a> {
    fn open(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let options = DecoderOptions::default().set_max_width(1 << 16).set_max_height(1 << 16);
        // Stray bytes between headers are common and harmless.
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
        decoder.decode_headers().map_err(reason)?;
        // The decoder adds no fourth byte to an image that is stored as RGB.
        let is_rgb = decoder.input_colorspace() == Some(ColorSpace::RGB);
        let options =
            options.jpeg_set_out_colorspace(if is_rgb { ColorSpace::RGB } else { ColorSpace::RGBA });
        // In the pixels, leniency would fill what is damaged with grey.
        decoder.set_options(options.set_strict_mode(true));
        Ok(Self { bytes, decoder })
    }

    /// Decodes at least `rows` of the image.
    fn read(&mut self, rows: Range<usize>) -> Result<Raster, DecodeError> {
        self.read_rows(rows).map_err(|error| {
            let scans = markers::segments(self.bytes).filter(|segment| segment.marker == START_OF_SCAN);
            let limit = self.decoder.options().jpeg_get_max_scans();
            if scans.count() > limit {
                DecodeError::unsupported(format_args!("over {limit} scans"))
            } else {
                error
            }
        })
    }

    /// Runs the decoder. A file that may be cut short is read to its end, so that it fails whatever the crop.
    fn read_rows(&mut self, rows: Range<usize>) -> Result<Raster, DecodeError> {
        let size = self.size();
        if self.decoder.output_colorspace() == Some(ColorSpace::RGB) {
            return Ok(Raster::from_rgb(size, &self.decoder.decode().map_err(reason)?, rows));
        }
        let (mut raster, stride) = (Raster::new(size), PIXEL * size.width);
        let mut session = self.decoder.scanline_output();
        session.start().map_err(reason)?;
        while let row = session.output_scanline()
            && row < rows.end
        {
            let status = if row < rows.start {
                session.skip_scanlines(rows.start - row)
            } else {
                session.read_scanlines(&mut raster.bytes_mut()[row * stride..rows.end * stride], stride)
            };
            if !matches!(status.map_err(reason)?, ScanlineReadStatus::RowsProcessed { rows: 1.. }) {
                return Err(DecodeError::cut_short());
            }
        }
        let goes_on = !self.bytes.ends_with(&[0xFF, END_OF_IMAGE]) || rows.end == size.height;
        if goes_on && !matches!(session.finish().map_err(reason)?, ScanlineStatus::Complete) {
            return Err(DecodeError::cut_short());
        }
        Ok(raster)
    }
}

impl Decoder for Jpeg<'_> {
    fn size(&self) -> Size {
        let (width, height) = self.decoder.dimensions().unwrap_or_default();
        Size::new(height, width)
    }

    fn channel(&self) -> Option<Channel> {
        (self.decoder.input_colorspace() == Some(ColorSpace::Luma)).then_some(Channel::Grey(DType::U8))
    }

    fn colours(mut self: Box<Self>, region: &Region) -> Result<Raster, DecodeError> {
        let result = self.read(region.rows.clone());
        // A marker may state the height again after the first scan, where the decoder takes it for damage.
        if result.is_err()
            && markers::segments(self.bytes).any(|segment| segment.marker == NUMBER_OF_LINES)
            && let Some(frame) = Frame::of(self.bytes)
        {
            return Box::new(RareJpeg::open(self.bytes, frame)?).colours(region);
        }
        result
    }

    fn values(self: Box<Self>) -> Result<Raster, DecodeError> {
        grey_values(self)
    }
}
