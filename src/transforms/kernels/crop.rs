//! Moves pixels without changing them: crops, pads, flips and the transposition.

use std::ops::Range;

use super::lanes::{Lanes, tile_starts, vectorised};
use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Border, Op, Raster, Region, Size};

/// What a [`Crop`] does to the rows, or to the columns.
#[derive(Clone)]
pub struct Span {
    /// The part of the input around which the border lies.
    window: Range<usize>,
    /// The first place that is taken, counted from the start of the window.
    start: isize,
    len: usize,
    pub is_reversed: bool,
}

impl Span {
    fn whole(len: usize) -> Self {
        Self { window: 0..len, start: 0, len, is_reversed: false }
    }

    fn holds(&self, start: isize, len: usize) -> bool {
        start >= 0 && start as usize + len <= self.len
    }

    fn is_padded(&self) -> bool {
        self.start < 0 || self.start as usize + self.len > self.window.len()
    }

    /// Takes `len` places of the result so far, from `start`.
    fn take(&mut self, start: isize, len: usize) {
        self.start += if self.is_reversed { self.len as isize - start - len as isize } else { start };
        self.len = len;
    }

    /// The places of the input that a span without padding takes.
    pub fn taken(&self) -> Range<usize> {
        let start = self.window.start + self.start as usize;
        start..start + self.len
    }

    /// The place of the input that stands at `at` in the result, if one does.
    #[inline(always)]
    fn place(&self, at: usize, border: Border) -> Option<usize> {
        let at = self.start + if self.is_reversed { self.len - 1 - at } else { at } as isize;
        Some(self.window.start + border.place(at, self.window.len())?)
    }

    /// The places of the input that are read. There is always one.
    fn needed(&self, border: Border) -> Range<usize> {
        if !self.is_padded() {
            return self.taken();
        }
        let places = (0..self.len).filter_map(|at| self.place(at, border));
        places.clone().min().unwrap_or(0)..places.max().unwrap_or(0) + 1
    }

    /// The places of the result that lie inside the window, and the places of the input that they show.
    fn inside(&self) -> (Range<usize>, Range<usize>) {
        let before = (-self.start).clamp(0, self.len as isize) as usize;
        let first = self.start.clamp(0, self.window.len() as isize) as usize;
        let len = (self.len - before).min(self.window.len() - first);
        let (to, from) =
            (if self.is_reversed { self.len - before - len } else { before }, self.window.start + first);
        (to..to + len, from..from + len)
    }
}

/// Whether a [`Crop`] may take in an op that reaches outside its input.
#[derive(Clone, Copy, PartialEq)]
pub enum Padding {
    Allowed,
    Forbidden,
}

/// A run of crops and flips, as one step.
pub struct Crop {
    pub rows: Span,
    pub columns: Span,
    border: Border,
}

impl Crop {
    /// Takes as many crops and flips from the front of `ops` as make one step, which may be none.
    pub fn take(input: Size, ops: &mut &[Op], padding: Padding) -> Self {
        let (rows, columns) = (Span::whole(input.height), Span::whole(input.width));
        let mut crop = Self { rows, columns, border: Border::Edge };
        while let [op, rest @ ..] = *ops {
            match *op {
                Op::FlipHorizontally => crop.columns.is_reversed ^= true,
                Op::FlipVertically => crop.rows.is_reversed ^= true,
                Op::Crop { corner: (top, left), size, border } => {
                    if !crop.rows.holds(top, size.height) || !crop.columns.holds(left, size.width) {
                        if padding == Padding::Forbidden || crop.is_padded() {
                            break;
                        }
                        for span in [&mut crop.rows, &mut crop.columns] {
                            (span.window, span.start) = (span.taken(), 0);
                        }
                        crop.border = border;
                    }
                    crop.rows.take(top, size.height);
                    crop.columns.take(left, size.width);
                }
                _ => break,
            }
            *ops = rest;
        }
        crop
    }

    pub fn size(&self) -> Size {
        Size::new(self.rows.len, self.columns.len)
    }

    pub fn is_padded(&self) -> bool {
        self.rows.is_padded() || self.columns.is_padded()
    }

    /// Whether the result is just the pixels of [`Self::needed_region`], as they lie.
    pub fn is_window(&self) -> bool {
        !self.is_padded() && !self.rows.is_reversed && !self.columns.is_reversed
    }

    pub fn needed_region(&self) -> Region {
        Region { rows: self.rows.needed(self.border), columns: self.columns.needed(self.border) }
    }

    pub fn apply(&self, input: View) -> Raster {
        let mut result = Raster::new(self.size());
        vectorised!(|_| self.write(input, result.pixels_mut()));
        result
    }

    #[inline(always)]
    fn write(&self, input: View, result: &mut [Pixel]) {
        let (width, (to, from)) = (self.columns.len, self.columns.inside());
        let mut margins = [0..to.start, to.end..width];
        if let Border::Constant([red, green, blue]) = self.border {
            // One long fill is quicker than two short ones in every row.
            result.fill([red, green, blue, 0]);
            margins = [0..0, 0..0];
        }
        for (at, row) in result.chunks_exact_mut(width).enumerate() {
            let Some(place) = self.rows.place(at, self.border) else { continue };
            let source = input.row(place);
            if self.columns.is_reversed {
                copy_reversed(&source[from.clone()], &mut row[to.clone()]);
            } else {
                row[to.clone()].copy_from_slice(&source[from.clone()]);
            }
            for margin in &margins {
                for at in margin.clone() {
                    if let Some(place) = self.columns.place(at, self.border) {
                        row[at] = source[place];
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn copy_reversed(from: &[Pixel], to: &mut [Pixel]) {
    #[inline(always)]
    fn reversed(pixels: [Pixel; 8]) -> [Pixel; 8] {
        let [a, b, c, d, e, f, g, h]: [u32; 8] = bytemuck::cast(pixels);
        bytemuck::cast([h, g, f, e, d, c, b, a])
    }
    for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_rchunks().1.iter().rev()) {
        *to = reversed(*from);
    }
    // The last eight overlap the others, since the rest of a short row would take longer pixel by pixel.
    if let (Some(to), Some(from)) = (to.last_chunk_mut(), from.first_chunk()) {
        *to = reversed(*from);
    } else {
        to.iter_mut().zip(from.iter().rev()).for_each(|(to, from)| *to = *from);
    }
}

pub fn transpose(input: View) -> Raster {
    let mut result = Raster::new(Size::new(input.size.width, input.size.height));
    vectorised!(|lanes| write_transposed(lanes, input, result.pixels_mut()));
    result
}

#[inline(always)]
fn write_transposed<L: Lanes>(lanes: L, input: View, result: &mut [Pixel]) {
    let Size { height, width } = input.size;
    for left in tile_starts::<L>(width) {
        for top in tile_starts::<L>(height) {
            let mut tile = lanes.load_tile(input.pixels, top * input.stride + left, input.stride);
            lanes.transpose(&mut tile);
            lanes.store_tile(&mut result[left * height + top..], height, Size::new(width, height), tile);
        }
    }
}
