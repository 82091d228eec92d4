//! The crate's bridge. Each call lets go of the interpreter while it waits, and its handlers take it back.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use numpy::{PyArrayDescrMethods, PyUntypedArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use ringfeed::{BoxError, DType, Side, Tensor};

use crate::batch::array::{Array, dtype_of, from_tensor, with_bytes};
use crate::{lock, raised};

#[derive(FromPyObject)]
struct Options {
    is_leader: bool,
    listen: String,
    peer: String,
    app_id: String,
    rank: u32,
    secret: String,
    tls: Option<(PathBuf, PathBuf, PathBuf)>,
    peer_name: Option<String>,
    insecure: bool,
    compress: bool,
    connect_timeout: f64,
    peer_timeout: f64,
    iteration_timeout: Option<f64>,
    queue_bytes: usize,
    max_bytes: usize,
    on_block: Py<PyAny>,
    on_prefetch: Py<PyAny>,
}

/// What Python code has raised inside a call, which then raises it in place of its own error.
#[derive(Clone, Default)]
struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    fn run<T>(&self, code: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, BoxError> {
        Python::attach(code).map_err(|error| {
            lock(&self.0).get_or_insert(error);
            "it raised an exception".into()
        })
    }
}

#[pyclass(frozen, module = "ringfeed._native")]
pub struct Bridge {
    bridge: Mutex<ringfeed::Bridge>,
    raised: Raised,
}

fn seconds(value: f64) -> PyResult<Duration> {
    if value > 0.0 {
        return Ok(Duration::from_secs_f64(value.min(1e9)));
    }
    Err(PyValueError::new_err("a timeout must be above zero"))
}

impl Bridge {
    /// Runs `call` with the interpreter's lock held.
    fn locked<T>(&self, call: impl FnOnce(&mut ringfeed::Bridge) -> PyResult<T>) -> PyResult<T> {
        let outcome = match self.bridge.try_lock() {
            Ok(mut bridge) => call(&mut bridge),
            Err(TryLockError::Poisoned(_)) => Err(PyRuntimeError::new_err("the bridge is broken")),
            Err(TryLockError::WouldBlock) => {
                Err(PyRuntimeError::new_err("a bridge takes one call at a time, and none from its handlers"))
            }
        };
        outcome.map_err(|error| lock(&self.raised.0).take().unwrap_or(error))
    }

    /// Runs `call` while other Python threads go on.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut ringfeed::Bridge) -> ringfeed::Result<T> + Send,
    ) -> PyResult<T> {
        self.locked(|bridge| py.detach(|| call(bridge)).map_err(raised))
    }
}

#[pymethods]
impl Bridge {
    #[new]
    fn new(options: Options, warn: Py<PyAny>) -> PyResult<Self> {
        let (side, errors) =
            (if options.is_leader { Side::Leader } else { Side::Follower }, Raised::default());
        let [in_block, in_hint, in_signal, in_warning] = [(); 4].map(|()| errors.clone());
        let mut builder = ringfeed::Bridge::builder(side, &options.listen, &options.peer, &options.app_id)
            .rank(options.rank)
            .secret(&options.secret)
            .insecure(options.insecure)
            .compress(options.compress)
            .connect_timeout(seconds(options.connect_timeout)?)
            .peer_timeout(seconds(options.peer_timeout)?)
            .queue_bytes(options.queue_bytes)
            .max_bytes(options.max_bytes)
            .on_block(move |block| in_block.run(|py| options.on_block.call1(py, (block,))?.is_truthy(py)))
            .on_prefetch(move |iteration, ids| {
                in_hint.run(|py| options.on_prefetch.call1(py, (iteration, ids)).map(drop))
            })
            .interrupt_when(move || {
                in_signal.run(|py| py.check_signals()).is_err() || lock(&in_signal.0).is_some()
            });
        let warn = move |text: &str| drop(in_warning.run(|py| warn.call1(py, (text,)).map(drop)));
        // SAFETY: `rf:bridge` runs no Python, and nothing else in this library runs the crates that it uses.
        builder = unsafe { builder.hosted(Box::new(warn)) };
        if let Some((certificate, key, authority)) = options.tls {
            builder = builder.tls(certificate, key, authority);
        }
        if let Some(name) = &options.peer_name {
            builder = builder.peer_name(name);
        }
        if let Some(limit) = options.iteration_timeout {
            builder = builder.iteration_timeout(seconds(limit)?);
        }
        Ok(Self { bridge: builder.open().map_err(raised)?.into(), raised: errors })
    }

    fn connect(&self, py: Python<'_>, checkpoints: Vec<u64>) -> PyResult<u64> {
        self.with(py, |bridge| bridge.connect(&checkpoints))
    }

    fn start(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, ringfeed::Bridge::start)
    }

    fn send(&self, py: Python<'_>, name: &str, array: Array<'_>, is_bfloat16: bool) -> PyResult<()> {
        let dtype = if is_bfloat16 { DType::Bf16 } else { dtype_of(&array)? };
        let (shape, len) = (array.shape().to_vec(), array.len() * array.dtype().itemsize());
        self.locked(|bridge| {
            // Python code can change or free the array's memory during the wait, so it is borrowed only afterwards.
            let send = py.detach(|| bridge.prepare_send(name, dtype, &shape, len)).map_err(raised)?;
            // SAFETY: `finish` only copies.
            unsafe { with_bytes(&array, |bytes| send.finish(bytes)) }?.map_err(raised)
        })
    }

    fn receive<'py>(&self, py: Python<'py>, name: &str) -> PyResult<(Array<'py>, bool)> {
        let tensor = self.with(py, |bridge| bridge.receive(name))?;
        if tensor.dtype() != DType::Bf16 {
            return Ok((from_tensor(py, tensor)?, false));
        }
        let shape = tensor.shape().to_vec();
        Ok((
            from_tensor(py, Tensor::from_bytes(DType::I16, &shape, tensor.into_bytes()).map_err(raised)?)?,
            true,
        ))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, ringfeed::Bridge::commit)
    }

    fn announce(&self, py: Python<'_>, block: &str) -> PyResult<bool> {
        self.with(py, |bridge| bridge.announce(block))
    }

    fn next_block(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.with(py, ringfeed::Bridge::next_block)
    }

    fn prefetch(&self, py: Python<'_>, iteration: u64, sample_ids: Vec<i64>) -> PyResult<()> {
        self.with(py, |bridge| bridge.prefetch(iteration, &sample_ids))
    }

    fn terminate(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, ringfeed::Bridge::terminate)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |bridge| {
            bridge.disconnect();
            Ok(())
        })
    }
}
