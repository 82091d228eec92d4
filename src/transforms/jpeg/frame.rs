//! What a JPEG's frame header says, and whether any decoder here can follow it.

use super::markers::{self, Segment};
use crate::transforms::decoder::DecodeError;
use crate::transforms::raster::Size;

const LOSSLESS: u8 = 0xC3;
const HIERARCHY: u8 = 0xDE;
const JPEG_LS: u8 = 0xF7;

#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    marker: u8,
    precision: u8,
    /// The height is zero if a marker after the first scan states it.
    pub size: Size,
    /// The components. Each has a name, two sampling factors in one byte, and the number of a table.
    pub components: &'a [[u8; 3]],
}

/// Whether a segment with this marker is laid out as a frame header.
pub(super) fn is_frame(marker: u8) -> bool {
    matches!(marker, 0xC0..=0xC3 | 0xC5..=0xC7 | 0xC9..=0xCB | 0xCD..=0xCF | HIERARCHY | JPEG_LS)
}

impl<'a> Frame<'a> {
    /// Finds a file's frame header. Returns `None` for a damaged file.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        let Segment { marker, content, .. } =
            markers::headers(bytes).find(|segment| is_frame(segment.marker))?;
        let (&[precision, h1, h0, w1, w0, count], components) = content.split_first_chunk()?;
        let size = Size::new(u16::from_be_bytes([h1, h0]).into(), u16::from_be_bytes([w1, w0]).into());
        let frame = Self { marker, precision, size, components: components.as_chunks().0 };
        let has_factors = frame.factors().flatten().all(|factor| (1..=4).contains(&factor));
        (count > 0 && components.len() == 3 * usize::from(count) && has_factors).then_some(frame)
    }

    /// The horizontal and the vertical sampling factor of each component.
    fn factors(self) -> impl Iterator<Item = [u8; 2]> {
        self.components.iter().map(|[_, factors, _]| [factors >> 4, factors & 15])
    }

    fn highest_factors(self) -> [u8; 2] {
        self.factors().fold([1, 1], |most, [across, down]| [most[0].max(across), most[1].max(down)])
    }

    pub fn check_support(self) -> Result<(), DecodeError> {
        let most = self.highest_factors();
        let is_fractional = self
            .factors()
            .any(|[across, down]| !most[0].is_multiple_of(across) || !most[1].is_multiple_of(down));
        let (precision, count) = (self.precision, self.components.len());
        Err(match self.marker {
            JPEG_LS => DecodeError::unsupported("JPEG-LS coding"),
            HIERARCHY | 0xC5..=0xC7 | 0xCD..=0xCF => DecodeError::unsupported("hierarchical coding"),
            0xC9..=0xCB => DecodeError::unsupported("arithmetic coding"),
            _ if precision == 12 || (self.is_lossless() && precision != 8) => {
                DecodeError::unsupported(format_args!("{precision} bits a sample"))
            }
            _ if count > 4 => DecodeError::unsupported(format_args!("{count} components")),
            _ if is_fractional => DecodeError::unsupported("sampling factors that do not divide each other"),
            _ => return Ok(()),
        })
    }

    /// Whether the usual decoder is right for its sampling factors. With others it fails, or gives wrong pixels.
    pub fn has_usual_sampling(self) -> bool {
        let most = self.highest_factors();
        if self.factors().next() != Some(most) || most[0] == 3 {
            return false;
        }
        matches!(most, [..=2, ..=2]) || self.factors().skip(1).all(|factors| factors == [1, 1])
    }

    pub fn is_lossless(self) -> bool {
        self.marker == LOSSLESS
    }
}
