//! Bounding boxes, which follow their image's geometry.

use super::resemblance::{holds_boxes, names_boxes};
use crate::formats::Nested;
use crate::storage::Cell;
use crate::tensor::DType;
use crate::transforms::{BoxFormat, ImagePlan};

impl BoxFormat {
    /// An array of boxes of type `dtype` after `plan`, as [`result_type`] gives its type.
    pub(super) fn follow_array(self, cell: &Cell, dtype: DType, plan: &ImagePlan) -> Result<Cell, String> {
        if cell.bytes.is_empty() {
            return Ok(Cell { bytes: Vec::new(), shape: vec![0, 4] });
        }
        if cell.shape.last() != Some(&4) {
            return Err(format!("it has the shape {:?}, but a box is four numbers", cell.shape));
        }
        let numbers: Vec<_> =
            cell.bytes.chunks_exact(dtype.size()).map(|bytes| dtype.number(bytes)).collect();
        let mut bytes = Vec::new();
        for &one in numbers.as_chunks().0 {
            let moved = plan.follow_box(self, one)?;
            match result_type(dtype) {
                DType::F64 => bytes.extend(moved.map(f64::to_ne_bytes).as_flattened()),
                _ => bytes.extend(moved.map(|number| (number as f32).to_ne_bytes()).as_flattened()),
            }
        }
        Ok(Cell { bytes, shape: cell.shape.clone() })
    }

    /// Moves every list of four numbers in `value`. Of a struct, only the fields that are named for boxes count.
    pub(super) fn follow_nested(
        self,
        value: &mut Nested,
        is_boxes: bool,
        plan: &ImagePlan,
    ) -> Result<(), String> {
        match value {
            Nested::List(items) if let Some(numbers) = four_numbers(items).filter(|_| is_boxes) => {
                *items = plan.follow_box(self, numbers)?.map(Nested::Float).into();
                Ok(())
            }
            Nested::List(items) => {
                items.iter_mut().try_for_each(|item| self.follow_nested(item, is_boxes, plan))
            }
            Nested::Struct(fields)
                if is_boxes
                    && !fields
                        .iter()
                        .any(|(name, field)| names_boxes(name) || is_corner(name) || holds_boxes(field)) =>
            {
                Err("no field of it is named for boxes; choose that field as a column of its own".to_owned())
            }
            Nested::Struct(fields) => {
                for (name, field) in fields {
                    if is_corner(name) {
                        return Err(format!(
                            "it has the field `{name}`, but a box must be a list of four numbers"
                        ));
                    }
                    self.follow_nested(field, names_boxes(name), plan)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// Whether `name` is that of one of a box's numbers, such as `xmin`.
pub(super) fn is_corner(name: &str) -> bool {
    let name = name.trim_end_matches(".npy").to_lowercase();
    let words: Vec<_> = name.split(|letter: char| !letter.is_ascii_alphabetic()).collect();
    // Whole words count, since `density_max` is no `ymax`.
    (1..=words.len().min(2)).any(|count| {
        let end = words[words.len() - count..].concat();
        ["xmin", "xmax", "ymin", "ymax", "bboxx", "bboxy", "boxx", "boxy"].contains(&&*end)
    })
}

/// The type of boxes after a transform, which is a float because they may have been scaled.
pub(super) fn result_type(stored: DType) -> DType {
    if stored == DType::F64 { DType::F64 } else { DType::F32 }
}

fn four_numbers(items: &[Nested]) -> Option<[f64; 4]> {
    let number = |item: &Nested| match *item {
        Nested::Integer(number) => Some(number as f64),
        Nested::Float(number) => Some(number),
        _ => None,
    };
    items.iter().map(number).collect::<Option<Vec<_>>>()?.try_into().ok()
}
