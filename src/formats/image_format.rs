//! The image formats, told by a file's first bytes.

use image::ImageFormat;

use super::pnm;

/// What a file's first bytes say it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Jpeg,
    Png,
    WebP,
    Bmp,
    Tiff,
    Gif,
    /// PPM, and its relatives PGM, PBM and grey PFM.
    Pnm,
}

impl Format {
    pub const ALL: [Self; 7] =
        [Self::Jpeg, Self::Png, Self::WebP, Self::Bmp, Self::Tiff, Self::Gif, Self::Pnm];
    /// The formats, as a message lists them.
    pub const NAMES: &str = "JPEG, PNG, WebP, BMP, TIFF, GIF or PPM";
    /// The bytes that `of` needs. Only a PPM needs more: its whole header, which may have comments.
    pub const SIGNATURE: usize = 18;

    /// Text that starts with a format's letters is no image.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..] => return Some(Self::Tiff),
            [b'P', ..] => return pnm::is_image(bytes).then_some(Self::Pnm),
            _ => {}
        }
        match image::guess_format(bytes).ok()? {
            ImageFormat::Jpeg => Some(Self::Jpeg),
            ImageFormat::Png => Some(Self::Png),
            ImageFormat::WebP => Some(Self::WebP),
            // Text has no small header size after "BM", and no small numbers after "GIF89a".
            ImageFormat::Bmp if bytes.get(15..18) == Some(&[0; 3]) => Some(Self::Bmp),
            ImageFormat::Gif if !starts_as_text(bytes) => Some(Self::Gif),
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
}

fn starts_as_text(bytes: &[u8]) -> bool {
    bytes.iter().take(Format::SIGNATURE).all(|&byte| byte >= b'\t')
}

/// Says what bytes of no known `Format` are.
pub(crate) fn unknown(bytes: &[u8]) -> String {
    let name = match image::guess_format(bytes) {
        _ if bytes.is_empty() => return "the file is empty".to_owned(),
        _ if bytes.starts_with(b"P7\nWIDTH") => "PAM".to_owned(),
        Ok(ImageFormat::Bmp | ImageFormat::Gif | ImageFormat::Pnm) | Err(_) => {
            return format!("it is not a {} image", Format::NAMES);
        }
        Ok(other) => format!("{other:?}").to_uppercase(),
    };
    format!("it is an image in the format {name}; convert it to {}", Format::NAMES)
}
