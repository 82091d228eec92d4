//! Pillow's `ImageEnhance.Sharpness`, and torchvision's kernel for tensors.

use super::buffer::Buffer;
use super::colour::{blend, channels};
use super::lanes::{truncate, vectorised};
use crate::transforms::raster::{PIXEL, Pixel, View};
use crate::transforms::{Backend, Raster};

/// Moves each pixel away from the mean of its neighbourhood by `factor`. The outermost pixels stay as they are.
pub fn sharpen(input: View, factor: f64, backend: Backend) -> Raster {
    let mut result = Raster::new(input.size);
    match backend {
        Backend::Pillow => vectorised!(|_| write(input, factor, Backend::Pillow, result.pixels_mut())),
        Backend::Tensor => vectorised!(|_| write(input, factor, Backend::Tensor, result.pixels_mut())),
    }
    result
}

#[inline(always)]
fn write(input: View, factor: f64, backend: Backend, result: &mut [Pixel]) {
    let (height, width) = (input.size.height, input.size.width);
    let mut means = Buffer::holding::<Pixel>(width);
    let means = means.values_mut::<Pixel>();
    for (y, row) in result.chunks_exact_mut(width).enumerate() {
        let source = input.row(y);
        if y == 0 || y == height - 1 || width < 3 {
            row.copy_from_slice(source);
            continue;
        }
        smooth([input.row(y - 1), source, input.row(y + 1)], &mut means[1..width - 1]);
        for ((pixel, &source), &mean) in row.iter_mut().zip(source).zip(&*means) {
            let (values, means, mut word) = (channels(source), channels(mean), 0);
            for channel in 0..3 {
                let (value, mean) = (values[channel] as f32, means[channel] as f32);
                let sharp = match backend {
                    Backend::Pillow => blend(mean, value, factor, backend),
                    Backend::Tensor => truncate((mean - value).mul_add((1.0 - factor) as f32, value)),
                };
                word |= sharp << (8 * channel);
            }
            *pixel = word.to_le_bytes();
        }
        (row[0], row[width - 1]) = (source[0], source[width - 1]);
    }
}

/// Computes the mean around each inner pixel of the middle row. That pixel counts five times.
#[inline(always)]
fn smooth(rows: [&[Pixel]; 3], means: &mut [Pixel]) {
    const BLOCK: usize = 64;
    #[inline(always)]
    fn smooth_bytes(rows: [&[Pixel]; 3], start: usize, means: &mut [u8]) {
        let len = means.len();
        let [above, middle, below] = rows.map(|row| &row.as_flattened()[start..][..len + 2 * PIXEL]);
        for (at, mean) in means.iter_mut().enumerate() {
            let column = |at: usize| u16::from(above[at]) + u16::from(middle[at]) + u16::from(below[at]);
            let total =
                column(at) + column(at + PIXEL) + column(at + 2 * PIXEL) + 4 * u16::from(middle[at + PIXEL]);
            *mean = ((total + 6) / 13) as u8;
        }
    }
    let means = means.as_flattened_mut();
    let Some(last) = means.len().checked_sub(BLOCK) else { return smooth_bytes(rows, 0, means) };
    for start in (0..means.len()).step_by(BLOCK) {
        // The last block overlaps the one before, since the rest would take longer byte by byte.
        let (start, mut block) = (start.min(last), [0; BLOCK]);
        smooth_bytes(rows, start, &mut block);
        means[start..start + BLOCK].copy_from_slice(&block);
    }
}
