//! What a transform does to each column: the role that was stated, or the one that the data shows.

use std::str::FromStr;

use super::reader::Reader;
use crate::error::{Error, ReadError, Result};
use crate::formats::{ColumnKind, ImageFormat, Nested};
use crate::tensor::DType;
use crate::transforms::{BoxFormat, Encoded};

/// The rows that are looked at from the start, and as many from all over the data.
const SAMPLED: usize = 4;
pub(super) const MASK_WORDS: &[&str] = &[
    "annotation",
    "annotations",
    "depth",
    "disparity",
    "label",
    "labels",
    "mask",
    "masks",
    "seg",
    "segmentation",
    "segmentations",
    "trimap",
];

/// What a [`Transform`](crate::Transform) does to a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ColumnRole {
    /// The column's images become RGB and go through every step.
    Image,
    /// The column keeps its values and its channels, and follows the crops, flips and scaling by nearest
    /// neighbour. A cell is an image file, an array, or lists of image files.
    Mask,
    /// The column's boxes follow the crops, flips and scaling.
    Boxes(BoxFormat),
    /// The column stays as it is stored.
    Plain,
}

/// What Python calls each role.
const NAMES: [(&str, ColumnRole); 7] = [
    ("image", ColumnRole::Image),
    ("mask", ColumnRole::Mask),
    ("boxes", ColumnRole::Boxes(BoxFormat::Xyxy)),
    ("boxes:xywh", ColumnRole::Boxes(BoxFormat::Xywh)),
    ("boxes:cxcywh", ColumnRole::Boxes(BoxFormat::Cxcywh)),
    ("boxes:yolo", ColumnRole::Boxes(BoxFormat::Yolo)),
    ("plain", ColumnRole::Plain),
];

impl std::fmt::Display for ColumnRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(NAMES.iter().find(|(_, role)| role == self).expect("every role has a name").0)
    }
}

impl FromStr for ColumnRole {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let plain = name.to_lowercase();
        let found = NAMES.iter().find(|(known, _)| *known == plain.trim_end_matches(":xyxy"));
        found.map(|(_, role)| *role).ok_or_else(|| {
            let roles = NAMES.map(|(known, _)| known).join(", ");
            Error::invalid(format_args!("`{name}` is no role; the roles are {roles}"))
        })
    }
}

/// The kinds of image, from the least to the most like a photo.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum ImageClass {
    #[default]
    Palette,
    Grey,
    GreyJpeg,
    Colour,
}

/// What some of a column's images are like.
#[derive(Clone, Copy, Default)]
pub(super) struct ImageTraits {
    class: Option<ImageClass>,
    /// The widest type of their values, if they have one channel.
    values: Option<DType>,
}

impl ImageTraits {
    /// The type and the number of channels that these images are read with as masks.
    pub fn as_mask(self) -> (DType, usize) {
        match self.class {
            Some(ImageClass::Colour) => (DType::U8, 3),
            _ => (self.values.unwrap_or(DType::U8), 1),
        }
    }
}

pub(super) fn has_word(name: &str, words: &[&str]) -> bool {
    let mut parts = name.split(|letter: char| !letter.is_ascii_alphabetic());
    parts.any(|part| words.iter().any(|word| part.eq_ignore_ascii_case(word)))
}

impl Reader {
    /// What `look` makes of those of the sampled rows that are sound.
    pub(super) fn sample<T>(&self, look: impl Fn(usize) -> Result<T, ReadError>) -> Result<Vec<T>> {
        let spread = (1..=SAMPLED).map(|part| (self.rows() - 1) * part / SAMPLED);
        let mut found = Vec::new();
        for row in (0..SAMPLED.min(self.rows())).chain(spread.filter(|&row| row >= SAMPLED)) {
            match look(row).map_err(ReadError::damage) {
                Ok(seen) => found.push(seen),
                Err(Ok(_)) => {}
                Err(Err(failure)) => return Err(self.error(row, failure)),
            }
        }
        Ok(found)
    }

    pub(super) fn image_traits(&self, column: usize) -> Result<ImageTraits> {
        let is_nested = self.store().columns()[column].kind == ColumnKind::Nested;
        let looks = self.sample(|row| {
            self.with_cell(row, column, |cell| {
                if is_nested {
                    cell.bytes = Nested::of(cell).into_first_image().ok_or("it has no image")?;
                }
                let image = Encoded::open(&cell.bytes, false)?;
                let class = match image.value_type() {
                    None => ImageClass::Colour,
                    Some(_) if image.format == ImageFormat::Jpeg => ImageClass::GreyJpeg,
                    Some(_) if image.is_palette() => ImageClass::Palette,
                    Some(_) => ImageClass::Grey,
                };
                Ok((class, image.value_type()))
            })
        })?;
        Ok(ImageTraits {
            class: looks.iter().map(|look| look.0).max(),
            values: looks.iter().filter_map(|look| look.1).max_by_key(|dtype| dtype.size()),
        })
    }

    /// The store's columns of images that are masks: those beside a photo, and those whose names say so.
    pub(super) fn masks(&self) -> Result<Vec<usize>> {
        let columns = self.store().columns();
        let images = (0..columns.len()).filter(|&column| columns[column].has_images());
        let (mut masks, others): (Vec<_>, Vec<_>) =
            images.partition(|&column| has_word(&columns[column].name, MASK_WORDS));
        match others.len() {
            0 => return Ok(Vec::new()),
            1 => return Ok(masks),
            _ => {}
        }
        let classes =
            others.iter().map(|&column| Ok(self.image_traits(column)?.class)).collect::<Result<Vec<_>>>()?;
        let photo = classes.iter().max().copied().flatten();
        let plainer = others.iter().zip(classes).filter(|(_, class)| class.is_some() && *class < photo);
        masks.extend(plainer.map(|(column, _)| column));
        Ok(masks)
    }
}
