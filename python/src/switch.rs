//! Keeps a copy of some process-wide state for each environment of a worker. `_global_generators.py`
//! says which state. It is here because it runs for every step.

use numpy::PyUntypedArray;
use pyo3::prelude::*;

use crate::array::{overwrite, with_bytes};

/// State that is plain bytes, and each environment's copy. A copy is empty until it is first saved.
struct Memory {
    live: Py<PyUntypedArray>,
    saved: Vec<Vec<u8>>,
}

impl Memory {
    fn switch(&mut self, py: Python<'_>, from: usize, to: usize) -> PyResult<()> {
        self.saved.resize_with(self.saved.len().max(from.max(to) + 1), Vec::new);
        let live = self.live.bind(py);
        with_bytes(live, |bytes| bytes.clone_into(&mut self.saved[from]))?;
        if self.saved[to].is_empty() {
            return Ok(());
        }
        overwrite(live, &self.saved[to])
    }
}

/// State that two functions get and set, and each environment's value.
struct Property {
    get: Py<PyAny>,
    set: Py<PyAny>,
    saved: Vec<Option<Py<PyAny>>>,
}

impl Property {
    fn switch(&mut self, py: Python<'_>, from: usize, to: usize) -> PyResult<()> {
        self.saved.resize_with(self.saved.len().max(from.max(to) + 1), || None);
        let live = self.get.call0(py)?;
        if let Some(value) = &self.saved[to]
            && !value.is(&live)
        {
            self.set.call1(py, (value,))?;
        }
        self.saved[from] = Some(live);
        Ok(())
    }
}

#[pyclass(module = "ringfeed._native")]
#[derive(Default)]
pub struct StateSwitch {
    memories: Vec<Memory>,
    properties: Vec<Property>,
    /// The environment whose state is live.
    #[pyo3(get)]
    current: Option<usize>,
}

#[pymethods]
impl StateSwitch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add_memory(&mut self, live: Py<PyUntypedArray>) {
        self.memories.push(Memory { live, saved: Vec::new() });
    }

    fn add_property(&mut self, get: Py<PyAny>, set: Py<PyAny>) {
        self.properties.push(Property { get, set, saved: Vec::new() });
    }

    fn switch(&mut self, py: Python<'_>, env: usize) -> PyResult<()> {
        let Some(from) = self.current.replace(env).filter(|&from| from != env) else { return Ok(()) };
        self.memories.iter_mut().try_for_each(|memory| memory.switch(py, from, env))?;
        self.properties.iter_mut().try_for_each(|property| property.switch(py, from, env))
    }
}
