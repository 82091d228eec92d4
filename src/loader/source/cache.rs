//! Decoded images in shared memory, for later epochs.

use std::ops::Range;

use crate::error::Result;
use crate::shm::{Arena, check_memory};
use crate::transforms::{Raster, Size};

/// The bytes at an entry's start that hold its height and width.
const HEADER: usize = 2 * size_of::<usize>();

/// A cache that keeps the images that come first and evicts none: under a shuffle, no other choice hits more
/// often.
pub(super) struct ImageCache(Arena);

pub(super) struct Cached<'a> {
    pub size: Size,
    pixels: &'a [u8],
}

fn entry_len(size: Size) -> usize {
    HEADER + 3 * size.height * size.width
}

impl ImageCache {
    pub fn create(images: usize, budget: usize) -> Result<Self> {
        check_memory(budget, "the cache", "give it a smaller budget")?;
        Arena::create("cache", images, budget).map(Self)
    }

    pub fn has_room(&self, size: Size) -> bool {
        self.0.has_room(entry_len(size))
    }

    pub fn get(&self, image: usize) -> Option<Cached<'_>> {
        let (header, pixels) = self.0.get(image)?.split_at(HEADER);
        let [height, width]: [usize; 2] = bytemuck::pod_read_unaligned(header);
        Some(Cached { size: Size::new(height, width), pixels })
    }

    pub fn add(&self, image: usize, raster: &Raster) {
        let size = raster.size();
        self.0.add(image, entry_len(size), |entry| {
            let (header, pixels) = entry.split_at_mut(HEADER);
            header.copy_from_slice(bytemuck::cast_slice(&[size.height, size.width]));
            raster.write_rgb(pixels);
        });
    }
}

impl Cached<'_> {
    /// Copies the image out of the cache. Only `rows` of the result hold it.
    pub fn load(&self, rows: Range<usize>) -> Raster {
        Raster::from_rgb(self.size, self.pixels, rows)
    }
}
