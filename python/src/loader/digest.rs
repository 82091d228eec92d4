//! A hash of Python values that is the same in every process. Saved states hold such hashes, so the
//! results must never change.
//!
//! It reads values, not their form in memory: the order of a dict or a set, an array's strides and the
//! addresses of objects change nothing.

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::batch::array::{Array, Number, with_bytes};

/// Containers that lie deeper than this are not read.
const MAX_DEPTH: usize = 32;

/// Keeps values of different types apart.
#[derive(Clone, Copy)]
enum Tag {
    None,
    Integer,
    Float,
    Text,
    Bytes,
    Sequence,
    Mapping,
    Set,
    Array,
    Unread,
}

fn mix(before: u64, word: u64) -> u64 {
    xxh3_64_with_seed(&word.to_le_bytes(), before)
}

fn of_bytes(tag: Tag, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, tag as u64)
}

/// Makes a hash fit a signed integer, which any format can store.
fn storable(hash: u64) -> u64 {
    hash & (u64::MAX >> 1)
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Digester {
    tensor: Option<Py<PyAny>>,
    simplify: Py<PyAny>,
}

#[pymethods]
impl Digester {
    #[new]
    fn new(tensor: Option<Py<PyAny>>, simplify: Py<PyAny>) -> Self {
        Self { tensor, simplify }
    }

    #[pyo3(signature = (value, before = 0))]
    fn digest(&self, value: &Bound<'_, PyAny>, before: u64) -> PyResult<u64> {
        Ok(storable(mix(before, Reader::new(self).read(value)?)))
    }

    fn digest_each(&self, values: &Bound<'_, PyList>, mut chain: u64, mut sum: u64) -> PyResult<(u64, u64)> {
        let mut reader = Reader::new(self);
        for value in values {
            let hash = reader.read(&value)?;
            chain = storable(mix(chain, hash));
            sum = storable(sum.wrapping_add(hash));
        }
        Ok((chain, sum))
    }
}

struct Reader<'a> {
    digester: &'a Digester,
    /// The addresses of the containers that are being read, outermost first.
    enclosing: Vec<usize>,
    /// How many of the enclosing containers went through `simplify`.
    objects: usize,
}

impl<'a> Reader<'a> {
    fn new(digester: &'a Digester) -> Self {
        Self { digester, enclosing: Vec::new(), objects: 0 }
    }

    fn read(&mut self, value: &Bound<'_, PyAny>) -> PyResult<u64> {
        if let Some(hash) = self.read_leaf(value)? {
            return Ok(hash);
        }
        let address = value.as_ptr() as usize;
        if self.enclosing.len() == MAX_DEPTH || self.enclosing.contains(&address) {
            return Ok(Tag::Unread as u64);
        }
        self.enclosing.push(address);
        let hash = self.read_container(value);
        self.enclosing.pop();
        hash
    }

    fn read_leaf(&self, value: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
        if value.is_instance_of::<PyInt>() {
            return Ok(value.extract::<i64>().ok().map(|number| mix(Tag::Integer as u64, number as u64)));
        }
        if let Ok(number) = value.cast::<PyFloat>() {
            return Ok(Some(mix(Tag::Float as u64, number.value().to_bits())));
        }
        if let Ok(text) = value.cast::<PyString>() {
            return Ok(Some(of_bytes(Tag::Text, text.to_string_lossy().as_bytes())));
        }
        if let Ok(bytes) = value.cast::<PyBytes>() {
            return Ok(Some(of_bytes(Tag::Bytes, bytes.as_bytes())));
        }
        if value.is_none() {
            return Ok(Some(Tag::None as u64));
        }
        if let Ok(array) = value.cast::<PyUntypedArray>() {
            return read_array(array);
        }
        if self.digester.tensor.as_ref().is_some_and(|tensor| value.get_type().is(tensor)) {
            // This fails for a tensor with no plain memory, such as a sparse one.
            return Ok(read_tensor(value).ok().flatten());
        }
        Ok(None)
    }

    fn read_container(&mut self, value: &Bound<'_, PyAny>) -> PyResult<u64> {
        if let Ok(list) = value.cast::<PyList>() {
            return self.read_in_order(list.iter());
        }
        if let Ok(tuple) = value.cast::<PyTuple>() {
            return self.read_in_order(tuple.iter());
        }
        let mut sum = 0u64;
        if let Ok(dict) = value.cast::<PyDict>() {
            for (key, item) in dict.copy()? {
                sum = sum.wrapping_add(mix(self.read(&key)?, self.read(&item)?));
            }
            return Ok(mix(Tag::Mapping as u64, sum));
        }
        if value.is_instance_of::<PySet>() || value.is_instance_of::<PyFrozenSet>() {
            for item in value.try_iter()? {
                sum = sum.wrapping_add(self.read(&item?)?);
            }
            return Ok(mix(Tag::Set as u64, sum));
        }
        let simpler = self.digester.simplify.bind(value.py()).call1((value, self.objects))?;
        self.objects += 1;
        let hash = self.read(&simpler);
        self.objects -= 1;
        hash
    }

    fn read_in_order<'py>(&mut self, items: impl Iterator<Item = Bound<'py, PyAny>>) -> PyResult<u64> {
        let mut hash = Tag::Sequence as u64;
        for item in items {
            hash = mix(hash, self.read(&item)?);
        }
        Ok(hash)
    }
}

fn of_elements(shape: &[usize], bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, shape.iter().fold(Tag::Array as u64, |hash, &len| mix(hash, len as u64)))
}

/// Returns `None` unless every byte of the elements is part of their value.
fn read_array(array: &Array<'_>) -> PyResult<Option<u64>> {
    let dtype = array.dtype();
    if Number::of(&dtype).is_none() && !b"SUMmQ".contains(&dtype.char()) {
        return Ok(None);
    }
    // SAFETY: hashing runs no Python code.
    unsafe { with_bytes(array, |bytes| Some(of_elements(array.shape(), bytes))) }
}

/// Reads the tensor where it lies, because `numpy()` would make its storage unresizable for good.
fn read_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
    let py = tensor.py();
    if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(None);
    }
    let tensor = tensor.call_method0(intern!(py, "contiguous"))?;
    let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
    let start: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    if start == 0 {
        return Ok(Some(of_elements(&shape, &[])));
    }
    // SAFETY: a contiguous tensor on the CPU has `nbytes` bytes at `data_ptr`, and `tensor` keeps them.
    Ok(Some(of_elements(&shape, unsafe { std::slice::from_raw_parts(start as *const u8, len) })))
}
