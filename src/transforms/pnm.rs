//! PPM, PGM and PBM, in bytes or in text, and grey PFM. Values are rounded exactly as Pillow rounds them.

use super::colour;
use super::decoder::{Channel, DecodeError, Decoder, packed_sample, pixels, zeroed};
use super::ifd::unsigned;
use super::raster::{Pixel, Raster, Region, Size};
use crate::formats::{Pnm, PnmKind, PnmTokens};
use crate::tensor::DType;

impl Pnm<'_> {
    /// The samples of the next row, as they are stored.
    fn read_row(&self, rest: &mut PnmTokens, samples: &mut [u32]) -> Result<(), DecodeError> {
        if self.is_text {
            for sample in samples {
                rest.skip_spaces();
                if rest.0.is_empty() {
                    return Err(DecodeError::cut_short());
                }
                let number = if self.kind == PnmKind::Bits { rest.bit() } else { rest.number() };
                *sample =
                    number.ok_or_else(|| DecodeError::damaged("a pixel is not a number in range"))?.into();
            }
            return Ok(());
        }
        let row = rest.0.split_off(..self.row_bytes()).ok_or_else(DecodeError::cut_short)?;
        let (bytes, is_big_endian) =
            (row.len() / samples.len(), self.kind != PnmKind::Floats { is_big_endian: false });
        for (place, sample) in samples.iter_mut().enumerate() {
            *sample = match self.kind {
                PnmKind::Bits => packed_sample(row, place, 1).into(),
                _ => unsigned(&row[place * bytes..][..bytes], is_big_endian) as u32,
            };
        }
        Ok(())
    }

    /// Values, or colours if it has no `channel`.
    fn read(&self) -> Result<Raster, DecodeError> {
        let (channels, levels) = match self.kind {
            PnmKind::Bits => (1, vec![1, 0]),
            PnmKind::Grey { white } => (1, levels(white, if white > 255 { 65535.0 } else { 255.0 })),
            PnmKind::Colour { white } => (3, levels(white, 255.0)),
            PnmKind::Floats { .. } => (1, Vec::new()),
        };
        let level = |sample: u32| {
            levels
                .get(sample as usize)
                .copied()
                .ok_or_else(|| DecodeError::damaged("a pixel is above the maximum"))
        };
        let (mut raster, mut rest) = (Raster::new(Size::new(self.height, self.width)), PnmTokens(self.body));
        let mut samples = zeroed(channels * self.width)?;
        let Size { height, width } = Size::new(self.height, self.width);
        for row in 0..height {
            self.read_row(&mut rest, &mut samples)?;
            // PFM starts at the bottom.
            let row = if matches!(self.kind, PnmKind::Floats { .. }) { height - 1 - row } else { row };
            let row: &mut [Pixel] = &mut pixels(&mut raster)[row * width..][..width];
            for (pixel, samples) in row.iter_mut().zip(samples.chunks(channels)) {
                *pixel = match (self.kind, samples) {
                    (PnmKind::Floats { .. }, _) => samples[0].to_le_bytes(),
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
        Size::new(self.height, self.width)
    }

    fn channel(&self) -> Option<Channel> {
        match self.kind {
            PnmKind::Bits => Some(Channel::Bits),
            PnmKind::Grey { white: ..=255 } => Some(Channel::Grey(DType::U8)),
            PnmKind::Grey { .. } => Some(Channel::Grey(DType::U16)),
            PnmKind::Floats { .. } => Some(Channel::Grey(DType::F32)),
            PnmKind::Colour { .. } => None,
        }
    }

    fn colours(self: Box<Self>, _: &Region) -> Result<Raster, DecodeError> {
        match self.channel() {
            Some(channel) => Ok(colour::from_grey(self.read()?, channel)),
            None => self.read(),
        }
    }

    fn values(self: Box<Self>) -> Result<Raster, DecodeError> {
        self.read()
    }
}
