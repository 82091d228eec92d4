//! The samples of the latest rows of blocks, and the pixels that they make. Chroma is upsampled as by libjpeg's
//! "fancy" method: three parts of the nearest sample and one of the next, in each halved direction.

use std::ops::Range;

use bytemuck::Zeroable;

use super::block::Target;
use super::header::Header;
use super::idct::{Coefficients, Quantisation};
use super::kernels::Kernels;
use crate::transforms::raster::{Pixel, Region, Size};

/// The rows of samples that a plane keeps. They cover an MCU and the row above it.
const KEPT_ROWS: usize = 24;

/// The part of one component that a region needs.
pub(super) struct Plane {
    /// The size of the whole component, in samples.
    size: Size,
    /// The rows and columns of blocks that the region needs.
    blocks: Region,
    quantisation: Quantisation,
    /// The needed columns of two rows of blocks, and spare ones for the last one's [`Target`]. They are zero
    /// between rows of MCUs.
    coefficients: Vec<Coefficients>,
    /// A ring of rows, each with the samples of the needed columns of blocks.
    samples: Vec<u8>,
    stride: usize,
}

/// The samples that `pixels` depend on, of the `len` along a side that has `scale` pixels to a sample.
fn needed_samples(pixels: &Range<usize>, scale: usize, len: usize) -> Range<usize> {
    if scale == 1 {
        return pixels.clone();
    }
    pixels.start.saturating_sub(1) / 2..len.min(pixels.end / 2 + 1)
}

impl Plane {
    fn new(image: Size, scale: Size, quantisation: Quantisation, region: &Region) -> Self {
        let size = Size::new(image.height.div_ceil(scale.height), image.width.div_ceil(scale.width));
        let blocks = |samples: Range<usize>| samples.start / 8..samples.end.div_ceil(8);
        let rows = blocks(needed_samples(&region.rows, scale.height, size.height));
        let columns = blocks(needed_samples(&region.columns, scale.width, size.width));
        let stride = 8 * columns.len();
        let coefficients = vec![Coefficients::zeroed(); 2 * columns.len() + 3];
        let samples = vec![0; KEPT_ROWS * stride];
        Self { size, blocks: Region { rows, columns }, quantisation, coefficients, samples, stride }
    }

    /// Where the coefficients of the block at this row and column go, or `None` if the region does not need it.
    #[inline(always)]
    pub fn target(&mut self, row: usize, column: usize) -> Option<&mut Target> {
        let Region { rows, columns } = &self.blocks;
        if !(columns.contains(&column) && rows.contains(&row)) {
            return None;
        }
        let number = row % 2 * (self.stride / 8) + column - columns.start;
        bytemuck::cast_slice_mut(&mut self.coefficients[number..]).first_chunk_mut()
    }

    /// Turns a row of blocks into samples. Returns whether those are sure to be libjpeg-turbo's.
    #[inline(always)]
    pub fn transform(&mut self, kernels: impl Kernels, row: usize) -> bool {
        if !self.blocks.rows.contains(&row) {
            return true;
        }
        let (count, mut all_fit) = (self.stride / 8, true);
        let blocks = &mut self.coefficients[row % 2 * count..][..count];
        let samples = &mut self.samples.as_chunks_mut().0[8 * row % KEPT_ROWS * count..][..8 * count];
        for (column, block) in blocks.iter_mut().enumerate() {
            let (rows, fits) = kernels.idct(std::mem::replace(&mut block.0, [0; 64]), &self.quantisation);
            for (row, block_row) in rows.into_iter().enumerate() {
                samples[row * count + column] = block_row;
            }
            all_fit &= fits;
        }
        all_fit
    }

    #[inline(always)]
    fn row(&self, row: usize, columns: &Range<usize>) -> &[u8] {
        let start = row % KEPT_ROWS * self.stride + columns.start - 8 * self.blocks.columns.start;
        &self.samples[start..][..columns.len()]
    }
}

/// Brings the rows of a chroma plane to the image's resolution.
struct Upsampler {
    /// The pixels to a sample, down and across.
    scale: Size,
    /// The weighted sums of two rows of samples, with one more at each end.
    sums: Vec<u16>,
    upsampled: Vec<u8>,
}

impl Upsampler {
    fn new(scale: Size, width: usize) -> Self {
        Self { scale, sums: vec![0; width / 2 + 4], upsampled: vec![0; width + 4] }
    }

    /// The chroma of the pixels in `columns` of the image's `row`.
    #[inline(always)]
    fn row<'a>(&'a mut self, plane: &'a Plane, row: usize, columns: &Range<usize>) -> &'a [u8] {
        let samples = needed_samples(columns, self.scale.width, plane.size.width);
        let near = plane.row(row / self.scale.height, &samples);
        let far = match (self.scale.height, row % 2) {
            (1, _) => near,
            (_, 0) => plane.row((row / 2).saturating_sub(1), &samples),
            _ => plane.row((row / 2 + 1).min(plane.size.height - 1), &samples),
        };
        match (self.scale.height, self.scale.width) {
            (1, 1) => return near,
            (_, 1) => {
                let bias = 1 + (row % 2) as u16;
                for ((out, &near), &far) in self.upsampled.iter_mut().zip(near).zip(far) {
                    *out = ((3 * u16::from(near) + u16::from(far) + bias) >> 2) as u8;
                }
                return &self.upsampled;
            }
            // libjpeg repeats the samples of so narrow an image.
            _ if plane.size.width <= 2 => {
                for (pair, &sample) in self.upsampled.as_chunks_mut().0.iter_mut().zip(near) {
                    *pair = [sample; 2];
                }
            }
            (1, _) => self.double(near, far, [4, 8]),
            _ => self.double(near, far, [8, 7]),
        }
        &self.upsampled[columns.start - 2 * samples.start..]
    }

    /// Makes two values of each column of `near` and `far`, rounded by `biases` in sixteenths. The outermost two
    /// are right only at the image's edges, and are not needed elsewhere.
    #[inline(always)]
    fn double(&mut self, near: &[u8], far: &[u8], biases: [u16; 2]) {
        let (len, sums) = (near.len(), &mut self.sums[..near.len() + 2]);
        for ((sum, &near), &far) in sums[1..].iter_mut().zip(near).zip(far) {
            *sum = 3 * u16::from(near) + u16::from(far);
        }
        (sums[0], sums[len + 1]) = (sums[1], sums[len]);
        let pairs = self.upsampled.as_chunks_mut().0.iter_mut();
        for (((pair, left), middle), right) in pairs.zip(&*sums).zip(&sums[1..]).zip(&sums[2..]) {
            let (first, second) =
                ((3 * middle + left + biases[0]) >> 4, (3 * middle + right + biases[1]) >> 4);
            *pair = (first | second << 8).to_le_bytes();
        }
    }
}

/// The parts of all components that a region needs.
pub(super) struct Planes {
    /// Y alone, or Y, Cb and Cr.
    pub planes: Vec<Plane>,
    /// The rows of luma blocks in an MCU.
    luma_rows: usize,
    upsamplers: [Upsampler; 2],
    columns: Range<usize>,
}

impl Planes {
    pub fn new(header: &Header, region: &Region) -> Self {
        let scales = [Size::new(1, 1), header.sampling, header.sampling];
        let planes = header.components.iter().zip(scales).map(|(component, scale)| {
            Plane::new(header.size, scale, Quantisation::of(component.quantisation), region)
        });
        Self {
            planes: planes.collect(),
            luma_rows: header.sampling.height,
            upsamplers: [(); 2].map(|()| Upsampler::new(header.sampling, region.columns.len())),
            columns: region.columns.clone(),
        }
    }

    /// Turns a row of MCUs into samples. Returns whether those are sure to be libjpeg-turbo's.
    #[inline(always)]
    pub fn transform(&mut self, kernels: impl Kernels, mcu_row: usize) -> bool {
        let mut all_fit = true;
        for (plane, count) in self.planes.iter_mut().zip([self.luma_rows, 1, 1]) {
            for row in mcu_row * count..(mcu_row + 1) * count {
                all_fit &= plane.transform(kernels, row);
            }
        }
        all_fit
    }

    /// Writes the region's part of the image's `row` into `pixels`, which are those of the whole row.
    #[inline(always)]
    pub fn write_row(&mut self, kernels: impl Kernels, row: usize, pixels: &mut [Pixel]) {
        let (columns, pixels) = (&self.columns, &mut pixels[self.columns.clone()]);
        let luma = self.planes[0].row(row, columns);
        if let ([_, cb, cr], [for_cb, for_cr]) = (&self.planes[..], &mut self.upsamplers) {
            kernels.to_rgb([luma, for_cb.row(cb, row, columns), for_cr.row(cr, row, columns)], pixels);
            return;
        }
        for (pixel, &grey) in pixels.iter_mut().zip(luma) {
            *pixel = (u32::from(grey) * 0x01_01_01).to_le_bytes();
        }
    }
}
