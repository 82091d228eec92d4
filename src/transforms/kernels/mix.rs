//! AugMix's weighted sum of images.

use super::buffer::Buffer;
use super::colour::channels;
use super::lanes::{truncate, vectorised};
use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Raster, Size};

/// Adds up the images of `size` in order, in floats, and rounds down.
pub fn mix(size: Size, terms: &[(f32, View)]) -> Raster {
    let mut result = Raster::new(size);
    vectorised!(|_| write(terms, size.width, result.pixels_mut()));
    result
}

#[inline(always)]
fn write(terms: &[(f32, View)], width: usize, result: &mut [Pixel]) {
    let mut sums = Buffer::holding::<f32>(3 * width);
    for (y, row) in result.chunks_exact_mut(width).enumerate() {
        sums.values_mut::<f32>().fill(0.0);
        let (reds, rest) = sums.values_mut::<f32>().split_at_mut(width);
        let (greens, blues) = rest.split_at_mut(width);
        for &(weight, image) in terms {
            for (((&pixel, red), green), blue) in
                image.row(y).iter().zip(&mut *reds).zip(&mut *greens).zip(&mut *blues)
            {
                let values = channels(pixel);
                *red += weight * values[0] as f32;
                *green += weight * values[1] as f32;
                *blue += weight * values[2] as f32;
            }
        }
        for (((pixel, &red), &green), &blue) in row.iter_mut().zip(&*reds).zip(&*greens).zip(&*blues) {
            *pixel = (truncate(red) | truncate(green) << 8 | truncate(blue) << 16).to_le_bytes();
        }
    }
}
