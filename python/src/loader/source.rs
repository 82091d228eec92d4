//! The crate's sources, for the data sets of `_datasets/source.py`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use numpy::PyArray1;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use ringfeed::internals::{Blocks, CacheNeed, Field, Mixing, Nested, ReadOptions, Reader, Value};
use ringfeed::{ColumnRole, DType, Error};

use super::plan::transform_of;
use super::storage::{self, Reading, StorageSettings, released, storage_of};
use crate::batch::array::Number;
use crate::raised;

const INTEGERS: [DType; 8] =
    [DType::U8, DType::U16, DType::U32, DType::U64, DType::I8, DType::I16, DType::I32, DType::I64];

/// What `Field` in `_datasets/fields.py` holds.
type Described<'a> = (&'a str, String, Vec<String>, Option<&'a str>, bool, bool, bool, bool, bool);
/// Some columns' lengths, padding values and roles.
type Settings = (Vec<(String, usize)>, Vec<(String, f64)>, Vec<(String, String)>);

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Source(pub Reader);

/// The exception for a failure to open data. From an error number, Python chooses the subclass of `OSError`,
/// such as `FileNotFoundError`.
pub fn refused(error: Error) -> PyErr {
    match error.raw_os_error() {
        Some(errno) => PyOSError::new_err((errno, error.to_string())),
        None => raised(error),
    }
}

/// The type of a field's arrays, unless it holds text or bytes.
pub fn number_of(py: Python<'_>, field: &Field) -> PyResult<Option<Number>> {
    field.array_type().map(|dtype| Number::named(py, &name_of(dtype))).transpose()
}

/// NumPy's short name, such as `f4`.
fn name_of(dtype: DType) -> String {
    format!("{}{}", &dtype.to_string()[..1], dtype.size())
}

pub fn token_type(name: &str) -> PyResult<DType> {
    let found = INTEGERS.into_iter().find(|&dtype| name_of(dtype) == name);
    found.ok_or_else(|| PyValueError::new_err("tokens must be little-endian integers"))
}

/// The exception for a sample that cannot be read, which is always an `OSError`.
fn unreadable(error: Error) -> PyErr {
    match error.raw_os_error() {
        Some(_) => refused(error),
        None => PyOSError::new_err(error.to_string()),
    }
}

/// One field of one sample.
#[derive(Clone, Copy)]
pub struct SampleField<'a> {
    pub reader: &'a Reader,
    pub row: usize,
    pub place: usize,
    pub seed: u64,
}

impl SampleField<'_> {
    /// An array, text, bytes, lists and dicts, or None where an optional field has no value.
    pub fn read(self, py: Python<'_>, reading: Reading) -> PyResult<Bound<'_, PyAny>> {
        let Self { reader, row, place, seed } = self;
        let make = |value: Value<'_>| Python::attach(|py| self.object(py, &value).map(Bound::unbind));
        let read = || reader.has(row, place)?.then(|| reader.value(row, place, seed, make)).transpose();
        match storage::read((py, reader, reading), read)? {
            Ok(object) => Ok(object.unwrap_or_else(|| Ok(py.None()))?.into_bound(py)),
            Err(failure) => Err(unreadable(reader.error(row, failure))),
        }
    }

    fn object<'py>(self, py: Python<'py>, value: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
        let field = &self.reader.fields()[self.place];
        match (number_of(py, field)?, value) {
            (Some(number), _) => array(py, number, value),
            (None, Value::Cell(cell)) if field.is_text() => {
                Ok(PyString::new(py, &String::from_utf8_lossy(&cell.bytes)).into_any())
            }
            (None, Value::Cell(cell)) if field.is_nested() => self.nested(py, &Nested::of(cell)),
            (None, Value::Cell(cell)) => Ok(PyBytes::new(py, &cell.bytes).into_any()),
            (None, Value::Image(..)) => unreachable!("an image's field has a type"),
        }
    }

    fn nested<'py>(self, py: Python<'py>, value: &Nested) -> PyResult<Bound<'py, PyAny>> {
        match value {
            Nested::Null => Ok(py.None().into_bound(py)),
            Nested::Flag(flag) => flag.into_bound_py_any(py),
            Nested::Integer(number) => number.into_bound_py_any(py),
            Nested::Float(number) => number.into_bound_py_any(py),
            Nested::Text(text) => text.into_bound_py_any(py),
            Nested::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
            Nested::Image(file) if self.reader.fields()[self.place].role == ColumnRole::Plain => {
                Ok(PyBytes::new(py, file).into_any())
            }
            Nested::Image(file) => {
                let object = |image: Value<'_>, dtype| {
                    Python::attach(|py| {
                        array(py, Number::named(py, &name_of(dtype))?, &image).map(Bound::unbind)
                    })
                };
                let read = || self.reader.inner_image((self.row, self.place), file, self.seed, object);
                let image = storage::read((py, self.reader, Reading::Sample), read)?;
                Ok(image.map_err(|failure| unreadable(self.reader.error(self.row, failure)))??.into_bound(py))
            }
            Nested::List(values) => {
                let values = values.iter().map(|value| self.nested(py, value));
                values.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
            }
            Nested::Struct(fields) => {
                let dict = PyDict::new(py);
                for (name, value) in fields {
                    dict.set_item(name, self.nested(py, value)?)?;
                }
                Ok(dict.into_any())
            }
        }
    }
}

pub fn image_array<'py>(py: Python<'py>, image: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
    let Value::Image(_, output) = image else { unreachable!("pixels are an image") };
    array(py, Number::named(py, &name_of(output.dtype()))?, image)
}

fn array<'py>(py: Python<'py>, number: Number, value: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
    let fill = |place: &mut [u8]| {
        value.write(place);
        Ok(())
    };
    number.filled(py, &value.shape(), fill).map(Bound::into_any)
}

#[pymethods]
impl Source {
    #[new]
    fn new(
        format: &str,
        paths: Vec<PathBuf>,
        choice: (Option<String>, Option<Vec<String>>, Option<usize>),
        windows: Option<(Option<String>, usize, usize)>,
        storage: Option<StorageSettings>,
        say: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let windows = match windows {
            Some((name, length, stride)) => {
                Some((name.as_deref().map(token_type).transpose()?, length, stride))
            }
            None => None,
        };
        let (py, say, mut interruption) = (say.py(), say.clone().unbind(), None);
        let open = || {
            let mut builder = match (format, windows) {
                (_, Some((dtype, length, stride))) => ringfeed::Source::tokens(paths, dtype, length, stride),
                ("images", _) => ringfeed::Source::image_folder(&paths[0]),
                ("shards", _) => ringfeed::Source::tar_shards(paths),
                ("parquet", _) => ringfeed::Source::parquet(paths),
                _ => ringfeed::Source::safetensors(paths),
            };
            let (split, columns, list_length) = choice;
            if let Some(split) = split {
                builder = builder.split(&split);
            }
            if let Some(columns) = columns {
                builder = builder.columns(columns);
            }
            if let Some(length) = list_length {
                builder = builder.list_length(length);
            }
            let poll = |py: Python<'_>, line: Option<String>| {
                if let Some(line) = line {
                    say.call1(py, (line,))?;
                }
                py.check_signals()
            };
            Reader::open_with_progress(builder.storage(storage_of(storage)), |line| {
                interruption = Python::attach(|py| poll(py, line)).err();
                if interruption.is_some() { Err("interrupted".into()) } else { Ok(()) }
            })
        };
        let opened = released(py, open)?;
        interruption.map_or_else(|| opened.map(Self).map_err(refused), Err)
    }

    #[staticmethod]
    fn listed(
        py: Python<'_>,
        paths: &[u8],
        labels: Option<(String, Vec<usize>, Vec<u8>)>,
        classes: Vec<String>,
        storage: Option<StorageSettings>,
    ) -> PyResult<Self> {
        let paths = paths.split(|&byte| byte == 0).filter(|path| !path.is_empty()).map(OsStr::from_bytes);
        released(py, || Reader::of_images(paths, labels, classes, storage_of(storage)))?
            .map(Self)
            .map_err(refused)
    }

    fn with_options(
        &self,
        py: Python<'_>,
        transform: &str,
        exif_rotate: Option<bool>,
        cache: usize,
        settings: Settings,
    ) -> PyResult<Self> {
        let (transform, (lengths, values, roles)) = (transform_of(transform)?, settings);
        let roles = roles.into_iter().map(|(name, role)| Ok((name, role.parse().map_err(raised)?)));
        let roles = Some(roles.collect::<PyResult<_>>()?);
        let change = |options: &mut ReadOptions| {
            (options.transform, options.follows_exif, options.cache) = (transform, exif_rotate, cache);
            (options.column_lengths, options.pad_values, options.roles) = (lengths, values, roles);
        };
        released(py, || self.0.with(change))?.map(Self).map_err(refused)
    }

    fn remote_versions(&self) -> Option<u64> {
        self.0.store().indexed()?.remote_versions()
    }

    fn may_wait(&self) -> bool {
        self.0.may_wait()
    }

    fn fetch_ahead(&self, py: Python<'_>, rows: Vec<usize>, batches: usize) {
        py.detach(|| self.0.fetch_ahead(rows, batches));
    }

    fn __len__(&self) -> usize {
        self.0.rows()
    }

    fn fields(&self) -> Vec<Described<'_>> {
        let describe = |place: usize| {
            let field = &self.0.fields()[place];
            (
                field.name.as_str(),
                field.role.to_string(),
                self.0.classes(place).to_vec(),
                field.geometry_conflict.as_deref(),
                field.is_image(),
                field.is_nested(),
                field.is_optional,
                field.has_own_length(),
                field.has_mask_files(),
            )
        };
        (0..self.0.fields().len()).map(describe).collect()
    }

    fn file(&self, row: usize) -> Option<OsString> {
        self.0.store().file(row).map(PathBuf::into_os_string)
    }

    fn warnings(&self, allow_empty: bool) -> Vec<String> {
        self.0.store().warnings(allow_empty)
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
        SampleField { reader: &self.0, row, place: field, seed }.read(py, Reading::Sample)
    }

    fn labels(&self, field: usize) -> PyResult<Vec<i64>> {
        let label = |row| {
            let label = self.0.stored(row, field, |cell| Ok(bytemuck::pod_read_unaligned(&cell.bytes)));
            label.map_err(|failure| unreadable(self.0.error(row, failure)))
        };
        (0..self.0.rows()).map(label).collect()
    }

    fn has_blocks(&self, is_local: bool) -> bool {
        self.0.blocks().is_some_and(|blocks| !is_local || blocks.has_local_order())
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

#[pyfunction]
pub fn thrash_warning(sources: Vec<Bound<'_, Source>>, open_share: Option<f64>) -> Option<String> {
    let needs = sources.iter().map(|source| source.get().0.store().cache_need());
    let need = needs.fold(None, CacheNeed::join)?;
    match open_share {
        Some(share) => need.warning_of_shards(share),
        None if sources.iter().any(|source| source.get().0.sharding(1).is_none()) => {
            need.warning("a sampler of your own that keeps neighbouring samples together")
        }
        None => need.warning("`sampler=ringfeed.ShardSampler(dataset)`"),
    }
}

#[pyfunction]
pub fn is_junk(name: OsString) -> bool {
    ringfeed::internals::is_junk(&name)
}
