//! `default_collate` for the samples that most data sets give: tuples, lists and dicts of arrays,
//! tensors and numbers. It copies nothing, and only notes where each field's rows are.
//!
//! Any other column goes to the real `default_collate`, so results and errors are always its own.

use numpy::{PyUntypedArray, PyUntypedArrayMethods, dtype};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use super::array::{Array, Number};
use super::structure::Node;
use super::writer::{BatchWriter, FieldData};

type Column<'py> = [Bound<'py, PyAny>];

/// The type in which `default_collate` would hold a column. It matters because a column of strings is
/// returned as it is.
#[derive(Clone, Copy)]
pub enum Container {
    List,
    Tuple,
}

/// Adds the columns of a batch's samples to a `BatchWriter`.
pub struct Collator<'a, 'py> {
    pub writer: &'a mut BatchWriter,
    /// `torch.Tensor`, if tensors are to be stacked here too.
    pub tensor: Option<&'a Bound<'py, PyAny>>,
    /// The real `default_collate`.
    pub fallback: &'a Bound<'py, PyAny>,
    /// A field of more bytes is left to `fallback`.
    pub limit: usize,
    /// What `fallback` returned, for the writer's `Node::Object`s in order.
    pub objects: Vec<Bound<'py, PyAny>>,
}

impl<'py> Collator<'_, 'py> {
    pub fn add(&mut self, column: &Column<'py>, container: Container, depth: usize) -> PyResult<()> {
        let is_uniform = column.windows(2).all(|pair| pair[0].get_type_ptr() == pair[1].get_type_ptr());
        // A sample that contains itself gets Python's RecursionError.
        if is_uniform && !column.is_empty() && depth < 32 && self.add_uniform(column, depth + 1)? {
            return Ok(());
        }
        let py = self.fallback.py();
        let column = match container {
            Container::List => PyList::new(py, column)?.into_any(),
            Container::Tuple => PyTuple::new(py, column)?.into_any(),
        };
        self.objects.push(self.fallback.call1((column,))?);
        self.writer.nodes.push(Node::Object);
        Ok(())
    }

    /// Returns false, having added nothing, if the column is not one that is known here.
    fn add_uniform(&mut self, column: &Column<'py>, depth: usize) -> PyResult<bool> {
        let first = &column[0];
        if first.is_exact_instance_of::<PyTuple>() || first.is_exact_instance_of::<PyList>() {
            return self.add_sequences(column, depth);
        }
        if let Ok(first) = first.cast_exact::<PyDict>() {
            return self.add_dicts(first, column, depth);
        }
        let field = if first.is_exact_instance_of::<PyUntypedArray>() {
            stack(column.iter().cloned().map(Some))
        } else if self.tensor.is_some_and(|tensor| first.get_type().is(tensor)) {
            // This fails for all that is not plain memory: sparse, on a device, needing gradients.
            stack(column.iter().map(|tensor| tensor.call_method0(intern!(tensor.py(), "numpy")).ok()))
        } else {
            numbers(column).map(|(number, bytes)| (number, vec![column.len()], FieldData::Bytes(bytes)))
        };
        let Some((number, shape, data)) = field else { return Ok(false) };
        if shape.iter().product::<usize>() * number.size > self.limit {
            return Ok(false);
        }
        self.writer.add_tensor(number, shape, data);
        Ok(true)
    }

    fn add_sequences(&mut self, column: &Column<'py>, depth: usize) -> PyResult<bool> {
        let len = column[0].len()?;
        if !column.iter().all(|sample| sample.len().is_ok_and(|own| own == len)) {
            return Ok(false);
        }
        self.writer.nodes.push(Node::List(len));
        for position in 0..len {
            let item = |sample: &Bound<'py, PyAny>| match sample.cast::<PyTuple>() {
                Ok(tuple) => tuple.get_item(position),
                Err(_) => sample.get_item(position),
            };
            self.add(&column.iter().map(item).collect::<PyResult<Vec<_>>>()?, Container::Tuple, depth)?;
        }
        Ok(true)
    }

    fn add_dicts(
        &mut self,
        first: &Bound<'py, PyDict>,
        column: &Column<'py>,
        depth: usize,
    ) -> PyResult<bool> {
        let keys = first.keys();
        let name = |key: Bound<'_, PyAny>| Some(key.cast_exact::<PyString>().ok()?.to_str().ok()?.to_owned());
        let Some(names) = keys.iter().map(name).collect() else { return Ok(false) };
        self.writer.nodes.push(Node::Dict(names));
        for key in keys {
            let values = column.iter().map(|sample| sample.get_item(&key));
            self.add(&values.collect::<PyResult<Vec<_>>>()?, Container::List, depth)?;
        }
        Ok(true)
    }
}

/// The field that stacks `rows`, if they are all arrays of one type and shape.
fn stack<'py>(
    rows: impl Iterator<Item = Option<Bound<'py, PyAny>>>,
) -> Option<(Number, Vec<usize>, FieldData)> {
    let rows: Vec<Array<'py>> = rows.map(|row| row?.cast_into().ok()).collect::<Option<_>>()?;
    let (dtype, shape) = (rows[0].dtype(), rows[0].shape());
    let number = Number::of(&dtype)?;
    let fits = |row: &Array<'py>| {
        row.shape() == shape && (row.dtype().is(&dtype) || Number::of(&row.dtype()) == Some(number))
    };
    if !rows.iter().all(fits) {
        return None;
    }
    let shape = [&[rows.len()], shape].concat();
    Some((number, shape, FieldData::Rows(rows.into_iter().map(Bound::unbind).collect())))
}

/// The bytes of a column of numbers, which all have one Python type.
fn numbers(column: &Column<'_>) -> Option<(Number, Vec<u8>)> {
    let (first, py) = (&column[0], column[0].py());
    let mut bytes = Vec::with_capacity(8 * column.len());
    let number = if first.is_exact_instance_of::<PyInt>() {
        for value in column {
            bytes.extend(value.extract::<i64>().ok()?.to_ne_bytes());
        }
        Number::of(&dtype::<i64>(py))
    } else if first.is_exact_instance_of::<PyFloat>() {
        for value in column {
            bytes.extend(value.extract::<f64>().ok()?.to_ne_bytes());
        }
        Number::of(&dtype::<f64>(py))
    } else if first.is_exact_instance_of::<PyBool>() {
        for value in column {
            bytes.push(value.is_truthy().ok()?.into());
        }
        Number::of(&dtype::<bool>(py))
    } else {
        let number = Number::of_scalar(first)?;
        for value in column {
            if value.get_type_ptr() != first.get_type_ptr() {
                return None;
            }
            // SAFETY: the value has the type of the first.
            unsafe { number.append(value, &mut bytes) };
        }
        Some(number)
    };
    Some((number?, bytes))
}
