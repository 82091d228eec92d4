//! How a batch's containers are written down, and built again.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde::{Deserialize, Serialize};

use super::array::{Array, Number};

/// The structure of a batch, each container before its contents.
#[derive(Serialize, Deserialize)]
pub enum Node {
    List(usize),
    Dict(Vec<String>),
    /// The next field.
    Tensor,
    /// The next item of the pickled list.
    Object,
}

/// An array in a slot.
#[derive(Serialize, Deserialize)]
pub struct Field {
    pub number: Number,
    pub shape: Vec<usize>,
    pub offset: usize,
}

impl Field {
    /// An array with its own copy of this field of `bytes`.
    pub fn copied<'py>(&self, py: Python<'py>, bytes: &[u8]) -> PyResult<Array<'py>> {
        self.number.filled(py, &self.shape, |place| {
            place.copy_from_slice(&bytes[self.range()]);
            Ok(())
        })
    }

    /// The field's bytes in its slot.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.shape.iter().product::<usize>() * self.number.size
    }
}

/// Builds a batch from its parts. `wrap` makes a tensor of each of `arrays`.
pub fn build<'py>(
    py: Python<'py>,
    nodes: &[Node],
    arrays: &[Py<PyAny>],
    objects: Vec<Bound<'py, PyAny>>,
    wrap: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    Builder { py, nodes: nodes.iter(), arrays: arrays.iter(), objects: objects.into_iter(), wrap }.build()
}

struct Builder<'a, 'py> {
    py: Python<'py>,
    nodes: std::slice::Iter<'a, Node>,
    arrays: std::slice::Iter<'a, Py<PyAny>>,
    objects: std::vec::IntoIter<Bound<'py, PyAny>>,
    wrap: Option<&'a Bound<'py, PyAny>>,
}

impl<'py> Builder<'_, 'py> {
    fn build(&mut self) -> PyResult<Bound<'py, PyAny>> {
        const WHOLE: &str = "a writer has a part for each node";
        Ok(match self.nodes.next().expect(WHOLE) {
            Node::List(len) => {
                let items = (0..*len).map(|_| self.build()).collect::<PyResult<Vec<_>>>()?;
                PyList::new(self.py, items)?.into_any()
            }
            Node::Dict(keys) => {
                let dict = PyDict::new(self.py);
                for key in keys {
                    dict.set_item(key, self.build()?)?;
                }
                dict.into_any()
            }
            Node::Tensor => {
                let array = self.arrays.next().expect(WHOLE).bind(self.py);
                match self.wrap {
                    Some(wrap) => wrap.call1((array,))?,
                    None => array.clone(),
                }
            }
            Node::Object => self.objects.next().expect(WHOLE),
        })
    }
}
