//! Collates samples of different lengths. The padding is written with the rows, straight into the batch's place.

use numpy::{PyArray1, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods, dtype};
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyTuple};

use super::array::{Array, Number, with_bytes};
use super::collate::{Collator, Container};
use super::structure::Node;
use super::writer::{BatchWriter, FieldData};

const IDS: &str = "input_ids";
const MASK: &str = "attention_mask";
const LABELS: &str = "labels";

/// One sample's part of a padded field.
pub enum Row {
    Array(Py<PyUntypedArray>),
    /// So many ones, as `i64`.
    Ones(usize),
}

/// A field whose rows are filled up to one length.
pub struct Padded {
    rows: Vec<Row>,
    /// The bytes of the number to pad with.
    fill: Vec<u8>,
    is_left: bool,
}

/// Fills `place` with copies of `pattern`.
fn repeat(pattern: &[u8], place: &mut [u8]) {
    if let Ok(word) = <[u8; 8]>::try_from(pattern) {
        return place.as_chunks_mut().0.fill(word);
    }
    for number in place.chunks_exact_mut(pattern.len()) {
        number.copy_from_slice(pattern);
    }
}

impl Padded {
    pub fn write(&self, py: Python<'_>, place: &mut [u8]) -> PyResult<()> {
        let width = place.len() / self.rows.len();
        for (position, row) in self.rows.iter().enumerate() {
            let place = &mut place[position * width..][..width];
            match row {
                Row::Ones(count) => repeat(&1i64.to_ne_bytes(), self.pad(place, count * size_of::<i64>())?),
                Row::Array(array) => {
                    let copy =
                        |bytes: &[u8]| self.pad(place, bytes.len()).map(|rest| rest.copy_from_slice(bytes));
                    // SAFETY: `copy` only copies.
                    unsafe { with_bytes(array.bind(py), copy) }??;
                }
            }
        }
        Ok(())
    }

    /// Pads all of a row's `place` but `len` bytes, and returns those.
    fn pad<'a>(&self, place: &'a mut [u8], len: usize) -> PyResult<&'a mut [u8]> {
        let Some(spare) = place.len().checked_sub(len) else {
            return Err(PyRuntimeError::new_err("an array was resized while its batch was being built"));
        };
        let (first, second) = place.split_at_mut(if self.is_left { spare } else { len });
        let (padding, rest) = if self.is_left { (first, second) } else { (second, first) };
        repeat(&self.fill, padding);
        Ok(rest)
    }
}

/// The numbers of a list or a tuple, if all are plain integers.
fn integers<'py>(items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>) -> Option<Vec<i64>> {
    let mut numbers = Vec::with_capacity(items.len());
    for item in items {
        numbers.push(item.cast_exact::<PyInt>().ok()?.extract().ok()?);
    }
    Some(numbers)
}

/// NumPy's array of a list. Floats get 32 bits, as in `torch.tensor`.
fn array_of_list<'py>(list: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let array = list.py().import("numpy")?.call_method1("asarray", (list,))?;
    if array.cast::<PyUntypedArray>()?.dtype().kind() == b'f' {
        return array.call_method1("astype", (dtype::<f32>(list.py()),));
    }
    Ok(array)
}

/// `value` as an array with an axis to pad, or `None` if it is no sequence of numbers. Ids become `i64`.
fn sequence<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Array<'py>>> {
    let py = value.py();
    let array = if value.is_instance_of::<PyUntypedArray>() {
        Some(value.clone())
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        let ids = match value.cast::<PyList>() {
            Ok(list) => integers(list.iter()),
            Err(_) => integers(value.cast::<PyTuple>()?.iter()),
        };
        match ids {
            Some(ids) => Some(PyArray1::from_vec(py, ids).into_any()),
            None => array_of_list(value).ok(),
        }
    } else {
        value.call_method0(intern!(py, "numpy")).ok()
    };
    let Some(array) = array.and_then(|array| array.cast_into::<PyUntypedArray>().ok()) else {
        return Ok(None);
    };
    let own = array.dtype();
    if array.ndim() == 1 && b"iu".contains(&own.kind()) && !own.is_equiv_to(&dtype::<i64>(py)) {
        return Ok(Some(array.call_method1("astype", (dtype::<i64>(py),))?.cast_into()?));
    }
    Ok((array.ndim() > 0 && Number::of(&own).is_some()).then_some(array))
}

/// The arrays of a column, or `None` if its first value is no sequence of numbers.
fn sequences<'py>(name: &str, values: &[Bound<'py, PyAny>]) -> PyResult<Option<Vec<Array<'py>>>> {
    let mut rows = Vec::with_capacity(values.len());
    for (position, value) in values.iter().enumerate() {
        match sequence(value)? {
            Some(row) => rows.push(row),
            // An empty list may as well be a list of strings.
            None if name != IDS && rows.iter().all(|row| row.is_empty()) => return Ok(None),
            None => {
                return Err(PyTypeError::new_err(format!(
                    "cannot pad `{name}`: sample {position} of the batch has a {}, and no sequence of numbers",
                    value.get_type().name()?
                )));
            }
        }
    }
    Ok(Some(rows))
}

/// Fails if each sample's ids are a batch of one, whose mask would have one place for all its tokens.
fn check_not_batches(ids: &[Array<'_>]) -> PyResult<()> {
    if ids.iter().all(|row| matches!(row.shape(), [1, _])) {
        return Err(PyValueError::new_err(format!(
            "cannot pad `{IDS}` of shape {:?}, as a tokenizer gives with return_tensors; take its row 0",
            ids[0].shape()
        )));
    }
    Ok(())
}

fn lengths_of(rows: &[Array<'_>]) -> Vec<usize> {
    rows.iter().map(|row| row.shape()[0]).collect()
}

/// How to pad a batch.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct Padding {
    /// The number to pad with, by the column's name. The default is 0.
    values: Py<PyDict>,
    multiple: usize,
    is_left: bool,
    makes_labels: bool,
}

#[pymethods]
impl Padding {
    #[new]
    fn new(values: Py<PyDict>, multiple: std::num::NonZeroU32, is_left: bool, makes_labels: bool) -> Self {
        Self { values, multiple: multiple.get() as usize, is_left, makes_labels }
    }

    fn writer<'py>(
        &self,
        columns: &Bound<'py, PyDict>,
        fallback: &Bound<'py, PyAny>,
        dumps: &Bound<'py, PyAny>,
    ) -> PyResult<BatchWriter> {
        let (writer, objects) = self.lay_out(columns, fallback)?;
        writer.with_objects(objects, dumps)
    }

    fn collate<'py>(
        &self,
        columns: &Bound<'py, PyDict>,
        fallback: &Bound<'py, PyAny>,
        wrap: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (writer, objects) = self.lay_out(columns, fallback)?;
        writer.build_here(columns.py(), objects, wrap)
    }
}

impl Padding {
    /// Returns the writer, and the objects that are yet to be pickled for it.
    fn lay_out<'py>(
        &self,
        columns: &Bound<'py, PyDict>,
        fallback: &Bound<'py, PyAny>,
    ) -> PyResult<(BatchWriter, Vec<Bound<'py, PyAny>>)> {
        let (py, mut found) = (columns.py(), Vec::new());
        for (name, values) in columns {
            let (name, values): (String, Vec<_>) = (name.extract()?, values.extract()?);
            if values.is_empty() {
                return Err(PyValueError::new_err("cannot pad a batch of no samples"));
            }
            found.push((sequences(&name, &values)?, name, values));
        }
        let column =
            |wanted| found.iter().find(|(_, name, _)| name == wanted).and_then(|(rows, ..)| rows.clone());
        let (ids, masks) = (column(IDS), column(MASK));
        let id_lengths = ids.as_deref().map(lengths_of).unwrap_or_default();
        let mut writer = BatchWriter { nodes: vec![Node::Dict(Vec::new())], ..BatchWriter::default() };
        let mut collator =
            Collator { writer: &mut writer, tensor: None, fallback, limit: usize::MAX, objects: Vec::new() };
        let mut names = Vec::new();
        for (rows, name, values) in found {
            match rows {
                Some(rows) => self.add(collator.writer, &name, &rows, &id_lengths)?,
                None => collator.add(&values, Container::List, 1)?,
            }
            names.push(name);
        }
        let objects = collator.objects;
        if let Some(ids) = &ids
            && !columns.contains(MASK)?
        {
            check_not_batches(ids)?;
            let shape = vec![id_lengths.len(), self.width(&id_lengths, &id_lengths)];
            let rows = id_lengths.iter().copied().map(Row::Ones).collect();
            let mask = Padded { rows, fill: vec![0; size_of::<i64>()], is_left: self.is_left };
            writer.add_tensor(Number::named(py, "i8")?, shape, FieldData::Padded(mask));
            names.push(MASK.into());
        }
        if self.makes_labels && !columns.contains(LABELS)? {
            let ids = ids
                .ok_or_else(|| PyValueError::new_err("the samples have no `input_ids` to make labels of"))?;
            let labels = match masks {
                Some(masks) => ids
                    .iter()
                    .zip(&masks)
                    .map(|(ids, mask)| self.labels(ids, mask))
                    .collect::<PyResult<_>>()?,
                None => ids,
            };
            self.add(&mut writer, LABELS, &labels, &id_lengths)?;
            names.push(LABELS.into());
        }
        writer.nodes[0] = Node::Dict(names);
        Ok((writer, objects))
    }

    /// A sample's ids as its labels, without the padding that its own `mask` shows.
    fn labels<'py>(&self, ids: &Array<'py>, mask: &Array<'py>) -> PyResult<Array<'py>> {
        let py = ids.py();
        if mask.shape() != ids.shape() || mask.call_method0(intern!(py, "all"))?.is_truthy()? {
            return Ok(ids.clone());
        }
        let ignored = self.values.bind(py).as_any().get_item(LABELS)?;
        let wide = ids.call_method1("astype", (dtype::<i64>(py),))?;
        Ok(py.import("numpy")?.call_method1("where", (mask, wide, ignored))?.cast_into()?)
    }

    /// The length of a column's padded rows. A column of one size that is not the ids', such as an image, keeps it.
    fn width(&self, lengths: &[usize], id_lengths: &[usize]) -> usize {
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let is_fixed = lengths != id_lengths && lengths.iter().all(|&length| length == longest);
        if is_fixed { longest } else { longest.next_multiple_of(self.multiple) }
    }

    fn add(
        &self,
        writer: &mut BatchWriter,
        name: &str,
        rows: &[Array<'_>],
        id_lengths: &[usize],
    ) -> PyResult<()> {
        // An empty list has no type or shape of its own.
        let model = rows.iter().find(|row| row.shape()[0] > 0).unwrap_or(&rows[0]);
        let (py, kind, inner) = (model.py(), model.dtype(), &model.shape()[1..]);
        for (position, row) in rows.iter().enumerate() {
            if row.shape()[0] > 0 && !(row.dtype().is_equiv_to(&kind) && row.shape()[1..] == *inner) {
                return Err(PyValueError::new_err(format!(
                    "cannot pad `{name}`: sample {position} of the batch has {} of shape {:?}, and an earlier one \
                     has {kind} of shape {:?}; only the first axis may differ",
                    row.dtype(),
                    row.shape(),
                    model.shape()
                )));
            }
        }
        let number = Number::of(&kind).ok_or_else(|| PyTypeError::new_err("not numbers"))?;
        let fill = match self.values.bind(py).get_item(name)? {
            None => vec![0; number.size],
            Some(value) => {
                let fill = kind.typeobj().call1((&value,)).and_then(|fill| fill.call_method0("tobytes"));
                let fill = fill.and_then(|fill| fill.extract::<Vec<u8>>()).ok();
                fill.filter(|fill| fill.len() == number.size).ok_or_else(|| {
                    PyValueError::new_err(format!(
                        "cannot pad `{name}` with {value}, since it holds {kind}; give it a value in pad_values"
                    ))
                })?
            }
        };
        let shape = [&[rows.len(), self.width(&lengths_of(rows), id_lengths)], inner].concat();
        let rows = rows.iter().map(|row| Row::Array(row.clone().unbind())).collect();
        writer.add_tensor(number, shape, FieldData::Padded(Padded { rows, fill, is_left: self.is_left }));
        Ok(())
    }
}
