//! Does to masks, boxes and floats what a [`ImagePlan`] does to the image that they belong to.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::F32;
use fast_image_resize::{ResizeOptions, Resizer};

use super::{Border, Filter, ImagePlan, Op, Size};

/// The row and the column of an input that stand at each row and column of a result. Padding has none.
pub struct PixelMap {
    input: Size,
    rows: Vec<Option<usize>>,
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

impl PixelMap {
    fn new(input: Size) -> Self {
        let places = |len| (0..len).map(Some).collect();
        Self { input, rows: places(input.height), columns: places(input.width) }
    }

    fn then(mut self, op: &Op) -> Self {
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
            _ => {}
        }
        self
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
        let stride = pixel * self.input.width;
        for plane in planes.chunks_exact(stride * self.input.height) {
            result.reserve(pixel * self.rows.len() * self.columns.len());
            for row in &self.rows {
                for place in self.columns.iter().map(|column| row.zip(*column)) {
                    result.extend_from_slice(match place {
                        Some((row, column)) => &plane[row * stride + column * pixel..][..pixel],
                        None => fill,
                    });
                }
            }
        }
        result
    }
}

impl ImagePlan {
    /// What happens to a mask of `size`. One of another size than the image is taken to cover the image.
    pub(crate) fn pixel_map(&self, size: Size) -> PixelMap {
        let mut pixel_map = PixelMap::new(size);
        if self.ops.iter().any(|op| matches!(op, Op::Crop { .. } | Op::Resize { .. })) {
            pixel_map = pixel_map.then(&Op::Resize { size: self.input, filter: Filter::Nearest });
        }
        self.ops.iter().fold(pixel_map, PixelMap::then)
    }

    /// The bytes and the size of the result for a mask of this size, whose values take `value_bytes` each.
    pub fn follow_mask(
        &self,
        planes: &[u8],
        (height, width): (usize, usize),
        value_bytes: usize,
    ) -> Result<(Vec<u8>, Size), String> {
        let map = self.pixel_map(Size::new(height, width).checked()?);
        Ok((map.apply(planes, &vec![0; value_bytes]), map.size()))
    }

    /// Where a box ends up. Its corners are left, top, right and bottom, and a crop cuts it at its edges.
    pub(super) fn move_box(&self, mut corners: [f64; 4]) -> [f64; 4] {
        let sides = |size: Size| (size.width as f64, size.height as f64);
        let (mut width, mut height) = sides(self.input);
        for op in &self.ops {
            let [left, top, right, bottom] = corners;
            corners = match *op {
                Op::Crop { corner: (down, across), size, .. } => {
                    (width, height) = sides(size);
                    let [left, right] = [left, right].map(|x| (x - across as f64).clamp(0.0, width));
                    let [top, bottom] = [top, bottom].map(|y| (y - down as f64).clamp(0.0, height));
                    [left, top, right, bottom]
                }
                Op::Resize { size, .. } => {
                    let (across, down) = (size.width as f64 / width, size.height as f64 / height);
                    (width, height) = sides(size);
                    [left * across, top * down, right * across, bottom * down]
                }
                Op::FlipHorizontally => [width - right, top, width - left, bottom],
                Op::FlipVertically => [left, height - bottom, right, height - top],
                _ => corners,
            };
        }
        corners
    }

    /// The result for one channel of an image of floats. Padding has the fill's number, not scaled.
    pub fn apply_to_floats(&self, mut plane: Vec<f32>, channel: usize) -> Vec<f32> {
        let mut size = self.input;
        for op in &self.ops {
            let pixel_map = PixelMap::new(size).then(op);
            plane = match *op {
                Op::Resize { size: to, filter } if filter != Filter::Nearest => {
                    resized(&plane, size, to, filter)
                }
                _ => {
                    let fill = match op {
                        Op::Crop { border: Border::Constant(fill), .. } => f32::from(fill[channel.min(2)]),
                        _ => 0.0,
                    };
                    let bytes = pixel_map.apply(bytemuck::cast_slice(&plane), &fill.to_ne_bytes());
                    bytemuck::pod_collect_to_vec(&bytes)
                }
            };
            size = pixel_map.size();
        }
        plane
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
