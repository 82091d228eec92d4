//! Sinks: other places than the run's folder that its metrics go to.

use std::collections::VecDeque;
use std::io::Write;
use std::time::{Duration, Instant};

use super::Metrics;
use crate::error::{BoxError, attempt};
use crate::process::ProcessHandle;

/// The most lines that wait for the sinks. The logger then reads no more, so that senders have to wait.
const BACKLOG: usize = 1000;
/// The logger looks at its requests this often while it feeds them.
const SLICE: Duration = Duration::from_millis(20);

/// Gets a run's metrics in the logger's process, after they are written. A closure is one.
///
/// Each process that takes the logger's place starts with a fresh copy, so open any connection on the first
/// call. Lines that were waiting for a sink when the logger was killed never reach it. An error is a warning.
///
/// ```
/// # fn with<M: ringfeed::Model>(trainer: ringfeed::Trainer<'_, M>) -> ringfeed::Trainer<'_, M> {
/// trainer.sink(|step: u64, values: &[(String, f64)]| Ok(println!("{step}: {values:?}")))
/// # }
/// ```
pub trait Sink {
    /// Takes one line of `metrics.jsonl`.
    fn metrics(&mut self, step: u64, values: &[(String, f64)]) -> Result<(), BoxError>;

    /// Follows the last line. After Ctrl+C, the logger has 5 s to get here.
    fn finish(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl<F: FnMut(u64, &[(String, f64)]) -> Result<(), BoxError>> Sink for F {
    fn metrics(&mut self, step: u64, values: &[(String, f64)]) -> Result<(), BoxError> {
        self(step, values)
    }
}

/// A logger's sinks, and the lines that they have not had yet.
pub(super) struct SinkQueue<'a, 'b> {
    sinks: &'a mut [Box<dyn Sink + 'b>],
    backlog: VecDeque<Metrics>,
    /// Each sink's first failure is the only one reported.
    has_failed: Vec<bool>,
}

impl<'a, 'b> SinkQueue<'a, 'b> {
    pub fn new(sinks: &'a mut [Box<dyn Sink + 'b>]) -> Self {
        Self { has_failed: vec![false; sinks.len()], sinks, backlog: VecDeque::new() }
    }

    pub fn add(&mut self, metrics: Metrics) {
        if !self.sinks.is_empty() {
            self.backlog.push_back(metrics);
        }
    }

    pub fn is_behind(&self) -> bool {
        self.backlog.len() >= BACKLOG
    }

    /// Feeds the sinks for a moment. Returns whether they have had everything.
    pub fn feed(&mut self, process: &ProcessHandle) -> bool {
        let started = Instant::now();
        while started.elapsed() < SLICE
            && let Some(Metrics { step, values, .. }) = self.backlog.pop_front()
        {
            self.call(process, Some(step), |sink| sink.metrics(step, &values));
        }
        self.backlog.is_empty()
    }

    pub fn finish(&mut self, process: &ProcessHandle) {
        while !self.feed(process) {}
        self.call(process, None, |sink| sink.finish());
        self.sinks = &mut [];
    }

    fn call(
        &mut self,
        process: &ProcessHandle,
        step: Option<u64>,
        method: impl Fn(&mut dyn Sink) -> Result<(), BoxError>,
    ) {
        for (sink, has_failed) in self.sinks.iter_mut().zip(&mut self.has_failed) {
            process.begin(step);
            if let Err(problem) = attempt(|| method(&mut **sink))
                && !std::mem::replace(has_failed, true)
            {
                tracing::warn!("a sink {problem}");
                let _ = writeln!(std::io::stderr(), "ringfeed: a sink {problem}");
            }
        }
    }
}
