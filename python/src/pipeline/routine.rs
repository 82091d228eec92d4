//! Python callables as a pipeline's routines. `_routines/adapter.py` has the other half.

use std::path::Path;

use numpy::PyUntypedArray;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use ringfeed::BoxError;
use ringfeed::internals::Host;
use ringfeed::pipeline::{Item, Routine, Turn, Value};

use super::replay::Replay;
use crate::batch::array::{from_tensor, to_tensor};
use crate::interpreter::{Interpreter, in_python};

struct PythonRoutine {
    adapter: Py<PyAny>,
    is_source: bool,
    /// The check on a source that is run from its beginning after a restart.
    replay: Option<Replay>,
    /// Whether the callable is a class whose attributes are saved.
    saves_attributes: bool,
}

impl Host for Interpreter<'_> {
    fn routine(
        &self,
        kind: &str,
        parameters: &str,
        is_source: bool,
        folder: &Path,
    ) -> Result<Box<dyn Routine>, (Option<String>, String)> {
        let adapt = || {
            self.0
                .import("ringfeed._routines.adapter")?
                .call_method1("Adapter", (kind, parameters, is_source, folder))
        };
        match adapt() {
            Ok(adapter) => Ok(Box::new(PythonRoutine {
                adapter: adapter.unbind(),
                is_source,
                replay: None,
                saves_attributes: false,
            })),
            Err(error) => Err(error
                .value(self.0)
                .getattr("args")
                .and_then(|arguments| arguments.extract())
                .unwrap_or((None, error.to_string()))),
        }
    }
}

fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    Ok(match value {
        Value::Tensor(tensor) if tensor.shape().is_empty() => {
            from_tensor(py, tensor.clone())?.call_method0("item")?
        }
        Value::Tensor(tensor) => from_tensor(py, tensor.clone())?.into_any(),
        Value::Text(text) => PyString::new(py, text).into_any(),
        Value::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
        Value::List(values) => {
            PyList::new(py, values.iter().map(|value| to_python(py, value)).collect::<PyResult<Vec<_>>>()?)?
                .into_any()
        }
        _ => py.None().into_bound(py),
    })
}

/// Converts a field. The adapter has left only arrays, lists, bytes and text.
fn from_python(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(if let Ok(array) = value.cast::<PyUntypedArray>() {
        Value::Tensor(to_tensor(array)?)
    } else if let Ok(values) = value.cast::<PyList>() {
        Value::List(values.iter().map(|value| from_python(&value)).collect::<PyResult<_>>()?)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Value::Bytes(bytes.as_bytes().to_vec())
    } else {
        Value::Text(value.extract()?)
    })
}

impl PythonRoutine {
    /// Calls a method of the adapter. Also returns whether the call has ended the stream, or has failed in a way that cannot be skipped.
    fn call(&self, method: &str, turn: &mut Turn) -> (Result<(), BoxError>, bool) {
        let mut has_ended = false;
        let outcome = in_python(|py| {
            let (item, fields) = (turn.take().ok(), PyDict::new(py));
            for (name, value) in item.iter().flat_map(Item::fields) {
                fields.set_item(name, to_python(py, value)?)?;
            }
            let arguments =
                (item.as_ref().map(|_| fields), item.as_ref().is_some_and(Item::is_batch), turn.number());
            let (adapter, answer) = (self.adapter.bind(py), self.adapter.call_method1(py, method, arguments));
            match adapter.getattr(intern!(py, "state"))?.extract::<String>()?.as_str() {
                "ended" => has_ended = true,
                "holding" => turn.hold(None),
                _ => {}
            }
            let emitted: Vec<(bool, Bound<'_, PyDict>)> = answer?.into_bound(py).extract()?;
            for (is_batch, fields) in emitted {
                let mut item = if is_batch { Item::batch() } else { Item::new() };
                for (name, value) in fields {
                    item = item.with(&name.extract::<String>()?, from_python(&value)?);
                }
                turn.emit(item);
            }
            Ok(())
        });
        if has_ended {
            turn.end();
        }
        (outcome, has_ended)
    }
}

impl Routine for PythonRoutine {
    fn is_source(&self) -> bool {
        self.is_source
    }

    fn set_up(&mut self, saved: &[u8]) -> Result<(), BoxError> {
        let is_replayed: bool;
        (is_replayed, self.saves_attributes) =
            in_python(|py| self.adapter.call_method1(py, "set_up", (PyBytes::new(py, saved),))?.extract(py))?;
        self.replay = is_replayed.then(|| Replay::restore(saved));
        Ok(())
    }

    fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        let (outcome, has_ended) = self.call("step", turn);
        let Some(replay) = &mut self.replay else { return outcome };
        if has_ended && outcome.is_err() {
            return outcome;
        }
        let is_repeat = replay.steps < turn.number();
        if outcome.is_err() {
            turn.emitted().clear();
        }
        if !replay.add(turn.emitted()) || is_repeat && has_ended {
            turn.end();
            return Err(format!(
                "when it was run again, its first {} steps did not give the items that they had given, so \
                 going on would lose some items and repeat others; make it repeatable, as by sorting its files \
                 or seeding its shuffle, or give it a parameter `start`, which is told how many steps it has made",
                replay.steps
            )
            .into());
        }
        if !is_repeat {
            return outcome;
        }
        // This step's items have been delivered, or its failure has been skipped.
        turn.emitted().clear();
        turn.idle();
        Ok(())
    }

    fn flush(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
        self.call("flush", turn).0
    }

    fn save(&self) -> Vec<u8> {
        if let Some(replay) = &self.replay {
            return replay.save();
        }
        if !self.saves_attributes {
            return Vec::new();
        }
        let saved = in_python(|py| {
            let saved = self.adapter.bind(py).call_method0(intern!(py, "save"))?;
            Ok(saved.cast::<PyBytes>()?.as_bytes().to_vec())
        });
        // A restart refuses what it cannot read.
        saved.unwrap_or_else(|error| error.to_string().into_bytes())
    }

    fn set(&mut self, name: &str, value: &serde_json::Value) -> Result<bool, BoxError> {
        in_python(|py| self.adapter.call_method1(py, "set", (name, value.to_string()))?.extract(py))
    }

    fn clean_up(&mut self) -> Result<(), BoxError> {
        in_python(|py| self.adapter.call_method0(py, "clean_up"))?;
        Ok(())
    }
}
