//! The logger process, for a program that is no `ringfeed train`.

use std::path::PathBuf;

use numpy::{PyReadonlyArray1, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::prelude::*;
use ringfeed::internals::{ProgramLogger, Record};

use crate::raised;

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Logger(ProgramLogger);

#[derive(FromPyObject)]
enum Values<'py> {
    Single(PyReadonlyArray1<'py, f32>),
    Double(PyReadonlyArray1<'py, f64>),
}

impl Logger {
    /// Waits only if the ring is full.
    fn send(&self, py: Python<'_>, record: &Record) -> PyResult<()> {
        loop {
            let (is_sent, warning) = py.detach(|| self.0.try_send(record)).map_err(raised)?;
            if let Some(warning) = warning {
                py.import("ringfeed._common.warning")?.call_method1("warn", (warning,))?;
            }
            if is_sent {
                return Ok(());
            }
            py.check_signals()?;
        }
    }
}

#[pymethods]
impl Logger {
    #[new]
    fn new(folder: PathBuf) -> PyResult<Self> {
        // SAFETY: the logger runs no Python, and no other thread of this program writes logs with the
        // libraries that it uses.
        unsafe { ProgramLogger::open(&folder) }.map(Self).map_err(raised)
    }

    fn scalars(&self, py: Python<'_>, values: Vec<(String, f64)>, step: u64) -> PyResult<()> {
        self.send(py, &Record::scalars(step, values).map_err(raised)?)
    }

    fn blocked(&self, is_blocked: bool) {
        self.0.set_blocked(is_blocked);
    }

    fn text(&self, py: Python<'_>, name: String, text: String, step: u64) -> PyResult<()> {
        self.send(py, &Record::text(name, step, text).map_err(raised)?)
    }

    fn image(
        &self,
        py: Python<'_>,
        name: String,
        pixels: PyReadonlyArray3<'_, u8>,
        step: u64,
    ) -> PyResult<()> {
        let shape = [0, 1, 2].map(|axis| pixels.shape()[axis] as u32);
        self.send(py, &Record::image(name, step, shape, pixels.as_slice()?).map_err(raised)?)
    }

    fn histogram(&self, py: Python<'_>, name: String, values: Values<'_>, step: u64) -> PyResult<()> {
        let record = match values {
            Values::Single(values) => Record::histogram(name, step, values.as_slice()?),
            Values::Double(values) => Record::histogram(name, step, values.as_slice()?),
        };
        self.send(py, &record)
    }

    fn flush(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| self.0.flush()).map_err(raised)
    }

    fn notice(&self, py: Python<'_>) -> PyResult<Option<String>> {
        py.detach(|| self.0.notice()).map_err(raised)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.finish()).map_err(raised)
    }
}
