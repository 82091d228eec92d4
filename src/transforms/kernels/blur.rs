//! Torchvision's `gaussian_blur`, as a horizontal and then a vertical pass in floats.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};

use super::buffer::Buffer;
use super::lanes::{Lanes, vectorised};
use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Border, Raster, Size};

/// The weight below which a tap is dropped. Such a tap moves a value by a two-hundredth of a level at most.
const NEGLIGIBLE: f64 = 2e-5;

/// The number of vectors of each channel that are summed at once, which keeps the multipliers busy.
const GROUP: usize = 2;

pub fn blur(input: View, kernel: Size, sigma: f32) -> Raster {
    let (across, down) = (half_kernel(kernel.width, sigma), half_kernel(kernel.height, sigma));
    let mut result = Raster::new(input.size);
    vectorised!(|lanes| write(lanes, input, &across, &down, result.pixels_mut()));
    result
}

/// The weights from the middle of a kernel outwards, as far as they matter. Each is for a pair of pixels,
/// so the middle one, which pairs with itself, is halved.
fn half_kernel(side: usize, sigma: f32) -> Vec<f32> {
    let outer = (1..=side / 2).map(|distance| (-0.5 * (distance as f64 / f64::from(sigma)).powi(2)).exp());
    let total = 1.0 + 2.0 * outer.clone().sum::<f64>();
    let outer = outer.take_while(|height| height / total >= NEGLIGIBLE);
    let total = 1.0 + 2.0 * outer.clone().sum::<f64>();
    std::iter::once(0.5).chain(outer).map(|height| (height / total) as f32).collect()
}

#[inline(always)]
fn write<L: Lanes>(lanes: L, input: View, across: &[f32], down: &[f32], result: &mut [Pixel]) {
    let Size { height, width } = input.size;
    let groups = width.div_ceil(GROUP * L::COUNT);
    let (radius, held) = (down.len() - 1, height.min(2 * down.len() - 1));
    let margin = (across.len() - 1).next_multiple_of(L::COUNT);
    let mut planes = Buffer::holding::<f32>(3 * (groups * GROUP * L::COUNT + 2 * margin));
    // Leftovers would stay in their own lanes, but subnormal ones are slow.
    planes.values_mut::<f32>().fill(0.0);

    // Row `y`, blurred horizontally, is held in slot `y % held` for as long as the vertical pass needs it.
    let mut slots = Buffer::holding::<Sums<L>>(held * groups);
    let (slots, mut blurred) = (slots.values_mut::<Sums<L>>(), 0);
    let slot_starts: Vec<_> = (0..held).map(|slot| slot * groups).cycle().take(height).collect();
    let mut pairs = vec![(0, 0); down.len()];
    for (y, row) in result.chunks_exact_mut(width).enumerate() {
        while blurred < height.min(y + radius + 1) {
            separate(lanes, input, blurred, margin, across.len() - 1, planes.values_mut());
            blur_across(lanes, planes.values(), margin, across, &mut slots[slot_starts[blurred]..][..groups]);
            blurred += 1;
        }
        for (distance, pair) in (0..).zip(&mut pairs) {
            let (above, below) =
                (reflected(y as isize - distance, height), reflected(y as isize + distance, height));
            *pair = (slot_starts[above], slot_starts[below]);
        }
        blur_down(lanes, slots, &pairs, down, row);
    }
}

/// Red, green and blue for each of a group of vectors.
type Sums<L> = [[<L as pulp::Simd>::f32s; 3]; GROUP];

#[inline(always)]
fn reflected(at: isize, len: usize) -> usize {
    if (0..len as isize).contains(&at) {
        return at as usize;
    }
    Border::Reflect.place(at, len).unwrap_or(0)
}

/// Writes a row as three planes, each after `margin` floats and reflected for `radius` floats at both ends.
#[inline(always)]
fn separate<L: Lanes>(lanes: L, input: View, row: usize, margin: usize, radius: usize, planes: &mut [f32]) {
    let (width, len) = (input.size.width, planes.len() / 3);
    for (channel, plane) in planes.chunks_exact_mut(len).enumerate() {
        let vectors = &mut cast_slice_mut(&mut plane[margin..])[..width.div_ceil(L::COUNT)];
        for (at, vector) in vectors.iter_mut().enumerate() {
            *vector = lanes.to_floats(lanes.load(input.pixels, row * input.stride + at * L::COUNT), channel);
        }
    }
    let source = input.row(row);
    for distance in 1..=radius {
        let mirrored = if distance < width { distance } else { reflected(distance as isize, width) };
        for channel in 0..3 {
            planes[channel * len + margin - distance] = source[mirrored][channel].into();
            planes[channel * len + margin + width - 1 + distance] =
                source[width - 1 - mirrored][channel].into();
        }
    }
}

#[inline(always)]
fn blur_across<L: Lanes>(lanes: L, planes: &[f32], margin: usize, weights: &[f32], result: &mut [Sums<L>]) {
    #[inline(always)]
    fn load<L: Lanes>(plane: &[f32], at: usize) -> [L::f32s; GROUP] {
        pod_read_unaligned(cast_slice(&plane[at..at + GROUP * L::COUNT]))
    }
    // Planes of one length share their bounds checks.
    let len = planes.len() / 3;
    let planes = [&planes[..len], &planes[len..][..len], &planes[2 * len..][..len]];
    for (group, result) in result.iter_mut().enumerate() {
        let start = margin + group * GROUP * L::COUNT;
        let mut sums = [[lanes.splat_f32s(0.0); 3]; GROUP];
        for (distance, &weight) in weights.iter().enumerate() {
            let weight = lanes.splat_f32s(weight);
            for (channel, plane) in planes.into_iter().enumerate() {
                let (left, right) = (load::<L>(plane, start - distance), load::<L>(plane, start + distance));
                for (part, sums) in sums.iter_mut().enumerate() {
                    let both = lanes.add_f32s(left[part], right[part]);
                    sums[channel] = lanes.mul_add_f32s(both, weight, sums[channel]);
                }
            }
        }
        *result = sums;
    }
}

/// Sums the rows that start at `pairs` in `slots`, above and below for each distance, into `row`.
#[inline(always)]
fn blur_down<L: Lanes>(
    lanes: L,
    slots: &[Sums<L>],
    pairs: &[(usize, usize)],
    weights: &[f32],
    row: &mut [Pixel],
) {
    for (group, pixels) in row.chunks_mut(GROUP * L::COUNT).enumerate() {
        // The half turns rounding down into rounding to the nearest.
        let mut sums = [[lanes.splat_f32s(0.5); 3]; GROUP];
        for (&(above, below), &weight) in pairs.iter().zip(weights) {
            let weight = lanes.splat_f32s(weight);
            let (above, below) = (&slots[above + group], &slots[below + group]);
            for part in 0..GROUP {
                for channel in 0..3 {
                    let both = lanes.add_f32s(above[part][channel], below[part][channel]);
                    sums[part][channel] = lanes.mul_add_f32s(both, weight, sums[part][channel]);
                }
            }
        }
        for (part, sums) in sums.into_iter().enumerate() {
            if let Some(pixels) = pixels.get_mut(part * L::COUNT..) {
                lanes.store(pixels, lanes.to_pixels(sums));
            }
        }
    }
}
