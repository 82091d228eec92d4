//! From an image file's bytes to RGB pixels.

use std::io::Cursor;
use std::ops::Range;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbaImage};

use super::jpeg::Jpeg;
use super::raster::{PIXEL, Raster, Size};
use crate::error::ReadError;

/// Before a larger image is decoded, the system is asked whether it has the memory.
const LARGE_PIXELS: usize = 1 << 22;

/// What a file's first bytes say it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Jpeg,
    Png,
    WebP,
    Bmp,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Jpeg, Self::Png, Self::WebP, Self::Bmp];
    /// The bytes that `of` looks at.
    pub const SIGNATURE: usize = 18;

    pub fn of(bytes: &[u8]) -> Option<Self> {
        match image::guess_format(bytes).ok()? {
            ImageFormat::Jpeg => Some(Self::Jpeg),
            ImageFormat::Png => Some(Self::Png),
            ImageFormat::WebP => Some(Self::WebP),
            // Text can start with "BM" too, but has no small header size after it.
            ImageFormat::Bmp if bytes.get(15..18) == Some(&[0; 3]) => Some(Self::Bmp),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["JPEG", "PNG", "WebP", "BMP"][self as usize]
    }

    /// Whether a file with this extension is meant as an image. These are torchvision's.
    pub fn is_extension(extension: &[u8]) -> bool {
        ["jpg", "jpeg", "png", "webp", "bmp", "ppm", "pgm", "tif", "tiff"]
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known.as_bytes()))
    }
}

enum Decoder<'a> {
    Jpeg(Box<Jpeg<'a>>),
    Other(Box<dyn ImageDecoder + 'a>),
}

/// An image whose header has been read, and whose size is within the limit.
pub struct Encoded<'a> {
    pub format: Format,
    decoder: Decoder<'a>,
    stored: Size,
    orientation: Orientation,
}

fn damaged(format: Format, cause: impl std::fmt::Display) -> String {
    format!("the {} image is damaged ({})", format.name(), cause.to_string().trim_end())
}

fn unknown(bytes: &[u8]) -> String {
    match image::guess_format(bytes) {
        _ if bytes.is_empty() => "the file is empty".to_owned(),
        Ok(other) if other != ImageFormat::Bmp => {
            format!(
                "it is a {} image; convert it to JPEG, PNG, WebP or BMP",
                format!("{other:?}").to_uppercase()
            )
        }
        _ => "it is not a JPEG, PNG, WebP or BMP image".to_owned(),
    }
}

impl<'a> Encoded<'a> {
    /// With `follows_exif`, the image is turned upright as its orientation tag says.
    pub fn open(bytes: &'a [u8], follows_exif: bool) -> Result<Self, String> {
        let format = Format::of(bytes).ok_or_else(|| unknown(bytes))?;
        let (decoder, stored, orientation) = if format == Format::Jpeg {
            let jpeg = Jpeg::open(bytes).map_err(|cause| damaged(format, cause))?;
            let (size, orientation) = (jpeg.size(), jpeg.exif().and_then(Orientation::from_exif_chunk));
            (Decoder::Jpeg(Box::new(jpeg)), size, orientation)
        } else {
            let mut reader = ImageReader::new(Cursor::new(bytes))
                .with_guessed_format()
                .map_err(|cause| damaged(format, cause))?;
            let mut limits = Limits::default();
            // Four channels of 16 bits.
            limits.max_alloc = Some(8 * Size::MAX_PIXELS as u64);
            reader.limits(limits);
            let mut decoder = reader.into_decoder().map_err(|cause| damaged(format, cause))?;
            let (width, height) = decoder.dimensions();
            let orientation = follows_exif.then(|| decoder.orientation().ok()).flatten();
            (Decoder::Other(Box::new(decoder)), Size::new(height as usize, width as usize), orientation)
        };
        let orientation = orientation.filter(|_| follows_exif).unwrap_or(Orientation::NoTransforms);
        Ok(Self { format, decoder, stored: stored.checked()?, orientation })
    }

    /// Whether `decode` turns or mirrors it.
    pub fn is_turned(&self) -> bool {
        self.orientation != Orientation::NoTransforms
    }

    pub fn size(&self) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
                Size::new(self.stored.width, self.stored.height)
            }
            _ => self.stored,
        }
    }

    /// Only `rows` of the result are sure to hold the image.
    pub fn decode(self, rows: Range<usize>) -> Result<Raster, ReadError> {
        let (format, size, is_turned) = (self.format, self.stored, self.is_turned());
        // A decoder that runs out of memory aborts, and a crash would be put down to the image.
        if size.height * size.width > LARGE_PIXELS {
            let mut room = Vec::<u8>::new();
            room.try_reserve_exact(2 * PIXEL * size.height * size.width)?;
            std::hint::black_box(room);
        }
        let mut image = match self.decoder {
            Decoder::Jpeg(jpeg) => {
                let rows = if is_turned { 0..size.height } else { rows };
                let mut raster = jpeg.decode(rows).map_err(|cause| damaged(format, cause))?;
                if !is_turned {
                    return Ok(raster);
                }
                let pixels =
                    RgbaImage::from_raw(size.width as u32, size.height as u32, raster.bytes_mut().to_vec());
                pixels.expect("a raster has four bytes a pixel").into()
            }
            Decoder::Other(decoder) => {
                DynamicImage::from_decoder(decoder).map_err(|cause| damaged(format, cause))?
            }
        };
        image.apply_orientation(self.orientation);
        let size = Size::new(image.height() as usize, image.width() as usize);
        Ok(Raster::of(size, image.into_rgba8().into_raw()))
    }
}
