//! A batch of one or more of the crate's sources.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfeed::internals::{Field, Reader};

use super::source::{SampleField, Source, number_of};
use super::storage::{self, Reading};
use crate::batch::native::{Begin, NativeBatch, Samples};
use crate::batch::structure::Node;
use crate::batch::writer::{BatchWriter, FieldData};

/// Where one of a batch's samples comes from.
struct Origin {
    /// The number of its reader.
    reader: usize,
    row: usize,
    seed: u64,
}

struct SourceSamples {
    readers: Vec<Reader>,
    samples: Vec<Origin>,
    /// For each of the writer's fields, the number of the readers' field that fills it.
    tensors: Vec<usize>,
}

impl Samples for SourceSamples {
    fn len(&self) -> usize {
        self.samples.len()
    }

    fn write(&self, py: Python<'_>, field: usize, place: &mut [u8], begin: Begin<'_>) -> PyResult<bool> {
        let len = place.len() / self.len();
        for (number, reader) in self.readers.iter().enumerate() {
            let reads = || -> PyResult<bool> {
                for (position, sample) in
                    self.samples.iter().enumerate().filter(|(_, one)| one.reader == number)
                {
                    begin(position)?;
                    let place = &mut place[position * len..][..len];
                    let write = || reader.write(sample.row, self.tensors[field], sample.seed, place);
                    if storage::read((py, reader, Reading::Batch), write)?.is_err() {
                        return Ok(false);
                    }
                }
                Ok(true)
            };
            if !reader.batch(reads).unwrap_or(Ok(false))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Whether the samples of two readers fit into one batch.
fn are_alike(first: &Reader, second: &Reader) -> bool {
    fn form(field: &Field) -> impl PartialEq {
        (&field.name, field.array_type(), field.array_type().and(field.shape.as_ref().ok()))
    }
    first.fields().iter().map(form).eq(second.fields().iter().map(form))
}

/// Numbers the different readers among `sources`, which has each sample's source or the one source of all.
fn origins(sources: &[Py<Source>], rows: Vec<usize>, seeds: Vec<u64>) -> Option<(Vec<Reader>, Vec<Origin>)> {
    let (mut distinct, mut samples) = (Vec::<&Py<Source>>::new(), Vec::with_capacity(rows.len()));
    for (position, row) in rows.into_iter().enumerate() {
        let source = sources.get(if sources.len() == 1 { 0 } else { position })?;
        let reader = distinct.iter().position(|known| known.is(source)).unwrap_or_else(|| {
            distinct.push(source);
            distinct.len() - 1
        });
        if row >= source.get().0.rows() {
            return None;
        }
        samples.push(Origin { reader, row, seed: seeds.get(position).copied().unwrap_or(0) });
    }
    let readers = Vec::from_iter(distinct.into_iter().map(|source| source.get().0.clone()));
    let (first, others) = readers.split_first()?;
    others.iter().all(|other| are_alike(first, other)).then_some((readers, samples))
}

#[pyfunction]
pub fn source_batch(
    sources: Vec<Py<Source>>,
    rows: Vec<usize>,
    seeds: Vec<u64>,
    form: &str,
    dumps: &Bound<'_, PyAny>,
) -> PyResult<Option<NativeBatch>> {
    let Some((readers, samples)) = origins(&sources, rows, seeds) else { return Ok(None) };
    let (py, fields) = (dumps.py(), readers[0].fields());
    let (mut writer, mut tensors, mut lists) = (BatchWriter::default(), Vec::new(), Vec::new());
    let names = fields.iter().map(|field| field.name.clone());
    match form {
        "tuple" => writer.nodes.push(Node::List(names.len())),
        "dict" => writer.nodes.push(Node::Dict(names.collect())),
        _ => {}
    }
    for (place, field) in fields.iter().enumerate() {
        if let Some(number) = number_of(py, field)? {
            let Ok(shape) = &field.shape else { return Ok(None) };
            writer.add_tensor(number, [&[samples.len()], &shape[..]].concat(), FieldData::InPlace);
            tensors.push(place);
            continue;
        }
        let read = |&Origin { reader, row, seed }| {
            SampleField { reader: &readers[reader], row, place, seed }.read(py, Reading::Batch)
        };
        let list = match samples.iter().map(read).collect::<PyResult<Vec<_>>>() {
            Ok(list) => list,
            Err(error) if error.is_instance_of::<PyException>(py) => return Ok(None),
            Err(interruption) => return Err(interruption),
        };
        lists.push(PyList::new(py, list)?.into_any());
        writer.nodes.push(Node::Object);
    }
    NativeBatch::new(SourceSamples { readers, samples, tensors }, writer, lists, dumps).map(Some)
}
