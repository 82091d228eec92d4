//! Moves records from the rings to the files.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::hub::{Commit, Record, Steps};
use super::metrics::{Metrics, MetricsFiles};
use super::text::TextLog;
use super::{Content, Hub};
use crate::error::Result;
use crate::shm::Consumer;

pub(super) struct Writer<'a> {
    hub: &'a Hub,
    rings: Vec<Consumer<Record>>,
    metrics: MetricsFiles,
    text: TextLog,
    steps: Steps,
}

impl<'a> Writer<'a> {
    /// Goes on from the last commit.
    pub fn open(hub: &'a Hub) -> Result<Self> {
        let Commit { positions, lengths, steps } = hub.commit.read(&mut [])?.unwrap_or_default();
        let mut rings: Vec<_> = (0..hub.names.len()).map(|seat| hub.ring(seat).consumer()).collect();
        rings.iter_mut().zip(positions).for_each(|(ring, position)| ring.skip_to(position));
        let (metrics, text) = (MetricsFiles::open(&hub.folder, lengths)?, TextLog::open(&hub.folder)?);
        Ok(Self { hub, rings, metrics, text, steps })
    }

    pub fn is_filling(&self) -> bool {
        self.rings.iter().any(Consumer::is_filling)
    }

    /// Writes what has been sent up to now, and gives `written` the metrics. A busy sender cannot keep it
    /// from returning.
    pub fn drain(&mut self, mut written: impl FnMut(Metrics)) -> Result<()> {
        for (seat, (ring, name)) in self.rings.iter_mut().zip(&self.hub.names).enumerate() {
            let end = ring.published();
            while ring.position() < end {
                match ring.try_read()? {
                    Some(Record::Line(line)) => self.text.add(name, &line),
                    Some(Record::Metrics(metrics)) if self.steps.admit(metrics.step) => {
                        self.metrics.add(&metrics);
                        written(metrics);
                    }
                    Some(Record::Exhibit(exhibit)) => {
                        if let Content::Text(text) = &exhibit.content {
                            self.text.add(name, &format!("step {}, {}: {text}", exhibit.step, exhibit.name));
                        }
                        self.metrics.show(exhibit)?;
                    }
                    _ => {}
                }
            }
            let dropped = self.hub.segment.get::<AtomicU64>(self.hub.dropped(seat)).swap(0, Relaxed);
            if dropped > 0 {
                self.text.add(name, &format!("{dropped} lines were dropped because the logger was behind"));
            }
        }
        let lengths = self.metrics.write()?;
        self.text.write()?;
        let positions = self.rings.iter().map(Consumer::position).collect();
        self.hub.commit.publish(&Commit { positions, lengths, steps: self.steps }, &[])?;
        self.rings.iter().for_each(Consumer::release);
        Ok(())
    }

    /// Waits until all that was written is on the disk.
    pub fn sync(&mut self) -> Result<()> {
        self.metrics.sync()?;
        self.text.sync()
    }
}
