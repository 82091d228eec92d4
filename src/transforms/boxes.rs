//! The formats of bounding boxes.

use super::{ImagePlan, Size};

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
}

impl ImagePlan {
    /// Where the box with these `numbers` ends up. Fails if they cannot be a box in `format`.
    pub fn follow_box(&self, format: BoxFormat, numbers: [f64; 4]) -> Result<[f64; 4], String> {
        let corners @ [left, top, right, bottom] = format.corners(numbers, self.input);
        if right < left
            || bottom < top
            || (format == BoxFormat::Yolo && numbers.iter().any(|&share| share > 2.0))
        {
            return Err(format!(
                "it has the box {numbers:?}, which cannot be in the format {format:?}; state its format, \
                 such as `boxes:xywh` for COCO's"
            ));
        }
        Ok(format.numbers(self.move_box(corners)?, self.size))
    }
}
