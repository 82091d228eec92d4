//! Valid JPEG files that the usual decoder cannot take as they are.

use std::ops::Range;

use jpeg_decoder::{ColorTransform, Error};
use zune_jpeg::zune_core::colorspace::ColorSpace;

use super::frame::{Frame, is_frame};
use super::markers::{self, ADOBE, END_OF_IMAGE, JFIF, NUMBER_OF_LINES, START_OF_SCAN, Segment};
use super::{Jpeg, grey_values, reason};
use crate::tensor::DType;
use crate::transforms::colour;
use crate::transforms::decoder::{Channel, DecodeError, Decoder, mapped};
use crate::transforms::raster::{Raster, Region, Size};

pub(super) struct RareJpeg {
    /// The file, as `plain` rewrites it.
    bytes: Vec<u8>,
    size: Size,
    is_grey: bool,
}

impl From<Error> for DecodeError {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported(feature) => Self::unsupported(format_args!("{feature:?}")),
            Error::Io(cause) => cause.into(),
            _ => Self::damaged(error),
        }
    }
}

fn is_jfif(segment: &Segment) -> bool {
    segment.marker == JFIF && segment.content.starts_with(b"JFIF\0") && segment.content.len() >= 14
}

/// The code by which Adobe's segment states the colour space.
fn adobe_transform(segment: &Segment) -> Option<u8> {
    let is_adobe = segment.marker == ADOBE && segment.content.starts_with(b"Adobe");
    segment.content.get(11).copied().filter(|_| is_adobe)
}

/// Rewrites a file with its height in the frame header, and without what says nothing about its pixels.
fn plain(bytes: &[u8], size: Size) -> Vec<u8> {
    let (mut plain, mut segments) = (b"\xFF\xD8".to_vec(), markers::segments(bytes).peekable());
    while let Some(segment) = segments.next() {
        let is_remark = matches!(segment.marker, 0xE0..=0xFE | NUMBER_OF_LINES);
        if is_remark && !is_jfif(&segment) && adobe_transform(&segment).is_none() {
            continue;
        }
        let end = match segment.marker {
            START_OF_SCAN => segments.peek().map_or(bytes.len(), |next| next.place.start),
            _ => segment.place.end,
        };
        let start = plain.len();
        plain.extend(&bytes[segment.place.start..end]);
        if is_frame(segment.marker)
            && let [_, _, _, _, _, high, low, _, _, count, _, factors, ..] = &mut plain[start..]
        {
            [*high, *low] = (size.height as u16).to_be_bytes();
            // The factors of a single component change nothing in its coding.
            if *count == 1 {
                *factors = 0x11;
            }
        }
    }
    plain
}

impl RareJpeg {
    pub fn open(bytes: &[u8], frame: Frame) -> Result<Self, DecodeError> {
        let mut size = frame.size;
        if size.height == 0 {
            let lines = markers::segments(bytes).find(|segment| segment.marker == NUMBER_OF_LINES);
            let lines = lines.and_then(|lines| lines.content.first_chunk());
            size.height =
                u16::from_be_bytes(*lines.ok_or_else(|| DecodeError::damaged("it states no height"))?).into();
        }
        let bytes = plain(bytes, size);
        // A damaged header is an error now, before anyone relies on the size.
        if frame.has_usual_sampling() {
            Jpeg::open(&bytes)?;
        }
        Ok(Self { bytes, size, is_grey: frame.components.len() == 1 })
    }

    /// The colour space, by the rules of libjpeg.
    fn colour_space(&self, frame: Frame) -> ColorTransform {
        let adobe = markers::headers(&self.bytes).find_map(|segment| adobe_transform(&segment));
        match (frame.components, adobe) {
            ([_, _, _, _], None | Some(0)) => ColorTransform::CMYK,
            ([_, _, _, _], _) => ColorTransform::YCCK,
            _ if markers::headers(&self.bytes).any(|segment| is_jfif(&segment)) => ColorTransform::YCbCr,
            (_, Some(0)) | ([[b'R', ..], [b'G', ..], [b'B', ..]], None) => ColorTransform::RGB,
            (_, None) if frame.is_lossless() => ColorTransform::RGB,
            _ => ColorTransform::YCbCr,
        }
    }

    /// Decodes a lossless image, which the usual decoder gives only whole.
    fn decode_lossless(&self, frame: Frame, rows: Range<usize>) -> Result<Raster, DecodeError> {
        let mut decoder = Jpeg::open(&self.bytes)?.decoder;
        // Asked for the colour space that it takes the file to have, the decoder converts nothing.
        let stored = decoder.input_colorspace().filter(|_| self.colour_space(frame) == ColorTransform::RGB);
        let wanted = stored.filter(|_| frame.components.len() == 3).unwrap_or(ColorSpace::RGB);
        decoder.set_options(decoder.options().jpeg_set_out_colorspace(wanted));
        Ok(Raster::from_rgb(self.size, &decoder.decode().map_err(reason)?, rows))
    }

    /// Decodes with the slower `jpeg-decoder`, which knows all sampling factors.
    fn decode_slowly(&self, frame: Frame, rows: Range<usize>) -> Result<Raster, DecodeError> {
        // Only after this segment does the decoder supply the standard Huffman tables to a file without any.
        const MOTION_JPEG: &[u8] = b"\xFF\xD8\xFF\xE0\0\x07AVI1\0";
        let body = self.bytes[2..].strip_suffix(&[0xFF, END_OF_IMAGE]).ok_or_else(DecodeError::cut_short)?;
        // The decoder would fill a scan that ends early with zeros. It fails on these ones, which are no code.
        let guarded = [MOTION_JPEG, body, &[0xFF, 0].repeat(8), &[0xFF, END_OF_IMAGE]].concat();
        let mut decoder = jpeg_decoder::Decoder::new(&guarded[..]);
        decoder.set_color_transform(self.colour_space(frame));
        let samples = decoder.decode()?;
        if samples.len() != frame.components.len() * self.size.height * self.size.width {
            return Err(DecodeError::cut_short());
        }
        Ok(match frame.components.len() {
            4 => mapped(Raster::of(self.size, samples), colour::from_cmyk),
            _ => Raster::from_rgb(self.size, &samples, rows),
        })
    }
}

impl Decoder for RareJpeg {
    fn size(&self) -> Size {
        self.size
    }

    fn channel(&self) -> Option<Channel> {
        self.is_grey.then_some(Channel::Grey(DType::U8))
    }

    fn colours(self: Box<Self>, region: &Region) -> Result<Raster, DecodeError> {
        let rows = region.rows.clone();
        match Frame::of(&self.bytes) {
            Some(frame) if frame.is_lossless() => self.decode_lossless(frame, rows),
            Some(frame) if !frame.has_usual_sampling() => self.decode_slowly(frame, rows),
            _ => Jpeg::open(&self.bytes)?.read(rows),
        }
    }

    fn values(self: Box<Self>) -> Result<Raster, DecodeError> {
        grey_values(self)
    }
}
