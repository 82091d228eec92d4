//! PPM, PGM and PBM, in bytes or in text, and grey PFM. Values are rounded exactly as Pillow rounds them.

use std::ops::Range;
use std::str::FromStr;

use super::colour;
use super::decoder::{Channel, Decoder, Fault, packed_sample, pixels, zeroed};
use super::ifd::unsigned;
use super::raster::{Pixel, Raster, Size};
use crate::tensor::DType;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Bits,
    Grey { white: u16 },
    Colour { white: u16 },
    Floats { is_big_endian: bool },
}

pub(super) struct Pnm<'a> {
    kind: Kind,
    is_text: bool,
    size: Size,
    /// The byte between the header and `body`.
    separator: u8,
    body: &'a [u8],
}

/// What is left of a header, or of pixels in text.
struct Words<'a>(&'a [u8]);

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

impl<'a> Words<'a> {
    fn take_while(&mut self, belongs: impl Fn(u8) -> bool) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.iter().take_while(|&&byte| belongs(byte)).count());
        taken
    }

    fn skip_comment(&mut self) -> bool {
        self.0.starts_with(b"#") && !self.take_while(|byte| byte != b'\n' && byte != b'\r').is_empty()
    }

    fn skip_spaces(&mut self) {
        while !self.take_while(is_space).is_empty() || self.skip_comment() {}
    }

    fn number<T: FromStr>(&mut self) -> Option<T> {
        self.skip_spaces();
        str::from_utf8(self.take_while(|byte| !is_space(byte) && byte != b'#')).ok()?.parse().ok()
    }

    /// Bits need no space between them.
    fn bit(&mut self) -> Option<u16> {
        self.skip_spaces();
        let digit = self.0.split_off_first()?;
        matches!(digit, b'0' | b'1').then(|| (digit - b'0').into())
    }
}

/// The header is text, and other text can start like one. So what follows it must fit too.
pub(super) fn is_image(bytes: &[u8]) -> bool {
    let Some(image) = Pnm::open(bytes) else { return false };
    if image.is_text {
        let mut words = Words(image.body);
        words.skip_spaces();
        let start = words.0.iter().take(64).take_while(|&&byte| byte != b'#');
        return !words.0.is_empty() && start.copied().all(|byte| byte.is_ascii_digit() || is_space(byte));
    }
    let spare = image.body.len().checked_sub(image.row_bytes().saturating_mul(image.size.height));
    matches!(image.separator, b'\n' | b'\r') || matches!(spare, Some(0 | 1))
}

impl<'a> Pnm<'a> {
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let [b'P', magic, b' ' | b'\t'..=b'\r', rest @ ..] = bytes else { return None };
        let mut words = Words(rest);
        let (width, height): (u32, u32) = (words.number()?, words.number()?);
        let kind = match magic {
            b'1' | b'4' => Kind::Bits,
            b'2' | b'5' => Kind::Grey { white: words.number().filter(|&white| white > 0)? },
            b'3' | b'6' => Kind::Colour { white: words.number().filter(|&white| white > 0)? },
            b'f' => Kind::Floats { is_big_endian: words.number::<f64>()? > 0.0 },
            _ => return None,
        };
        words.skip_comment();
        let (&separator, body) = words.0.split_first()?;
        let size = Size::new(height as usize, width as usize);
        Some(Self { kind, is_text: matches!(magic, b'1'..=b'3'), size, separator, body })
    }

    fn row_bytes(&self) -> usize {
        let sample_bytes = |white| if white > 255 { 2 } else { 1 };
        match self.kind {
            Kind::Bits => self.size.width.div_ceil(8),
            Kind::Grey { white } => self.size.width * sample_bytes(white),
            Kind::Colour { white } => self.size.width * 3 * sample_bytes(white),
            Kind::Floats { .. } => self.size.width * 4,
        }
    }

    /// The samples of the next row, as they are stored.
    fn read_row(&self, rest: &mut Words, samples: &mut [u32]) -> Result<(), Fault> {
        if self.is_text {
            for sample in samples {
                rest.skip_spaces();
                if rest.0.is_empty() {
                    return Err(Fault::cut_short());
                }
                let number = if self.kind == Kind::Bits { rest.bit() } else { rest.number() };
                *sample = number.ok_or_else(|| Fault::damaged("a pixel is not a number in range"))?.into();
            }
            return Ok(());
        }
        let row = rest.0.split_off(..self.row_bytes()).ok_or_else(Fault::cut_short)?;
        let (bytes, is_big_endian) =
            (row.len() / samples.len(), self.kind != Kind::Floats { is_big_endian: false });
        for (place, sample) in samples.iter_mut().enumerate() {
            *sample = match self.kind {
                Kind::Bits => packed_sample(row, place, 1).into(),
                _ => unsigned(&row[place * bytes..][..bytes], is_big_endian) as u32,
            };
        }
        Ok(())
    }

    /// Values, or colours if it has no `channel`.
    fn read(&self) -> Result<Raster, Fault> {
        let (channels, levels) = match self.kind {
            Kind::Bits => (1, vec![1, 0]),
            Kind::Grey { white } => (1, levels(white, if white > 255 { 65535.0 } else { 255.0 })),
            Kind::Colour { white } => (3, levels(white, 255.0)),
            Kind::Floats { .. } => (1, Vec::new()),
        };
        let level = |sample: u32| {
            levels.get(sample as usize).copied().ok_or_else(|| Fault::damaged("a pixel is above the maximum"))
        };
        let (mut raster, mut rest) = (Raster::new(self.size), Words(self.body));
        let mut samples = zeroed(channels * self.size.width)?;
        let Size { height, width } = self.size;
        for row in 0..height {
            self.read_row(&mut rest, &mut samples)?;
            // PFM starts at the bottom.
            let row = if matches!(self.kind, Kind::Floats { .. }) { height - 1 - row } else { row };
            let row: &mut [Pixel] = &mut pixels(&mut raster)[row * width..][..width];
            for (pixel, samples) in row.iter_mut().zip(samples.chunks(channels)) {
                *pixel = match (self.kind, samples) {
                    (Kind::Floats { .. }, _) => samples[0].to_le_bytes(),
                    (_, &[red, green, blue]) => {
                        [level(red)? as u8, level(green)? as u8, level(blue)? as u8, 0]
                    }
                    _ => level(samples[0])?.to_le_bytes(),
                };
            }
        }
        Ok(raster)
    }
}

/// What each sample up to `white` becomes when `white` becomes `full`.
fn levels(white: u16, full: f64) -> Vec<u32> {
    (0..=white).map(|sample| (f64::from(sample) / f64::from(white) * full).round_ties_even() as u32).collect()
}

impl Decoder for Pnm<'_> {
    fn size(&self) -> Size {
        self.size
    }

    fn channel(&self) -> Option<Channel> {
        match self.kind {
            Kind::Bits => Some(Channel::Bits),
            Kind::Grey { white: ..=255 } => Some(Channel::Grey(DType::U8)),
            Kind::Grey { .. } => Some(Channel::Grey(DType::U16)),
            Kind::Floats { .. } => Some(Channel::Grey(DType::F32)),
            Kind::Colour { .. } => None,
        }
    }

    fn colours(self: Box<Self>, _: Range<usize>) -> Result<Raster, Fault> {
        match self.channel() {
            Some(channel) => Ok(colour::from_grey(self.read()?, channel)),
            None => self.read(),
        }
    }

    fn values(self: Box<Self>) -> Result<Raster, Fault> {
        self.read()
    }
}
