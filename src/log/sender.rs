//! A process's way to the logger. Sending is a copy into shared memory, with no system call.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tracing::Dispatch;
use tracing::dispatcher::DefaultGuard;
use tracing_subscriber::fmt::format::FmtSpan;

use super::metrics::Metrics;
use super::{Record, SharedLog};
use crate::error::{Result, lock};
use crate::process::{Board, OWNER, ProcessHandle, ProcessIndex, Stage};
use crate::shm::{ForkGuard, Producer, Segment};

/// Longer lines are cut.
const MAX_LINE: usize = 16 << 10;

struct SenderRing {
    /// Locked only against this process's own threads.
    producer: Mutex<Producer<Record>>,
    fork_guard: ForkGuard,
    segment: Arc<Segment>,
    /// The offset in `segment` of the count of dropped lines.
    dropped: usize,
    board: Board,
    logger: ProcessIndex,
}

impl SenderRing {
    fn try_send(&self, record: &Record) -> Result<bool> {
        let mut ring = lock(&self.producer);
        let sent = ring.try_push(record)?;
        // Otherwise the logger comes by after its sleep, which spares the sender the wake-up.
        if ring.is_filling() {
            self.board.ring(self.logger);
        }
        Ok(sent)
    }
}

/// tracing's formatter writes each event with one call.
impl io::Write for &SenderRing {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A helper forked by this process must not become the ring's second producer.
        if self.fork_guard.is_here() {
            let text = String::from_utf8_lossy(&line[..line.len().min(MAX_LINE)]);
            if !matches!(self.try_send(&Record::Line(text.trim_end().to_owned())), Ok(true)) {
                self.segment.get::<AtomicU64>(self.dropped).fetch_add(1, Relaxed);
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// While this lives, the thread's tracing events and spans, from `INFO` up, go to the logger.
pub struct LogSender {
    ring: Arc<SenderRing>,
    _subscription: DefaultGuard,
}

impl LogSender {
    /// Connects this process to the ring numbered `sender`, which is usually its own number on the board.
    pub fn connect(log: &SharedLog, sender: usize) -> Self {
        let ring = Arc::new(SenderRing {
            producer: Mutex::new(log.ring(sender).producer()),
            fork_guard: ForkGuard::here(),
            segment: Arc::clone(&log.segment),
            dropped: log.dropped(sender),
            board: log.board.clone(),
            logger: log.logger(),
        });
        let format =
            tracing_subscriber::fmt().with_span_events(FmtSpan::CLOSE).with_target(false).with_ansi(false);
        let dispatch = Dispatch::new(format.with_writer(Arc::clone(&ring)).finish());
        if sender != OWNER {
            // Covers threads that the worker starts. It can be set once, and the program may have.
            let _ = tracing::dispatcher::set_global_default(dispatch.clone());
        }
        Self { ring, _subscription: tracing::dispatcher::set_default(&dispatch) }
    }

    /// Sends one step's metrics. Unlike a line, they wait for room; returns false if the stop
    /// event came first.
    pub fn metrics(&self, process: &ProcessHandle, step: u64, values: Vec<(String, f64)>) -> Result<bool> {
        let record = Record::Metrics(Metrics { step, time: super::now(), values });
        while !self.ring.try_send(&record)? {
            if process.should_stop() {
                return Ok(false);
            }
            Stage::Logger.time(|| process.wait_at_most(Duration::from_millis(10), || false));
        }
        Ok(true)
    }
}
