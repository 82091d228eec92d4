//! Pillow's `Image.resize`: one pass along each axis, with bytes in between.
//!
//! Both passes have the same inner loop. A pass cuts the image into strips that are one vector wide, and a *line*
//! is one vector across a strip: part of a row in the vertical pass, and of a column in the horizontal one. Each
//! line of the result is a weighted sum of neighbouring lines, with the same weight in every lane.

use std::ops::Range;

use bytemuck::Zeroable;

use super::buffer::Buffer;
use super::crop::{Crop, Padding};
use super::lanes::{Lanes, MAX_LANES, Tile, WEIGHT_BITS, tile_starts, vectorised};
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
        if scales_rows_first(self.rows.shrinkage(), self.columns.shrinkage()) {
            passes.reverse();
        }
        let [first, second] = passes;
        let halfway = resample(input.part(&self.needed_region()), first.0.taps(), first.1);
        resample(halfway.view(), second.0.taps(), second.1)
    }
}

/// Whether an image that loses this many `rows` and `columns` is scaled vertically first. The order shows in the
/// rounding, and this is how Pillow 13 chooses it. Earlier versions begin with the columns.
pub fn scales_rows_first(rows: isize, columns: isize) -> bool {
    rows > (2 * columns).max(0)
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
    is_reversed: bool,
}

impl<'a, L: Lanes> Strip<'a, L> {
    /// Prepares the weights of `taps` in place. The strip keeps its lines and offsets in `memory`.
    #[inline(always)]
    fn new(lanes: L, taps: &'a mut Taps, memory: &'a mut Option<[Buffer; 2]>) -> Self {
        let (count, starts, weights) = (taps.count, taps.starts.values::<u32>(), taps.weights.values_mut());
        let last = starts.len().min(L::COUNT) - 1;
        let spread = tile_starts::<L>(starts.len()).map(|at| starts[at + last] - starts[at]).max();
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
        Self {
            lanes,
            lines,
            first: 0,
            end: 0,
            count,
            starts,
            weights,
            offsets,
            is_reversed: taps.is_reversed,
        }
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

    /// Widens the next lines, of which there is a tile's worth.
    #[inline(always)]
    fn push(&mut self, tile: Tile<L>) {
        for (line, pixels) in self.lines[self.end - self.first..][..L::COUNT].iter_mut().zip(tile) {
            *line = self.lanes.widen(pixels);
        }
        self.end += L::COUNT;
    }

    /// Computes a tile's worth of sums from `at`, in the order of the result. Gives their place in the result.
    #[inline(always)]
    fn sum(&self, at: usize, tile: &mut Tile<L>) -> usize {
        let len = self.starts.len().min(L::COUNT);
        // Short loops take twice as long unless they are unrolled.
        match self.count {
            2 => self.sum_taps(2, at..at + len, tile),
            3 => self.sum_taps(3, at..at + len, tile),
            4 => self.sum_taps(4, at..at + len, tile),
            5 => self.sum_taps(5, at..at + len, tile),
            6 => self.sum_taps(6, at..at + len, tile),
            7 => self.sum_taps(7, at..at + len, tile),
            8 => self.sum_taps(8, at..at + len, tile),
            count => self.sum_taps(count, at..at + len, tile),
        }
        if self.is_reversed { self.starts.len() - at - len } else { at }
    }

    #[inline(always)]
    fn sum_taps(&self, count: usize, places: Range<usize>, tile: &mut Tile<L>) {
        let (mut row, step) = if self.is_reversed { (places.len() - 1, -1) } else { (0, 1) };
        let runs = self.weights[places.start * count..places.end * count].chunks_exact(count);
        for ((&start, &offset), weights) in
            self.starts[places.clone()].iter().zip(&self.offsets[places]).zip(runs)
        {
            let start = start.wrapping_sub(self.first as u32) as usize;
            let mut sums = [self.lanes.splat_u32s(offset as u32); 3];
            for (line, &weight) in self.lines[start..start + count].iter().zip(weights) {
                for channel in 0..3 {
                    sums[channel] = self.lanes.add_weighted(sums[channel], line[channel], weight);
                }
            }
            tile[row % MAX_LANES] = self.lanes.narrow(sums);
            row = row.wrapping_add_signed(step);
        }
    }
}

#[inline(always)]
fn resample_rows<L: Lanes>(lanes: L, input: View, taps: &mut Taps, result: &mut [Pixel]) {
    let (mut memory, mut sums) = (None, Tile::<L>::zeroed());
    let mut strip = Strip::new(lanes, taps, &mut memory);
    let size = Size::new(input.size.height, strip.starts.len());
    for top in tile_starts::<L>(size.height) {
        for at in tile_starts::<L>(size.width) {
            let end = strip.make_room(at);
            while strip.end < end {
                let mut tile = lanes.load_tile(input.pixels, top * input.stride + strip.end, input.stride);
                lanes.transpose(&mut tile);
                strip.push(tile);
            }
            let (left, mut tile) = (strip.sum(at, &mut sums), sums);
            lanes.transpose(&mut tile);
            lanes.store_tile(&mut result[top * size.width + left..], size.width, size, tile);
        }
    }
}

#[inline(always)]
fn resample_columns<L: Lanes>(lanes: L, input: View, taps: &mut Taps, result: &mut [Pixel]) {
    let (mut memory, mut sums) = (None, Tile::<L>::zeroed());
    let mut strip = Strip::new(lanes, taps, &mut memory);
    let size = Size::new(strip.starts.len(), input.size.width);
    for left in tile_starts::<L>(size.width) {
        for at in tile_starts::<L>(size.height) {
            let end = strip.make_room(at);
            while strip.end < end {
                strip.push(lanes.load_tile(input.pixels, strip.end * input.stride + left, input.stride));
            }
            let top = strip.sum(at, &mut sums);
            lanes.store_tile(&mut result[top * size.width + left..], size.width, size, sums);
        }
    }
}
