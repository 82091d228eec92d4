//! The image formats, told by a file's first bytes.

use super::pnm;

/// What a file's first bytes say it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFormat {
    Jpeg,
    Png,
    WebP,
    Bmp,
    Tiff,
    Gif,
    /// PPM, and its relatives PGM, PBM and grey PFM.
    Pnm,
}

impl ImageFormat {
    pub const ALL: [Self; 7] =
        [Self::Jpeg, Self::Png, Self::WebP, Self::Bmp, Self::Tiff, Self::Gif, Self::Pnm];
    /// The formats, as a message lists them.
    pub const NAMES: &str = "JPEG, PNG, WebP, BMP, TIFF, GIF or PPM";
    /// The bytes that `of` needs. Only a PPM needs more: its whole header, which may have comments.
    pub const SIGNATURE: usize = 18;

    /// The format that `bytes` start as. Text that starts with a format's letters has none.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..] => return Some(Self::Tiff),
            [b'P', ..] => return pnm::is_image(bytes).then_some(Self::Pnm),
            _ => {}
        }
        match image::guess_format(bytes).ok()? {
            image::ImageFormat::Jpeg => Some(Self::Jpeg),
            image::ImageFormat::Png => Some(Self::Png),
            image::ImageFormat::WebP => Some(Self::WebP),
            // Text has no small header size after "BM", and no small numbers after "GIF89a".
            image::ImageFormat::Bmp if bytes.get(15..18) == Some(&[0; 3]) => Some(Self::Bmp),
            image::ImageFormat::Gif if !starts_as_text(bytes) => Some(Self::Gif),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["JPEG", "PNG", "WebP", "BMP", "TIFF", "GIF", "PPM"][self as usize]
    }

    /// Whether a file with this extension is meant as an image. These are torchvision's.
    pub fn is_extension(extension: &[u8]) -> bool {
        ["jpg", "jpeg", "png", "webp", "bmp", "ppm", "pgm", "tif", "tiff"]
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known.as_bytes()))
    }

    /// Says what `bytes` are, which are in none of the formats.
    pub fn describe_unknown(bytes: &[u8]) -> String {
        use image::ImageFormat::{Bmp, Gif, Pnm};
        let name = match image::guess_format(bytes) {
            _ if bytes.is_empty() => return "the file is empty".to_owned(),
            _ if bytes.starts_with(b"P7\nWIDTH") => "PAM".to_owned(),
            Ok(Bmp | Gif | Pnm) | Err(_) => return format!("it is not a {} image", Self::NAMES),
            Ok(other) => format!("{other:?}").to_uppercase(),
        };
        format!("it is an image in the format {name}; convert it to {}", Self::NAMES)
    }
}

fn starts_as_text(bytes: &[u8]) -> bool {
    bytes.iter().take(ImageFormat::SIGNATURE).all(|&byte| byte >= b'\t')
}
