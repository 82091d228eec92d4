//! Decodes a region of an ordinary JPEG to the very pixels that Pillow gets from libjpeg-turbo.
//!
//! An ordinary JPEG is sequential and Huffman-coded, has 8 bits a sample and one scan, and is grey, or YCbCr with
//! chroma at full or half resolution in each direction. The codes of all blocks down to the region's last row have
//! to be read, but only the blocks that the region needs are turned into samples.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod bits;
mod block;
mod header;
mod huffman;
mod idct;
mod kernels;
mod metadata;
mod planes;
mod scan;
#[cfg(test)]
mod tests;

use self::header::Header;
use self::kernels::Portable;
pub(super) use self::scan::Outcome;
use crate::transforms::decoder::ask_for_memory;
use crate::transforms::raster::{Raster, Region, Size};

/// The most pixels that Pillow opens without warning of a decompression bomb.
const PILLOW_PIXELS: usize = 89_478_485;

/// An ordinary JPEG whose headers have been read.
pub struct PlainJpeg<'a>(Header<'a>);

impl<'a> PlainJpeg<'a> {
    /// Returns `None` unless `bytes` are a complete, ordinary JPEG that Pillow loads without raising. It builds no
    /// tables, and takes a few microseconds.
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let jpeg = Self::open_ignoring_metadata(bytes)?;
        let Size { height, width } = jpeg.size();
        (height * width <= PILLOW_PIXELS && metadata::suits_pillow(bytes)).then_some(jpeg)
    }

    /// Opens a complete, ordinary JPEG, even if Pillow would refuse it for its size or its metadata.
    pub(super) fn open_ignoring_metadata(bytes: &'a [u8]) -> Option<Self> {
        Header::of(bytes).map(Self)
    }

    pub fn size(&self) -> Size {
        self.0.size
    }

    /// Whether the image has one component, so that Pillow's mode for it is `L`.
    pub fn is_grey(&self) -> bool {
        self.0.components.len() == 1
    }

    /// Decodes the image to RGB. Only `region` of the result is sure to hold it. Returns `None` if those pixels
    /// might not be Pillow's, as the data is damaged, or if there is no memory for them.
    pub fn decode(&self, region: &Region) -> Option<Raster> {
        ask_for_memory(self.size()).ok()?;
        let (raster, outcome) = self.decode_leniently(region);
        (outcome == Outcome::Exact).then_some(raster)
    }

    /// Decodes as much of `region` as the data allows. Any part of it outside the image is ignored.
    pub(super) fn decode_leniently(&self, region: &Region) -> (Raster, Outcome) {
        let (size, mut raster) = (self.size(), Raster::new(self.size()));
        let region = Region {
            rows: region.rows.start..region.rows.end.min(size.height),
            columns: region.columns.start..region.columns.end.min(size.width),
        };
        if region.rows.is_empty() || region.columns.is_empty() {
            return (raster, Outcome::Exact);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = pulp::x86::V3::try_new() {
            let outcome = scan::decode(avx2, &self.0, &region, &mut raster);
            return (raster, outcome);
        }
        let outcome = scan::decode(Portable, &self.0, &region, &mut raster);
        (raster, outcome)
    }
}
