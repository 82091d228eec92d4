//! RGB pixels, and what transforms do to them.

use std::cell::RefCell;
use std::ops::Range;

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x4;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use serde::{Deserialize, Serialize};

use super::{Border, Filter, Output};

/// Red, green, blue, and a byte that means nothing but suits vector instructions.
pub(super) type Pixel = [u8; PIXEL];
pub(super) const PIXEL: usize = 4;

/// The size of the largest buffer that is kept for the next image.
const KEPT_BYTES: usize = 64 << 20;

thread_local! {
    // Fresh pages would cost as much as the resizing.
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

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
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Region {
    /// All of an image of this size.
    pub fn whole(Size { height, width }: Size) -> Self {
        Self { rows: 0..height, columns: 0..width }
    }
}

/// A window on a buffer of pixels.
pub struct Raster {
    buffer: Vec<u8>,
    whole: Size,
    top: usize,
    left: usize,
    size: Size,
}

impl Drop for Raster {
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < 2 && self.buffer.capacity() <= KEPT_BYTES {
                spare.push(std::mem::take(&mut self.buffer));
            }
        });
    }
}

impl Raster {
    /// Makes a raster whose pixels may be left over from an earlier image.
    pub(super) fn new(size: Size) -> Self {
        let len = PIXEL * size.height * size.width;
        let spare = SPARE.with_borrow_mut(Vec::pop).filter(|spare| spare.len() >= len);
        Self::of(size, spare.unwrap_or_else(|| vec![0; len]))
    }

    /// Makes a raster of `buffer`, which starts with the pixels, row by row.
    pub(super) fn of(size: Size, buffer: Vec<u8>) -> Self {
        assert!(buffer.len() >= PIXEL * size.height * size.width);
        Self { buffer, whole: size, top: 0, left: 0, size }
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// The whole buffer, whatever the window.
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..PIXEL * self.whole.height * self.whole.width]
    }

    /// Makes a raster from three bytes a pixel. Only `rows` of the result hold the image.
    pub fn from_rgb(size: Size, rgb: &[u8], rows: Range<usize>) -> Self {
        let (mut raster, pixels) = (Self::new(size), rows.start * size.width..rows.end * size.width);
        let pairs =
            raster.buffer.as_chunks_mut().0[pixels.clone()].iter_mut().zip(&rgb.as_chunks().0[pixels]);
        pairs.for_each(|(pixel, &[red, green, blue])| *pixel = [red, green, blue, 0]);
        raster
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

    fn row(&self, row: usize) -> &[Pixel] {
        &self.buffer.as_chunks().0[(self.top + row) * self.whole.width + self.left..][..self.size.width]
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = &[Pixel]> {
        (0..self.size.height).map(|row| self.row(row))
    }

    fn rows_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut [Pixel]> {
        let (columns, rows) = (self.left..self.left + self.size.width, self.buffer.as_chunks_mut().0);
        let rows = rows.chunks_exact_mut(self.whole.width).skip(self.top).take(self.size.height);
        rows.map(move |row| &mut row[columns.clone()])
    }

    /// The part of `size` from `(top, left)`, with `border` wherever that lies outside.
    pub(super) fn crop(mut self, (top, left): (isize, isize), size: Size, border: Border) -> Self {
        let is_inside = |start: isize, len: usize, whole: usize| start >= 0 && start as usize + len <= whole;
        if is_inside(top, size.height, self.size.height) && is_inside(left, size.width, self.size.width) {
            (self.top, self.left, self.size) = (self.top + top as usize, self.left + left as usize, size);
            return self;
        }
        let fill = if let Border::Constant([red, green, blue]) = border {
            [red, green, blue, 0]
        } else {
            [0; PIXEL]
        };
        let columns: Vec<_> = (left..).take(size.width).map(|at| border.place(at, self.size.width)).collect();
        let mut padded = Self::new(size);
        for (at, row) in (top..).zip(padded.rows_mut()) {
            let source = border.place(at, self.size.height).map(|row| self.row(row));
            for (pixel, column) in row.iter_mut().zip(&columns) {
                *pixel = source.zip(*column).map_or(fill, |(source, column)| source[column]);
            }
        }
        padded
    }

    /// Scales the image, antialiased as in Pillow. No pixel outside the window counts.
    pub(super) fn resize(self, size: Size, filter: Filter) -> Self {
        const FITS: &str = "a raster's window lies within its buffer";
        if size == self.size {
            return self;
        }
        let mut resized = Self::new(size);
        let sides = |size: Size| (size.width as u32, size.height as u32);
        let (width, height) = sides(self.whole);
        let pixels = &self.buffer[..PIXEL * self.whole.height * self.whole.width];
        let whole = TypedImageRef::<U8x4>::from_buffer(width, height, pixels).expect(FITS);
        let (width, height) = sides(self.size);
        let window = TypedCroppedImage::from_ref(&whole, self.left as u32, self.top as u32, width, height)
            .expect(FITS);
        let (width, height) = sides(size);
        let mut target = TypedImage::from_buffer(width, height, resized.bytes_mut()).expect(FITS);
        let options = ResizeOptions::new().resize_alg(filter.algorithm()).use_alpha(false);
        RESIZER.with_borrow_mut(|resizer| resizer.resize_typed(&window, &mut target, &options)).expect(FITS);
        resized
    }

    pub(super) fn flip_horizontally(mut self) -> Self {
        self.rows_mut().for_each(<[Pixel]>::reverse);
        self
    }

    pub(super) fn flip_vertically(mut self) -> Self {
        let mut rows = self.rows_mut();
        while let (Some(upper), Some(lower)) = (rows.next(), rows.next_back()) {
            upper.swap_with_slice(lower);
        }
        drop(rows);
        self
    }

    /// Puts the luma of ITU-R 601 into all three channels.
    pub(super) fn grey(mut self) -> Self {
        for pixel in self.rows_mut().flatten() {
            let [red, green, blue, _] = pixel.map(u32::from);
            *pixel = [((19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16) as u8; PIXEL];
        }
        self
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
