//! Which way up an image is, found wherever Pillow's `exif_transpose` finds it.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::ZlibDecoder;
use image::metadata::Orientation;

use super::ifd::{Directory, unsigned};
use super::jpeg;
use crate::formats::ImageFormat;

const ORIENTATION_TAG: u16 = 274;
const XMP_TAG: u16 = 700;
const EXIF_PREFIX: &[u8] = b"Exif\0\0";
const XMP_PREFIX: &[u8] = b"http://ns.adobe.com/xap/1.0/\0";
const APP1: u8 = 0xE1;
/// The most bytes of a PNG's compressed text that are unpacked.
const MOST_TEXT_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Metadata<'a> {
    exif: Option<Cow<'a, [u8]>>,
    xmp: Option<Cow<'a, [u8]>>,
}

/// An image's orientation. EXIF outranks XMP, even where its value is no orientation. Metadata that cannot be
/// read says nothing.
pub(super) fn of(format: ImageFormat, bytes: &[u8]) -> Option<Orientation> {
    let Metadata { exif, xmp } = match format {
        ImageFormat::Jpeg => in_jpeg(bytes),
        ImageFormat::Png => in_png(bytes),
        ImageFormat::WebP => in_webp(bytes),
        ImageFormat::Tiff => {
            let xmp = Directory::first(bytes)?.field(XMP_TAG).map(|xmp| xmp.bytes.into());
            Metadata { exif: Some(bytes.into()), xmp }
        }
        ImageFormat::Bmp | ImageFormat::Gif | ImageFormat::Pnm => return None,
    };
    let mut exif = exif.as_deref().unwrap_or_default();
    while let Some(rest) = exif.strip_prefix(EXIF_PREFIX) {
        exif = rest;
    }
    let Some(field) = Directory::first(exif).and_then(|tags| tags.field(ORIENTATION_TAG)) else {
        return Orientation::from_exif(in_xmp(&xmp?)?);
    };
    Orientation::from_exif(field.number(0).filter(|number| number.fract() == 0.0)? as u8)
}

/// The orientation in XMP, where it may be an attribute or an element.
fn in_xmp(xmp: &[u8]) -> Option<u8> {
    (0..xmp.len()).find_map(|place| match xmp[place..].strip_prefix(b"tiff:Orientation")? {
        [b'=', b'"', digit @ b'0'..=b'9', ..] | [b'>', digit @ b'0'..=b'9', ..] => Some(digit - b'0'),
        _ => None,
    })
}

/// A JPEG's metadata. EXIF data that is too long for one segment goes on in the next.
fn in_jpeg(bytes: &[u8]) -> Metadata<'_> {
    let mut found = Metadata::default();
    for segment in jpeg::headers(bytes).filter(|segment| segment.marker == APP1) {
        if let Some(part) = segment.content.strip_prefix(EXIF_PREFIX) {
            match &mut found.exif {
                Some(exif) => exif.to_mut().extend(part),
                None => found.exif = Some(part.into()),
            }
        } else if let Some(xmp) = segment.content.strip_prefix(XMP_PREFIX) {
            found.xmp = Some(xmp.into());
        }
    }
    found
}

fn in_webp(bytes: &[u8]) -> Metadata<'_> {
    let (mut found, mut rest) = (Metadata::default(), bytes.get(12..).unwrap_or_default());
    // Only the extended format has metadata, and its flags say which.
    let flags = if rest.starts_with(b"VP8X") { rest.get(8).copied().unwrap_or(0) } else { 0 };
    while let Some((head, after)) = rest.split_first_chunk::<8>()
        && let Some(content) = after.get(..unsigned(&head[4..], false) as usize)
    {
        match &head[..4] {
            b"EXIF" if flags & 8 != 0 && found.exif.is_none() => found.exif = Some(content.into()),
            b"XMP " if flags & 4 != 0 && found.xmp.is_none() => found.xmp = Some(content.into()),
            _ => {}
        }
        rest = after.get(content.len().next_multiple_of(2)..).unwrap_or_default();
    }
    found
}

/// A PNG's metadata. The last chunk of each kind counts, up to the second frame of an animation.
fn in_png(bytes: &[u8]) -> Metadata<'_> {
    let (mut exif, mut profile, mut xmp, mut has_pixels) = (None, None, None, false);
    let mut rest = bytes.get(8..).unwrap_or_default();
    while let Some((head, after)) = rest.split_first_chunk::<8>()
        && let Some(content) = after.get(..unsigned(&head[..4], true) as usize)
    {
        match &head[4..] {
            b"IEND" => break,
            b"fcTL" if has_pixels => break,
            b"IDAT" => has_pixels = true,
            b"eXIf" => exif = Some(content),
            kind @ (b"tEXt" | b"zTXt" | b"iTXt") => match until_zero(content) {
                Some((b"exif", text)) if kind == b"tEXt" => exif = Some(text),
                Some((b"Raw profile type exif", text)) => profile = Some((kind, text)),
                Some((b"XML:com.adobe.xmp", text)) => xmp = Some((kind, text)),
                _ => {}
            },
            _ => {}
        }
        rest = after.get(content.len() + 4..).unwrap_or_default();
    }
    Metadata {
        exif: exif.map(Cow::from).or_else(|| Some(from_raw_profile(&png_text(profile?)?).into())),
        xmp: xmp.and_then(png_text),
    }
}

/// The bytes before the first zero, and those after it.
fn until_zero(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == 0)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

/// The text of a chunk, from its kind and what follows its keyword.
fn png_text<'a>((kind, content): (&[u8], &'a [u8])) -> Option<Cow<'a, [u8]>> {
    let (is_compressed, text) = match kind {
        b"tEXt" => (false, content),
        b"zTXt" => (true, content.get(1..)?),
        // A language and a translated keyword come first.
        _ => (*content.first()? != 0, until_zero(until_zero(content.get(2..)?)?.1)?.1),
    };
    if !is_compressed {
        return Some(text.into());
    }
    let mut unpacked = Vec::new();
    ZlibDecoder::new(text).take(MOST_TEXT_BYTES).read_to_end(&mut unpacked).ok()?;
    Some(unpacked.into())
}

/// The bytes of a profile as ImageMagick writes it: an empty line, a name, a length, and lines of hexadecimal
/// digits.
fn from_raw_profile(text: &[u8]) -> Vec<u8> {
    let lines = text.splitn(4, |&byte| byte == b'\n').nth(3).unwrap_or_default();
    let digits: Vec<u32> = lines.iter().filter_map(|&digit| char::from(digit).to_digit(16)).collect();
    digits.as_chunks().0.iter().map(|[high, low]| (high << 4 | low) as u8).collect()
}
