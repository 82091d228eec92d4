//! Which pixels a resize reads along one axis, and their weights. Both are Pillow's, to the last bit.

use std::f64::consts::PI;
use std::ops::Range;

use super::buffer::Buffer;
use super::crop::Span;
use super::lanes::{WEIGHT_BITS, to_integer, vectorised};
use crate::transforms::Filter;

/// What a resize does to the rows, or to the columns, together with the crops and flips around it.
pub struct Scaling {
    /// The places of the image that are scaled.
    pub input: Span,
    /// The number of places after scaling.
    pub len: usize,
    /// The scaled places that are kept.
    pub kept: Span,
    pub filter: Filter,
}

/// For each place of a result, a run of places of the input and their weights. The runs are in ascending order.
pub struct Taps {
    /// The length of every run. Weights of zero fill up a shorter one, even past the end of the input.
    pub count: usize,
    /// The start of each run as a `u32`, counted from the first place that is needed.
    pub starts: Buffer,
    /// The weights of each run in turn, as `i32`s with [`WEIGHT_BITS`] bits after the binary point.
    pub weights: Buffer,
    /// Whether the first run makes the result's last place.
    pub is_reversed: bool,
}

impl Scaling {
    /// The number of places of the input for each scaled place.
    fn step(&self) -> f64 {
        self.input.taken().len() as f64 / self.len as f64
    }

    /// The number of places by which the axis gets shorter.
    pub fn shrinkage(&self) -> isize {
        self.input.taken().len() as isize - self.len as isize
    }

    /// The places of the input that a scaled place depends on, counted in the direction of the flipped input.
    #[inline(always)]
    fn reach(&self, step: f64, place: usize) -> Range<usize> {
        let radius = match self.filter {
            _ if step == 1.0 => return place..place + 1,
            Filter::Nearest | Filter::Bilinear => 1.0,
            Filter::Bicubic => 2.0,
            Filter::Lanczos => 3.0,
        };
        let (centre, radius) = ((place as i32 as f64 + 0.5) * step, radius * step.max(1.0));
        let end = ((centre + radius + 0.5) as u32 as usize).min(self.input.taken().len());
        (centre - radius + 0.5) as u32 as usize..end
    }

    /// Turns places of the flipped input into places of the image.
    #[inline(always)]
    fn in_image(&self, places: Range<usize>) -> Range<usize> {
        let taken = self.input.taken();
        match self.input.is_reversed {
            true => taken.end - places.end..taken.end - places.start,
            false => taken.start + places.start..taken.start + places.end,
        }
    }

    /// The places of the image that the kept places depend on.
    pub fn needed(&self) -> Range<usize> {
        if self.filter == Filter::Nearest {
            let places = self.nearest();
            let (first, last) =
                (places.values::<u32>()[0], places.values::<u32>()[self.kept.taken().len() - 1]);
            return first.min(last) as usize..first.max(last) as usize + 1;
        }
        let (step, kept) = (self.step(), self.kept.taken());
        self.in_image(self.reach(step, kept.start).start..self.reach(step, kept.end - 1).end)
    }

    /// For each place of the result, the nearest place of the image as a `u32`.
    pub fn nearest(&self) -> Buffer {
        let (step, kept, last) = (self.step(), self.kept.taken(), self.input.taken().len() - 1);
        let mut places = Buffer::holding::<u32>(kept.len());
        // Pillow adds up the steps, which decides ties.
        let centres = std::iter::successors(Some(step / 2.0), |centre| Some(centre + step));
        for (place, centre) in places.values_mut::<u32>().iter_mut().zip(centres.skip(kept.start)) {
            let at = (centre as usize).min(last);
            *place = self.in_image(at..at + 1).start as u32;
        }
        if self.kept.is_reversed {
            places.values_mut::<u32>().reverse();
        }
        places
    }

    pub fn taps(&self) -> Taps {
        match self.filter {
            Filter::Nearest | Filter::Bilinear => vectorised!(|_| self.taps_of(triangle)),
            Filter::Bicubic => vectorised!(|_| self.taps_of(catmull_rom)),
            Filter::Lanczos => self.taps_of(lanczos),
        }
    }

    /// Works through one tap of all the places at a time, so that the divisions vectorise.
    #[inline(always)]
    fn taps_of(&self, curve: impl Fn(f64) -> f64) -> Taps {
        let (step, kept, needed) = (self.step(), self.kept.taken(), self.needed());
        let (len, narrowing) = (kept.len(), 1.0 / step.max(1.0));
        let (mut starts, mut columns) = (Buffer::holding::<u32>(len), Buffer::holding::<f64>(4 * len));
        let (firsts, rest) = columns.values_mut::<f64>().split_at_mut(len);
        let (ends, rest) = rest.split_at_mut(len);
        let (centres, totals) = rest.split_at_mut(len);
        let mut count = 1;
        for (at, place) in kept.enumerate() {
            let reach = self.reach(step, place);
            count = count.max(reach.len());
            (firsts[at], ends[at]) = (reach.start as i32 as f64, reach.end as i32 as f64);
            (centres[at], totals[at]) = ((place as i32 as f64 + 0.5) * step, 0.0);
            starts.values_mut()[at] = (self.in_image(reach).start - needed.start) as u32;
        }

        let mut heights = Buffer::holding::<f64>(count * len);
        for (tap, heights) in heights.values_mut::<f64>().chunks_exact_mut(len).enumerate() {
            for at in 0..len {
                let place = firsts[at] + tap as f64;
                let height = curve(((place - centres[at] + 0.5) * narrowing).abs());
                heights[at] = if place < ends[at] { height } else { 0.0 };
                totals[at] += heights[at];
            }
        }
        let mut weights = Buffer::holding::<i32>(count * len);
        for (tap, heights) in heights.values_mut::<f64>().chunks_exact_mut(len).enumerate() {
            for (height, total) in heights.iter_mut().zip(&*totals) {
                let weight = *height / total * f64::from(1 << WEIGHT_BITS);
                *height = (weight + 0.5f64.copysign(weight)).trunc();
            }
            for (run, &weight) in weights.values_mut().chunks_exact_mut(count).zip(&*heights) {
                run[tap] = to_integer(weight);
            }
        }

        if self.input.is_reversed {
            starts.values_mut::<u32>().reverse();
            weights.values_mut::<i32>().reverse();
            for (run, at) in weights.values_mut::<i32>().chunks_exact_mut(count).zip((0..len).rev()) {
                run.rotate_left(count - (ends[at] - firsts[at]) as usize);
            }
        }
        Taps { count, starts, weights, is_reversed: self.input.is_reversed != self.kept.is_reversed }
    }
}

#[inline(always)]
fn triangle(distance: f64) -> f64 {
    if distance < 1.0 { 1.0 - distance } else { 0.0 }
}

#[inline(always)]
fn catmull_rom(distance: f64) -> f64 {
    let near = (1.5 * distance - 2.5) * distance * distance + 1.0;
    let far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5;
    let outer = if distance < 2.0 { far } else { 0.0 };
    if distance < 1.0 { near } else { outer }
}

fn lanczos(distance: f64) -> f64 {
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
    if distance < 3.0 { sinc(distance) * sinc(distance / 3.0) } else { 0.0 }
}
