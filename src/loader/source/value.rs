//! What a reader makes of a cell.

use crate::error::{ReadError, Result};
use crate::formats::guard_decoder;
use crate::storage::Cell;
use crate::tensor::DType;
use crate::transforms::{Encoded, ImagePlan, Output, Raster, Transform};

/// A cell that has been read.
pub enum Value<'a> {
    /// An image after its transform.
    Image(Raster, Output),
    /// A value that is no image.
    Cell(&'a Cell),
}

impl Value<'_> {
    /// The shape of the value's tensor.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Image(raster, output) => output.shape(raster.size()).into(),
            Self::Cell(cell) => cell.shape.clone(),
        }
    }

    /// Writes the value's tensor into `place`, which must have its size and alignment.
    pub fn write(&self, place: &mut [u8]) {
        match self {
            Self::Image(raster, output) => output.write(raster, place),
            Self::Cell(cell) => place.copy_from_slice(&cell.bytes),
        }
    }

    /// The bytes of the value's elements, which are of `dtype`.
    pub(crate) fn to_bytes(&self, dtype: DType) -> Vec<u8> {
        let len = self.shape().iter().product::<usize>() * dtype.size();
        let mut aligned = vec![0u64; len.div_ceil(size_of::<u64>())];
        let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..len];
        self.write(bytes);
        bytes.to_vec()
    }

    /// An image file's contents, after `transform`.
    pub fn of_file(
        bytes: &[u8],
        transform: &Transform,
        follows_exif: bool,
        seed: u64,
    ) -> Result<Self, ReadError> {
        guard_decoder(|| {
            let encoded = Encoded::open(bytes, follows_exif)?;
            let plan = ImagePlan::of_steps(&transform.steps, encoded.size(), seed)?;
            Ok(Self::Image(
                plan.apply(encoded.decode(&plan.region())?),
                transform.output().erased_as(&plan.output),
            ))
        })
    }

    /// An RGB image in memory, after `plan`, which is `transform`'s.
    pub fn of_pixels(pixels: &[u8], plan: &ImagePlan, transform: &Transform) -> Self {
        Self::Image(
            plan.apply(Raster::from_rgb(plan.input, pixels, plan.region().rows)),
            transform.output().erased_as(&plan.output),
        )
    }
}
