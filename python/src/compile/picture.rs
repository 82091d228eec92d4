//! An image whose steps are recorded, and done only when its pixels are asked for.

use std::sync::{Arc, Mutex};

use numpy::{PyArrayMethods, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfeed::internals::images::{
    Backend, Border, Fidelity, Filter, Holder, ImagePlan, LazyPixels, Op, Raster, Region, SampleLayout, Size,
    Warp,
};

use super::step::{Step, TorchState, generator_of, store};
use crate::batch::array::{Number, with_bytes};
use crate::lock;

/// A height and a width.
type Sides = (usize, usize);

#[pyclass(frozen, eq, from_py_object, module = "ringfeed._native")]
#[derive(Clone, Copy, PartialEq)]
pub enum Held {
    #[pyo3(name = "PILLOW")]
    Pillow,
    #[pyo3(name = "TENSOR")]
    Tensor,
    #[pyo3(name = "IMAGE_TENSOR")]
    ImageTensor,
    #[pyo3(name = "ARRAY")]
    Array,
}

const HOLDERS: [(Held, Holder); 4] = [
    (Held::Pillow, Holder::Pillow),
    (Held::Tensor, Holder::Tensor),
    (Held::ImageTensor, Holder::ImageTensor),
    (Held::Array, Holder::Array),
];

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Picture {
    /// All pictures that are made from one image share its pixels, and so its one decoding.
    pixels: Arc<Mutex<LazyPixels>>,
    plan: ImagePlan,
}

/// Pillow's number for a filter.
fn filter_of(number: u8) -> Option<Filter> {
    [Filter::Nearest, Filter::Lanczos, Filter::Bilinear, Filter::Bicubic].get(usize::from(number)).copied()
}

/// The pixels of an array of shape `[channels, height, width]`, whatever its strides.
fn raster_of(pixels: &PyReadonlyArray3<'_, u8>) -> PyResult<Raster> {
    let &[channels @ (1 | 3), height, width] = pixels.shape() else {
        return Err(PyValueError::new_err("an image has 1 or 3 channels"));
    };
    let size = Size::new(height, width).checked().map_err(PyValueError::new_err)?;
    if channels == 3
        && let Some(samples) = pixels.as_array().permuted_axes([1, 2, 0]).as_slice()
    {
        return Ok(Raster::from_samples(size, samples, SampleLayout::Interleaved));
    }
    let layout = if channels == 1 { SampleLayout::Grey } else { SampleLayout::Planar };
    // SAFETY: `from_samples` only copies.
    unsafe { with_bytes(pixels.as_untyped(), |samples| Raster::from_samples(size, samples, layout)) }
}

/// The pixels of an array, which must have this size.
fn decoded(pixels: &PyReadonlyArray3<'_, u8>, size: Size) -> PyResult<LazyPixels> {
    let raster = raster_of(pixels)?;
    if raster.size() != size {
        return Err(PyValueError::new_err(format!("an image of {size} has {} pixels", raster.size())));
    }
    Ok(LazyPixels::decoded(raster))
}

impl Picture {
    fn new(pixels: LazyPixels, plan: ImagePlan) -> Self {
        Self { pixels: Arc::new(Mutex::new(pixels)), plan }
    }

    fn with(&self, plan: ImagePlan) -> Self {
        Self { pixels: Arc::clone(&self.pixels), plan }
    }

    fn then(&self, ops: impl IntoIterator<Item = Op>) -> Option<Self> {
        let mut plan = self.plan.clone();
        for op in ops {
            plan.add(op).ok()?;
        }
        Some(self.with(plan))
    }

    /// The pixels after the recorded steps, or `None` if the file turns out to be damaged.
    pub fn raster(&self) -> Option<Raster> {
        lock(&self.pixels).render(&self.plan)
    }
}

#[pymethods]
impl Picture {
    #[staticmethod]
    fn of_file(py: Python<'_>, file: &[u8], channels: usize) -> Option<Self> {
        let pixels = py.detach(|| LazyPixels::of_file(file.to_vec()))?;
        let plan = ImagePlan::unchanged(pixels.size(), channels, Holder::Pillow);
        Some(Self::new(pixels, plan))
    }

    #[staticmethod]
    fn blank(size: Sides, channels: usize, held: Held, is_interleaved: bool) -> Option<Self> {
        let size = Size::new(size.0, size.1).checked().ok().filter(|_| matches!(channels, 1 | 3))?;
        let mut plan = ImagePlan::unchanged(size, channels, HOLDERS[held as usize].1);
        plan.is_interleaved = is_interleaved;
        Some(Self::new(LazyPixels::absent(size), plan))
    }

    fn needed_box(&self) -> Option<(usize, usize, usize, usize)> {
        let Region { rows, columns } = self.plan.leading_crop();
        lock(&self.pixels).is_absent().then_some((columns.start, rows.start, columns.end, rows.end))
    }

    fn filled(&self, pixels: PyReadonlyArray3<'_, u8>) -> PyResult<Self> {
        let plan = self.plan.after_leading_crop();
        Ok(Self::new(decoded(&pixels, plan.input)?, plan))
    }

    #[getter]
    fn has_steps(&self) -> bool {
        !self.plan.keeps_pixels()
    }

    #[getter]
    fn has_channels_last(&self) -> bool {
        self.plan.holder == Holder::Pillow || (self.plan.is_interleaved && self.channels() == 3)
    }

    #[getter]
    fn size(&self) -> Sides {
        (self.plan.size.height, self.plan.size.width)
    }

    #[getter]
    fn channels(&self) -> usize {
        self.plan.output.channels
    }

    #[getter]
    fn held(&self) -> Held {
        HOLDERS.iter().find(|(_, holder)| *holder == self.plan.holder).expect("each holder has a name").0
    }

    fn after(
        &self,
        steps: Vec<Bound<'_, Step>>,
        mut state: TorchState<'_>,
    ) -> PyResult<(Self, usize, Option<String>)> {
        let Some(mut generator) = generator_of(&state) else {
            return Ok((
                self.with(self.plan.clone()),
                0,
                Some("this version of torch has another generator".into()),
            ));
        };
        let (mut plan, mut count, mut refusal) = (self.plan.clone(), 0, None);
        for step in &steps {
            let before = (plan.clone(), generator);
            if let Err(reason) =
                plan.add_steps(std::slice::from_ref(&step.get().0), &mut generator, Fidelity::Close)
            {
                ((plan, generator), refusal) = (before, Some(reason));
                break;
            }
            count += 1;
        }
        store(&generator, &mut state)?;
        Ok((self.with(plan), count, refusal))
    }

    fn cropped(&self, corner: (i32, i32), size: Sides) -> Option<Self> {
        let (corner, size) = ((corner.0 as isize, corner.1 as isize), Size::new(size.0, size.1));
        self.then([Op::Crop { corner, size, border: Border::Constant([0; 3]) }])
    }

    fn resized(&self, size: Sides, filter: u8) -> Option<Self> {
        self.then([Op::Resize { size: Size::new(size.0, size.1), filter: filter_of(filter)? }])
    }

    fn mirrored(&self, transposes: bool, horizontally: bool, vertically: bool) -> Option<Self> {
        let ops = [
            (transposes, Op::Transpose),
            (horizontally, Op::FlipHorizontally),
            (vertically, Op::FlipVertically),
        ];
        self.then(ops.into_iter().filter(|(is_done, _)| *is_done).map(|(_, op)| op))
    }

    fn warped(&self, size: Sides, matrix: [f64; 8], filter: u8, fill: [u8; 3]) -> Option<Self> {
        let filter = filter_of(filter).filter(|&filter| filter != Filter::Lanczos)?;
        self.then([Op::Warp(
            Warp { size: Size::new(size.0, size.1), matrix, filter, fill: Some(fill) },
            Backend::Pillow,
        )])
    }

    fn looked_up(&self, tables: &[u8]) -> Option<Self> {
        self.then([Op::Lookup(Box::new(*bytemuck::try_from_bytes(tables).ok()?))])
    }

    fn enhanced(&self, quality: &str, factor: f64) -> Option<Self> {
        self.then(match quality {
            _ if !factor.is_finite() => return None,
            "brightness" => Some(Op::Brightness(factor, Backend::Pillow)),
            "contrast" => Some(Op::Contrast(factor, Backend::Pillow)),
            "color" => (self.channels() == 3).then_some(Op::Saturation(factor, Backend::Pillow)),
            "sharpness" => Some(Op::Sharpness(factor, Backend::Pillow)),
            _ => return None,
        })
    }

    fn settled(&self, py: Python<'_>) -> Option<Self> {
        Some(Self::new(LazyPixels::decoded(py.detach(|| self.raster())?), self.plan.after_ops()))
    }

    fn render<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(raster) = py.detach(|| self.raster()) else { return Ok(None) };
        let mut output = self.plan.output.clone();
        output.is_channels_last = self.has_channels_last();
        let array =
            Number::of_dtype(py, output.dtype())?.filled(py, &output.shape(raster.size()), |place| {
                output.write(&raster, place);
                Ok(())
            })?;
        Ok(Some(array.into_any()))
    }

    fn file(&self) -> Option<Vec<u8>> {
        lock(&self.pixels).file().map(<[u8]>::to_vec)
    }

    fn set_decoded(&self, pixels: PyReadonlyArray3<'_, u8>) -> PyResult<()> {
        *lock(&self.pixels) = decoded(&pixels, self.plan.input)?;
        Ok(())
    }
}
