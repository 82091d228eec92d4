//! A Python callable as the sink of `train` or `rl`.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use ringfeed::cli::Extension;
use ringfeed::internals::failure;
use ringfeed::{BoxError, ErrorKind, Sink};

use crate::interpreter::{Interpreter, in_python};

/// A class is replaced by its instance at the first line, which is in the logger's process.
struct Callable(Py<PyAny>);

impl Extension for Interpreter<'_> {
    fn sink(&self, name: &str) -> ringfeed::Result<Box<dyn Sink>> {
        let find = || {
            self.0.import("sys")?.getattr("path")?.call_method1("insert", (0, ""))?;
            self.0.import("pkgutil")?.call_method1("resolve_name", (name,))
        };
        match find() {
            Ok(found) if found.is_callable() => Ok(Box::new(Callable(found.unbind()))),
            Ok(_) => Err(failure(ErrorKind::Invalid, format_args!("the sink `{name}` is not callable"))),
            Err(error) => {
                Err(failure(ErrorKind::Invalid, format_args!("cannot import the sink `{name}`: {error}")))
            }
        }
    }
}

impl Sink for Callable {
    fn metrics(&mut self, step: u64, values: &[(String, f64)]) -> Result<(), BoxError> {
        in_python(|py| {
            if self.0.bind(py).is_instance_of::<pyo3::types::PyType>() {
                self.0 = self.0.call0(py)?;
            }
            self.0.call1(py, (values.iter().cloned().into_py_dict(py)?, step)).map(drop)
        })
    }

    fn finish(&mut self) -> Result<(), BoxError> {
        in_python(|py| {
            let sink = self.0.bind(py);
            if !sink.is_instance_of::<pyo3::types::PyType>() && sink.hasattr("finish")? {
                sink.call_method0("finish")?;
            }
            // The logger's process ends without the interpreter's own shutdown.
            py.import("sys")?.getattr("stdout")?.call_method0("flush").map(drop)
        })
    }
}
