//! Moves records from the rings to the files.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::metrics::{Metrics, MetricsFiles};
use super::resume::EarlierSteps;
use super::shared::{LogCommit, Record, StepFilter};
use super::text::TextLog;
use super::{MediaContent, SharedLog};
use crate::error::Result;
use crate::shm::Consumer;

/// A backlog is written in parts of about this size, so that a kill does not undo all of the work.
const BATCH_BYTES: usize = 1 << 20;

pub(super) struct Writer<'a> {
    log: &'a SharedLog,
    rings: Vec<Consumer<Record>>,
    metrics: MetricsFiles,
    text: TextLog,
    steps: StepFilter,
    /// Read before the first record is added.
    earlier: Option<EarlierSteps>,
}

impl<'a> Writer<'a> {
    /// Goes on from the last commit.
    pub fn open(log: &'a SharedLog) -> Result<Self> {
        let LogCommit { positions, lengths, steps } = log.commit.read(&mut [])?.unwrap_or_default();
        let mut rings: Vec<_> = (0..log.names.len()).map(|process| log.ring(process).consumer()).collect();
        rings.iter_mut().zip(positions).for_each(|(ring, position)| ring.skip_to(position));
        let (metrics, text) = (MetricsFiles::open(&log.folder, lengths)?, TextLog::open(&log.folder)?);
        Ok(Self { log, rings, metrics, text, steps, earlier: None })
    }

    pub fn is_filling(&self) -> bool {
        self.rings.iter().any(Consumer::is_filling)
    }

    /// Writes what has been sent up to now, and gives `written` the metrics. A busy sender cannot keep it
    /// from returning. After an error, another call goes on from where this one got to.
    pub fn drain(&mut self, mut written: impl FnMut(Metrics)) -> Result<()> {
        for process in 0..self.rings.len() {
            let end = self.rings[process].published();
            while self.rings[process].position() < end {
                if self.metrics.pending() > BATCH_BYTES {
                    self.commit()?;
                }
                self.add_next(process, &mut written)?;
            }
            let dropped = self.log.segment.get::<AtomicU64>(self.log.dropped(process)).swap(0, Relaxed);
            if dropped > 0 {
                let line = format!("{dropped} lines were dropped because the logger was behind");
                self.text.add(&self.log.names[process], &line);
            }
        }
        self.commit()
    }

    fn add_next(&mut self, process: usize, written: &mut impl FnMut(Metrics)) -> Result<()> {
        let earlier = match &mut self.earlier {
            Some(earlier) => earlier,
            unread => unread.insert(self.log.earlier_steps()?),
        };
        let name = &self.log.names[process];
        match self.rings[process].try_read()? {
            Some(Record::Line(line)) => self.text.add(name, &line),
            Some(Record::Metrics(metrics)) if self.steps.admit(metrics.step) => {
                self.metrics.add(&metrics, earlier);
                written(metrics);
            }
            Some(Record::MediaRecord(media)) => {
                if let MediaContent::Text(text) = &media.content {
                    self.text.add(name, &format!("step {}, {}: {text}", media.step, media.name));
                }
                self.metrics.show(media, earlier)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Writes what has been read, and gives its room in the rings back.
    fn commit(&mut self) -> Result<()> {
        let lengths = self.metrics.write()?;
        self.text.write()?;
        let positions = self.rings.iter().map(Consumer::position).collect();
        self.log.commit.publish(&LogCommit { positions, lengths, steps: self.steps }, &[])?;
        self.rings.iter().for_each(Consumer::release);
        Ok(())
    }

    /// Waits until all that was written is on the disk.
    pub fn sync(&mut self) -> Result<()> {
        self.metrics.sync()?;
        self.text.sync()
    }
}
