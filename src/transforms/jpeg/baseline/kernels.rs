//! The arithmetic that has a form for each instruction set. All forms give the same bits.

use super::idct::{self, Quantisation};
use crate::transforms::raster::Pixel;

/// What a unit of Cr adds to red, in units of 2^-16.
pub(super) const CR_TO_RED: i32 = 91881;
/// What a unit of Cb and a unit of Cr add to green, in units of 2^-16.
pub(super) const CHROMA_TO_GREEN: [i32; 2] = [-22554, -46802];
/// What a unit of Cb adds to blue, in units of 2^-16.
pub(super) const CB_TO_BLUE: i32 = 116130;

pub(super) trait Kernels: Copy {
    /// Runs `work`, which is compiled for these instructions as far as it is inlined.
    fn run<T>(self, work: impl FnOnce() -> T) -> T;

    /// The rows of a block's samples, and whether its coefficients are small enough for them to be libjpeg-turbo's.
    fn idct(self, block: [i16; 64], table: &Quantisation) -> ([[u8; 8]; 8], bool);

    /// Fills `pixels` from rows of Y, Cb and Cr that are at least as long.
    fn to_rgb(self, rows: [&[u8]; 3], pixels: &mut [Pixel]);
}

/// Plain loops, which the compiler vectorises as well as it can.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Kernels for Portable {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn idct(self, block: [i16; 64], table: &Quantisation) -> ([[u8; 8]; 8], bool) {
        idct::portable(block, table)
    }

    #[inline(always)]
    fn to_rgb(self, [luma, cb, cr]: [&[u8]; 3], pixels: &mut [Pixel]) {
        for (((pixel, &luma), &cb), &cr) in pixels.iter_mut().zip(luma).zip(cb).zip(cr) {
            let (cb, cr) = (i32::from(cb) - 128, i32::from(cr) - 128);
            let channel =
                |sum: i32| (i16::from(luma) + ((sum + (1 << 15)) >> 16) as i16).clamp(0, 255) as u32;
            let (red, blue) = (channel(CR_TO_RED * cr), channel(CB_TO_BLUE * cb));
            let green = channel(CHROMA_TO_GREEN[0] * cb + CHROMA_TO_GREEN[1] * cr);
            *pixel = (red | green << 8 | blue << 16).to_le_bytes();
        }
    }
}
