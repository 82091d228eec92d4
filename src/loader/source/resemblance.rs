//! Columns that look as if they should follow their image's geometry, and would not.

use serde_json::Value;

use super::boxes::is_corner;
use super::reader::Reader;
use super::roles::{ColumnRole, MASK_WORDS, has_word};
use crate::error::{ReadError, Result};
use crate::formats::{ColumnKind, Nested};
use crate::transforms::Size;

const BOX_WORDS: &[&str] = &["bbox", "bboxes", "bndbox", "box", "boxes"];
const POINT_WORDS: &[&str] = &["keypoints", "landmarks", "polygon", "polygons"];
const OUTLINE_WORDS: &[&str] = &["segmentation", "segmentations"];

pub(super) fn names_boxes(name: &str) -> bool {
    has_word(name, BOX_WORDS)
}

pub(super) fn holds_boxes(value: &Nested) -> bool {
    match value {
        Nested::List(items) => items.iter().any(holds_boxes),
        Nested::Struct(fields) => fields.iter().any(|(name, field)| {
            let is_list = matches!(field, Nested::List(_));
            (is_list && names_boxes(name)) || is_corner(name) || holds_boxes(field)
        }),
        _ => false,
    }
}

/// Whether a value of this `name` has key points or outlines within it.
fn holds_points(name: &str, value: &Nested) -> bool {
    match value {
        Nested::List(items) => items.iter().any(|item| match item {
            Nested::Integer(_) | Nested::Float(_) => {
                has_word(name, POINT_WORDS) || has_word(name, OUTLINE_WORDS)
            }
            _ => holds_points(name, item),
        }),
        Nested::Struct(fields) => fields.iter().any(|(name, field)| holds_points(name, field)),
        _ => false,
    }
}

fn json_holds_boxes(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(json_holds_boxes),
        Value::Object(fields) => fields.iter().any(|(name, field)| {
            let is_filled = field.as_array().is_some_and(|items| !items.is_empty());
            (is_filled && names_boxes(name)) || is_corner(name) || json_holds_boxes(field)
        }),
        _ => false,
    }
}

impl Reader {
    /// Why a field must not stand beside an image that is cropped, flipped or scaled, if it must not.
    pub(super) fn geometry_conflict(
        &self,
        place: usize,
        stated: Option<ColumnRole>,
    ) -> Result<Option<String>> {
        let field = &self.fields()[place];
        let name = &self.store().columns()[field.column].name;
        let (what, remedy) = match (&field.kind, stated) {
            (_, Some(ColumnRole::Plain)) => return Ok(None),
            (ColumnKind::Nested, _) => match self.nested_resemblance(place, name)? {
                Some("boxes") => (Some("boxes"), "state the column's role (boxes, boxes:xywh or plain)"),
                other => (other, "choose only the fields that you need, state that its role is plain"),
            },
            (ColumnKind::Text, None) if has_word(name, &["json"]) => {
                let holds =
                    |json: &[u8]| serde_json::from_slice(json).is_ok_and(|json| json_holds_boxes(&json));
                let found = self.sample(|row| self.stored(row, place, |cell| Ok(holds(&cell.bytes))))?;
                (found.contains(&true).then_some("boxes"), "state that its role is plain")
            }
            (ColumnKind::Numbers(_) | ColumnKind::Flags, None) => (
                self.array_resemblance(field.column, name)?,
                "state the column's role (mask, boxes, boxes:xywh or plain)",
            ),
            _ => return Ok(None),
        };
        Ok(what.map(|what| {
            format!(
                "column `{}` looks like {what}, which would not follow the image as it is cropped, flipped or \
                 scaled; {remedy}, or leave it out",
                field.name
            )
        }))
    }

    fn nested_resemblance(&self, place: usize, name: &str) -> Result<Option<&'static str>> {
        let follows = matches!(self.fields()[place].role, ColumnRole::Boxes(_));
        let found = self.sample(|row| {
            let value = self.stored(row, place, |cell| Ok(Nested::of(cell)))?;
            if holds_points(name, &value) {
                return Ok(Some("points"));
            }
            Ok((!follows && (names_boxes(name) || holds_boxes(&value))).then_some("boxes"))
        })?;
        Ok(found.into_iter().flatten().next())
    }

    fn array_resemblance(&self, column: usize, name: &str) -> Result<Option<&'static str>> {
        let is_mask = |row, shape: &[usize]| {
            let covers = |Size { height, width }| shape.windows(2).any(|sides| sides == [height, width]);
            Ok::<_, ReadError>(has_word(name, MASK_WORDS) || self.original_size(row)?.is_some_and(covers))
        };
        let found = self.sample(|row| {
            Ok(match self.with_cell(row, column, |cell| Ok(cell.shape.clone()))?[..] {
                _ if is_corner(name) => Some("boxes"),
                [] => None,
                [_, 4] => Some("boxes"),
                [0 | 4] | [_, _] if names_boxes(name) => Some("boxes"),
                _ if has_word(name, POINT_WORDS) => Some("points"),
                ref shape @ [_, _, ..] if is_mask(row, shape)? => Some("a mask"),
                _ => None,
            })
        })?;
        Ok(found.into_iter().flatten().next())
    }
}
