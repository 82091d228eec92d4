//! Warps that take the nearest pixel.
//!
//! A point on the line between two pixels goes to whichever the rounding favours. Shears and right angles put many
//! points there, so each of the libraries' ways to work out such points is followed exactly.

use super::BATCH;
use crate::transforms::Warp;
use crate::transforms::kernels::lanes::{to_integer, vectorised};
use crate::transforms::raster::{Pixel, View};

/// The index that stands for a point outside the input.
const OUTSIDE: u32 = u32::MAX;

pub fn as_pillow(input: View, warp: &Warp, result: &mut [Pixel]) {
    let [a, b, c, d, e, f, ..] = warp.matrix;
    let (height, width) = (warp.size.height as f64, warp.size.width as f64);
    let fits =
        |(x, y): (f64, f64)| (x * a + y * b + c).abs() < 32768.0 && (x * d + y * e + f).abs() < 32768.0;
    if !warp.is_affine() {
        vectorised!(|_| by_points(input, warp, result, f64::floor));
    } else if b == 0.0 && d == 0.0 {
        by_axes(input, warp, result);
    } else if [(0.0, 0.0), (width, 0.0), (0.0, height), (width, height)].into_iter().all(fits) {
        vectorised!(|_| by_fixed_steps(input, warp, result));
    } else {
        by_float_steps(input, warp, result);
    }
}

pub fn as_tensor(input: View, warp: &Warp, result: &mut [Pixel]) {
    if warp.is_affine() {
        vectorised!(|_| by_grid(input, warp, result));
    } else {
        vectorised!(|_| by_points(input, warp, result, |place| (place - 0.5).round_ties_even()));
    }
}

#[inline(always)]
fn gather(input: View, indices: &[u32], fill: Pixel, result: &mut [Pixel]) {
    for (pixel, &index) in result.iter_mut().zip(indices) {
        *pixel = *input.pixels.get(index as usize).unwrap_or(&fill);
    }
}

/// Works out each point by itself. `round` gives the row or column for a coordinate.
#[inline(always)]
fn by_points(input: View, warp: &Warp, result: &mut [Pixel], round: impl Fn(f64) -> f64) {
    let (height, width, stride) = (input.size.height as f64, input.size.width as f64, input.stride as f64);
    for (row, pixels) in result.chunks_exact_mut(warp.size.width).enumerate() {
        for (batch, pixels) in pixels.chunks_mut(BATCH).enumerate() {
            let (points, mut indices) = (warp.points(row, batch * BATCH), [0; BATCH]);
            for (at, index) in indices.iter_mut().enumerate() {
                *index = index_of((round(points.xs[at]), round(points.ys[at])), (width, height), stride);
            }
            gather(input, &indices, warp.fill_pixel(), pixels);
        }
    }
}

/// Works out each point as torchvision's affine grid does: in floats, from the middle of the result, and with the
/// input reaching from -1 to 1.
#[inline(always)]
fn by_grid(input: View, warp: &Warp, result: &mut [Pixel]) {
    let [a, b, c, d, e, f, ..] = warp.matrix;
    let middle = (warp.size.width as f64 / 2.0, warp.size.height as f64 / 2.0);
    let axis = |[across, down, shift]: [f64; 3], len: usize| {
        let half = len as f64 / 2.0;
        let terms = [across, down, shift + across * middle.0 + down * middle.1 - half];
        let [across, down, shift] = terms.map(|term| term as f32 / half as f32);
        move |x: f32, y: f32| ((x * across + y * down + shift + 1.0) * half as f32 - 0.5).round_ties_even()
    };
    let (column_at, row_at) = (axis([a, b, c], input.size.width), axis([d, e, f], input.size.height));
    let (height, width, stride) = (input.size.height as f64, input.size.width as f64, input.stride as f64);
    for (row, pixels) in result.chunks_exact_mut(warp.size.width).enumerate() {
        let y = (row as f64 + 0.5 - middle.1) as f32;
        for (batch, pixels) in pixels.chunks_mut(BATCH).enumerate() {
            let (left, mut indices) = (((batch * BATCH) as f64 + 0.5 - middle.0) as f32, [0; BATCH]);
            for (at, index) in indices.iter_mut().enumerate() {
                let x = left + at as i32 as f32;
                *index = index_of((column_at(x, y).into(), row_at(x, y).into()), (width, height), stride);
            }
            gather(input, &indices, warp.fill_pixel(), pixels);
        }
    }
}

/// The index of the pixel in column `x` and row `y`, which are whole numbers, or [`OUTSIDE`].
#[inline(always)]
fn index_of((x, y): (f64, f64), (width, height): (f64, f64), stride: f64) -> u32 {
    let is_inside = (x >= 0.0) & (x < width) & (y >= 0.0) & (y < height);
    if is_inside { to_integer(y * stride + x) as u32 } else { OUTSIDE }
}

/// The row or column that holds `coordinate`, if one of the input's `len` does.
fn place(coordinate: f64, len: usize) -> Option<usize> {
    (coordinate >= 0.0 && (coordinate as usize) < len).then_some(coordinate as usize)
}

/// The coordinates from `first`, each found by adding `step` to the one before.
fn steps(first: f64, step: f64) -> impl Iterator<Item = f64> {
    std::iter::successors(Some(first), move |coordinate| Some(coordinate + step))
}

/// Scales and shifts, where every row takes the same columns.
fn by_axes(input: View, warp: &Warp, result: &mut [Pixel]) {
    let ([a, _, c, _, e, f, ..], fill) = (warp.matrix, warp.fill_pixel());
    let columns = steps(c + a * 0.5, a).take(warp.size.width).map(|x| place(x, input.size.width));
    let columns: Vec<_> = columns.map(|column| column.map_or(OUTSIDE, |column| column as u32)).collect();
    for (pixels, y) in result.chunks_exact_mut(warp.size.width).zip(steps(f + e * 0.5, e)) {
        match place(y, input.size.height) {
            Some(row) => gather(View { pixels: input.row(row), ..input }, &columns, fill, pixels),
            None => pixels.fill(fill),
        }
    }
}

/// Steps through the input in numbers with 16 bits after the binary point.
#[inline(always)]
fn by_fixed_steps(input: View, warp: &Warp, result: &mut [Pixel]) {
    let [a, b, c, d, e, f, ..] = warp.matrix;
    let [a, b, c, d, e, f] = [a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5]
        .map(|value| (value * 65536.0 + 0.5).floor() as i32);
    let (height, width, stride) = (input.size.height as u32, input.size.width as u32, input.stride as u32);
    let step = |first: i32, step: i32, count: usize| first.wrapping_add(step.wrapping_mul(count as i32));
    for (row, pixels) in result.chunks_exact_mut(warp.size.width).enumerate() {
        for (batch, pixels) in pixels.chunks_mut(BATCH).enumerate() {
            let first = (step(step(c, b, row), a, batch * BATCH), step(step(f, e, row), d, batch * BATCH));
            let mut indices = [0; BATCH];
            for (at, index) in indices.iter_mut().enumerate() {
                let (x, y) = ((step(first.0, a, at) >> 16) as u32, (step(first.1, d, at) >> 16) as u32);
                *index =
                    if (x < width) & (y < height) { y.wrapping_mul(stride).wrapping_add(x) } else { OUTSIDE };
            }
            gather(input, &indices, warp.fill_pixel(), pixels);
        }
    }
}

/// Steps through the input in floats, for coordinates that are too large for [`by_fixed_steps`].
fn by_float_steps(input: View, warp: &Warp, result: &mut [Pixel]) {
    let [a, b, c, d, e, f, ..] = warp.matrix;
    let firsts = steps(c + b * 0.5 + a * 0.5, b).zip(steps(f + e * 0.5 + d * 0.5, e));
    for (pixels, (x, y)) in result.chunks_exact_mut(warp.size.width).zip(firsts) {
        for (pixel, (x, y)) in pixels.iter_mut().zip(steps(x, a).zip(steps(y, d))) {
            let places = place(y, input.size.height).zip(place(x, input.size.width));
            *pixel = places.map_or(warp.fill_pixel(), |(row, column)| input.row(row)[column]);
        }
    }
}
