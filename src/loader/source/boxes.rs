//! Bounding boxes, which follow their image's geometry.

use super::resemblance::{holds_boxes, names_boxes};
use crate::formats::nested::Nested;
use crate::storage::Cell;
use crate::tensor::DType;
use crate::transforms::{Plan, Size};

/// What the four numbers of a box are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BoxFormat {
    /// Left, top, right and bottom, in pixels.
    Xyxy,
    /// Left, top, width and height, in pixels, as in COCO.
    Xywh,
    /// The centre, the width and the height, in pixels.
    Cxcywh,
    /// The centre, the width and the height, as shares of the image's sides.
    Yolo,
}

impl BoxFormat {
    /// The pixels that each of the four numbers is counted in.
    fn units(self, Size { height, width }: Size) -> [f64; 4] {
        if self == Self::Yolo { [width, height, width, height].map(|side| side as f64) } else { [1.0; 4] }
    }

    fn corners(self, numbers: [f64; 4], image: Size) -> [f64; 4] {
        let [x, y, third, fourth] = std::array::from_fn(|place| numbers[place] * self.units(image)[place]);
        match self {
            Self::Xyxy => numbers,
            Self::Xywh => [x, y, x + third, y + fourth],
            Self::Cxcywh | Self::Yolo => {
                [x - third / 2.0, y - fourth / 2.0, x + third / 2.0, y + fourth / 2.0]
            }
        }
    }

    fn numbers(self, corners: [f64; 4], image: Size) -> [f64; 4] {
        let [left, top, right, bottom] = corners;
        let pixels = match self {
            Self::Xyxy => corners,
            Self::Xywh => [left, top, right - left, bottom - top],
            Self::Cxcywh | Self::Yolo => {
                [(left + right) / 2.0, (top + bottom) / 2.0, right - left, bottom - top]
            }
        };
        std::array::from_fn(|place| pixels[place] / self.units(image)[place])
    }

    /// An array of boxes of type `dtype` after `plan`, as [`result_type`] gives its type.
    pub(super) fn follow_array(self, cell: &Cell, dtype: DType, plan: &Plan) -> Result<Cell, String> {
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
            let moved = follow_box(self, one, plan)?;
            match result_type(dtype) {
                DType::F64 => bytes.extend(moved.map(f64::to_ne_bytes).as_flattened()),
                _ => bytes.extend(moved.map(|number| (number as f32).to_ne_bytes()).as_flattened()),
            }
        }
        Ok(Cell { bytes, shape: cell.shape.clone() })
    }

    /// Moves every list of four numbers in `value`. Of a struct, only the fields that are named for boxes count.
    pub(super) fn follow_nested(self, value: &mut Nested, is_boxes: bool, plan: &Plan) -> Result<(), String> {
        match value {
            Nested::List(items) if let Some(numbers) = four_numbers(items).filter(|_| is_boxes) => {
                *items = follow_box(self, numbers, plan)?.map(Nested::Float).into();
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
            Nested::Struct(fields) => fields.iter_mut().try_for_each(|(name, field)| {
                if is_corner(name) {
                    return Err(format!(
                        "it has the field `{name}`, but a box must be a list of four numbers"
                    ));
                }
                self.follow_nested(field, names_boxes(name), plan)
            }),
            _ => Ok(()),
        }
    }
}

/// A box after `plan`. It fails for one that cannot be in `format`.
pub fn follow_box(format: BoxFormat, numbers: [f64; 4], plan: &Plan) -> Result<[f64; 4], String> {
    let corners @ [left, top, right, bottom] = format.corners(numbers, plan.input);
    if right < left || bottom < top || (format == BoxFormat::Yolo && numbers.iter().any(|&share| share > 2.0))
    {
        return Err(format!(
            "it has the box {numbers:?}, which cannot be in the format {format:?}; state its format, \
                 such as `boxes:xywh` for COCO's"
        ));
    }
    Ok(format.numbers(plan.move_box(corners), plan.size))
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

/// Boxes that have been scaled are no whole numbers.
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
