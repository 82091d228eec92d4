//! A batch of a source, which is read straight into its place with no Python in between.

use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfeed::internals::Reader;

use super::structure::{Node, build};
use super::writer::{BatchWriter, FieldData};
use crate::loader::source::{SampleField, Source, number_of};

/// The slowest sample's seconds and position.
type Slowest = (f64, usize);

/// The samples of one batch, and the layout in which they will be read.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct NativeBatch {
    reader: Reader,
    /// Each sample's row and seed.
    samples: Vec<(usize, u64)>,
    /// For each of the writer's fields, the number of the reader's field that fills it.
    tensors: Vec<usize>,
    /// The columns that are no tensors.
    lists: Vec<Py<PyAny>>,
    #[pyo3(get)]
    pub writer: Py<BatchWriter>,
}

#[pymethods]
impl NativeBatch {
    #[staticmethod]
    fn of(
        source: &Source,
        rows: Vec<usize>,
        seeds: Vec<u64>,
        form: &str,
        dumps: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Self>> {
        let (py, reader) = (dumps.py(), &source.0);
        if rows.is_empty() || rows.iter().any(|&row| row >= reader.rows()) {
            return Ok(None);
        }
        let samples: Vec<_> =
            rows.iter().copied().zip(seeds.into_iter().chain(std::iter::repeat(0))).collect();
        let (mut writer, mut tensors, mut lists) = (BatchWriter::default(), Vec::new(), Vec::new());
        let names = reader.fields().iter().map(|field| field.name.clone());
        match form {
            "tuple" => writer.nodes.push(Node::List(names.len())),
            "dict" => writer.nodes.push(Node::Dict(names.collect())),
            _ => {}
        }
        for (place, field) in reader.fields().iter().enumerate() {
            if let Some(number) = number_of(py, field)? {
                let Ok(shape) = &field.shape else { return Ok(None) };
                writer.add_tensor(number, [&[rows.len()], &shape[..]].concat(), FieldData::InPlace);
                tensors.push(place);
                continue;
            }
            let read = |&(row, seed)| SampleField { reader, row, place, seed }.read(py).ok();
            let Some(list) = samples.iter().map(read).collect::<Option<Vec<_>>>() else { return Ok(None) };
            lists.push(PyList::new(py, list)?.into_any());
            writer.nodes.push(Node::Object);
        }
        let writer = Py::new(py, writer.with_objects(lists.clone(), dumps)?)?;
        let lists = lists.into_iter().map(Bound::unbind).collect();
        Ok(Some(Self { reader: reader.clone(), samples, tensors, lists, writer }))
    }

    fn read_here<'py>(
        &self,
        py: Python<'py>,
        wrap: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Option<(Bound<'py, PyAny>, Slowest)>> {
        let (writer, mut times) = (self.writer.get(), vec![Duration::ZERO; self.samples.len()]);
        let (mut arrays, mut is_whole) = (Vec::new(), true);
        for (place, field) in writer.fields.iter().enumerate() {
            let fill = |bytes: &mut [u8]| {
                is_whole =
                    is_whole && self.fill_field(place, bytes, &mut times, &mut |_| py.check_signals())?;
                Ok(())
            };
            arrays.push(field.number.filled(py, &field.shape, fill)?.into_any().unbind());
        }
        if !is_whole {
            return Ok(None);
        }
        let lists = self.lists.iter().map(|list| list.bind(py).clone()).collect();
        Ok(Some((build(py, &writer.nodes, &arrays, lists, wrap)?, slowest(&times))))
    }
}

fn slowest(times: &[Duration]) -> Slowest {
    let (time, position) = times.iter().zip(0..).max().unwrap_or((&Duration::ZERO, 0));
    (time.as_secs_f64(), position)
}

impl NativeBatch {
    /// Fills `slot`, which has the writer's length, and tells `begin` each sample's position.
    /// Returns `None` if a sample cannot be read.
    pub fn fill(
        &self,
        slot: &mut [u8],
        begin: &mut dyn FnMut(usize) -> PyResult<()>,
    ) -> PyResult<Option<Slowest>> {
        let mut times = vec![Duration::ZERO; self.samples.len()];
        for (place, field) in self.writer.get().fields.iter().enumerate() {
            if !self.fill_field(place, &mut slot[field.range()], &mut times, begin)? {
                return Ok(None);
            }
        }
        Ok(Some(slowest(&times)))
    }

    /// Reads one field of every sample, and adds to each one's time. Returns false if one cannot be read.
    fn fill_field(
        &self,
        place: usize,
        bytes: &mut [u8],
        times: &mut [Duration],
        begin: &mut dyn FnMut(usize) -> PyResult<()>,
    ) -> PyResult<bool> {
        let (len, mut started) = (bytes.len() / self.samples.len(), Instant::now());
        let reads = || {
            for (position, (&(row, seed), time)) in self.samples.iter().zip(times).enumerate() {
                begin(position)?;
                if self
                    .reader
                    .write(row, self.tensors[place], seed, &mut bytes[position * len..][..len])
                    .is_err()
                {
                    return Ok(false);
                }
                let before = std::mem::replace(&mut started, Instant::now());
                *time += started - before;
            }
            Ok(true)
        };
        self.reader.batch(reads).unwrap_or(Ok(false))
    }
}
