//! Masks and depth maps, which keep their values and follow their image's geometry.

use crate::error::ReadError;
use crate::storage::Cell;
use crate::tensor::DType;
use crate::transforms::{Encoded, ImagePlan, Region, Size};

/// A mask's values: one or more planes of pixels.
pub(super) struct Mask {
    cell: Cell,
    /// The place of the height in the shape. The width follows it.
    axis: usize,
    dtype: DType,
}

impl Mask {
    /// An image file's values, in the type and the channels that its column has.
    pub fn decode(
        image: Encoded<'_>,
        (dtype, channels): (DType, usize),
        is_channels_last: bool,
    ) -> Result<Self, ReadError> {
        let (Size { height, width }, own) = (image.size(), image.value_type().unwrap_or(DType::U8));
        let is_widened = own == DType::U8 && dtype != DType::F32 || (own, dtype) == (DType::U16, DType::I32);
        if channels == 1 && own != dtype && !is_widened {
            return Err(format!("its values are {own}, and those of the masks before it {dtype}").into());
        }
        let bytes = match channels {
            1 => image.decode_values()?.pixel_bytes(0..dtype.size()),
            _ if is_channels_last => {
                image.decode(&Region::whole(Size { height, width }))?.pixel_bytes(0..channels)
            }
            _ => {
                let raster = image.decode(&Region::whole(Size { height, width }))?;
                (0..channels).flat_map(|channel| raster.pixel_bytes(channel..channel + 1)).collect()
            }
        };
        let shape =
            if is_channels_last { vec![height, width, channels] } else { vec![channels, height, width] };
        Ok(Self { cell: Cell { bytes, shape }, axis: usize::from(!is_channels_last), dtype })
    }

    /// Takes an array as a mask. Its last two sides are the height and width, unless only its first two are
    /// those of `image`.
    pub fn of_array(cell: Cell, dtype: DType, image: Option<Size>) -> Result<Self, String> {
        let sides = image.map(|size| [size.height, size.width]);
        let axis = match cell.shape[..] {
            [] | [_] => {
                return Err(format!("it has the shape {:?}, but a mask has rows and columns", cell.shape));
            }
            [first, second, third] if sides == Some([first, second]) && sides != Some([second, third]) => 0,
            _ => cell.shape.len() - 2,
        };
        Ok(Self { cell, axis, dtype })
    }

    pub fn size(&self) -> Size {
        Size::new(self.cell.shape[self.axis], self.cell.shape[self.axis + 1])
    }

    /// The mask after `plan`. Padding is zero.
    pub fn follow(self, plan: &ImagePlan) -> Result<Cell, String> {
        let size = self.size().checked().map_err(|_| "it has no pixels".to_owned())?;
        if size != plan.input && size == Size::new(plan.input.width, plan.input.height) {
            return Err(format!(
                "it is {size} and its image is {}; is one of them turned by EXIF?",
                plan.input
            ));
        }
        let Cell { bytes, mut shape } = self.cell;
        let pixel_map = plan.pixel_map(size)?;
        let fill = vec![0; self.dtype.size() * shape[self.axis + 2..].iter().product::<usize>()];
        shape[self.axis..][..2].copy_from_slice(&[pixel_map.size().height, pixel_map.size().width]);
        Ok(Cell { bytes: if bytes.is_empty() { bytes } else { pixel_map.apply(&bytes, &fill) }, shape })
    }
}
