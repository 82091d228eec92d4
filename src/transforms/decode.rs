//! From an image file's bytes to RGB pixels, or to the values of its one channel.

use image::metadata::Orientation;
use image::{DynamicImage, RgbaImage};

use super::decoder::{Channel, DecodeError, Decoder, ask_for_memory, mapped, pixels};
use super::gif::Gif;
use super::image_crate::ImageCrateDecoder;
use super::raster::{Raster, Region, Size};
use super::tiff::Tiff;
use super::{jpeg, orientation};
use crate::error::ReadError;
use crate::formats::{ImageFormat, Pnm};
use crate::tensor::DType;

/// An image whose header has been read, and whose size is within the limit.
pub struct Encoded<'a> {
    pub format: ImageFormat,
    decoder: Box<dyn Decoder + 'a>,
    stored: Size,
    orientation: Orientation,
}

fn explain(format: ImageFormat, fault: DecodeError) -> ReadError {
    let name = format.name();
    match fault {
        DecodeError::Damaged(cause) => format!("the {name} image is damaged ({})", cause.trim_end()).into(),
        DecodeError::Unsupported(feature) => {
            format!("the {name} image uses a feature that is not supported ({feature}); convert it to PNG")
                .into()
        }
        DecodeError::System(error) => error,
    }
}

fn decoder_of(format: ImageFormat, bytes: &[u8]) -> Result<Box<dyn Decoder + '_>, DecodeError> {
    Ok(match format {
        ImageFormat::Jpeg => jpeg::open(bytes)?,
        ImageFormat::Png => Box::new(ImageCrateDecoder::open(bytes, image::ImageFormat::Png)?),
        ImageFormat::WebP => Box::new(ImageCrateDecoder::open(bytes, image::ImageFormat::WebP)?),
        ImageFormat::Bmp => Box::new(ImageCrateDecoder::open(bytes, image::ImageFormat::Bmp)?),
        ImageFormat::Tiff => Box::new(Tiff::open(bytes)?),
        ImageFormat::Gif => Box::new(Gif::open(bytes)?),
        ImageFormat::Pnm => Box::new(Pnm::open(bytes).ok_or_else(DecodeError::cut_short)?),
    })
}

fn turned(mut raster: Raster, orientation: Orientation) -> Raster {
    if orientation == Orientation::NoTransforms {
        return raster;
    }
    let Size { height, width } = raster.size();
    let image = RgbaImage::from_raw(width as u32, height as u32, raster.bytes_mut().to_vec());
    drop(raster);
    let mut image = DynamicImage::from(image.expect("a raster has four bytes a pixel"));
    image.apply_orientation(orientation);
    Raster::of(Size::new(image.height() as usize, image.width() as usize), image.into_bytes())
}

impl<'a> Encoded<'a> {
    /// Reads an image's header. With `follows_exif`, the image is turned upright as its orientation tag says. A
    /// TIFF always is, as in Pillow.
    pub fn open(bytes: &'a [u8], follows_exif: bool) -> Result<Self, String> {
        let format = ImageFormat::of(bytes).ok_or_else(|| ImageFormat::describe_unknown(bytes))?;
        let decoder = decoder_of(format, bytes).map_err(|fault| explain(format, fault).to_string())?;
        let stored = decoder.size().checked()?;
        let orientation =
            if follows_exif || format == ImageFormat::Tiff { orientation::of(format, bytes) } else { None };
        Ok(Self { format, decoder, stored, orientation: orientation.unwrap_or(Orientation::NoTransforms) })
    }

    /// Whether `follows_exif` has it turned or mirrored, which it otherwise would not be.
    pub fn is_turned(&self) -> bool {
        self.orientation != Orientation::NoTransforms && self.format != ImageFormat::Tiff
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

    /// The type of the values of a grey image, or of a palette image's indices. It is `None` for an image
    /// of several channels.
    pub fn value_type(&self) -> Option<DType> {
        self.decoder.channel().map(Channel::dtype)
    }

    /// Whether the image's values are places in a palette.
    pub fn is_palette(&self) -> bool {
        self.decoder.channel() == Some(Channel::Indices)
    }

    /// Decodes the image to RGB. Only `region` of the result is sure to hold it, and its pixels are the same
    /// whatever the region.
    pub fn decode(self, region: &Region) -> Result<Raster, ReadError> {
        ask_for_memory(self.stored)?;
        let whole = Region::whole(self.stored);
        let region = if self.orientation == Orientation::NoTransforms { region } else { &whole };
        let raster = self.decoder.colours(region).map_err(|fault| explain(self.format, fault))?;
        Ok(turned(raster, self.orientation))
    }

    /// Decodes the image to its values. Each pixel of the result starts with the little-endian bytes of a value
    /// of `value_type`, and the rest of it is zero. An image of several channels gives `u8` values if its red,
    /// green and blue are equal.
    pub fn decode_values(self) -> Result<Raster, ReadError> {
        if self.decoder.channel().is_none() {
            let whole = Region::whole(self.size());
            let mut raster = self.decode(&whole)?;
            if pixels(&mut raster).iter().any(|&[red, green, blue, _]| red != green || red != blue) {
                return Err(
                    "the image has colours, not one value a pixel; save it as a grey or palette image".into(),
                );
            }
            return Ok(mapped(raster, |[grey, ..]| [grey, 0, 0, 0]));
        }
        ask_for_memory(self.stored)?;
        let raster = self.decoder.values().map_err(|fault| explain(self.format, fault))?;
        Ok(turned(raster, self.orientation))
    }
}
