//! Whether Pillow gets through a file's metadata. It parses some while it opens a file, and raises where that fails.

use crate::transforms::ifd::Directory;
use crate::transforms::jpeg::markers::{self, ADOBE, EXIF, JFIF, PHOTOSHOP, PROFILE_OR_INDEX};

const X_RESOLUTION: u16 = 0x011A;
const NUMBER_OF_IMAGES: u16 = 0xB001;
const IMAGE_ENTRIES: u16 = 0xB002;

pub(super) fn suits_pillow(bytes: &[u8]) -> bool {
    markers::headers(bytes).all(|segment| {
        let after = |name: &[u8]| segment.content.strip_prefix(name);
        match segment.marker {
            JFIF => after(b"JFIF").is_none_or(|rest| rest.len() >= 3),
            ADOBE => after(b"Adobe").is_none_or(|rest| rest.len() >= 2),
            EXIF => after(b"Exif\0\0").is_none_or(has_sound_resolution),
            PROFILE_OR_INDEX => {
                after(b"ICC_PROFILE\0").is_none_or(|rest| rest.len() >= 2)
                    && after(b"MPF\0").is_none_or(|index| lists_all_images(index) == Some(true))
            }
            PHOTOSHOP => after(b"Photoshop 3.0\0").is_none_or(has_sound_resources),
            _ => true,
        }
    })
}

/// Pillow takes a resolution that is text or a single byte for a fraction, and fails to find its second part.
fn has_sound_resolution(exif: &[u8]) -> bool {
    let resolution = Directory::first(exif).and_then(|directory| directory.field(X_RESOLUTION));
    resolution.is_none_or(|values| values.number(0).is_some() && values.bytes.len() > 1)
}

/// Whether the index of a file of several images has the 16 bytes of each.
fn lists_all_images(index: &[u8]) -> Option<bool> {
    let directory = Directory::first(index)?;
    Some(directory.field(IMAGE_ENTRIES)?.bytes.len() / 16 >= directory.whole(NUMBER_OF_IMAGES)?)
}

/// Pillow accepts a list of Photoshop's resources that is cut short anywhere but just before a name.
fn has_sound_resources(mut resources: &[u8]) -> bool {
    while let Some([_, _, rest @ ..]) = resources.strip_prefix(b"8BIM") {
        let Some(&name_length) = rest.first() else { return false };
        let after_name = rest.get((1 + usize::from(name_length)).next_multiple_of(2)..).unwrap_or_default();
        let Some((&length, data)) = after_name.split_first_chunk() else { break };
        resources = data.get((u32::from_be_bytes(length) as usize).next_multiple_of(2)..).unwrap_or_default();
    }
    true
}
