//! A batch of one of the crate's sources.

use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfeed::internals::Reader;

use super::source::{SampleField, Source, number_of};
use crate::batch::native::{Begin, NativeBatch, Samples};
use crate::batch::structure::Node;
use crate::batch::writer::{BatchWriter, FieldData};

struct SourceSamples {
    reader: Reader,
    /// Each sample's row and seed.
    samples: Vec<(usize, u64)>,
    /// For each of the writer's fields, the number of the reader's field that fills it.
    tensors: Vec<usize>,
}

impl Samples for SourceSamples {
    fn len(&self) -> usize {
        self.samples.len()
    }

    fn write(&self, _: Python<'_>, field: usize, place: &mut [u8], begin: Begin<'_>) -> PyResult<bool> {
        let len = place.len() / self.len();
        let reads = || {
            for (position, &(row, seed)) in self.samples.iter().enumerate() {
                begin(position)?;
                if self
                    .reader
                    .write(row, self.tensors[field], seed, &mut place[position * len..][..len])
                    .is_err()
                {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        self.reader.batch(reads).unwrap_or(Ok(false))
    }
}

#[pyfunction]
pub fn source_batch(
    source: &Source,
    rows: Vec<usize>,
    seeds: Vec<u64>,
    form: &str,
    dumps: &Bound<'_, PyAny>,
) -> PyResult<Option<NativeBatch>> {
    let (py, reader) = (dumps.py(), &source.0);
    if rows.is_empty() || rows.iter().any(|&row| row >= reader.rows()) {
        return Ok(None);
    }
    let samples: Vec<_> = rows.iter().copied().zip(seeds.into_iter().chain(std::iter::repeat(0))).collect();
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
    NativeBatch::new(SourceSamples { reader: reader.clone(), samples, tensors }, writer, lists, dumps)
        .map(Some)
}
