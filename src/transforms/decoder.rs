//! What the decoders of all formats have in common.

use std::fmt::Display;
use std::io;

use super::raster::{PIXEL, Pixel, Raster, Region, Size};
use crate::error::ReadError;
use crate::tensor::DType;

/// The most pixels that are decoded without asking the system whether it has the memory.
const LARGE_PIXELS: usize = 1 << 22;

/// Why a file gives no image.
pub(super) enum DecodeError {
    Damaged(String),
    /// The file may be sound, but uses the feature that this names.
    Unsupported(String),
    /// The system has refused memory or a thread.
    System(ReadError),
}

impl DecodeError {
    pub fn damaged(cause: impl Display) -> Self {
        Self::Damaged(cause.to_string())
    }

    pub fn unsupported(feature: impl Display) -> Self {
        Self::Unsupported(feature.to_string())
    }

    pub fn cut_short() -> Self {
        Self::damaged("it is cut short")
    }
}

impl From<io::Error> for DecodeError {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::UnexpectedEof => Self::cut_short(),
            _ if cause.raw_os_error().is_some() => Self::System(cause.into()),
            _ => Self::damaged(cause),
        }
    }
}

/// What the values of an image of one channel mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    /// The values are indices into a palette.
    Indices,
    /// Black is 0 and white is 1.
    Bits,
    Grey(DType),
}

impl Channel {
    pub fn dtype(self) -> DType {
        match self {
            Self::Indices | Self::Bits => DType::U8,
            Self::Grey(dtype) => dtype,
        }
    }
}

/// An image whose header has been read.
pub(super) trait Decoder {
    /// The size as stored, before any turn.
    fn size(&self) -> Size;

    /// What the image's values mean, or `None` for an image of several channels.
    fn channel(&self) -> Option<Channel>;

    /// Decodes the image to RGB. Only `region` of the result is sure to hold it.
    fn colours(self: Box<Self>, region: &Region) -> Result<Raster, DecodeError>;

    /// The values of an image that has a `channel`, each as the little-endian start of a pixel.
    fn values(self: Box<Self>) -> Result<Raster, DecodeError>;
}

/// Fails if a large image would not fit. A decoder that runs out of memory aborts, and a crash would be put down to
/// the image.
pub(super) fn ask_for_memory(size: Size) -> Result<(), ReadError> {
    let pixels = size.height * size.width;
    if pixels > LARGE_PIXELS {
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(2 * PIXEL * pixels)?;
        std::hint::black_box(room);
    }
    Ok(())
}

/// Zeros, or an error where `vec!` would abort. Their pages cost nothing until they are written.
pub(super) fn zeroed<T: Clone + Default>(len: usize) -> Result<Vec<T>, DecodeError> {
    let mut room = Vec::<T>::new();
    room.try_reserve_exact(len).map_err(|cause| DecodeError::System(cause.into()))?;
    drop(std::hint::black_box(room));
    Ok(vec![T::default(); len])
}

/// All pixels of a raster that has not been cropped.
pub(super) fn pixels(raster: &mut Raster) -> &mut [Pixel] {
    raster.bytes_mut().as_chunks_mut::<PIXEL>().0
}

/// Replaces each pixel of a raster that has not been cropped.
pub(super) fn mapped(mut raster: Raster, change: impl Fn(Pixel) -> Pixel) -> Raster {
    for pixel in pixels(&mut raster) {
        *pixel = change(*pixel);
    }
    raster
}

/// The sample at `place` in a row of samples of 1, 2, 4 or 8 bits, the highest bits first.
pub(super) fn packed_sample(row: &[u8], place: usize, bits: usize) -> u8 {
    let start = place * bits;
    (row[start / 8] >> (8 - bits - start % 8)) & (u8::MAX >> (8 - bits))
}
