//! Pillow's `Image.resize`: one pass along each axis, with bytes in between.
//!
//! Both passes have the same inner loop. A pass cuts the image into strips that are one vector wide, and a *line*
//! is one vector across a strip: part of a row in the vertical pass, and of a column in the horizontal one. Each
//! line of the result is a weighted sum of neighbouring lines, with the same weight in every lane.

use bytemuck::Zeroable;

use super::buffer::Buffer;
use super::crop::{Crop, Padding, load_columns};
use super::lanes::{Lanes, MAX_LANES, WEIGHT_BITS, vectorised};
use super::taps::{Scaling, Taps};
use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Filter, Op, Raster, Region, Size};

/// One half in the units of the weights, which turns rounding down into rounding to the nearest.
const HALF: i32 = 1 << (WEIGHT_BITS - 1);

/// The most taps for which lines are widened. More would take memory out of all proportion to the image.
const MAX_WIDENED_TAPS: usize = 512;

/// The fewest lines that are held widened. They fit the first-level cache.
const HELD_LINES: usize = 96;

/// A resize with the crops and flips before and after it, as one step.
pub struct Resize {
    rows: Scaling,
    columns: Scaling,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Horizontal,
    Vertical,
}

impl Resize {
    /// Takes a resize that follows `before`, and the crops and flips after it, from the front of `ops`.
    pub fn take(before: &Crop, ops: &mut &[Op]) -> Option<Self> {
        let &[Op::Resize { size, filter }, ref rest @ ..] = *ops else { return None };
        if before.is_padded() {
            return None;
        }
        *ops = rest;
        let after = Crop::take(size, ops, Padding::Forbidden);
        let filter = if size == before.size() { Filter::Nearest } else { filter };
        Some(Self {
            rows: Scaling { input: before.rows.clone(), len: size.height, kept: after.rows, filter },
            columns: Scaling { input: before.columns.clone(), len: size.width, kept: after.columns, filter },
        })
    }

    pub fn needed_region(&self) -> Region {
        Region { rows: self.rows.needed(), columns: self.columns.needed() }
    }

    pub fn apply(&self, input: View) -> Raster {
        if self.rows.filter == Filter::Nearest {
            return pick(input, self.rows.nearest().values(), self.columns.nearest().values());
        }
        let mut passes = [(&self.columns, Direction::Horizontal), (&self.rows, Direction::Vertical)];
        // The order shows in the rounding, and this is how Pillow chooses it.
        if self.rows.shrinkage() > (2 * self.columns.shrinkage()).max(0) {
            passes.reverse();
        }
        let [first, second] = passes;
        let halfway = resample(input.part(&self.needed_region()), first.0.taps(), first.1);
        resample(halfway.view(), second.0.taps(), second.1)
    }
}

/// Makes the image of the given rows and columns of `input`.
fn pick(input: View, rows: &[u32], columns: &[u32]) -> Raster {
    let mut result = Raster::new(Size::new(rows.len(), columns.len()));
    for (row, &place) in result.rows_mut().zip(rows) {
        let source = input.row(place as usize);
        for (pixel, &column) in row.iter_mut().zip(columns) {
            *pixel = source[column as usize];
        }
    }
    result
}

fn resample(input: View, mut taps: Taps, direction: Direction) -> Raster {
    let len = taps.starts.values::<u32>().len();
    let mut result = Raster::new(match direction {
        Direction::Horizontal => Size::new(input.size.height, len),
        Direction::Vertical => Size::new(len, input.size.width),
    });
    let pixels = result.pixels_mut();
    match direction {
        _ if taps.count > MAX_WIDENED_TAPS => resample_pixel_by_pixel(input, &taps, direction, &mut result),
        Direction::Horizontal => vectorised!(|lanes| resample_rows(lanes, input, &mut taps, pixels)),
        Direction::Vertical => vectorised!(|lanes| resample_columns(lanes, input, &mut taps, pixels)),
    }
    result
}

fn resample_pixel_by_pixel(input: View, taps: &Taps, direction: Direction, result: &mut Raster) {
    let starts = taps.starts.values::<u32>();
    for (y, row) in result.rows_mut().enumerate() {
        for (x, pixel) in row.iter_mut().enumerate() {
            let (at, first, step) = match direction {
                Direction::Horizontal => (x, y * input.stride, 1),
                Direction::Vertical => (y, x, input.stride),
            };
            let at = if taps.is_reversed { starts.len() - 1 - at } else { at };
            let sources = input.pixels[first + starts[at] as usize * step..].iter().step_by(step);
            let mut sums = [HALF; 4];
            for (source, weight) in
                sources.zip(&taps.weights.values::<i32>()[at * taps.count..][..taps.count])
            {
                for (sum, &value) in sums.iter_mut().zip(source) {
                    *sum = sum.wrapping_add(i32::from(value) * weight);
                }
            }
            *pixel = sums.map(|sum| (sum >> WEIGHT_BITS).clamp(0, 255) as u8);
        }
    }
}

/// The widened lines of a strip that the next few sums read, and the taps of all the sums.
struct Strip<'a, L: Lanes> {
    lanes: L,
    lines: &'a mut [[L::u32s; 3]],
    /// The place in the strip of `lines[0]`.
    first: usize,
    /// The place in the strip of the first line that has yet to be widened.
    end: usize,
    count: usize,
    starts: &'a [u32],
    weights: &'a [i32],
    /// What each sum starts from.
    offsets: &'a [i32],
}

impl<'a, L: Lanes> Strip<'a, L> {
    /// Prepares the weights of `taps` in place. The strip keeps its lines and offsets in `memory`.
    #[inline(always)]
    fn new(lanes: L, taps: &'a mut Taps, memory: &'a mut Option<[Buffer; 2]>) -> Self {
        let (count, starts, weights) = (taps.count, taps.starts.values::<u32>(), taps.weights.values_mut());
        let spread = starts.chunks(L::COUNT).map(|starts| starts[starts.len() - 1] - starts[0]).max();
        let held = (spread.unwrap_or(0) as usize + count + 2 * L::COUNT).max(HELD_LINES);
        let [lines, offsets] =
            memory.insert([Buffer::holding::<[L::u32s; 3]>(held), Buffer::holding::<i32>(starts.len())]);
        for (offset, run) in offsets.values_mut::<i32>().iter_mut().zip(weights.chunks_exact_mut(count)) {
            *offset = HALF;
            for weight in run {
                let (prepared, shortfall) = lanes.prepare_weight(*weight);
                (*weight, *offset) = (prepared, offset.wrapping_add(shortfall));
            }
        }
        let (lines, offsets) = (lines.values_mut(), offsets.values());
        Self { lanes, lines, first: 0, end: 0, count, starts, weights, offsets }
    }

    /// Makes room for the lines that a vector's worth of sums from `at` read, and gives the end of those lines.
    #[inline(always)]
    fn make_room(&mut self, at: usize) -> usize {
        if at == 0 {
            (self.first, self.end) = (0, 0);
        }
        let end = self.starts[(at + L::COUNT).min(self.starts.len()) - 1] as usize + self.count;
        if end + L::COUNT > self.first + self.lines.len() {
            let first = (self.starts[at] as usize).min(self.end);
            self.lines.copy_within(first - self.first..self.end - self.first, 0);
            self.first = first;
        }
        end
    }

    #[inline(always)]
    fn push(&mut self, pixels: &[L::u32s]) {
        for (line, &pixels) in self.lines[self.end - self.first..][..pixels.len()].iter_mut().zip(pixels) {
            *line = self.lanes.widen(pixels);
        }
        self.end += pixels.len();
    }

    /// Computes the line `at` of the result.
    #[inline(always)]
    fn sum(&self, at: usize) -> L::u32s {
        let lines = &self.lines[self.starts[at] as usize - self.first..][..self.count];
        let mut sums = [self.lanes.splat_u32s(self.offsets[at] as u32); 3];
        for (line, &weight) in lines.iter().zip(&self.weights[at * self.count..][..self.count]) {
            for channel in 0..3 {
                sums[channel] = self.lanes.add_weighted(sums[channel], line[channel], weight);
            }
        }
        self.lanes.narrow(sums)
    }
}

#[inline(always)]
fn resample_rows<L: Lanes>(lanes: L, input: View, taps: &mut Taps, result: &mut [Pixel]) {
    let (is_reversed, mut memory) = (taps.is_reversed, None);
    let mut strip = Strip::new(lanes, taps, &mut memory);
    let (width, mut tile) = (strip.starts.len(), [L::u32s::zeroed(); MAX_LANES]);
    for (top, rows) in (0..).step_by(L::COUNT).zip(result.chunks_mut(L::COUNT * width)) {
        for at in (0..width).step_by(L::COUNT) {
            let end = strip.make_room(at);
            while strip.end < end {
                strip.push(&load_columns(lanes, input, top, strip.end)[..L::COUNT]);
            }
            let len = L::COUNT.min(width - at);
            for column in 0..len {
                tile[if is_reversed { len - 1 - column } else { column }] = strip.sum(at + column);
            }
            lanes.transpose(&mut tile);
            let left = if is_reversed { width - at - len } else { at };
            for (row, &pixels) in rows.chunks_exact_mut(width).zip(&tile) {
                lanes.store(&mut row[left..left + len], pixels);
            }
        }
    }
}

#[inline(always)]
fn resample_columns<L: Lanes>(lanes: L, input: View, taps: &mut Taps, result: &mut [Pixel]) {
    let (is_reversed, mut memory) = (taps.is_reversed, None);
    let mut strip = Strip::new(lanes, taps, &mut memory);
    let (height, width) = (strip.starts.len(), input.size.width);
    for left in (0..width).step_by(L::COUNT) {
        // The last strip overlaps the one before, since storing part of a vector is slow.
        let left = left.min(width.saturating_sub(L::COUNT));
        for at in (0..height).step_by(L::COUNT) {
            for row in if at == 0 { 0 } else { strip.end }..strip.make_room(at) {
                strip.push(&[lanes.load(input.pixels, row * input.stride + left)]);
            }
            for at in at..height.min(at + L::COUNT) {
                let row = if is_reversed { height - 1 - at } else { at };
                lanes.store(&mut result[row * width + left..(row + 1) * width], strip.sum(at));
            }
        }
    }
}
