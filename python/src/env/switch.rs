//! Keeps a copy of the global generators' states for each environment of a worker.
//! `_env/global_generators.py` has the other half. This one is here because it runs for every step.

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;

/// A generator's position, first words and spare draws lie within this many bytes of either end of its
/// state, and no draw or seed leaves all of those as they were.
const EDGE: usize = 64;

/// State that is plain bytes, and each environment's copy. A copy is empty until it is first saved.
struct Memory {
    live: Py<PyArray1<u8>>,
    saved: Vec<Vec<u8>>,
}

impl Memory {
    fn switch(&mut self, py: Python<'_>, from: usize, to: usize) -> PyResult<()> {
        if self.saved.len() <= from.max(to) {
            self.saved.resize_with(from.max(to) + 1, Vec::new);
        }
        // SAFETY: no other Rust code has the array, and no Python code runs while the slice lives.
        let live = unsafe { self.live.bind(py).as_slice_mut() }?;
        let saved = &mut self.saved[from];
        let (head, tail) = (..EDGE.min(live.len()), live.len().saturating_sub(EDGE)..);
        if saved.is_empty() || saved[head] != live[head] || saved[tail.clone()] != live[tail] {
            (*live).clone_into(saved);
        }
        if !self.saved[to].is_empty() {
            live.copy_from_slice(&self.saved[to]);
        }
        Ok(())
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
        if self.saved.len() <= from.max(to) {
            self.saved.resize_with(from.max(to) + 1, || None);
        }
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

    fn add_memory(&mut self, live: Py<PyArray1<u8>>) {
        self.memories.push(Memory { live, saved: Vec::new() });
    }

    fn add_property(&mut self, get: Py<PyAny>, set: Py<PyAny>) {
        self.properties.push(Property { get, set, saved: Vec::new() });
    }

    pub fn switch(&mut self, py: Python<'_>, env: usize) -> PyResult<()> {
        let Some(from) = self.current.replace(env).filter(|&from| from != env) else { return Ok(()) };
        for memory in &mut self.memories {
            memory.switch(py, from, env)?;
        }
        for property in &mut self.properties {
            property.switch(py, from, env)?;
        }
        Ok(())
    }
}
