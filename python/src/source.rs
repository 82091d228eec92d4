//! The crate's sources, and their transforms, for the data sets of `_sources.py`.

use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use ringfeed::internals::{
    Blocks, Bulletin, Field, Kind, Mixing, Nested, ReadError, Reader, Value, open_reader,
};
use ringfeed::{DType, Error, Transform};

use crate::array::Number;
use crate::raised;

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Source(pub Reader);

fn transform_of(recipe: &str) -> PyResult<Transform> {
    serde_json::from_str(recipe)
        .map_err(|cause| PyValueError::new_err(format!("the transform is invalid: {cause}")))
}

/// From the error number, Python chooses the subclass of `OSError`, such as `FileNotFoundError`.
fn refused(error: Error) -> PyErr {
    match error.raw_os_error() {
        Some(errno) => PyOSError::new_err((errno, error.to_string())),
        None => raised(error),
    }
}

/// The type of a field's arrays, unless it holds text or bytes.
pub fn number_of(py: Python<'_>, field: &Field) -> PyResult<Option<Number>> {
    let name = |dtype| if field.kind == Kind::Flags { "bool".to_owned() } else { name_of(dtype) };
    field.dtype.map(|dtype| Number::named(py, &name(dtype))).transpose()
}

/// NumPy's short name, such as `f4`.
fn name_of(dtype: DType) -> String {
    format!("{}{}", &dtype.to_string()[..1], dtype.size())
}

/// Text and bytes as they are. Other values become arrays.
pub fn object<'py>(py: Python<'py>, field: &Field, value: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
    match (number_of(py, field)?, value) {
        (Some(number), _) => array(py, number, value),
        (None, Value::Cell(cell)) if field.kind == Kind::Text => {
            Ok(PyString::new(py, &String::from_utf8_lossy(&cell.bytes)).into_any())
        }
        (None, Value::Cell(cell)) if field.kind == Kind::Nested => nested(py, &Nested::of(cell)),
        (None, Value::Cell(cell)) => Ok(PyBytes::new(py, &cell.bytes).into_any()),
        (None, Value::Image(..)) => unreachable!("an image's field has a type"),
    }
}

fn nested<'py>(py: Python<'py>, value: &Nested) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Nested::Null => Ok(py.None().into_bound(py)),
        Nested::Flag(flag) => flag.into_bound_py_any(py),
        Nested::Integer(number) => number.into_bound_py_any(py),
        Nested::Float(number) => number.into_bound_py_any(py),
        Nested::Text(text) => text.into_bound_py_any(py),
        Nested::Image(bytes) | Nested::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Nested::List(values) => {
            values.iter().map(|value| nested(py, value)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Nested::Struct(fields) => {
            let dict = PyDict::new(py);
            fields.iter().try_for_each(|(name, value)| dict.set_item(name, nested(py, value)?))?;
            Ok(dict.into_any())
        }
    }
}

fn array<'py>(py: Python<'py>, number: Number, value: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
    let fill = |place: &mut [u8]| {
        value.write(place);
        Ok(())
    };
    number.filled(py, &value.shape(), fill).map(Bound::into_any)
}

impl Source {
    fn unreadable(&self, row: usize, failure: &ReadError) -> PyErr {
        let message = format!("{}: {failure}", self.0.describe(row));
        match failure.errno() {
            Some(errno) => PyOSError::new_err((errno, message)),
            None => PyOSError::new_err(message),
        }
    }
}

#[pymethods]
impl Source {
    #[new]
    fn new(
        format: &str,
        paths: Vec<PathBuf>,
        choice: (Option<String>, Option<Vec<String>>, Option<usize>),
        windows: Option<(Option<String>, usize, usize)>,
        say: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let mut builder = match (format, windows) {
            (_, Some((name, length, stride))) => {
                let types = [
                    DType::U8,
                    DType::U16,
                    DType::U32,
                    DType::U64,
                    DType::I8,
                    DType::I16,
                    DType::I32,
                    DType::I64,
                ];
                let named = |name| {
                    let dtype = types.into_iter().find(|&dtype| name_of(dtype) == name);
                    dtype.ok_or_else(|| PyValueError::new_err("tokens must be little-endian integers"))
                };
                let dtype = name.map(named).transpose()?;
                ringfeed::Source::tokens(paths, dtype, length, stride)
            }
            ("images", _) => ringfeed::Source::image_folder(&paths[0]),
            ("shards", _) => ringfeed::Source::tar_shards(paths),
            ("parquet", _) => ringfeed::Source::parquet(paths),
            _ => ringfeed::Source::safetensors(paths),
        };
        let (split, columns, list_length) = choice;
        builder = split.iter().fold(builder, |builder, split| builder.split(split));
        builder = columns.into_iter().fold(builder, |builder, columns| builder.columns(columns));
        builder = list_length.into_iter().fold(builder, |builder, length| builder.list_length(length));
        let (mut bulletin, mut interruption) = (Bulletin::new(), None);
        let opened = open_reader(builder.on_progress(|found| {
            let said = bulletin.due(found).map_or(Ok(()), |line| say.call1((line,)).map(drop));
            interruption = said.and_then(|()| say.py().check_signals()).err();
            interruption.as_ref().map_or(Ok(()), |_| Err("interrupted".into()))
        }));
        interruption.map_or_else(|| opened.map(Self).map_err(refused), Err)
    }

    fn with_images(&self, transform: &str, exif_rotate: bool, cache: usize) -> PyResult<Self> {
        let transform = transform_of(transform)?;
        let changed = self.0.with(|options| {
            (options.transform, options.follows_exif, options.cache) = (transform, exif_rotate, cache);
        });
        changed.map(Self).map_err(refused)
    }

    fn __len__(&self) -> usize {
        self.0.rows()
    }

    fn fields(&self) -> Vec<(&str, bool, Vec<String>)> {
        let fields = self.0.fields().iter().enumerate();
        fields
            .map(|(place, field)| (&*field.name, field.kind == Kind::Image, self.0.classes(place).to_vec()))
            .collect()
    }

    fn doubts(&self) -> Vec<String> {
        self.0.store().doubts()
    }

    fn describe(&self, row: usize) -> String {
        self.0.describe(row)
    }

    fn fingerprint(&self) -> u64 {
        self.0.store().fingerprint()
    }

    fn content_digest(&self) -> u64 {
        self.0.store().content_digest()
    }

    fn value<'py>(
        &self,
        py: Python<'py>,
        row: usize,
        field: usize,
        seed: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let value = self.0.value(row, field, seed, |value| object(py, &self.0.fields()[field], &value));
        value.map_err(|failure| self.unreadable(row, &failure))?
    }

    fn labels(&self, field: usize) -> PyResult<Vec<i64>> {
        let label = |row| {
            let label = self.0.stored(row, field, |cell| Ok(bytemuck::pod_read_unaligned(&cell.bytes)));
            label.map_err(|failure| self.unreadable(row, &failure))
        };
        (0..self.0.rows()).map(label).collect()
    }

    fn has_blocks(&self) -> bool {
        self.0.blocks().is_some()
    }

    fn order<'py>(
        &self,
        py: Python<'py>,
        seed: u64,
        epoch: u64,
        is_local: bool,
        positions: Vec<u64>,
    ) -> Bound<'py, PyArray1<u64>> {
        let mixing = if is_local { Mixing::Local } else { Mixing::Spread };
        let order =
            self.0.blocks().unwrap_or_else(|| Blocks::whole(self.0.rows())).order(seed, epoch, mixing);
        PyArray1::from_iter(
            py,
            positions.into_iter().map(|position| order.get(position % self.0.rows() as u64)),
        )
    }
}

/// `pixels` are RGB, of shape `[height, width, 3]`.
#[pyfunction]
pub fn transform<'py>(
    pixels: PyReadonlyArray3<'py, u8>,
    recipe: &str,
    seed: u64,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, size) = (pixels.py(), (pixels.shape()[0], pixels.shape()[1]));
    let value = Value::of_pixels(pixels.as_slice()?, size, &transform_of(recipe)?, seed).map_err(raised)?;
    let Value::Image(_, output) = &value else { unreachable!("pixels are an image") };
    array(py, Number::named(py, &name_of(output.dtype()))?, &value)
}
