//! Writes pixels as a tensor's elements.

use super::raster::{Pixel, Raster, Size};
use crate::tensor::DType;

/// How a byte becomes a float. The libraries' two ways to scale it differ in the last bit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    /// It keeps its value.
    Whole,
    /// It is divided by 255.
    Divided,
    /// It is multiplied by the `f32` nearest to 1/255.
    Multiplied,
}

/// How bytes become floats, rounded after each step as in torch.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    pub unit: Unit,
    /// Each channel's mean and standard deviation.
    pub normal: Option<[[f32; 3]; 2]>,
}

impl Scaling {
    /// The function from a byte and its channel to a float.
    #[inline(always)]
    fn function(self) -> impl Fn(u8, usize) -> f32 {
        let [mean, std] = self.normal.unwrap_or([[0.0; 3], [1.0; 3]]);
        // A byte times 257/65536 is exact, and a 65535th more of that is its 255th, with no division.
        let (factor, correction) = match self.unit {
            Unit::Whole => (1.0, 0.0),
            Unit::Divided => (257.0 / 65536.0, 1.0 / 65535.0),
            Unit::Multiplied => (1.0 / 255.0, 0.0),
        };
        move |value, channel| {
            let scaled = f32::from(value) * factor;
            (scaled + scaled * correction - mean[channel]) / std[channel]
        }
    }
}

/// A rectangle of a tensor that is overwritten. It lies within the tensor, and is not empty.
#[derive(Clone)]
pub(super) struct Patch {
    pub corner: (usize, usize),
    pub size: Size,
    /// For each channel in turn, one value for all pixels or one for each.
    pub values: Vec<f32>,
}

/// The type and the order of an image's elements.
#[derive(Clone)]
pub struct Output {
    pub channels: usize,
    /// Without scaling, the elements are bytes.
    pub(super) scaling: Option<Scaling>,
    pub is_channels_last: bool,
    pub(super) patches: Vec<Patch>,
}

/// The pixels that are written.
#[derive(Clone, Copy)]
enum Pixels<'a> {
    Raster(&'a Raster),
    /// The planes of the channels in turn.
    Planes(&'a [u8]),
}

struct Writing<'a>(&'a Output, Pixels<'a>, &'a mut [u8]);

impl pulp::WithSimd for Writing<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let Self(output, pixels, place) = self;
        match output.scaling {
            Some(scaling) => output.convert(pixels, bytemuck::cast_slice_mut(place), scaling.function()),
            None => output.convert(pixels, place, |value, _| value),
        }
    }
}

impl Output {
    pub(super) const RGB: Self =
        Self { channels: 3, scaling: None, is_channels_last: true, patches: Vec::new() };

    /// Bytes, with the channels first.
    pub(super) fn bytes(channels: usize) -> Self {
        Self { channels, scaling: None, is_channels_last: false, patches: Vec::new() }
    }

    /// This output with the rectangles that `drawn` erases.
    pub(crate) fn erased_as(self, drawn: &Self) -> Self {
        let first_channels = |patch: &Patch| {
            let values = patch.values.chunks(patch.values.len() / drawn.channels).cycle().take(self.channels);
            Patch { values: values.flatten().copied().collect(), ..*patch }
        };
        Self { patches: drawn.patches.iter().map(first_channels).collect(), ..self }
    }

    /// Three bytes a pixel, with the erased rectangles in the colours that their values stand for.
    pub fn to_look_at(&self) -> Self {
        let (mut rgb, normal) = (Self::RGB.erased_as(self), self.scaling.and_then(|scaling| scaling.normal));
        let Some([mean, std]) = normal else { return rgb };
        for patch in &mut rgb.patches {
            let plane = patch.values.len() / 3;
            for (place, value) in patch.values.iter_mut().enumerate() {
                *value = (255.0 * (*value * std[place / plane] + mean[place / plane])).round();
            }
        }
        rgb
    }

    /// Sets a scaling that adds to the present one, and takes the patches along.
    pub(super) fn rescale(&mut self, scaling: Scaling) {
        let (function, were_bytes) = (scaling.function(), self.scaling.replace(scaling).is_none());
        let [mean, std] = scaling.normal.unwrap_or([[0.0; 3], [1.0; 3]]);
        for patch in &mut self.patches {
            let plane = patch.values.len() / self.channels;
            for (place, value) in patch.values.iter_mut().enumerate() {
                let channel = place / plane;
                *value = if were_bytes {
                    function(*value as u8, channel)
                } else {
                    (*value - mean[channel]) / std[channel]
                };
            }
        }
    }

    pub fn dtype(&self) -> DType {
        if self.scaling.is_some() { DType::F32 } else { DType::U8 }
    }

    pub fn shape(&self, Size { height, width }: Size) -> [usize; 3] {
        if self.is_channels_last { [height, width, self.channels] } else { [self.channels, height, width] }
    }

    /// Writes `raster` as a tensor into `place`, which must have that tensor's size and alignment.
    pub fn write(&self, raster: &Raster, place: &mut [u8]) {
        self.write_pixels(Pixels::Raster(raster), raster.size(), place);
    }

    /// Writes an image whose channels come first, as they do in `place`.
    pub fn write_planes(&self, planes: &[u8], size: Size, place: &mut [u8]) {
        assert!(planes.len() == self.channels * size.height * size.width && !self.is_channels_last);
        self.write_pixels(Pixels::Planes(planes), size, place);
    }

    fn write_pixels(&self, pixels: Pixels<'_>, size: Size, place: &mut [u8]) {
        pulp::Arch::new().dispatch(Writing(self, pixels, place));
        for patch in &self.patches {
            match self.scaling {
                Some(_) => self.erase(patch, size, bytemuck::cast_slice_mut(place), |value| value),
                None => self.erase(patch, size, place, |value| value as u8),
            }
        }
    }

    pub(super) fn erase<T: Copy>(
        &self,
        patch: &Patch,
        size: Size,
        place: &mut [T],
        element: impl Fn(f32) -> T,
    ) {
        let ((top, left), Size { height, width }) = (patch.corner, patch.size);
        let (channel_stride, pixel_stride) =
            if self.is_channels_last { (1, self.channels) } else { (size.height * size.width, 1) };
        for (channel, values) in patch.values.chunks(patch.values.len() / self.channels).enumerate() {
            for row in 0..height {
                let start = channel * channel_stride + ((top + row) * size.width + left) * pixel_stride;
                for (column, out) in place[start..].iter_mut().step_by(pixel_stride).take(width).enumerate() {
                    *out = element(if let [value] = *values { value } else { values[row * width + column] });
                }
            }
        }
    }

    #[inline(always)]
    fn convert<T>(&self, pixels: Pixels<'_>, place: &mut [T], element: impl Fn(u8, usize) -> T) {
        match pixels {
            Pixels::Raster(raster) => self.convert_raster(raster, place, element),
            Pixels::Planes(planes) => {
                assert_eq!(place.len(), planes.len());
                let len = planes.len() / self.channels;
                for (channel, (out, plane)) in place.chunks_mut(len).zip(planes.chunks(len)).enumerate() {
                    for (out, &value) in out.iter_mut().zip(plane) {
                        *out = element(value, channel);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn convert_raster<T>(&self, raster: &Raster, place: &mut [T], element: impl Fn(u8, usize) -> T) {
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
            // Short rows would leave most of the work to the loop's slow remainder.
            let (view, len) = (raster.view(), height * width);
            if view.stride == width {
                return split(&view.pixels[..len], reds, greens, blues, &element);
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_erased_rectangle_is_shown_without_its_normalising() {
        let scaling = Some(Scaling { unit: Unit::Divided, normal: Some([[0.4; 3], [0.2; 3]]) });
        let patches = vec![Patch { corner: (0, 1), size: Size::new(1, 1), values: vec![1.0] }];
        let (output, mut rgb) = (Output { scaling, patches, ..Output::bytes(1) }, [0; 6]);
        output.to_look_at().write(&Raster::from_rgb(Size::new(1, 2), &[7; 6], 0..1), &mut rgb);
        assert_eq!(rgb, [7, 7, 7, 153, 153, 153]);
    }

    #[test]
    fn every_byte_is_scaled_as_by_a_division() {
        let function = Scaling { unit: Unit::Divided, normal: None }.function();
        for value in 0..=255 {
            assert_eq!(function(value, 0), f32::from(value) / 255.0);
        }
    }
}
