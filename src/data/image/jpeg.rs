//! JPEG, decoded only as far down as it is needed.

use std::ops::Range;

use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus, ScanlineStatus};

use super::decoder::{Channel, Decoder, Fault, mapped};
use super::raster::{PIXEL, Raster, Size};
use crate::tensor::DType;

const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];

pub(super) struct Jpeg<'a> {
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
    has_its_end: bool,
}

fn reason(error: DecodeErrors) -> Fault {
    if error.is_recoverable_eof() {
        Fault::cut_short()
    } else {
        Fault::damaged(error.to_string().replace('"', ""))
    }
}

impl<'a> Jpeg<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, Fault> {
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
        Ok(Self { decoder, has_its_end: bytes.ends_with(&END_OF_IMAGE) })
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

    fn values(self: Box<Self>) -> Result<Raster, Fault> {
        let rows = 0..self.size().height;
        Ok(mapped(self.colours(rows)?, |[grey, ..]| [grey, 0, 0, 0]))
    }

    /// A file that may be cut short is read to its end, so that it fails whatever the crop.
    fn colours(mut self: Box<Self>, rows: Range<usize>) -> Result<Raster, Fault> {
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
            let status = match row < rows.start {
                true => session.skip_scanlines(rows.start - row),
                false => {
                    session.read_scanlines(&mut raster.bytes_mut()[row * stride..rows.end * stride], stride)
                }
            };
            if !matches!(status.map_err(reason)?, ScanlineReadStatus::RowsProcessed { rows: 1.. }) {
                return Err(Fault::cut_short());
            }
        }
        let goes_on = !self.has_its_end || rows.end == size.height;
        if goes_on && !matches!(session.finish().map_err(reason)?, ScanlineStatus::Complete) {
            return Err(Fault::cut_short());
        }
        Ok(raster)
    }
}
