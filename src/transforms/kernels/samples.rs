//! Makes pixels from the bytes of an array.

use super::lanes::{Lanes, vectorised};
use crate::transforms::raster::{PIXEL, Pixel, SampleLayout};

/// Fills `pixels` from the start of `samples`. The fourth byte is zero.
pub fn expand_samples(samples: &[u8], layout: SampleLayout, pixels: &mut [Pixel]) {
    let len = pixels.len();
    match layout {
        SampleLayout::Grey => vectorised!(|_| from_grey(&samples[..len], pixels)),
        SampleLayout::Interleaved => {
            vectorised!(|lanes| from_interleaved(lanes, &samples[..3 * len], pixels))
        }
        SampleLayout::Planar => vectorised!(|_| from_planes(samples, pixels)),
    }
}

#[inline(always)]
fn from_grey(samples: &[u8], pixels: &mut [Pixel]) {
    for (pixel, &value) in pixels.iter_mut().zip(samples) {
        *pixel = (u32::from(value) * 0x01_0101).to_le_bytes();
    }
}

#[inline(always)]
fn from_interleaved<L: Lanes>(lanes: L, samples: &[u8], pixels: &mut [Pixel]) {
    let mut done = 0;
    while let Some(bytes) = samples.get(3 * done..3 * done + PIXEL * L::COUNT) {
        lanes.store(&mut pixels[done..], lanes.pad_rgb(bytes));
        done += L::COUNT;
    }
    for (pixel, &[red, green, blue]) in pixels[done..].iter_mut().zip(samples[3 * done..].as_chunks().0) {
        *pixel = [red, green, blue, 0];
    }
}

#[inline(always)]
fn from_planes(samples: &[u8], pixels: &mut [Pixel]) {
    let len = pixels.len();
    let (reds, greens, blues) = (&samples[..len], &samples[len..2 * len], &samples[2 * len..3 * len]);
    for (((pixel, &red), &green), &blue) in pixels.iter_mut().zip(reds).zip(greens).zip(blues) {
        *pixel = (u32::from(red) | u32::from(green) << 8 | u32::from(blue) << 16).to_le_bytes();
    }
}
