//! Does an [`ImagePlan`] to an image of floats, whose values may have any scale.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::F32;
use fast_image_resize::{ResizeOptions, Resizer};

use super::follow::PixelMap;
use super::{Border, Filter, ImagePlan, Op, Size, Warp};

/// One channel's values, row by row.
type Plane = Vec<f32>;

/// Torchvision's weights of red, green and blue in a grey.
const LUMA: [f32; 3] = [0.2989, 0.587, 0.114];

impl ImagePlan {
    /// The result for the planes of an image of floats, in turn. Padding has the fill's number, not scaled. Fails for
    /// an op that depends on the scale of the values.
    pub fn apply_to_floats(&self, values: &[f32]) -> Result<Vec<f32>, String> {
        let mut size = self.input;
        let mut planes: Vec<Plane> = values.chunks_exact(size.height * size.width).map(Vec::from).collect();
        for op in &self.ops {
            planes = changed(&planes, size, op)?;
            size = op.size_after(size);
        }
        if !self.output.patches.is_empty() && planes.len() != self.output.channels {
            return Err(format!("erasing takes an image of 1 or 3 channels, not of {}", planes.len()));
        }
        let mut result = planes.concat();
        for patch in &self.output.patches {
            self.output.erase(patch, size, &mut result, |value| value);
        }
        Ok(result)
    }
}

fn changed(planes: &[Plane], size: Size, op: &Op) -> Result<Vec<Plane>, String> {
    let fill = match *op {
        Op::Crop { border: Border::Constant(fill), .. } | Op::Warp(Warp { fill: Some(fill), .. }, _) => fill,
        _ => [0; 3],
    };
    let each = |change: &dyn Fn(&[f32], f32) -> Plane| {
        planes.iter().enumerate().map(|(channel, plane)| change(plane, fill[channel.min(2)].into())).collect()
    };
    Ok(match *op {
        Op::Resize { size: to, filter } if filter != Filter::Nearest => {
            each(&|plane, _| resized(plane, size, to, filter))
        }
        Op::Warp(ref warp, _) if warp.filter != Filter::Nearest => {
            each(&|plane, fill| warped(plane, size, warp, fill))
        }
        Op::Crop { .. }
        | Op::Resize { .. }
        | Op::FlipHorizontally
        | Op::FlipVertically
        | Op::Transpose
        | Op::Warp(..) => {
            let map = PixelMap::new(size).then(op)?;
            each(&|plane, fill| {
                bytemuck::pod_collect_to_vec(&map.apply(bytemuck::cast_slice(plane), &fill.to_ne_bytes()))
            })
        }
        Op::Blur { kernel, sigma } => each(&|plane, _| {
            let across = blurred(plane, size.width, 1, &bell(kernel.width, sigma));
            blurred(&across, size.height, size.width, &bell(kernel.height, sigma))
        }),
        Op::Grey(_) => grey(planes)?,
        Op::Brightness(..)
        | Op::Contrast(..)
        | Op::Saturation(..)
        | Op::Hue(..)
        | Op::Sharpness(..)
        | Op::Posterize(_)
        | Op::Solarize(_)
        | Op::Invert
        | Op::Autocontrast(_)
        | Op::Equalize
        | Op::Lookup(_)
        | Op::Mix(_) => {
            return Err(
                "a step that changes colours takes bytes; put it before ToTensor and Normalize".into()
            );
        }
    })
}

fn grey(planes: &[Plane]) -> Result<Vec<Plane>, String> {
    match planes {
        [_] => Ok(planes.into()),
        [red, green, blue] => {
            let luma = |at: usize| LUMA[0] * red[at] + LUMA[1] * green[at] + LUMA[2] * blue[at];
            Ok(vec![(0..red.len()).map(luma).collect(); 3])
        }
        _ => Err(format!("an image of {} channels has no grey", planes.len())),
    }
}

fn resized(plane: &[f32], from: Size, to: Size, filter: Filter) -> Vec<f32> {
    const FITS: &str = "a plane has its size";
    let pixels = bytemuck::cast_slice(plane);
    let image = TypedImageRef::<F32>::from_buffer(from.width as u32, from.height as u32, pixels).expect(FITS);
    let mut result = vec![0f32; to.height * to.width];
    let pixels = bytemuck::cast_slice_mut(&mut result);
    let mut target = TypedImage::from_buffer(to.width as u32, to.height as u32, pixels).expect(FITS);
    let options = ResizeOptions::new().resize_alg(filter.algorithm());
    Resizer::new().resize_typed(&image, &mut target, &options).expect(FITS);
    result
}

/// Interpolates as Pillow's bilinear and bicubic warps do.
fn warped(plane: &[f32], size: Size, warp: &Warp, fill: f32) -> Plane {
    let [a, b, c, d, e, f, g, h] = warp.matrix;
    let value = |index: usize| {
        let (x, y) = ((index % warp.size.width) as f64 + 0.5, (index / warp.size.width) as f64 + 0.5);
        let depth = g * x + h * y + 1.0;
        let (x, y) = ((a * x + b * y + c) / depth, (d * x + e * y + f) / depth);
        if !(0.0..size.width as f64).contains(&x) || !(0.0..size.height as f64).contains(&y) {
            return fill;
        }
        let along =
            |row: usize| interpolated(x, size.width, warp.filter, |at| plane[row * size.width + at].into());
        interpolated(y, size.height, warp.filter, along) as f32
    };
    (0..warp.size.height * warp.size.width).map(value).collect()
}

/// The value at `coordinate` on a line of `len` pixels, whose ends are repeated.
fn interpolated(coordinate: f64, len: usize, filter: Filter, pixel: impl Fn(usize) -> f64) -> f64 {
    let start = (coordinate - 0.5).floor();
    let share = coordinate - 0.5 - start;
    let at = |offset: f64| pixel(((start + offset) as usize).min(len - 1));
    let (first, second) = (at(0.0), at(1.0));
    if filter == Filter::Bilinear {
        return first + (second - first) * share;
    }
    let (before, after) = (at(-1.0), at(2.0));
    let (square, cube) = (2.0 * (before - first) + second - after, first - before - second + after);
    first + share * (second - before + share * (square + share * cube))
}

/// The weights of a Gaussian kernel of `len` pixels.
fn bell(len: usize, sigma: f32) -> Vec<f32> {
    let heights = (0..len).map(|at| (-0.5 * ((at as f32 - (len / 2) as f32) / sigma).powi(2)).exp());
    let sum: f32 = heights.clone().sum();
    heights.map(|height| height / sum).collect()
}

/// Blurs along the axis that has `len` pixels, which lie `stride` values apart.
fn blurred(plane: &[f32], len: usize, stride: usize, weights: &[f32]) -> Plane {
    let reach = weights.len() as isize / 2;
    let offsets: Vec<usize> = (-reach..len as isize + reach)
        .map(|at| stride * Border::Reflect.place(at, len).expect("a mirror has every place"))
        .collect();
    let value = |index: usize| {
        let at = index / stride % len;
        let line = &plane[index - at * stride..];
        weights.iter().zip(&offsets[at..]).map(|(weight, &offset)| weight * line[offset]).sum()
    };
    (0..plane.len()).map(value).collect()
}
