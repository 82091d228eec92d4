//! The columns of a data set whose samples Rust can make alone.

use std::io::Read;
use std::path::PathBuf;

use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyInt;
use ringfeed::DType;
use ringfeed::internals::images::{
    self, Fidelity, Holder, ImagePlan, LazyPixels, Raster, SampleLayout, Size, TorchGenerator,
};

use super::picture::Picture;
use super::step::Step;
use crate::batch::array::{Number, prefetch_row, with_row};

/// The type and the shape of one sample's tensor.
pub struct Form(pub Number, pub Vec<usize>);

impl Form {
    /// Whether the shape is `shape`. Comparing slices would call `memcmp`, which is slow for empty ones.
    fn has_shape(&self, shape: &[usize]) -> bool {
        self.1.iter().eq(shape)
    }
}

/// Copies numbers, and may change their type.
type Cast = fn(&[u8], &mut [u8]);

fn cast<From: bytemuck::Pod, To: bytemuck::Pod>(from: &[u8], to: &mut [u8], convert: impl Fn(From) -> To) {
    for (from, to) in from.chunks_exact(size_of::<From>()).zip(to.chunks_exact_mut(size_of::<To>())) {
        to.copy_from_slice(bytemuck::bytes_of(&convert(bytemuck::pod_read_unaligned(from))));
    }
}

fn widen<From: bytemuck::Pod + Into<i64>>(from: &[u8], to: &mut [u8]) {
    cast(from, to, From::into);
}

fn cast_between(from: &Bound<'_, PyArrayDescr>, to: &Bound<'_, PyArrayDescr>) -> Option<Cast> {
    Some(match ((from.kind(), from.itemsize()), (to.kind(), to.itemsize())) {
        (from, to) if from == to => |from, to| to.copy_from_slice(from),
        ((b'i', 1), (b'i', 8)) => widen::<i8>,
        ((b'i', 2), (b'i', 8)) => widen::<i16>,
        ((b'i', 4), (b'i', 8)) => widen::<i32>,
        ((b'u', 1), (b'i', 8)) => widen::<u8>,
        ((b'u', 2), (b'i', 8)) => widen::<u16>,
        ((b'u', 4), (b'i', 8)) => widen::<u32>,
        ((b'f', 8), (b'f', 4)) => |from, to| cast(from, to, |value: f64| value as f32),
        _ => return None,
    })
}

/// The steps from a Pillow image to a tensor.
pub struct Recipe {
    steps: Vec<images::Step>,
    fidelity: Fidelity,
}

impl Recipe {
    fn new(steps: &[Bound<'_, Step>], fidelity: Fidelity) -> Self {
        Self { steps: steps.iter().map(|step| step.get().0.clone()).collect(), fidelity }
    }

    /// Returns `None` if a step has to be left to its library, or if the result is no tensor.
    fn plan(&self, size: Size, channels: usize, generator: &mut TorchGenerator) -> Option<ImagePlan> {
        let mut plan = ImagePlan::unchanged(size, channels, Holder::Pillow);
        plan.add_steps(&self.steps, generator, self.fidelity).ok()?;
        (plan.holder != Holder::Pillow).then_some(plan)
    }
}

/// Takes the value from an item, or gives `None` if the data set would not simply pass it on.
type Pick = for<'py> fn(Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>>;

/// One value of every sample.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Column(Kind);

enum Kind {
    /// A value from each item of a list.
    Items {
        items: Py<PyAny>,
        pick: Pick,
    },
    Rows {
        array: Py<PyUntypedArray>,
        form: Form,
        cast: Cast,
    },
    /// The rows of an array, as Pillow images that go through a recipe.
    Images {
        array: Py<PyUntypedArray>,
        size: Size,
        layout: SampleLayout,
        recipe: Recipe,
    },
    /// The files that the first items of `samples` name, as RGB images that go through a recipe. `load` reads those
    /// that Rust leaves to Pillow.
    Files {
        samples: Py<PyAny>,
        load: Py<PyAny>,
        most_pixels: usize,
        recipe: Recipe,
    },
}

#[pymethods]
impl Column {
    #[staticmethod]
    fn of_items(items: Py<PyAny>) -> Self {
        Self(Kind::Items { items, pick: |item| Some(item) })
    }

    #[staticmethod]
    fn of_ints(items: Py<PyAny>) -> Self {
        Self(Kind::Items { items, pick: |item| item.is_exact_instance_of::<PyInt>().then_some(item) })
    }

    #[staticmethod]
    fn of_seconds(pairs: Py<PyAny>) -> Self {
        Self(Kind::Items {
            items: pairs,
            pick: |pair| if pair.len().ok()? == 2 { pair.get_item(1).ok() } else { None },
        })
    }

    #[staticmethod]
    fn of_rows(array: Bound<'_, PyUntypedArray>, dtype: &Bound<'_, PyArrayDescr>) -> PyResult<Self> {
        let (Some(_), Some(number), Some(cast), [_, shape @ ..]) = (
            Number::of(&array.dtype()),
            Number::of(dtype),
            cast_between(&array.dtype(), dtype),
            array.shape(),
        ) else {
            return Err(PyValueError::new_err(format!(
                "Rust does not read rows of {} as {dtype}",
                array.dtype()
            )));
        };
        Ok(Self(Kind::Rows { form: Form(number, shape.to_vec()), array: array.unbind(), cast }))
    }

    #[staticmethod]
    fn of_images(
        array: Bound<'_, PyUntypedArray>,
        is_planar: bool,
        steps: Vec<Bound<'_, Step>>,
        is_exact: bool,
    ) -> PyResult<Self> {
        let (height, width, layout) = match (array.dtype().char(), array.shape(), is_planar) {
            (b'B', &[_, height, width], false) => (height, width, SampleLayout::Grey),
            (b'B', &[_, height, width, 3], false) => (height, width, SampleLayout::Interleaved),
            (b'B', &[_, 3, height, width], true) => (height, width, SampleLayout::Planar),
            _ => return Err(PyValueError::new_err("its images are neither grey nor RGB bytes")),
        };
        let size = Size::new(height, width).checked().map_err(PyValueError::new_err)?;
        let recipe = Recipe::new(&steps, if is_exact { Fidelity::Exact } else { Fidelity::Close });
        Ok(Self(Kind::Images { array: array.unbind(), size, layout, recipe }))
    }

    #[staticmethod]
    fn of_files(
        samples: Py<PyAny>,
        load: Py<PyAny>,
        most_pixels: usize,
        steps: Vec<Bound<'_, Step>>,
    ) -> Self {
        Self(Kind::Files { samples, load, most_pixels, recipe: Recipe::new(&steps, Fidelity::Close) })
    }
}

fn channels_of(layout: SampleLayout) -> usize {
    if matches!(layout, SampleLayout::Grey) { 1 } else { 3 }
}

/// The file that a row of `samples` names. It is `None` if that is no path.
fn open(
    samples: &Bound<'_, PyAny>,
    row: usize,
    load: &Py<PyAny>,
    most_pixels: usize,
) -> PyResult<Option<LazyPixels>> {
    let (py, name) = (samples.py(), samples.get_item(row)?.get_item(0)?);
    let path: PathBuf = name.extract()?;
    let read = || {
        let mut file = Vec::new();
        ringfeed::internals::open_for_sample(&path)?.read_to_end(&mut file)?;
        std::io::Result::Ok(LazyPixels::of_jpeg(file, most_pixels))
    };
    if let Some(pixels) = py.detach(read)? {
        return Ok(Some(pixels));
    }
    Ok(load.bind(py).call1((name,))?.cast::<Picture>()?.get().raster().map(LazyPixels::decoded))
}

impl Column {
    /// The value of a row, if it is a Python object and no tensor that Rust writes.
    pub fn item<'py>(&self, py: Python<'py>, row: usize) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Kind::Items { items, pick } = &self.0 else { return Ok(None) };
        items.bind(py).get_item(row).map(pick)
    }

    /// Whether a row takes long enough to be worth reading a clock.
    pub fn is_timed(&self) -> bool {
        !matches!(self.0, Kind::Rows { .. })
    }

    /// Whether a row goes through steps, which may draw random numbers.
    pub fn has_steps(&self) -> bool {
        matches!(self.0, Kind::Images { .. } | Kind::Files { .. })
    }

    /// Asks the processor to bring a row into its cache. A shuffled row would otherwise wait for memory.
    pub fn prefetch(&self, py: Python<'_>, row: usize) {
        if let Kind::Rows { array, .. } | Kind::Images { array, .. } = &self.0 {
            prefetch_row(array.bind(py), row);
        }
    }

    /// The form of a row's tensor if `generator` draws its steps, or `None` if Rust cannot make it.
    pub fn form(&self, py: Python<'_>, row: usize, mut generator: TorchGenerator) -> PyResult<Option<Form>> {
        let plan = match &self.0 {
            Kind::Items { .. } => None,
            Kind::Rows { form, .. } => return Ok(Some(Form(form.0, form.1.clone()))),
            Kind::Images { size, layout, recipe, .. } => {
                recipe.plan(*size, channels_of(*layout), &mut generator)
            }
            Kind::Files { samples, load, most_pixels, recipe } => {
                open(samples.bind(py), row, load, *most_pixels)?
                    .and_then(|pixels| recipe.plan(pixels.size(), 3, &mut generator))
            }
        };
        let Some(plan) = plan else { return Ok(None) };
        Ok(Some(Form(Number::of_dtype(py, plan.output.dtype())?, plan.output.shape(plan.size).into())))
    }

    /// Writes a row's tensor into `place`. Returns false if it has another `form`, or if Rust cannot make it.
    pub fn write(
        &self,
        py: Python<'_>,
        row: usize,
        generator: &mut TorchGenerator,
        form: &Form,
        place: &mut [u8],
    ) -> PyResult<bool> {
        let fits = |plan: &ImagePlan| {
            let (dtype, is_bytes) = (plan.output.dtype(), form.0.is_byte());
            form.has_shape(&plan.output.shape(plan.size))
                && if dtype == DType::U8 { is_bytes } else { form.0.is_float() }
        };
        match &self.0 {
            Kind::Items { .. } => return Ok(false),
            Kind::Rows { form: own, .. } if own.0 != form.0 || !form.has_shape(&own.1) => return Ok(false),
            Kind::Rows { array, cast, .. } => {
                // SAFETY: a cast only copies.
                unsafe { with_row(array.bind(py), row, |bytes| cast(bytes, place)) }?;
            }
            &Kind::Images { ref array, size, layout, ref recipe } => {
                let Some(plan) = recipe.plan(size, channels_of(layout), generator).filter(fits) else {
                    return Ok(false);
                };
                let has_planes = !matches!(layout, SampleLayout::Interleaved)
                    && plan.output.channels == channels_of(layout);
                let write = |samples: &[u8]| {
                    if has_planes && plan.keeps_pixels() {
                        plan.output.write_planes(samples, size, place);
                    } else {
                        plan.output.write(&plan.apply(Raster::from_samples(size, samples, layout)), place);
                    }
                };
                // SAFETY: `write` runs no Python code.
                unsafe { with_row(array.bind(py), row, write) }?;
            }
            Kind::Files { samples, load, most_pixels, recipe } => {
                let Some(mut pixels) = open(samples.bind(py), row, load, *most_pixels)? else {
                    return Ok(false);
                };
                let Some(plan) = recipe.plan(pixels.size(), 3, generator).filter(fits) else {
                    return Ok(false);
                };
                return Ok(py.detach(|| {
                    pixels.render(&plan).map(|raster| plan.output.write(&raster, place)).is_some()
                }));
            }
        }
        Ok(true)
    }
}

/// A data set, or a piece of one, whose samples are tuples or dicts of its columns' values.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Part {
    pub columns: Vec<Py<Column>>,
    /// The keys of a sample that is a dict.
    pub keys: Option<Vec<String>>,
}

#[pymethods]
impl Part {
    #[new]
    #[pyo3(signature = (columns, keys = None))]
    fn new(columns: Vec<Py<Column>>, keys: Option<Vec<String>>) -> PyResult<Self> {
        if keys.as_ref().is_some_and(|keys| keys.len() != columns.len()) {
            return Err(PyValueError::new_err("there must be a key for each column"));
        }
        Ok(Self { columns, keys })
    }
}
