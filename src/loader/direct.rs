//! Batches that a learner or a scorer chooses, and reads for itself.

use std::sync::Arc;

use super::dataset_worker::DatasetWorker;
use super::job::BatchReport;
use super::setup::DataSummary;
use super::{Dataset, LoaderBuilder};
use crate::error::Result;
use crate::formats::Mixing;
use crate::process::ProcessHandle;
use crate::shm::Slot;
use crate::tensor::{Batch, Origin, Placement};

/// A batch, and what became of its bad samples. The batch counts only if the skip budget covers them.
pub(crate) type DirectBatch = (Batch, BatchReport);

/// Builds batches in the calling process, at its request and not ahead of time.
pub(crate) struct DirectReader<D> {
    worker: DatasetWorker<D>,
    placement: Arc<Placement>,
    slot: Slot,
}

impl LoaderBuilder {
    /// A reader whose batches, seeds and substitutes are those of a loader with these options.
    pub(crate) fn direct_reader<D: Dataset>(&self, dataset: D) -> Result<DirectReader<D>> {
        let setup = self.setup(DataSummary::of(&dataset, self.shards)?)?;
        Ok(DirectReader {
            worker: DatasetWorker::new(dataset, setup.worker_options),
            slot: Slot::create(setup.placement.size())?,
            placement: Arc::new(setup.placement),
        })
    }
}

impl<D: Dataset> DirectReader<D> {
    pub fn dataset(&self) -> &D {
        &self.worker.dataset
    }

    /// The number of samples in batch `number`.
    pub fn rows(&self, number: u64) -> usize {
        let rows = self.worker.batching.rows(number);
        (rows.end - rows.start) as usize
    }

    /// Reads one of `parts` even runs of a batch's rows. The run is empty if there are too few rows.
    pub fn part(
        &mut self,
        epoch: u64,
        number: u64,
        mixing: Mixing,
        (part, parts): (usize, usize),
        process: &ProcessHandle,
    ) -> Result<DirectBatch> {
        self.worker.choose(epoch, number, mixing);
        let cut = |part: usize| (self.worker.indices.len() * part).div_ceil(parts);
        let rows = cut(part)..cut(part + 1);
        self.worker.indices.truncate(rows.end);
        self.worker.indices.drain(..rows.start);
        self.read(Origin { epoch, number }, rows.start, process)
    }

    /// Reads these samples, in the place of a batch that has at least as many.
    pub fn pick(
        &mut self,
        epoch: u64,
        number: u64,
        indices: impl Iterator<Item = u64>,
        process: &ProcessHandle,
    ) -> Result<DirectBatch> {
        self.worker.indices.clear();
        self.worker.indices.extend(indices);
        self.read(Origin { epoch, number }, 0, process)
    }

    fn read(&mut self, origin: Origin, skipped_rows: usize, process: &ProcessHandle) -> Result<DirectBatch> {
        let size = self.placement.size();
        if !self.slot.is_idle() {
            self.slot = Slot::create(size)?;
        }
        let first_row = self.worker.batching.rows(origin.number).start + skipped_rows as u64;
        let note = self.worker.fill(
            self.slot.bytes_mut(size)?,
            (origin.epoch, first_row),
            Vec::new(),
            process.part_heartbeat(),
        )?;
        Ok((Batch::new(self.slot.lease(size)?, Arc::clone(&self.placement), note.rows, origin), note))
    }
}
