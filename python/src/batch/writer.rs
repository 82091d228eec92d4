//! A batch in a worker, before it is written to its slot.
//!
//! Everything that user code can make fail happens while the writer is made, so Python handles it.

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::array::{Array, Number, with_bytes};
use super::collate::{Collator, Container};
use super::copy;
use super::padding::Padded;
use super::structure::{Field, Node, build};

/// Torch's kernels are fastest on memory with this alignment.
const ALIGNMENT: usize = 64;
/// In the trainer, torch stacks larger fields faster than one thread can.
const LARGE: usize = 4 << 20;
/// With several slots in turn, a field of this size has left the cache before it is read.
const UNCACHED: usize = 16 << 20;

/// Where a field's bytes are now.
pub enum FieldData {
    Bytes(Vec<u8>),
    Rows(Vec<Py<PyUntypedArray>>),
    Padded(Padded),
    /// A `NativeBatch` reads the bytes straight into the slot.
    InPlace,
}

impl FieldData {
    pub fn write(&self, py: Python<'_>, place: &mut [u8]) -> PyResult<()> {
        let (mut end, is_uncached) = (0, place.len() >= UNCACHED);
        let mut append = |bytes: &[u8]| {
            end += bytes.len();
            match place.get_mut(end - bytes.len()..end) {
                Some(row) if is_uncached => copy::past_cache(bytes, row),
                Some(row) => row.copy_from_slice(bytes),
                None => {}
            }
        };
        match self {
            Self::Bytes(bytes) => append(bytes),
            Self::Rows(rows) => {
                for row in rows {
                    // SAFETY: `append` only copies.
                    unsafe { with_bytes(row.bind(py), &mut append) }?;
                }
            }
            Self::Padded(padded) => return padded.write(py, place),
            Self::InPlace => return Ok(()),
        }
        if end != place.len() {
            return Err(PyRuntimeError::new_err("an array was resized while its batch was being built"));
        }
        Ok(())
    }
}

/// A batch's structure, and where the bytes of each of its fields are to be copied from.
#[pyclass(frozen, module = "ringfeed._native")]
#[derive(Default)]
pub struct BatchWriter {
    pub nodes: Vec<Node>,
    /// The fields of the `Node::Tensor`s in order, and then the arrays of the pickle.
    pub fields: Vec<Field>,
    pub data: Vec<FieldData>,
    /// The pickled list of the `Node::Object`s.
    pub pickle: Option<Py<PyBytes>>,
}

#[pymethods]
impl BatchWriter {
    #[staticmethod]
    fn of(batch: Bound<'_, PyAny>, dumps: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self { nodes: vec![Node::Object], ..Self::default() }.with_objects(vec![batch], dumps)
    }

    #[staticmethod]
    fn collate<'py>(
        samples: &Bound<'py, PyList>,
        tensor: Option<&Bound<'py, PyAny>>,
        fallback: &Bound<'py, PyAny>,
        dumps: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        let (writer, objects) = Self::lay_out(samples, tensor, fallback, usize::MAX)?;
        writer.with_objects(objects, dumps)
    }
}

/// Collates in this process, into arrays of their own.
#[pyfunction]
pub fn collate<'py>(
    samples: &Bound<'py, PyList>,
    fallback: &Bound<'py, PyAny>,
    wrap: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    // Torch stacks its own tensors as fast, and `numpy()` would change the data set's for good.
    let (writer, objects) = BatchWriter::lay_out(samples, None, fallback, LARGE)?;
    writer.build_here(samples.py(), objects, wrap)
}

impl BatchWriter {
    /// Returns the writer, and the objects that are yet to be pickled for it.
    fn lay_out<'py>(
        samples: &Bound<'py, PyList>,
        tensor: Option<&Bound<'py, PyAny>>,
        fallback: &Bound<'py, PyAny>,
        limit: usize,
    ) -> PyResult<(Self, Vec<Bound<'py, PyAny>>)> {
        let mut writer = Self::default();
        let mut collator = Collator { writer: &mut writer, tensor, fallback, limit, objects: Vec::new() };
        collator.add(&samples.iter().collect::<Vec<_>>(), Container::List, 0)?;
        let objects = collator.objects;
        Ok((writer, objects))
    }

    /// Makes the batch in this process, with arrays of its own.
    pub fn build_here<'py>(
        &self,
        py: Python<'py>,
        objects: Vec<Bound<'py, PyAny>>,
        wrap: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = |(field, data): (&Field, &FieldData)| {
            Ok(field.number.filled(py, &field.shape, |place| data.write(py, place))?.into_any().unbind())
        };
        let arrays = self.fields.iter().zip(&self.data).map(array).collect::<PyResult<Vec<_>>>()?;
        build(py, &self.nodes, &arrays, objects, wrap)
    }

    /// The bytes that the fields take.
    pub fn len(&self) -> usize {
        self.fields.last().map_or(0, |field| field.range().end)
    }

    pub fn add_tensor(&mut self, number: Number, shape: Vec<usize>, data: FieldData) {
        self.nodes.push(Node::Tensor);
        self.add_field(number, shape, data);
    }

    fn add_field(&mut self, number: Number, shape: Vec<usize>, data: FieldData) {
        self.fields.push(Field { number, shape, offset: self.len().next_multiple_of(ALIGNMENT) });
        self.data.push(data);
    }

    /// Pickles the values of the `Node::Object`s with `dumps`, and adds their arrays as fields.
    pub fn with_objects<'py>(
        mut self,
        objects: Vec<Bound<'py, PyAny>>,
        dumps: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        if !objects.is_empty() {
            let (pickle, arrays): (Py<PyBytes>, Vec<Array<'py>>) = dumps.call1((objects,))?.extract()?;
            self.pickle = Some(pickle);
            self.add_arrays(arrays)?;
        }
        Ok(self)
    }

    pub fn add_arrays(&mut self, arrays: Vec<Array<'_>>) -> PyResult<()> {
        for array in arrays {
            let number = Number::of(&array.dtype()).ok_or_else(|| PyTypeError::new_err("not numbers"))?;
            self.add_field(number, array.shape().to_vec(), FieldData::Rows(vec![array.unbind()]));
        }
        Ok(())
    }

    /// Copies every field into `slot`, which has `len()` bytes.
    pub fn write(&self, py: Python<'_>, slot: &mut [u8]) -> PyResult<()> {
        for (field, data) in self.fields.iter().zip(&self.data) {
            data.write(py, &mut slot[field.range()])?;
        }
        Ok(())
    }
}
