//! The image decoders, and transforms as text.

use std::path::Path;

use crate::error::{Error, Result};
use crate::loader::source::Value;
use crate::transforms::{Encoded, ImagePlan, PlainJpeg, Region, Size, Transform};

/// A larger image only takes longer.
const MOST_PIXELS: usize = 1 << 18;

fn check_small(Size { height, width }: Size) -> Result<()> {
    if height * width > MOST_PIXELS { Err(Error::invalid("the image is large")) } else { Ok(()) }
}

pub fn any(bytes: &[u8], _: &Path) -> Result<()> {
    let size = crate::formats::guard_decoder(|| Ok(Encoded::open(bytes, true)?.size()));
    check_small(size.map_err(Error::invalid)?)?;
    let transform = Transform::new().random_resized_crop(4, 4);
    Value::of_file(bytes, &transform, true, bytes.len() as u64).map(drop).map_err(Error::invalid)
}

/// A region has the pixels that the whole image has there.
pub fn plain_jpeg(bytes: &[u8], _: &Path) -> Result<()> {
    let jpeg = PlainJpeg::open(bytes).ok_or_else(|| Error::invalid("it is no ordinary JPEG"))?;
    let size @ Size { height, width } = jpeg.size();
    check_small(size)?;
    let (top, left) = (bytes.len() % height, bytes.len() / 3 % width);
    let region = Region { rows: top..height.min(top + 19), columns: left..width.min(left + 21) };
    let part = jpeg.decode(&region);
    let whole = jpeg.decode(&Region::whole(size)).ok_or_else(|| Error::invalid("it is damaged"))?;
    let [whole, part] =
        [whole, part.expect("a part of a sound image is sound")].map(|raster| raster.pixel_bytes(0..3));
    for row in region.rows {
        let bytes = 3 * (row * width + region.columns.start)..3 * (row * width + region.columns.end);
        assert_eq!(whole[bytes.clone()], part[bytes], "row {row}");
    }
    Ok(())
}

pub fn transform(bytes: &[u8], _: &Path) -> Result<()> {
    let transform = Transform::parse(&String::from_utf8_lossy(bytes)).map_err(Error::invalid)?;
    ImagePlan::new(&transform, 30, 40, 1).map(drop).map_err(Error::invalid)
}
