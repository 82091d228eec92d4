//! One batch of images as a picture.

use std::io::Cursor;
use std::path::Path;

use image::{ImageFormat, Rgb, RgbImage};
use rand::Rng;

use crate::error::{Attempt, Error, ReadError, Result};
use crate::formats::ColumnKind;
use crate::loader::source::{Reader, Value};
use crate::random::{Permutation, Purpose, random_stream};
use crate::run::write_output;

pub(super) const DEFAULT_TRANSFORM: &str = "random-resized-crop=128,flip";
const IMAGES: usize = 64;
/// The samples that are tried, and the pixels after which no more images are added.
const TRIES: u64 = 1000;
const MAX_PIXELS: usize = 1 << 26;
const GAP: u32 = 2;

/// Shows the images as the model gets them, but for normalising. Bad ones are passed over.
pub(super) fn write(reader: &Reader, seed: u64, path: &Path) -> Result<()> {
    if path.exists() && !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png")) {
        return Err(Error::in_file(
            path,
            "the contact sheet would overwrite this file; give it a name that ends in .png",
        ));
    }
    let field = reader.fields().iter().position(|field| field.kind == ColumnKind::Image);
    let order = Permutation::new(reader.rows() as u64, random_stream(Purpose::Shuffle, seed, 0, 0));
    let mut pixels = 0;
    let tile = |position| {
        let seed = random_stream(Purpose::Sample, seed, 0, position).next_u64();
        let picture = |value: Value<'_>| match value {
            Value::Image(raster, output) => {
                let mut tile = RgbImage::new(raster.size().width as u32, raster.size().height as u32);
                output.to_look_at().write(&raster, &mut tile);
                Some(tile)
            }
            Value::Cell(_) => None,
        };
        let row = order.get(position) as usize;
        match reader.value(row, field?, seed, picture) {
            Err(failure @ ReadError::Unavailable { .. }) => Some(Err(failure.about(reader.describe(row)))),
            tile => tile.ok()?.map(Ok),
        }
    };
    let has_room = |tile: &Result<RgbImage>| {
        let before = pixels;
        pixels += tile.as_ref().map_or(0, |tile| tile.len() / 3);
        before < MAX_PIXELS
    };
    let tiles = (0..TRIES.min(reader.rows() as u64))
        .filter_map(tile)
        .take(IMAGES)
        .take_while(has_room)
        .collect::<Result<Vec<_>>>()?;
    let [Some(width), Some(height)] =
        [RgbImage::width, RgbImage::height].map(|side| tiles.iter().map(side).max())
    else {
        say!("warning: no image can be read, so there is no contact sheet");
        return Ok(());
    };
    let across = (tiles.len() as f64).sqrt().ceil() as u32;
    let (width, height, down) = (width + GAP, height + GAP, (tiles.len() as u32).div_ceil(across));
    let mut sheet = RgbImage::from_pixel(GAP + across * width, GAP + down * height, Rgb([255; 3]));
    for (place, tile) in (0..).zip(&tiles) {
        let (left, top) = (GAP + place % across * width, GAP + place / across * height);
        image::imageops::replace(&mut sheet, tile, left.into(), top.into());
    }
    let mut file = Cursor::new(Vec::new());
    sheet.write_to(&mut file, ImageFormat::Png).writing(path)?;
    write_output(path, |out| out.write_all(file.get_ref()))?;
    say!("wrote {} images to {}", tiles.len(), path.display());
    Ok(())
}
