//! The prediction service.
//!
//! The owner answers HTTP and parses the bodies. Its *batcher* thread cuts the rows into jobs for the
//! workers, and puts their answers together again.

mod batcher;
mod http;
mod json;
mod predictor;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

#[cfg(all(any(test, fuzzing), feature = "text"))]
pub(crate) use json::rows as json_rows;
pub use predictor::{Predictor, network};

use self::batcher::RequestQueue;
use crate::dispatch::{GroupSpec, Output, WorkerGroup};
use crate::error::{Attempt, Result};
use crate::jobs::{Attempted, SharedScheduler, Task};
use crate::process::{Signals, cores};

/// The workers run no user code, so their deaths are somebody else's doing.
const RETRIES: u32 = 20;

/// The service's options.
pub struct Service {
    pub workers: usize,
    pub deadline: Duration,
    /// The most rows in one job.
    pub batch_size: usize,
    /// The most bytes in a request's body.
    pub max_body: usize,
    /// The most requests that are accepted and not yet answered.
    pub max_queue: usize,
    /// How long a client may keep the service waiting before its connection is dropped.
    pub idle_timeout: Duration,
}

impl Task for Predictor {
    fn run(&mut self, input: &[u8], output: &mut dyn Output, _: &mut Vec<u8>) -> Result<Attempted> {
        let answers = self.answers(&bytemuck::pod_collect_to_vec(input))?;
        let bytes = bytemuck::cast_slice(&answers);
        output.bytes_mut(bytes.len())?.copy_from_slice(bytes);
        Ok(Attempted { len: bytes.len(), has_failed: false })
    }
}

impl Service {
    /// Serves on the socket that `listen` opens until a signal comes, and returns that signal.
    pub fn run(self, mut predictor: Predictor, listen: impl FnOnce() -> Result<TcpListener>) -> Result<i32> {
        let (signals, encoding) = (Signals::listen()?, Arc::clone(&predictor.encoding));
        let mut group = WorkerGroup::new(GroupSpec::jobs(self.workers)?.deadline(Some(self.deadline)))?;
        group.fork(
            Box::new(|worker| worker.run_jobs(&mut predictor)),
            "start the service before any thread",
        )?;
        // After the fork, so that no worker keeps the port open.
        let listener = listen()?;
        let queue = Arc::new(RequestQueue::new(SharedScheduler::new(group, RETRIES, false)));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime =
            runtime.worker_threads(cores().div_ceil(4)).enable_all().build().cannot("start the server")?;
        let (batch_size, state) =
            (self.batch_size, http::AppState::new(self, Arc::clone(&encoding), Arc::clone(&queue)));
        std::thread::scope(|scope| {
            let batcher = scope.spawn(|| batcher::run(&queue, &encoding, batch_size));
            let served =
                runtime.block_on(state.serve(listener, || signals.stop().is_some() || batcher.is_finished()));
            queue.close();
            runtime.shutdown_background();
            batcher.join().expect("the batcher does not panic").and(served)
        })?;
        Ok(signals.stop().unwrap_or_default())
    }
}
