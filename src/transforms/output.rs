//! Writes pixels as a tensor's elements.

use super::raster::{Pixel, Raster, Size};
use crate::tensor::DType;

/// The type and the order of an image's elements.
#[derive(Clone, Copy)]
pub struct Output {
    pub channels: usize,
    pub(super) normal: Option<[[f32; 3]; 2]>,
    pub(super) is_channels_last: bool,
}

struct Writing<'a>(&'a Output, &'a Raster, &'a mut [u8]);

impl pulp::WithSimd for Writing<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let Self(output, raster, place) = self;
        let Some([mean, std]) = output.normal else { return output.convert(raster, place, |value, _| value) };
        let gain = std.map(|std| 1.0 / (255.0 * std));
        let offset: [f32; 3] = std::array::from_fn(|channel| -mean[channel] / std[channel]);
        let scale = move |value: u8, channel: usize| f32::from(value) * gain[channel] + offset[channel];
        output.convert(raster, bytemuck::cast_slice_mut(place), scale);
    }
}

impl Output {
    pub(super) const RGB: Self = Self { channels: 3, normal: None, is_channels_last: true };

    pub fn dtype(&self) -> DType {
        if self.normal.is_some() { DType::F32 } else { DType::U8 }
    }

    pub fn shape(&self, Size { height, width }: Size) -> [usize; 3] {
        if self.is_channels_last { [height, width, self.channels] } else { [self.channels, height, width] }
    }

    /// Writes `raster` as a tensor into `place`, which must have that tensor's size and alignment.
    pub fn write(&self, raster: &Raster, place: &mut [u8]) {
        pulp::Arch::new().dispatch(Writing(self, raster, place));
    }

    #[inline(always)]
    fn convert<T>(&self, raster: &Raster, place: &mut [T], element: impl Fn(u8, usize) -> T) {
        let Size { height, width } = raster.size();
        assert_eq!(place.len(), self.channels * height * width);
        if self.channels == 1 {
            for (out, row) in place.chunks_exact_mut(width).zip(raster.rows()) {
                for (out, pixel) in out.iter_mut().zip(row) {
                    *out = element(pixel[0], 0);
                }
            }
        } else if self.is_channels_last {
            for (out, row) in place.as_chunks_mut().0.chunks_exact_mut(width).zip(raster.rows()) {
                for (out, &[red, green, blue, _]) in out.iter_mut().zip(row) {
                    *out = [element(red, 0), element(green, 1), element(blue, 2)];
                }
            }
        } else {
            let (reds, rest) = place.split_at_mut(height * width);
            let (greens, blues) = rest.split_at_mut(height * width);
            for (start, row) in (0..).step_by(width).zip(raster.rows()) {
                split(row, &mut reds[start..], &mut greens[start..], &mut blues[start..], &element);
            }
        }
    }
}

#[inline(always)]
fn split<T>(
    row: &[Pixel],
    reds: &mut [T],
    greens: &mut [T],
    blues: &mut [T],
    element: impl Fn(u8, usize) -> T,
) {
    for (((&pixel, red), green), blue) in row.iter().zip(reds).zip(greens).zip(blues) {
        // As one word, the compiler loads eight pixels at once.
        let word = u32::from_le_bytes(pixel);
        (*red, *green, *blue) =
            (element(word as u8, 0), element((word >> 8) as u8, 1), element((word >> 16) as u8, 2));
    }
}
