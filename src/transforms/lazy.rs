//! Pixels that are Pillow's, and are decoded only as far as they are needed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Encoded, ImagePlan, PlainJpeg, Raster, Region, Size};
use crate::formats::{ImageFormat, guard_decoder};

/// Whether the last JPEG gave several views. The next probably will too, and is then decoded whole at once.
static WAS_REUSED: AtomicBool = AtomicBool::new(false);

/// An image that gives the pixels of Pillow's `convert("RGB")`.
pub struct LazyPixels {
    size: Size,
    /// A JPEG that Pillow is sure to load, or nothing if the image came decoded.
    file: Vec<u8>,
    whole: Option<Raster>,
    renders: usize,
}

impl Drop for LazyPixels {
    fn drop(&mut self) {
        if !self.file.is_empty() && self.renders > 0 {
            WAS_REUSED.store(self.renders > 1, Relaxed);
        }
    }
}

impl LazyPixels {
    /// Holds an image that is decoded already.
    pub fn decoded(raster: Raster) -> Self {
        Self { size: raster.size(), file: Vec::new(), whole: Some(raster), renders: 0 }
    }

    /// Stands for an image of which only the size is known. It gives no pixels.
    pub fn absent(size: Size) -> Self {
        Self { size, file: Vec::new(), whole: None, renders: 0 }
    }

    /// Whether `absent` made this.
    pub fn is_absent(&self) -> bool {
        self.file.is_empty() && self.whole.is_none()
    }

    /// Opens a JPEG or a PNG whose header Pillow has accepted. Returns `None` if Pillow might decode it otherwise or fail.
    pub fn of_file(file: Vec<u8>) -> Option<Self> {
        // Pillow clips samples of 16 bits.
        if ImageFormat::of(&file) != Some(ImageFormat::Png) || file.get(24).is_none_or(|&bits| bits > 8) {
            return Self::of_jpeg(file, Size::MAX_PIXELS);
        }
        let encoded = Encoded::open(&file, false).ok()?;
        let whole = Region::whole(encoded.size());
        guard_decoder(|| encoded.decode(&whole)).ok().map(Self::decoded)
    }

    /// Opens a JPEG. Returns `None` if it has over `most_pixels`, or if Pillow might decode it otherwise or fail.
    pub fn of_jpeg(file: Vec<u8>, most_pixels: usize) -> Option<Self> {
        let size = PlainJpeg::open(&file)?.size().checked().ok()?;
        (size.height * size.width <= most_pixels).then_some(Self { size, file, whole: None, renders: 0 })
    }

    /// The size of the image.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The file, if its decoding was put off.
    pub fn file(&self) -> Option<&[u8]> {
        Some(&self.file[..]).filter(|file| !file.is_empty())
    }

    /// The pixels after `plan`. Returns `None` if the file turns out to be damaged.
    pub fn render(&mut self, plan: &ImagePlan) -> Option<Raster> {
        self.renders += 1;
        if self.whole.is_none() {
            let jpeg = PlainJpeg::open(&self.file)?;
            if self.renders == 1 && !WAS_REUSED.load(Relaxed) {
                return Some(plan.apply(jpeg.decode(&plan.region())?));
            }
            self.whole = jpeg.decode(&Region::whole(self.size));
        }
        Some(plan.apply_to_shared(self.whole.as_ref()?))
    }
}
