//! Bilinear and bicubic warps, with one pixel of the result in each lane.
//!
//! The input is first copied into a frame, so that no lane needs a case for the edges. The points are doubles, as
//! in Pillow, but the values are floats, so now and then one is a level off.

use bytemuck::{cast_slice, pod_read_unaligned};

use super::BATCH;
use crate::transforms::kernels::lanes::{Lanes, ONE_APART, to_integer, vectorised};
use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Backend, Raster, Size, Warp};

/// The width of the frame. A point just inside the input has its outermost neighbour two pixels outside.
const FRAME: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Bilinear(Backend),
    Bicubic,
}

pub fn bilinear_as_pillow(input: View, warp: &Warp, result: &mut [Pixel]) {
    let framed = framed_by_edges(input);
    vectorised!(|lanes| write(lanes, framed.view(), warp, Method::Bilinear(Backend::Pillow), result));
}

pub fn bilinear_as_tensor(input: View, warp: &Warp, result: &mut [Pixel]) {
    let framed = framed_by_zeros(input);
    vectorised!(|lanes| write(lanes, framed.view(), warp, Method::Bilinear(Backend::Tensor), result));
}

pub fn bicubic(input: View, warp: &Warp, result: &mut [Pixel]) {
    let framed = framed_by_edges(input);
    vectorised!(|lanes| write(lanes, framed.view(), warp, Method::Bicubic, result));
}

fn framed_size(Size { height, width }: Size) -> Size {
    Size::new(height + 2 * FRAME, width + 2 * FRAME)
}

/// Copies `input` into a frame that repeats its outermost pixels.
fn framed_by_edges(input: View) -> Raster {
    let (Size { height, width }, mut framed) = (input.size, Raster::new(framed_size(input.size)));
    for (y, row) in framed.rows_mut().enumerate() {
        let source = input.row(y.saturating_sub(FRAME).min(height - 1));
        row[..FRAME].fill(source[0]);
        row[FRAME..][..width].copy_from_slice(source);
        row[FRAME + width..][..FRAME].fill(source[width - 1]);
    }
    framed
}

/// Copies `input` into a frame of zeros, with a fourth byte of 1 inside the frame.
fn framed_by_zeros(input: View) -> Raster {
    let mut framed = Raster::new(framed_size(input.size));
    framed.pixels_mut().fill([0; 4]);
    for (row, source) in framed.rows_mut().skip(FRAME).zip(input.rows()) {
        for (pixel, &source) in row[FRAME..].iter_mut().zip(source) {
            *pixel = (u32::from_le_bytes(source) & 0xFF_FFFF | 1 << 24).to_le_bytes();
        }
    }
    framed
}

/// Where a batch of pixels lie among the pixels of the framed input.
struct Cells {
    /// The index of the top left of the 4x4 pixels around each point.
    corners: [u32; BATCH],
    /// How far each point lies from the second column to the third, from 0 to 1.
    across: [f32; BATCH],
    /// How far each point lies from the second row to the third, from 0 to 1.
    down: [f32; BATCH],
    /// All ones where the point takes its colour from the input, and zero where it takes the fill.
    insides: [u32; BATCH],
}

impl Cells {
    #[inline(always)]
    fn new(framed: View, warp: &Warp, method: Method, row: usize, left: usize) -> Self {
        // Torchvision fades out over half a pixel beyond the edge, where Pillow stops at it.
        let fringe = if method == Method::Bilinear(Backend::Tensor) { 0.5 } else { 0.0 };
        let bottom = (framed.size.height - 2 * FRAME) as f64 + fringe;
        let right = (framed.size.width - 2 * FRAME) as f64 + fringe;
        let (points, stride) = (warp.points(row, left), framed.stride as f64);
        let mut cells =
            Self { corners: [0; BATCH], across: [0.0; BATCH], down: [0.0; BATCH], insides: [0; BATCH] };
        for at in 0..BATCH {
            let (x, y) = (points.xs[at], points.ys[at]);
            let is_inside = (x >= -fringe) & (x < right) & (y >= -fringe) & (y < bottom);
            let (x, y) = if is_inside { (x - 0.5, y - 0.5) } else { (0.0, 0.0) };
            let (column, row) = (x.floor(), y.floor());
            cells.corners[at] = to_integer(row * stride + column + (stride + 1.0)) as u32;
            (cells.across[at], cells.down[at]) = ((x - column) as f32, (y - row) as f32);
            cells.insides[at] = if is_inside { u32::MAX } else { 0 };
        }
        cells
    }
}

#[inline(always)]
fn write<L: Lanes>(lanes: L, framed: View, warp: &Warp, method: Method, result: &mut [Pixel]) {
    let fill = lanes.splat_u32s(u32::from_ne_bytes(warp.fill_pixel()));
    for (row, pixels) in result.chunks_exact_mut(warp.size.width).enumerate() {
        for (batch, pixels) in pixels.chunks_mut(BATCH).enumerate() {
            let cells = Cells::new(framed, warp, method, row, batch * BATCH);
            for (part, pixels) in pixels.chunks_mut(L::COUNT).enumerate() {
                let range = part * L::COUNT..(part + 1) * L::COUNT;
                let across = pod_read_unaligned(cast_slice(&cells.across[range.clone()]));
                let down = pod_read_unaligned(cast_slice(&cells.down[range.clone()]));
                let insides = pod_read_unaligned(cast_slice(&cells.insides[range.clone()]));
                let cell = Cell { lanes, framed, corners: &cells.corners[range], across, down };
                let colours = lanes.to_pixels(match method {
                    Method::Bilinear(Backend::Pillow) => cell.bilinear(),
                    Method::Bilinear(Backend::Tensor) => cell.bilinear_over(warp.fill),
                    Method::Bicubic => cell.bicubic(),
                });
                let changes = lanes.and_u32s(lanes.xor_u32s(colours, fill), insides);
                lanes.store(pixels, lanes.xor_u32s(fill, changes));
            }
        }
    }
}

/// One vector's worth of [`Cells`].
struct Cell<'a, L: Lanes> {
    lanes: L,
    framed: View<'a>,
    corners: &'a [u32],
    across: L::f32s,
    down: L::f32s,
}

impl<L: Lanes> Cell<'_, L> {
    /// One of the four rows around each point.
    #[inline(always)]
    fn row(&self, row: usize) -> [L::u32s; 4] {
        self.lanes.gather_fours(&self.framed.pixels[row * self.framed.stride..], self.corners)
    }

    #[inline(always)]
    fn between(&self, from: L::f32s, to: L::f32s, share: L::f32s) -> L::f32s {
        self.lanes.mul_add_f32s(self.lanes.sub_f32s(to, from), share, from)
    }

    #[inline(always)]
    fn bilinear<const CHANNELS: usize>(&self) -> [L::f32s; CHANNELS] {
        let (lanes, upper, lower) = (self.lanes, self.row(1), self.row(2));
        let mut values = [lanes.splat_f32s(0.0); CHANNELS];
        for (channel, value) in values.iter_mut().enumerate() {
            let top = self.between(
                lanes.to_floats(upper[1], channel),
                lanes.to_floats(upper[2], channel),
                self.across,
            );
            let bottom = self.between(
                lanes.to_floats(lower[1], channel),
                lanes.to_floats(lower[2], channel),
                self.across,
            );
            *value = self.between(top, bottom, self.down);
        }
        values
    }

    /// Blends with `fill` by the share of each point that the input covers, and rounds half to even.
    #[inline(always)]
    fn bilinear_over(&self, fill: Option<[u8; 3]>) -> [L::f32s; 3] {
        let [red, green, blue, cover] = self.bilinear();
        let cover = if fill.is_some() { cover } else { self.lanes.splat_f32s(1.0) };
        let mut values = [red, green, blue];
        for (value, fill) in values.iter_mut().zip(fill.unwrap_or_default()) {
            let blend = self.between(self.lanes.splat_f32s(fill.into()), *value, cover);
            let large = self.lanes.splat_f32s(ONE_APART);
            *value = self.lanes.sub_f32s(self.lanes.add_f32s(blend, large), large);
        }
        values
    }

    /// The weights of the four pixels around a point, for the cubic whose slope at a pixel is the difference of
    /// its neighbours. It is sharper than the one that Pillow resizes with.
    #[inline(always)]
    fn cubic_weights(&self, share: L::f32s) -> [L::f32s; 4] {
        let lanes = self.lanes;
        let rest = lanes.sub_f32s(lanes.splat_f32s(1.0), share);
        let dip = lanes.mul_f32s(share, lanes.sub_f32s(share, lanes.splat_f32s(1.0)));
        let (first, last) = (lanes.mul_f32s(dip, rest), lanes.mul_f32s(dip, share));
        [first, lanes.sub_f32s(rest, first), lanes.sub_f32s(share, last), last]
    }

    #[inline(always)]
    fn bicubic(&self) -> [L::f32s; 3] {
        // Rounding errors must not take an even area below its value, for the result is rounded down.
        const SLACK: f32 = 1e-4;
        let (lanes, across, down) =
            (self.lanes, self.cubic_weights(self.across), self.cubic_weights(self.down));
        let mut values = [lanes.splat_f32s(SLACK); 3];
        for (row, row_weight) in down.into_iter().enumerate() {
            let pixels = self.row(row);
            for (channel, value) in values.iter_mut().enumerate() {
                let mut sum = lanes.mul_f32s(lanes.to_floats(pixels[0], channel), across[0]);
                for column in 1..4 {
                    sum = lanes.mul_add_f32s(lanes.to_floats(pixels[column], channel), across[column], sum);
                }
                *value = lanes.mul_add_f32s(sum, row_weight, *value);
            }
        }
        values
    }
}
