//! A Python callable as the sink of `train` or `rl`.

use pyo3::prelude::*;
use ringfeed::cli::Extension;
use ringfeed::{BoxError, Error, ErrorKind, Sink};

use crate::interpreter::{Interpreter, in_python};

/// An instance of the class of this name in `_log/sinks.py`.
struct CommandSink(Py<PyAny>);

impl Extension for Interpreter<'_> {
    fn sink(&self, name: &str) -> ringfeed::Result<Box<dyn Sink>> {
        let make = || self.0.import("ringfeed._log.sinks")?.call_method1("CommandSink", (name,));
        match make() {
            Ok(sink) => Ok(Box::new(CommandSink(sink.unbind()))),
            Err(error) => {
                Err(Error::new(ErrorKind::Invalid, format_args!("cannot use the sink `{name}`: {error}")))
            }
        }
    }
}

impl Sink for CommandSink {
    fn metrics(&mut self, step: u64, values: &[(String, f64)]) -> Result<(), BoxError> {
        in_python(|py| self.0.call_method1(py, "metrics", (values, step)).and(Ok(())))
    }

    fn finish(&mut self) -> Result<(), BoxError> {
        in_python(|py| self.0.call_method0(py, "finish").and(Ok(())))
    }
}
