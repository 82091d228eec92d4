//! Does to masks and boxes what an [`ImagePlan`] does to the image that they belong to.

use super::kernels::render;
use super::{Border, Filter, ImagePlan, Op, Raster, Size, Step, Warp};

/// Why nothing can follow [`Op::Mix`].
pub(super) const BLENDED: &str = "masks and boxes cannot follow AugMix, which blends images that it has moved in \
                                  different ways; use RandAugment or TrivialAugmentWide";

/// The pattern of the ops that change values, and leave each pixel where it is.
macro_rules! for_values {
    () => {
        Op::Grey(_)
            | Op::Brightness(..)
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
            | Op::Blur { .. }
    };
}

/// The pixel of an input that stands at each pixel of a result.
pub struct PixelMap {
    input: Size,
    /// The result of the last warp, if there was one. Each pixel is one more than its index in the input, or 0 for
    /// padding.
    warped: Option<Raster>,
    /// The row of `warped`, or else of the input, that stands at each row of the result. Padding has none.
    rows: Vec<Option<usize>>,
    /// The column of `warped`, or else of the input, that stands at each column of the result. Padding has none.
    columns: Vec<Option<usize>>,
}

/// The places that Pillow takes for the nearest neighbours. It adds up the steps, which decides ties.
fn nearest(places: &[Option<usize>], len: usize) -> Vec<Option<usize>> {
    let step = places.len() as f64 / len as f64;
    let centres = std::iter::successors(Some(step / 2.0), |centre| Some(centre + step));
    centres.take(len).map(|centre| places[(centre as usize).min(places.len() - 1)]).collect()
}

fn cropped(places: &[Option<usize>], start: isize, len: usize, border: Border) -> Vec<Option<usize>> {
    (start..).take(len).map(|at| places[border.place(at, places.len())?]).collect()
}

/// Whether `step` may do more than flip, so that a mask needs its image's size to follow it.
pub(super) fn needs_masks_to_fit(step: &Step) -> bool {
    let is_flip = |step: &Step| matches!(step, Step::HorizontalFlip { .. } | Step::VerticalFlip { .. });
    step.any(&|step| step.inner().is_empty() && step.moves_pixels() && !is_flip(step))
}

impl PixelMap {
    pub(super) fn new(input: Size) -> Self {
        let places = |len| (0..len).map(Some).collect();
        Self { input, warped: None, rows: places(input.height), columns: places(input.width) }
    }

    /// The map after `op`, which takes the nearest neighbour whatever its filter.
    pub(super) fn then(mut self, op: &Op) -> Result<Self, &'static str> {
        match *op {
            Op::Crop { corner: (top, left), size, border } => {
                self.rows = cropped(&self.rows, top, size.height, border);
                self.columns = cropped(&self.columns, left, size.width, border);
            }
            Op::Resize { size, .. } => {
                (self.rows, self.columns) =
                    (nearest(&self.rows, size.height), nearest(&self.columns, size.width));
            }
            Op::FlipHorizontally => self.columns.reverse(),
            Op::FlipVertically => self.rows.reverse(),
            Op::Transpose => self = self.rendered(Op::Transpose),
            Op::Warp(ref warp, backend) => {
                self =
                    self.rendered(Op::Warp(Warp { filter: Filter::Nearest, fill: None, ..*warp }, backend));
            }
            Op::Mix(_) => return Err(BLENDED),
            for_values!() => {}
        }
        Ok(self)
    }

    /// The map after an `op` whose kernel copies all four bytes of a pixel.
    fn rendered(self, op: Op) -> Self {
        let mut indices = Raster::new(self.size());
        let mut pixels = indices.pixels_mut().iter_mut();
        self.for_each_index(|index| {
            *pixels.next().expect("the raster has this size") =
                index.map_or(0, |index| index as u32 + 1).to_ne_bytes();
        });
        let warped = render(indices, &[op]);
        let unmoved = Self::new(warped.size());
        Self { input: self.input, warped: Some(warped), ..unmoved }
    }

    /// Shows `visit` the index in the input of each pixel of the result, row by row. Padding has none.
    #[inline(always)]
    fn for_each_index(&self, mut visit: impl FnMut(Option<usize>)) {
        let warped = self.warped.as_ref().map(Raster::view);
        for row in &self.rows {
            for place in self.columns.iter().map(|column| row.zip(*column)) {
                visit(place.and_then(|(row, column)| match warped {
                    Some(warped) => (u32::from_ne_bytes(warped.row(row)[column]) as usize).checked_sub(1),
                    None => Some(row * self.input.width + column),
                }));
            }
        }
    }

    /// The size of the result.
    pub fn size(&self) -> Size {
        Size::new(self.rows.len(), self.columns.len())
    }

    /// The result for each of `planes`, whose pixels are as long as `fill`, which stands in the padding.
    pub fn apply(&self, planes: &[u8], fill: &[u8]) -> Vec<u8> {
        // A length that is known here makes each copy one instruction.
        match fill.len() {
            1 => self.gather(planes, &fill[..1]),
            2 => self.gather(planes, &fill[..2]),
            4 => self.gather(planes, &fill[..4]),
            _ => self.gather(planes, fill),
        }
    }

    #[inline(always)]
    fn gather(&self, planes: &[u8], fill: &[u8]) -> Vec<u8> {
        let (pixel, mut result) = (fill.len(), Vec::new());
        for plane in planes.chunks_exact(pixel * self.input.width * self.input.height) {
            result.reserve(pixel * self.rows.len() * self.columns.len());
            self.for_each_index(
                #[inline(always)]
                |index| {
                    result.extend_from_slice(index.map_or(fill, |index| &plane[index * pixel..][..pixel]))
                },
            );
        }
        result
    }
}

impl ImagePlan {
    /// What happens to a mask of `size`. One of another size than the image is taken to cover the image.
    pub(crate) fn pixel_map(&self, size: Size) -> Result<PixelMap, &'static str> {
        let mut pixel_map = PixelMap::new(size);
        let counts_pixels = |op: &Op| matches!(op, Op::Crop { .. } | Op::Resize { .. } | Op::Warp(..));
        if self.scales_masks || self.ops.iter().any(counts_pixels) {
            pixel_map = pixel_map.then(&Op::Resize { size: self.input, filter: Filter::Nearest })?;
        }
        self.ops.iter().try_fold(pixel_map, PixelMap::then)
    }

    /// The bytes and the size of the result for a mask of this size, whose values take `value_bytes` each.
    pub fn follow_mask(
        &self,
        planes: &[u8],
        (height, width): (usize, usize),
        value_bytes: usize,
    ) -> Result<(Vec<u8>, Size), String> {
        let map = self.pixel_map(Size::new(height, width).checked()?)?;
        Ok((map.apply(planes, &vec![0; value_bytes]), map.size()))
    }

    /// Where a box ends up. Its corners are left, top, right and bottom. A crop or a warp cuts it at its edges.
    pub(super) fn move_box(&self, mut corners: [f64; 4]) -> Result<[f64; 4], &'static str> {
        let mut input = self.input;
        for op in &self.ops {
            let ([left, top, right, bottom], size) = (corners, op.size_after(input));
            let (width, height) = (input.width as f64, input.height as f64);
            corners = match *op {
                Op::Crop { corner: (down, across), .. } => {
                    let (across, down) = (across as f64, down as f64);
                    clipped([left - across, top - down, right - across, bottom - down], size)
                }
                Op::Resize { .. } => {
                    let (across, down) = (size.width as f64 / width, size.height as f64 / height);
                    [left * across, top * down, right * across, bottom * down]
                }
                Op::FlipHorizontally => [width - right, top, width - left, bottom],
                Op::FlipVertically => [left, height - bottom, right, height - top],
                Op::Transpose => [top, left, bottom, right],
                Op::Warp(ref warp, _) => clipped(warp.move_box(corners), size),
                Op::Mix(_) => return Err(BLENDED),
                for_values!() => corners,
            };
            input = size;
        }
        Ok(corners)
    }
}

fn clipped([left, top, right, bottom]: [f64; 4], size: Size) -> [f64; 4] {
    let [left, right] = [left, right].map(|x| x.clamp(0.0, size.width as f64));
    let [top, bottom] = [top, bottom].map(|y| y.clamp(0.0, size.height as f64));
    [left, top, right, bottom]
}

impl Warp {
    /// The point of the result that shows this point of the input.
    fn move_point(&self, (x, y): (f64, f64)) -> (f64, f64) {
        let [a, b, c, d, e, f, g, h] = self.matrix;
        // The equations of the matrix are linear in the result's point, and Cramer's rule solves them.
        let (first, second) = ([a - g * x, b - h * x, x - c], [d - g * y, e - h * y, y - f]);
        let minor = |one: usize, other: usize| first[one] * second[other] - first[other] * second[one];
        (minor(2, 1) / minor(0, 1), minor(0, 2) / minor(0, 1))
    }

    /// The box around the moved corners. One without area, such as one that a crop has cut off, gains none.
    fn move_box(&self, [left, top, right, bottom]: [f64; 4]) -> [f64; 4] {
        if left == right || top == bottom {
            let (x, y) = self.move_point(((left + right) / 2.0, (top + bottom) / 2.0));
            return [x, y, x, y];
        }
        let points = [(left, top), (right, top), (right, bottom), (left, bottom)];
        let (xs, ys) =
            (points.map(|point| self.move_point(point).0), points.map(|point| self.move_point(point).1));
        let [left, top] = [xs, ys].map(|places| places.into_iter().fold(f64::NAN, f64::min));
        let [right, bottom] = [xs, ys].map(|places| places.into_iter().fold(f64::NAN, f64::max));
        [left, top, right, bottom]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transforms::{AugMix, Rotation, SampleLayout, Sampling, Transform};

    #[test]
    fn a_mask_moves_as_an_image_of_its_values_does() {
        let (size, new) = (Size::new(23, 31), Transform::new);
        let values: Vec<u8> = (0..23 * 31).map(|place| (place % 251 + 1) as u8).collect();
        let turn = |degrees| Rotation { degrees, expand: true, ..Rotation::up_to(0.0) };
        let transform = new().random_crop(20, 28, 2).random_order([
            new().random_rotation(turn(-40.0..=40.0)),
            new().random_rotation(turn(90.0..=90.0)),
            new().random_perspective(0.5, 0.5, Sampling::NEAREST),
            new().pad([1, 2, 3, 4], Border::Reflect).random_horizontal_flip(0.5),
        ]);
        for seed in 0..50 {
            let plan = ImagePlan::of_steps(&transform.steps, size, seed).unwrap();
            let image = plan.apply(Raster::from_samples(size, &values, SampleLayout::Grey));
            assert_eq!(plan.follow_mask(&values, (23, 31), 1), Ok((image.pixel_bytes(0..1), plan.size)));
        }
    }

    #[test]
    fn a_mask_is_followed_past_the_indices_that_three_bytes_hold() {
        let mut map = PixelMap::new(Size::new(8192, 8192));
        let corner = Op::Crop { corner: (8190, 8190), size: Size::new(2, 2), border: Border::Edge };
        let shift = [1.0, 0.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0];
        let warp =
            Warp { size: Size::new(1, 2), matrix: shift, filter: Filter::Bilinear, fill: Some([9; 3]) };
        for op in [corner, Op::Transpose, Op::Warp(warp, crate::transforms::Backend::Pillow)] {
            map = map.then(&op).unwrap();
        }
        let mut indices = Vec::new();
        map.for_each_index(|index| indices.push(index));
        assert_eq!(indices, [Some(8192 * 8192 - 1), None]);
    }

    #[test]
    fn a_box_that_a_crop_has_cut_off_gains_no_area_from_a_turn() {
        let turn = Rotation { degrees: 30.0..=30.0, ..Rotation::up_to(0.0) };
        let plan = ImagePlan::new(&Transform::new().center_crop(20, 20).random_rotation(turn), 40, 40, 0);
        let [left, top, right, bottom] = plan.unwrap().move_box([0.0, 12.0, 5.0, 28.0]).unwrap();
        assert_eq!((left, top), (right, bottom));
    }

    #[test]
    fn nothing_follows_a_blend() {
        let plan = ImagePlan::new(&Transform::new().augmix(AugMix::default()), 2, 2, 0).unwrap();
        assert_eq!(plan.move_box([0.0; 4]), Err(BLENDED));
        assert_eq!(plan.follow_mask(&[0; 4], (2, 2), 1), Err(BLENDED.into()));
    }
}
