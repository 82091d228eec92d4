//! Moves records from the rings to the files.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::media::MediaContent;
use super::metrics::{Metrics, MetricsFiles};
use super::resume::EarlierSteps;

use super::text::TextLog;
use super::{Record, SharedLog};
use crate::error::Result;
use crate::shm::Consumer;

/// A backlog is written in parts of about this size, so that a kill does not undo all of the work.
const BATCH_BYTES: usize = 1 << 20;

/// How far the logger has got.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct LogCommit {
    /// The position in each ring.
    pub positions: Vec<u64>,
    /// The lengths of `metrics.jsonl` and of the events.
    pub lengths: [u64; 2],
    pub steps: StepFilter,
}

/// Which steps' metrics are written.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) enum StepFilter {
    #[default]
    All,
    /// The steps after this one, because a restarted learner sends its last steps again.
    After(Option<u64>),
}

impl StepFilter {
    fn admit(&mut self, step: u64) -> bool {
        match self {
            Self::All => true,
            Self::After(last) => std::mem::replace(last, Some(step).max(*last)) < Some(step),
        }
    }
}

pub(super) struct Writer<'a> {
    log: &'a SharedLog,
    rings: Vec<Consumer<Record>>,
    metrics: MetricsFiles,
    text: TextLog,
    steps: StepFilter,
    /// The steps that earlier programs logged. They are read before the first record is added.
    earlier: Option<EarlierSteps>,
}

impl<'a> Writer<'a> {
    /// Goes on from the last commit.
    pub fn open(log: &'a SharedLog) -> Result<Self> {
        let LogCommit { positions, lengths, steps } = log.commit.read(&mut [])?.unwrap_or_default();
        let mut rings: Vec<_> = (0..log.senders()).map(|sender| log.ring(sender).consumer()).collect();
        for (ring, position) in rings.iter_mut().zip(positions) {
            ring.skip_to(position);
        }
        let (metrics, text) = (MetricsFiles::open(&log.folder, lengths)?, TextLog::open(&log.folder)?);
        Ok(Self { log, rings, metrics, text, steps, earlier: None })
    }

    pub fn is_filling(&self) -> bool {
        self.rings.iter().any(Consumer::is_filling)
    }

    /// Writes what has been sent up to now, and gives `written` the metrics. A busy sender cannot keep it
    /// from returning. After an error, another call goes on from where this one got to.
    pub fn drain(&mut self, mut written: impl FnMut(Metrics)) -> Result<()> {
        for sender in 0..self.rings.len() {
            let end = self.rings[sender].published();
            while self.rings[sender].position() < end {
                if self.metrics.pending() > BATCH_BYTES {
                    self.commit()?;
                }
                self.add_next(sender, &mut written)?;
            }
            let dropped = self.log.segment.get::<AtomicU64>(self.log.dropped(sender)).swap(0, Relaxed);
            if dropped > 0 {
                let line = format!("{dropped} lines were dropped because the logger was behind");
                self.text.add(&self.log.layout.names[sender], &line);
            }
        }
        self.commit()
    }

    fn add_next(&mut self, sender: usize, written: &mut impl FnMut(Metrics)) -> Result<()> {
        let earlier = match &mut self.earlier {
            Some(earlier) => earlier,
            unread => unread.insert(match self.log.earlier_bytes {
                Some(bytes) => EarlierSteps::read(&self.log.folder, bytes)?,
                None => EarlierSteps::default(),
            }),
        };
        let name = &self.log.layout.names[sender];
        match self.rings[sender].try_read()? {
            Some(Record::Line(line)) => self.text.add(name, &line),
            Some(Record::Metrics(metrics)) if self.steps.admit(metrics.step) => {
                self.metrics.add(&metrics, earlier);
                written(metrics);
            }
            Some(Record::Media(media)) => {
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
        for ring in &self.rings {
            ring.release();
        }
        Ok(())
    }

    /// Waits until all that was written is on the disk.
    pub fn sync(&mut self) -> Result<()> {
        self.metrics.sync()?;
        self.text.sync()
    }
}
