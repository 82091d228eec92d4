//! A batch that Rust reads straight into its place, with no Python in between.

use std::time::{Duration, Instant};

use numpy::PyArray1;
use pyo3::prelude::*;

use super::structure::{Node, build};
use super::writer::{BatchWriter, FieldData};

/// The slowest sample's seconds and position. If no sample was timed, they are the batch's seconds and -1.
type Slowest = (f64, isize);

/// Is told a sample's position before that sample is read.
pub type Begin<'a> = &'a mut dyn FnMut(usize) -> PyResult<()>;

/// The samples of one batch.
pub trait Samples: Send + Sync {
    fn len(&self) -> usize;

    /// Writes one of the writer's fields for every sample. Returns false if one cannot be read.
    fn write(&self, py: Python<'_>, field: usize, place: &mut [u8], begin: Begin<'_>) -> PyResult<bool>;

    /// Whether a field's values take long enough to be timed one by one.
    fn is_timed(&self, _field: usize) -> bool {
        true
    }

    /// The state of torch's generator after the samples' draws, if they are made here.
    fn torch_state(&self) -> Option<Vec<u8>> {
        None
    }
}

/// The samples of one batch, and the layout in which they will be read.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct NativeBatch {
    samples: Box<dyn Samples>,
    /// The values of the writer's `Node::Object`s.
    objects: Vec<Py<PyAny>>,
    #[pyo3(get)]
    pub writer: Py<BatchWriter>,
}

#[pymethods]
impl NativeBatch {
    fn read_here<'py>(
        &self,
        py: Python<'py>,
        wrap: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Option<(Bound<'py, PyAny>, Slowest)>> {
        let (writer, mut times) = (self.writer.get(), Times::new());
        let (mut arrays, mut is_whole) = (Vec::new(), true);
        let tensors = writer.nodes.iter().filter(|node| matches!(node, Node::Tensor)).count();
        for (place, field) in writer.fields[..tensors].iter().enumerate() {
            let fill = |bytes: &mut [u8]| {
                match &writer.data[place] {
                    FieldData::InPlace => {
                        is_whole =
                            self.fill_field(py, place, bytes, &mut times, &mut |_| py.check_signals())?
                    }
                    data => data.write(py, bytes)?,
                }
                Ok(())
            };
            arrays.push(field.number.filled(py, &field.shape, fill)?.into_any().unbind());
            if !is_whole {
                return Ok(None);
            }
        }
        let objects = self.objects.iter().map(|object| object.bind(py).clone()).collect();
        Ok(Some((build(py, &writer.nodes, &arrays, objects, wrap)?, times.slowest())))
    }

    fn torch_state<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArray1<u8>>> {
        Some(PyArray1::from_vec(py, self.samples.torch_state()?))
    }
}

/// The time that a batch's samples take.
struct Times {
    started: Instant,
    /// Each sample's time. It is empty until one is timed.
    samples: Vec<Duration>,
}

impl Times {
    fn new() -> Self {
        Self { started: Instant::now(), samples: Vec::new() }
    }

    fn slowest(&self) -> Slowest {
        let (time, position) =
            self.samples.iter().copied().zip(0..).max().unwrap_or_else(|| (self.started.elapsed(), -1));
        (time.as_secs_f64(), position)
    }
}

impl NativeBatch {
    /// Makes the batch that `writer` lays out. `dumps` pickles the `objects` of its `Node::Object`s.
    pub fn new<'py>(
        samples: impl Samples + 'static,
        writer: BatchWriter,
        objects: Vec<Bound<'py, PyAny>>,
        dumps: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        let writer = Py::new(dumps.py(), writer.with_objects(objects.clone(), dumps)?)?;
        Ok(Self {
            samples: Box::new(samples),
            objects: objects.into_iter().map(Bound::unbind).collect(),
            writer,
        })
    }

    /// Fills the fields of `slot` that the writer does not copy. Returns `None` if a sample cannot be read.
    pub fn fill(&self, py: Python<'_>, slot: &mut [u8], begin: Begin<'_>) -> PyResult<Option<Slowest>> {
        let (writer, mut times) = (self.writer.get(), Times::new());
        for (place, (field, data)) in writer.fields.iter().zip(&writer.data).enumerate() {
            if matches!(data, FieldData::InPlace)
                && !self.fill_field(py, place, &mut slot[field.range()], &mut times, begin)?
            {
                return Ok(None);
            }
        }
        Ok(Some(times.slowest()))
    }

    /// Reads one field of every sample, and adds to each one's time. Returns false if one cannot be read.
    fn fill_field(
        &self,
        py: Python<'_>,
        place: usize,
        bytes: &mut [u8],
        times: &mut Times,
        begin: Begin<'_>,
    ) -> PyResult<bool> {
        if !self.samples.is_timed(place) {
            return self.samples.write(py, place, bytes, begin);
        }
        times.samples.resize(self.samples.len(), Duration::ZERO);
        let (mut current, mut started) = (0, Instant::now());
        let mut go_on_to = |position| {
            let before = std::mem::replace(&mut started, Instant::now());
            times.samples[std::mem::replace(&mut current, position)] += started - before;
        };
        let is_whole = self.samples.write(py, place, bytes, &mut |position| {
            go_on_to(position);
            begin(position)
        })?;
        go_on_to(0);
        Ok(is_whole)
    }
}
