//! Images in memory, as the decoders make them and the kernels change them.

use std::ops::Range;

use fast_image_resize::{FilterType, ResizeAlg};
use serde::{Deserialize, Serialize};

use super::kernels::{Buffer, expand_samples};
use super::{Border, Filter, Output};

/// Red, green, blue, and a byte that means nothing but suits vector instructions.
pub(super) type Pixel = [u8; PIXEL];
pub(super) const PIXEL: usize = 4;

/// The size of an image in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
}

impl Size {
    /// The most pixels in an image. Phone cameras reach 200 million.
    pub const MAX_PIXELS: usize = 1 << 28;

    /// Makes the size of this many rows and columns.
    pub fn new(height: usize, width: usize) -> Self {
        Self { height, width }
    }

    /// Whether the `part` with this top and left lies within an image of this size.
    pub(super) fn holds(self, (top, left): (isize, isize), part: Size) -> bool {
        let is_inside = |start: isize, len: usize, whole: usize| start >= 0 && start as usize + len <= whole;
        is_inside(top, part.height, self.height) && is_inside(left, part.width, self.width)
    }

    /// Fails if there are no pixels, or too many.
    pub fn checked(self) -> Result<Self, String> {
        match self.height.saturating_mul(self.width) {
            0 => Err(format!("an image of {self} has no pixels")),
            1..=Self::MAX_PIXELS => Ok(self),
            _ => Err(format!("an image of {self} exceeds the limit of {} pixels", Self::MAX_PIXELS)),
        }
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.height, self.width)
    }
}

/// A rectangle within an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// The rows, from the top.
    pub rows: Range<usize>,
    /// The columns, from the left.
    pub columns: Range<usize>,
}

impl Region {
    /// All of an image of this size.
    pub fn whole(Size { height, width }: Size) -> Self {
        Self { rows: 0..height, columns: 0..width }
    }
}

/// How the bytes of an image are ordered. The rows run from the top down, with no gaps between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleLayout {
    /// One byte a pixel.
    Grey,
    /// Red, green and blue for each pixel in turn.
    Interleaved,
    /// All the reds, then all the greens, then all the blues.
    Planar,
}

/// A rectangle of a raster's pixels.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    /// From the top left pixel to the end of the raster, so that a vector may reach past the end of a row.
    pub pixels: &'a [Pixel],
    /// The number of pixels from the start of one row to the start of the next.
    pub stride: usize,
    pub size: Size,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [Pixel] {
        &self.pixels[row * self.stride..][..self.size.width]
    }

    #[inline(always)]
    pub fn rows(self) -> impl Iterator<Item = &'a [Pixel]> {
        (0..self.size.height).map(move |row| self.row(row))
    }

    /// The view of `region`, which must lie inside this one.
    pub fn part(self, region: &Region) -> Self {
        let pixels = &self.pixels[region.rows.start * self.stride + region.columns.start..];
        Self { pixels, stride: self.stride, size: Size::new(region.rows.len(), region.columns.len()) }
    }
}

/// A window on a buffer of pixels.
pub struct Raster {
    buffer: Buffer,
    /// The index of the window's top left pixel.
    start: usize,
    /// The number of pixels from the start of one row to the start of the next.
    stride: usize,
    size: Size,
}

impl Raster {
    /// Makes a raster whose pixels may be left over from an earlier image.
    pub(super) fn new(size: Size) -> Self {
        let buffer = Buffer::new(PIXEL * size.height * size.width);
        Self { buffer, start: 0, stride: size.width, size }
    }

    /// Makes a raster of `buffer`, which starts with the pixels, row by row.
    pub(super) fn of(size: Size, buffer: Vec<u8>) -> Self {
        let buffer = Buffer::of(buffer, PIXEL * size.height * size.width);
        Self { buffer, start: 0, stride: size.width, size }
    }

    /// Makes a raster from `samples`, which must hold the whole image in this layout.
    pub fn from_samples(size: Size, samples: &[u8], layout: SampleLayout) -> Self {
        let mut raster = Self::new(size);
        expand_samples(samples, layout, raster.pixels_mut());
        raster
    }

    /// Makes a raster from three bytes a pixel. Only `rows` of the result hold the image.
    pub fn from_rgb(size: Size, rgb: &[u8], rows: Range<usize>) -> Self {
        let (mut raster, pixels) = (Self::new(size), rows.start * size.width..rows.end * size.width);
        expand_samples(&rgb[3 * pixels.start..], SampleLayout::Interleaved, &mut raster.pixels_mut()[pixels]);
        raster
    }

    /// The size of the window.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The whole buffer, whatever the window.
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.values_mut()
    }

    /// The whole buffer as pixels, whatever the window.
    pub(super) fn pixels_mut(&mut self) -> &mut [Pixel] {
        self.buffer.values_mut()
    }

    /// Fills `rgb` with three bytes a pixel.
    pub fn write_rgb(&self, rgb: &mut [u8]) {
        Output::RGB.write(self, rgb);
    }

    /// The given `bytes` of every pixel, row by row.
    pub fn pixel_bytes(&self, bytes: Range<usize>) -> Vec<u8> {
        match bytes.len() {
            1 => self.rows().flatten().map(|pixel| pixel[bytes.start]).collect(),
            _ => self.rows().flatten().flat_map(|pixel| &pixel[bytes.clone()]).copied().collect(),
        }
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_> {
        View { pixels: &self.buffer.values()[self.start..], stride: self.stride, size: self.size }
    }

    #[inline]
    pub(super) fn rows(&self) -> impl Iterator<Item = &[Pixel]> {
        self.view().rows()
    }

    #[inline]
    pub(super) fn rows_mut(&mut self) -> impl Iterator<Item = &mut [Pixel]> {
        let Size { height, width } = self.size;
        let rows = self.buffer.values_mut()[self.start..].chunks_mut(self.stride);
        rows.take(height).map(move |row| &mut row[..width])
    }

    /// The window's pixels in order: in one slice if there are no gaps between the rows, or else row by row.
    #[inline]
    pub(super) fn runs_mut(&mut self) -> impl Iterator<Item = &mut [Pixel]> {
        let Size { height, width } = self.size;
        let (count, stride, len) = match width == self.stride {
            true => (1, height * width, height * width),
            false => (height, self.stride, width),
        };
        self.buffer.values_mut()[self.start..].chunks_mut(stride).take(count).map(move |run| &mut run[..len])
    }

    /// Narrows the window to `region`, which must lie inside it.
    pub(super) fn narrow(&mut self, region: &Region) {
        self.start += region.rows.start * self.stride + region.columns.start;
        self.size = Size::new(region.rows.len(), region.columns.len());
    }
}

impl Filter {
    pub(super) fn algorithm(self) -> ResizeAlg {
        match self {
            Self::Nearest => ResizeAlg::Nearest,
            Self::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
            Self::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
            Self::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        }
    }
}

impl Border {
    /// The row or column that stands at `at`, if one of the image's `len` does.
    pub(super) fn place(self, at: isize, len: usize) -> Option<usize> {
        let len = len as isize;
        let fold = |period: isize, gap: isize| {
            let at = at.rem_euclid(period.max(1));
            at.min(period - gap - at).max(0)
        };
        let place = match self {
            Self::Constant(_) => (0..len).contains(&at).then_some(at)?,
            Self::Edge => at.clamp(0, len - 1),
            Self::Reflect => fold(2 * len - 2, 0),
            Self::Symmetric => fold(2 * len, 1),
        };
        Some(place as usize)
    }
}
