//! The loop of the logger's process.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::flush::Flush;
use super::shared::SinksState;
use super::sink::SinkQueue;
use super::writer::Writer;
use super::{SharedLog, Sink};
use crate::error::{Attempt, ErrorKind, Result};
use crate::process::{OWNER, ProcessHandle};

/// How long a logger whose program has died goes on trying a disk that fails. The folder stays locked for
/// that time, so it is shorter than a new run waits for the lock.
const LAST_CHANCE: Duration = Duration::from_secs(2);

impl SharedLog {
    /// The logger's body: writes until its stop event, and then what is left.
    pub fn serve(&self, process: &ProcessHandle, sinks: &mut [Box<dyn Sink + '_>]) -> Result<()> {
        let sinks = if self.are_sinks(SinksState::Finished) { &mut [] } else { sinks };
        let (mut writer, mut sink_queue, mut last_chance) = (None, SinkQueue::new(sinks), None);
        loop {
            // These are read before draining, so that what was sent before them is written.
            let (flushes, is_last) = (self.flush_requests().load(Acquire), process.should_stop());
            let finishes_sinks = is_last || self.are_sinks(SinksState::Finishing);
            let flush = std::iter::from_fn(|| self.logger_end.requests.try_recv().ok()).last();
            if flush.is_some() || finishes_sinks || !sink_queue.is_behind() {
                let should_sync = flush.is_some() || is_last || self.is_failing();
                self.note_outcome(self.write(&mut writer, &mut sink_queue, should_sync))?;
                process.progress();
            }
            if self.is_failing()
                && process.is_abandoned()
                && last_chance.get_or_insert_with(Instant::now).elapsed() < LAST_CHANCE
            {
                std::thread::sleep(LAST_CHANCE / 20);
                continue;
            }
            if let Some(Flush(number)) = flush {
                self.logger_end.replies.send(number).cannot("answer the owner")?;
            }
            if finishes_sinks {
                sink_queue.finish(process);
                self.sinks_state().store(SinksState::Finished as u64, Release);
                self.board.ring(OWNER);
            }
            if is_last {
                return Ok(());
            }
            if sink_queue.feed(process) {
                process.begin(None);
                process.wait(|| {
                    self.flush_requests().load(Acquire) != flushes
                        || (writer.as_ref().is_some_and(Writer::is_filling) && !self.is_failing())
                        || self.are_sinks(SinksState::Finishing)
                });
            }
        }
    }

    fn write<'a>(
        &'a self,
        writer: &mut Option<Writer<'a>>,
        sink_queue: &mut SinkQueue,
        should_sync: bool,
    ) -> Result<()> {
        let writer = match writer {
            Some(writer) => writer,
            unopened => unopened.insert(Writer::open(self)?),
        };
        writer.drain(|metrics| sink_queue.add(metrics))?;
        if should_sync { writer.sync() } else { Ok(()) }
    }

    /// Shows the owner how a write went, or returns its error if that cannot be outlasted.
    fn note_outcome(&self, outcome: Result<()>) -> Result<()> {
        let Some(shown) = &self.write_error else { return outcome };
        match outcome {
            Err(error) if error.kind() != ErrorKind::Io => Err(error),
            _ if outcome.is_err() == self.is_failing() => Ok(()),
            _ => shown.publish(&outcome.err(), &[]),
        }
    }
}
