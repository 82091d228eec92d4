//! The image formats, told by a file's first bytes.

use image::ImageFormat;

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

pub(super) fn unknown(bytes: &[u8]) -> String {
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
