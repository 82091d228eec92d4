//! Pillow's `ImageEnhance.Sharpness`, and torchvision's kernel for tensors.

use super::colour::{blend, channels};
use super::lanes::{MAX_LANES, truncate, vectorised};
use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Backend, Raster};

/// Moves each pixel away from the mean of its neighbourhood by `factor`. The pixel itself counts five times in
/// that mean. The outermost pixels stay as they are.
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
    for (y, row) in result.chunks_exact_mut(width).enumerate() {
        let source = input.row(y);
        if y == 0 || y == height - 1 || width < 3 {
            row.copy_from_slice(source);
            continue;
        }
        (row[0], row[width - 1]) = (source[0], source[width - 1]);
        let (rows, inner) = ([input.row(y - 1), source, input.row(y + 1)], &mut row[1..width - 1]);
        // The second run overlaps the first, since the rest of the row would take longer pixel by pixel.
        let whole = inner.len() / MAX_LANES * MAX_LANES;
        let last = inner.len().saturating_sub(MAX_LANES);
        for run in [0..whole, last..inner.len()] {
            sharpen_run(rows, run.start, factor, backend, &mut inner[run]);
        }
    }
}

/// Fills `result` for the pixels of the middle row that follow the one at `start`.
#[inline(always)]
fn sharpen_run(rows: [&[Pixel]; 3], start: usize, factor: f64, backend: Backend, result: &mut [Pixel]) {
    let len = result.len();
    let shifted = |row: usize, by: usize| &rows[row][start + by..][..len];
    let middle = shifted(1, 1);
    let around = [
        shifted(0, 0),
        shifted(0, 1),
        shifted(0, 2),
        shifted(1, 0),
        shifted(1, 2),
        shifted(2, 0),
        shifted(2, 1),
        shifted(2, 2),
    ];
    for at in 0..len {
        // Red and blue are summed in the halves of one word. Taking that from the sum of all bytes leaves green.
        let word = u32::from_le_bytes(middle[at]);
        let (mut all, mut outer) = (word.wrapping_mul(5), (word & 0xFF_00FF) * 5);
        for pixels in &around {
            let word = u32::from_le_bytes(pixels[at]);
            (all, outer) = (all.wrapping_add(word), outer.wrapping_add(word & 0xFF_00FF));
        }
        let totals = [outer & 0xFFF, all.wrapping_sub(outer) >> 8 & 0xFFF, outer >> 16];
        let (values, mut word) = (channels(middle[at]), 0);
        for channel in 0..3 {
            let (value, mean) =
                (values[channel] as f32, (totals[channel] as i32 as f32 * (1.0 / 13.0)).round_ties_even());
            let sharp = match backend {
                Backend::Pillow => blend(mean, value, factor, backend),
                Backend::Tensor => truncate((mean - value).mul_add((1.0 - factor) as f32, value)),
            };
            word |= sharp << (8 * channel);
        }
        result[at] = word.to_le_bytes();
    }
}
