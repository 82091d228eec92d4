//! Decoded images in shared memory, for later epochs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use xxhash_rust::xxh3::xxh3_128;

use crate::error::Result;
use crate::process::LocalRanks;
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

/// The name under which all ranks of this machine find their cache of `contents`.
fn shared_name(contents: String) -> Option<String> {
    static OPENED: Mutex<BTreeMap<u128, u64>> = Mutex::new(BTreeMap::new());
    let (launch, folder) = (LocalRanks::find()?.launch_id()?, std::env::current_dir().ok()?);
    let key = xxh3_128(format!("{launch:?} {folder:?} {contents}").as_bytes());
    // The files may have changed since they were last opened, so each opening has a cache of its own.
    let mut opened = OPENED.try_lock().ok()?;
    let count = opened.entry(key).or_default();
    *count += 1;
    Some(format!("cache.{key:032x}.{count}"))
}

impl ImageCache {
    /// Makes a cache. Ranks of one machine share theirs if `contents` says the same of what the entries hold.
    pub fn create(images: usize, budget: usize, contents: String) -> Result<Self> {
        let name = shared_name(contents);
        if let Some(arena) = name.as_ref().and_then(|name| Arena::find(name, images, budget)) {
            return Ok(Self(arena));
        }
        check_memory(budget, "the cache", "give it a smaller budget")?;
        let arena = Arena::create("cache", images, budget)?;
        Ok(Self(match name {
            Some(name) => arena.publish(&name),
            None => arena,
        }))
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
