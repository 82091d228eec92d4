//! A batch in its slot, and how the trainer takes it out.
//!
//! The slot holds the fields, and behind them a [`Manifest`].

use std::ops::Range;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};
use ringfeed::internals::{Lease, decode, encode};

use super::cuda::SlotRegistry;
use super::structure::{Field, Node, build};
use crate::{lock, raised};

/// Fields up to this size are copied out, so that keeping one pins no slot and costs no mapping.
const SMALL: usize = 64 << 10;

/// The nodes, the fields, the pickle, and the note from the worker's Python code.
pub type Manifest<'a> = (Vec<Node>, Vec<Field>, Option<&'a [u8]>, &'a [u8]);

/// A slot that the fields of a batch are views of.
struct Lent {
    /// It is `None` only while this is dropped.
    lease: Option<Lease>,
    /// Set if a GPU may read the slot.
    registry: Option<SlotRegistry>,
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some((registry, lease)) = self.registry.as_ref().zip(self.lease.take()) {
            registry.release(lease);
        }
    }
}

/// Keeps one field's memory alive. It is the base of the field's array.
#[pyclass(frozen, module = "ringfeed._native")]
struct FieldOwner {
    lent: Arc<Lent>,
    range: Range<usize>,
}

impl Drop for FieldOwner {
    fn drop(&mut self) {
        if let Some(lease) = &self.lent.lease {
            // SAFETY: a slot is taken apart once, so this was the only owner of the range.
            unsafe { lease.abandon(self.range.clone()) };
        }
    }
}

/// A batch that is still whole in its slot.
struct Sealed {
    lease: Lease,
    nodes: Vec<Node>,
    fields: Vec<Field>,
}

/// The arrays that were taken out of the slot. They are kept, so that `open` can be repeated after an
/// interrupt.
struct Unsealed {
    nodes: Vec<Node>,
    arrays: Vec<Py<PyAny>>,
}

enum Contents {
    Sealed(Sealed),
    Unsealed(Arc<Unsealed>),
    /// Taking the arrays out has failed.
    Lost,
}

/// A batch as it arrives in the trainer.
#[pyclass(frozen, module = "ringfeed._native")]
pub struct BatchReader {
    contents: Mutex<Contents>,
    pickle: Option<Py<PyBytes>>,
    #[pyo3(get)]
    note: Py<PyBytes>,
}

impl BatchReader {
    /// Reads the manifest, which starts at byte `manifest` of the lease.
    pub fn new(py: Python<'_>, lease: Lease, manifest: usize) -> PyResult<Self> {
        let (nodes, fields, pickle, note): Manifest<'_> = decode(&lease[manifest..]).map_err(raised)?;
        let copy = |bytes| PyBytes::new(py, bytes).unbind();
        let (pickle, note) = (pickle.map(copy), copy(note));
        // SAFETY: the manifest has been copied, and is not read again.
        unsafe { lease.abandon(manifest..lease.len()) };
        Ok(Self { contents: Mutex::new(Contents::Sealed(Sealed { lease, nodes, fields })), pickle, note })
    }

    fn replace(&self, contents: Contents) -> Contents {
        std::mem::replace(&mut lock(&self.contents), contents)
    }

    fn unsealed(&self, py: Python<'_>, registry: Option<&SlotRegistry>) -> PyResult<Arc<Unsealed>> {
        let unsealed = match self.replace(Contents::Lost) {
            Contents::Sealed(sealed) => Arc::new(sealed.unseal(py, registry)?),
            Contents::Unsealed(unsealed) => unsealed,
            Contents::Lost => return Err(PyRuntimeError::new_err("the batch could not be unpacked")),
        };
        self.replace(Contents::Unsealed(Arc::clone(&unsealed)));
        Ok(unsealed)
    }
}

impl Sealed {
    fn unseal(self, py: Python<'_>, registry: Option<&SlotRegistry>) -> PyResult<Unsealed> {
        let lease = self.lease;
        let is_lent = |field: &Field| field.range().len() > SMALL && lease.in_slot().is_some();
        let mut arrays = Vec::with_capacity(self.fields.len());
        // The copies come first, because they read the lease as a whole.
        for field in &self.fields {
            arrays.push(if is_lent(field) {
                py.None()
            } else {
                field.copied(py, &lease)?.into_any().unbind()
            });
        }
        let len = lease.len();
        if let Some(start) = lease.in_slot().filter(|_| self.fields.iter().any(is_lent)) {
            let registry = registry.filter(|registry| py.detach(|| registry.register(&lease))).cloned();
            let lent = Arc::new(Lent { lease: Some(lease), registry });
            for (field, array) in self.fields.iter().zip(&mut arrays) {
                assert!(field.range().end <= len);
                // The owner of a field that was copied is dropped at once, which frees its pages.
                let owner = FieldOwner { lent: Arc::clone(&lent), range: field.range() };
                if field.range().len() > SMALL {
                    let owner = Bound::new(py, owner)?.into_any();
                    // SAFETY: inside the lease, which the owner keeps alive. Fields do not overlap.
                    let view = unsafe { field.number.view(owner, &field.shape, start.add(field.offset)) };
                    *array = view?.into_any().unbind();
                }
            }
        }
        Ok(Unsealed { nodes: self.nodes, arrays })
    }
}

#[pymethods]
impl BatchReader {
    #[new]
    fn from_parts(
        structure: &[u8],
        pickle: Option<Py<PyBytes>>,
        note: Py<PyBytes>,
        arrays: Vec<Py<PyAny>>,
    ) -> PyResult<Self> {
        let nodes = decode(structure).map_err(raised)?;
        Ok(Self {
            contents: Mutex::new(Contents::Unsealed(Arc::new(Unsealed { nodes, arrays }))),
            pickle,
            note,
        })
    }

    fn parts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (unsealed, mut structure) = (self.unsealed(py, None)?, Vec::new());
        encode(&unsealed.nodes, &mut structure).map_err(raised)?;
        (PyBytes::new(py, &structure), &self.pickle, &self.note, &unsealed.arrays).into_pyobject(py)
    }

    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, &self.unsealed(py, None)?.arrays)
    }

    #[pyo3(signature = (wrap, loads, registry = None))]
    fn open<'py>(
        &self,
        wrap: Option<&Bound<'py, PyAny>>,
        loads: &Bound<'py, PyAny>,
        registry: Option<&SlotRegistry>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = loads.py();
        let Unsealed { nodes, arrays } = &*self.unsealed(py, registry)?;
        let (tensors, pickled) =
            arrays.split_at(nodes.iter().filter(|node| matches!(node, Node::Tensor)).count());
        let objects: Vec<_> = match &self.pickle {
            Some(pickle) => loads.call1((pickle, PyList::new(py, pickled)?))?.extract()?,
            None => Vec::new(),
        };
        build(py, nodes, tensors, objects, wrap)
    }
}
