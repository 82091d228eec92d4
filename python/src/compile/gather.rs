//! A batch that is gathered from the columns of one or more parts.

use std::sync::Mutex;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList};
use ringfeed::internals::images::TorchGenerator;

use super::part::{Column, Form, Part};
use super::step::{TorchState, generator_of};
use crate::batch::array::Number;
use crate::batch::collate::{Collator, Container};
use crate::batch::native::{NativeBatch, Samples};
use crate::batch::structure::Node;
use crate::batch::writer::{BatchWriter, FieldData};
use crate::lock;

/// How many samples ahead a row is prefetched.
const AHEAD: usize = 4;

struct Gathered {
    /// Each sample's part, or the one part of all.
    parts: Vec<Py<Part>>,
    rows: Vec<usize>,
    /// For each of the writer's fields that is written in place, its column and the form of a sample.
    fields: Vec<Option<(usize, Form)>>,
    /// Only one column of a part has steps, so drawing for one field after another keeps the samples' order.
    generator: Mutex<TorchGenerator>,
    /// Whether the generator came from torch.
    draws: bool,
    /// What torch's generator is seeded with before each sample, if it is.
    seeds: Option<Vec<u64>>,
}

/// Turns an error into `None`. Read in the plain way, the batch then gets its error with the sample's name.
fn unless_failed<T>(py: Python<'_>, result: PyResult<Option<T>>) -> PyResult<Option<T>> {
    match result {
        Err(error) if error.is_instance_of::<PyException>(py) => Ok(None),
        result => result,
    }
}

impl Gathered {
    fn column(&self, position: usize, column: usize) -> &Column {
        self.parts[if self.parts.len() == 1 { 0 } else { position }].get().columns[column].get()
    }

    /// Adds a column to the batch. Returns `None` if Rust cannot make it.
    fn add(
        &mut self,
        column: usize,
        container: Container,
        collator: &mut Collator<'_, '_>,
    ) -> PyResult<Option<()>> {
        let (py, count) = (collator.fallback.py(), self.rows.len());
        let generator = match &self.seeds {
            Some(seeds) => TorchGenerator::seeded(seeds[0]),
            None => *lock(&self.generator),
        };
        if let Some(form) = self.column(0, column).form(py, self.rows[0], generator)? {
            collator.writer.add_tensor(form.0, [&[count], &form.1[..]].concat(), FieldData::InPlace);
            self.fields.push(Some((column, form)));
            return Ok(Some(()));
        }
        let items = (0..count).map(|position| self.column(position, column).item(py, self.rows[position]));
        let Some(items) = items.collect::<PyResult<Option<Vec<_>>>>()? else { return Ok(None) };
        collator.add(&items, container, 1)?;
        self.fields.resize_with(collator.writer.fields.len(), || None);
        Ok(Some(()))
    }
}

impl Samples for Gathered {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn write(
        &self,
        py: Python<'_>,
        field: usize,
        place: &mut [u8],
        begin: &mut dyn FnMut(usize) -> PyResult<()>,
    ) -> PyResult<bool> {
        let (column, form) = self.fields[field].as_ref().expect("the field is written in place");
        let (len, mut generator) = (place.len() / self.len(), *lock(&self.generator));
        for (position, &row) in self.rows.iter().enumerate() {
            begin(position)?;
            if let Some(&later) = self.rows.get(position + AHEAD) {
                self.column(position + AHEAD, *column).prefetch(py, later);
            }
            if let Some(seeds) = &self.seeds
                && self.column(position, *column).has_steps()
            {
                generator = TorchGenerator::seeded(seeds[position]);
            }
            let written = self.column(position, *column).write(
                py,
                row,
                &mut generator,
                form,
                &mut place[position * len..][..len],
            );
            if unless_failed(py, written.map(Some))? != Some(true) {
                return Ok(false);
            }
        }
        *lock(&self.generator) = generator;
        Ok(true)
    }

    fn is_timed(&self, field: usize) -> bool {
        self.fields[field].as_ref().is_some_and(|(column, _)| self.column(0, *column).is_timed())
    }

    fn torch_state(&self) -> Option<Vec<u8>> {
        self.draws.then(|| lock(&self.generator).state().to_vec())
    }
}

/// The row that `index` stands for, if it is a plain number. To a tensor, a bool or a tensor means something else.
fn row_of(index: Bound<'_, PyAny>) -> Option<usize> {
    let is_plain = index.is_exact_instance_of::<PyInt>() || Number::of_scalar(&index).is_some();
    if is_plain { index.extract().ok() } else { None }
}

#[pyfunction]
pub fn gather<'py>(
    parts: Vec<Py<Part>>,
    rows: &Bound<'py, PyList>,
    state: TorchState<'py>,
    seeds: Option<Vec<u64>>,
    fallback: &Bound<'py, PyAny>,
    dumps: &Bound<'py, PyAny>,
) -> PyResult<Option<NativeBatch>> {
    let py = rows.py();
    let (Some(rows), Some(generator), Some(first)) = (
        rows.iter().map(row_of).collect::<Option<Vec<_>>>(),
        generator_of(&state),
        parts.first().map(Py::get),
    ) else {
        return Ok(None);
    };
    let (columns, keys) = (first.columns.len(), first.keys.clone());
    let are_alike = parts.iter().map(Py::get).all(|part| part.columns.len() == columns && part.keys == keys);
    let has_all_seeds = seeds.as_ref().is_none_or(|seeds| seeds.len() == rows.len());
    if rows.is_empty() || !are_alike || !has_all_seeds || ![1, rows.len()].contains(&parts.len()) {
        return Ok(None);
    }
    let (node, container) = match keys {
        Some(keys) => (Node::Dict(keys), Container::List),
        None => (Node::List(columns), Container::Tuple),
    };
    let (mut gathered, mut writer) = (
        Gathered {
            parts,
            rows,
            fields: Vec::new(),
            generator: generator.into(),
            draws: state.is_some(),
            seeds,
        },
        BatchWriter::default(),
    );
    writer.nodes.push(node);
    let mut collator =
        Collator { writer: &mut writer, tensor: None, fallback, limit: usize::MAX, objects: Vec::new() };
    for column in 0..columns {
        if unless_failed(py, gathered.add(column, container, &mut collator))?.is_none() {
            return Ok(None);
        }
    }
    let objects = collator.objects;
    unless_failed(py, NativeBatch::new(gathered, writer, objects, dumps).map(Some))
}
