//! Affine and perspective maps: Pillow's `Image.transform`, and torchvision's `grid_sample` for tensors.

mod interpolate;
mod nearest;

use crate::transforms::raster::{Pixel, View};
use crate::transforms::{Backend, Filter, Raster, Warp};

/// Applies `warp`. Neither library has a Lanczos warp, nor torchvision a bicubic one, so those are Pillow's bicubic.
pub fn warp(input: View, warp: &Warp, backend: Backend) -> Raster {
    let mut result = Raster::new(warp.size);
    let pixels = result.pixels_mut();
    match (warp.filter, backend) {
        (Filter::Nearest, Backend::Pillow) => nearest::as_pillow(input, warp, pixels),
        (Filter::Nearest, Backend::Tensor) => nearest::as_tensor(input, warp, pixels),
        (Filter::Bilinear, Backend::Pillow) => interpolate::bilinear_as_pillow(input, warp, pixels),
        (Filter::Bilinear, Backend::Tensor) => interpolate::bilinear_as_tensor(input, warp, pixels),
        (Filter::Bicubic | Filter::Lanczos, _) => interpolate::bicubic(input, warp, pixels),
    }
    result
}

/// The number of pixels of a row whose points are worked out at once. It is a multiple of every vector's lanes.
const BATCH: usize = 32;

/// The points of the input that a batch of pixels show.
struct Points {
    xs: [f64; BATCH],
    ys: [f64; BATCH],
}

impl Warp {
    fn is_affine(&self) -> bool {
        self.matrix[6] == 0.0 && self.matrix[7] == 0.0
    }

    fn fill_pixel(&self) -> Pixel {
        let [red, green, blue] = self.fill.unwrap_or_default();
        [red, green, blue, 0]
    }

    /// The points for the pixels of `row` from column `left`, rounded as Pillow rounds them.
    #[inline(always)]
    fn points(&self, row: usize, left: usize) -> Points {
        let ([a, b, c, d, e, f, g, h], y) = (self.matrix, row as f64 + 0.5);
        let mut points = Points { xs: [0.0; BATCH], ys: [0.0; BATCH] };
        let centre = |at: usize| left as f64 + (f64::from(at as i32) + 0.5);
        for at in 0..BATCH {
            (points.xs[at], points.ys[at]) = (a * centre(at) + b * y + c, d * centre(at) + e * y + f);
        }
        if !self.is_affine() {
            for at in 0..BATCH {
                let depth = g * centre(at) + h * y + 1.0;
                points.xs[at] /= depth;
                points.ys[at] /= depth;
            }
        }
        points
    }
}
