//! Carries out [`Op`]s on pixels.
//!
//! Neighbouring ops are fused where that pays, and fusing never changes a bit. Nor does the choice of vector
//! instructions. The arithmetic is Pillow's, or for [`Backend::Tensor`](super::Backend::Tensor) torchvision's.

mod blur;
mod buffer;
mod colour;
mod crop;
mod curve;
mod lanes;
mod mix;
mod resize;
mod samples;
mod sharpen;
mod taps;
#[cfg(test)]
mod tests;
mod warp;

pub(super) use buffer::Buffer;
pub(super) use samples::expand_samples;

use self::crop::{Crop, Padding};
use self::curve::Curve;
use self::resize::Resize;
pub use self::resize::scales_rows_first;
use super::raster::View;
use super::{Op, Raster, Region, Size};

/// Applies `ops` in order. Only [`needed_region`] of `raster` has to hold the image.
pub fn render(raster: Raster, ops: &[Op]) -> Raster {
    Image::Owned(raster).after(ops).into_owned()
}

/// Applies `ops` in order, and leaves `raster` as it is. Only [`needed_region`] of it has to hold the image.
pub fn render_from(raster: &Raster, ops: &[Op]) -> Raster {
    Image::Borrowed(raster.view()).after(ops).into_owned()
}

/// The part of an image of `input` pixels on which the result of `ops` depends. It is never empty.
pub fn needed_region(input: Size, mut ops: &[Op]) -> Region {
    let crop = Crop::take(input, &mut ops, Padding::Allowed);
    match Resize::take(&crop, &mut ops) {
        Some(resize) => resize.needed_region(),
        None => crop.needed_region(),
    }
}

/// An image between two ops. A borrowed one is copied only if an op has to change it in place.
enum Image<'a> {
    Borrowed(View<'a>),
    Owned(Raster),
}

impl Image<'_> {
    fn view(&self) -> View<'_> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Owned(raster) => raster.view(),
        }
    }

    fn into_owned(self) -> Raster {
        match self {
            Self::Owned(raster) => raster,
            Self::Borrowed(view) => {
                let mut copy = Raster::new(view.size);
                copy.rows_mut().zip(view.rows()).for_each(|(to, from)| to.copy_from_slice(from));
                copy
            }
        }
    }

    fn changed(self, change: impl FnOnce(&mut Raster)) -> Raster {
        let mut raster = self.into_owned();
        change(&mut raster);
        raster
    }

    fn after(mut self, mut ops: &[Op]) -> Self {
        while !ops.is_empty() {
            self = self.after_step(&mut ops);
        }
        self
    }

    /// Takes the first of `ops`, and any that fuse with it, and applies them.
    fn after_step(self, ops: &mut &[Op]) -> Self {
        let (op, mut rest, view) = (&ops[0], &ops[1..], self.view());
        let mut apply = |curve: Curve, raster: &mut Raster| curve.apply(raster, &mut rest);
        let raster = match *op {
            Op::Crop { .. } | Op::FlipHorizontally | Op::FlipVertically | Op::Resize { .. } => {
                return self.after_geometry(ops);
            }
            Op::Transpose => crop::transpose(view),
            Op::Warp(ref warp, backend) => warp::warp(view, warp, backend),
            Op::Grey(backend) => self.changed(|raster| colour::make_grey(raster, backend)),
            Op::Saturation(factor, backend) => {
                self.changed(|raster| colour::saturate(raster, factor, backend))
            }
            Op::Hue(turn, backend) => self.changed(|raster| colour::turn_hue(raster, turn, backend)),
            Op::Brightness(..) | Op::Posterize(_) | Op::Solarize(_) | Op::Invert | Op::Lookup(_) => {
                self.changed(|raster| apply(Curve::of(op).expect("these ops are fixed curves"), raster))
            }
            Op::Contrast(factor, backend) => {
                self.changed(|raster| apply(Curve::contrast(raster.view(), factor, backend), raster))
            }
            Op::Autocontrast(backend) => {
                self.changed(|raster| apply(Curve::autocontrast(raster.view(), backend), raster))
            }
            Op::Equalize => self.changed(|raster| apply(Curve::equalize(raster.view()), raster)),
            Op::Sharpness(factor, backend) => sharpen::sharpen(view, factor, backend),
            Op::Blur { kernel, sigma } => blur::blur(view, kernel, sigma),
            Op::Mix(ref chains) => mix_chains(view, chains),
        };
        *ops = rest;
        Self::Owned(raster)
    }

    /// Takes a run of crops and flips, with a resize among them or not, from the front of `ops` and applies it.
    fn after_geometry(self, ops: &mut &[Op]) -> Self {
        let crop = Crop::take(self.view().size, ops, Padding::Allowed);
        if let Some(resize) = Resize::take(&crop, ops) {
            return Self::Owned(resize.apply(self.view()));
        }
        if !crop.is_window() {
            return Self::Owned(crop.apply(self.view()));
        }
        match self {
            Self::Borrowed(view) => Self::Borrowed(view.part(&crop.needed_region())),
            Self::Owned(mut raster) => {
                raster.narrow(&crop.needed_region());
                Self::Owned(raster)
            }
        }
    }
}

fn mix_chains(input: View, chains: &[(f32, Vec<Op>)]) -> Raster {
    let images: Vec<_> = chains.iter().map(|(_, ops)| Image::Borrowed(input).after(ops)).collect();
    let terms: Vec<_> =
        chains.iter().zip(&images).map(|((weight, _), image)| (*weight, image.view())).collect();
    mix::mix(input.size, &terms)
}
