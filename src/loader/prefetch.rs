//! What loaders and streams share: keeping the workers busy, delivering in order, and charging bad samples.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::job::{BatchReport, Request, name_of};
use super::policy::{Blame, judge_deaths};
use super::sampler_order::SamplerOrder;
use super::setup::Setup;
use super::{Delivery, LoaderState};
use crate::dispatch::{DeathReport, Outcome, Taken, WorkerGroup};
use crate::error::{Error, ErrorKind, Result, warn};
use crate::process::{BoardKind, Stage};
use crate::shm::{Lease, decode, decode_prefix, encode};
use crate::tensor::{Batch, Origin, Placement};

/// Appends the rest of the job with this key to its input. Returns false if there is no such job.
pub(super) type InputSource<'a> = dyn FnMut(u64, &mut Vec<u8>) -> Result<bool> + 'a;

/// The jobs that workers run ahead of the consumer, and the state after the last one delivered.
pub(super) struct PrefetchQueue {
    group: WorkerGroup,
    placement: Arc<Placement>,
    pub state: LoaderState,
    /// The batches in an epoch, or `u64::MAX` for a stream.
    pub batches: u64,
    /// The samples in the data set, or `None` for a stream.
    pub len: Option<usize>,
    order: Option<SamplerOrder>,
    rank: u64,
    delivery: Delivery,
    /// How many samples may be skipped.
    budget: usize,
    /// No job with this key or a higher one has been submitted.
    submitted: u64,
    /// The input of the next job, if submitting it has failed.
    input: Vec<u8>,
    /// How the source or the sampler ended. No job is submitted while this is set.
    end: Option<Result<()>>,
    /// The key and the input of a job that failed through no sample's fault, until it is submitted again.
    owed: Option<(u64, Vec<u8>)>,
    /// The jobs that were under way when a failure of the system was reported. If one has failed too, the
    /// cause may be gone by now, so it is tried again.
    overtaken: BTreeSet<u64>,
    /// The input of the job that was delivered last.
    pub last_input: Vec<u8>,
    /// The rows of the last batch that hold a substitute.
    pub substitutes: Vec<usize>,
}

impl PrefetchQueue {
    pub fn new(setup: Setup, delivery: Delivery, group: WorkerGroup) -> Self {
        let Setup { state, placement, batches, len, order, worker_options } = setup;
        group.describe(BoardKind::Loader);
        Self {
            group,
            placement: Arc::new(placement),
            submitted: state.epoch * batches,
            state,
            batches,
            len,
            order,
            rank: worker_options.rank,
            delivery,
            budget: worker_options.budget,
            input: Vec::new(),
            end: None,
            owed: None,
            overtaken: BTreeSet::new(),
            last_input: Vec::new(),
            substitutes: Vec::new(),
        }
    }

    pub fn restarts(&self) -> u64 {
        self.group.board().restarts()
    }

    fn check_process(&self) -> Result<()> {
        let problem = "this loader belongs to the process that opened it; open another after forking";
        if self.group.is_here() { Ok(()) } else { Err(Error::new(ErrorKind::Process, problem)) }
    }

    /// Moves to the start of `epoch`.
    pub fn seek(&mut self, epoch: u64) -> Result<()> {
        self.check_process()?;
        if (self.state.epoch, self.state.next) != (epoch, 0) {
            let state = self.state.at_start_of(epoch);
            state.check(&state.batching, self.batches)?;
            self.group.clear();
            self.input.clear();
            (self.owed, self.end) = (None, None);
            (self.state, self.submitted) = (state, epoch * self.batches);
        }
        Ok(())
    }

    /// The next batch, or `None` after the source's last job.
    ///
    /// The inner error takes a batch's place, and the queue moves on. The outer one says that no
    /// batch can be had, and leaves the queue where it was.
    pub fn next(&mut self, source: &mut InputSource<'_>) -> Result<Option<Result<Batch>>> {
        self.check_process()?;
        self.submit_owed()?;
        loop {
            while let Some(notice) = self.group.notice()? {
                warn(&notice);
            }
            if let Some(batch) = self.poll()? {
                if self.group.workers() > 0 {
                    // If this fails, it fails again when its batch is due.
                    let _ = self.submit(source);
                }
                return Ok(Some(batch));
            }
            // Submitting one job at a time keeps a slow source from delaying a finished batch.
            match self.submit(source) {
                Ok(true) => {}
                Ok(false) if self.group.dispatcher.is_empty() => {
                    self.group.dispatcher.dismiss();
                    return Ok(None);
                }
                Err(error) if self.group.dispatcher.is_empty() => {
                    // Unlike a stream's iterator, a sampler can be asked again once the cause is put right.
                    if self.order.is_some() {
                        self.end = None;
                    }
                    return Err(error);
                }
                _ => self.group.wait(None)?,
            }
        }
    }

    /// Submits the next job if there is room. Returns whether it did.
    fn submit(&mut self, source: &mut InputSource<'_>) -> Result<bool> {
        if let Some(end) = &self.end {
            end.clone()?;
            return Ok(false);
        }
        if !self.group.dispatcher.has_room() {
            return Ok(false);
        }
        let start = self.state.epoch * self.batches;
        let key = start + self.state.first_due(self.submitted.saturating_sub(start));
        if self.input.is_empty() {
            match self.input_for(key, source) {
                Ok(Some(input)) => self.input = input,
                Ok(None) => {
                    self.end = Some(Ok(()));
                    return Ok(false);
                }
                Err(error) => {
                    self.end = Some(Err(error.clone()));
                    return Err(error);
                }
            }
        }
        self.group.submit(None, key, &mut self.input)?;
        self.submitted = key + 1;
        Ok(true)
    }

    /// The input of the job with this key, or `None` if there is no such job.
    fn input_for(&mut self, key: u64, source: &mut InputSource<'_>) -> Result<Option<Vec<u8>>> {
        let (epoch, number) = (key / self.batches, key % self.batches);
        let sampled = match &mut self.order {
            Some(order) => Some(order.batch(&self.state.batching, self.rank, epoch, number)?),
            None => None,
        };
        let mut input = Vec::new();
        encode(
            &Request { key, avoid: Vec::new(), mixing: self.state.mixing_in(epoch), sampled },
            &mut input,
        )?;
        let mut read = || source(key, &mut input);
        let exists = match self.len {
            Some(_) => read()?,
            None => self.group.dispatcher.process().with_timer(|| Stage::Reading.time(read))?,
        };
        Ok(if exists { Some(input) } else { None })
    }

    fn submit_owed(&mut self) -> Result<()> {
        if let Some((key, input)) = &mut self.owed {
            self.group.submit(None, *key, input)?;
            self.owed = None;
        }
        Ok(())
    }

    /// Takes the next batch, or the error in its place, if it is ready.
    fn poll(&mut self) -> Result<Option<Result<Batch>>> {
        let start = self.state.epoch * self.batches;
        let first = start + self.state.first_due(0);
        let end = if self.delivery == Delivery::Ordered { first + 1 } else { start + self.batches };
        let Some(Taken { key, input, outcome, .. }) = self.group.take(first..end)? else { return Ok(None) };
        let origin = Origin { epoch: self.state.epoch, number: key - start };
        let batch = match outcome {
            Outcome::Done { bytes, note } => self.unpack(bytes, note, origin),
            Outcome::Failed(error) if error.is_system_failure() && self.overtaken.remove(&key) => {
                self.owed = Some((key, input));
                self.submit_owed()?;
                return Ok(None);
            }
            Outcome::Failed(error) => Err(error),
            Outcome::Fatal(report) => match self.retry_without_culprit(report, origin, &input) {
                Ok(()) => {
                    self.submit_owed()?;
                    return Ok(None);
                }
                Err(error) => Err(error),
            },
        };
        if let Err(error) = &batch
            && error.sample().is_none()
        {
            // No sample is to blame, so the batch is still owed.
            (self.owed, self.overtaken) = (Some((key, input)), self.group.keys().collect());
            return Err(error.clone());
        }
        self.state.mark_delivered(origin.number, self.batches);
        if self.order.is_some() {
            self.state.order = decode::<Request>(&input)?.sampled.map(|sampled| sampled.order);
        }
        self.last_input = input;
        Ok(Some(batch))
    }

    fn unpack(&mut self, bytes: Lease, note: usize, origin: Origin) -> Result<Batch> {
        let BatchReport { rows, capacity, failures, substitutes } = decode(&bytes[note..])?;
        self.substitutes = substitutes;
        for failure in failures {
            self.state.charge(failure, self.budget)?;
        }
        if capacity != self.placement.capacity {
            self.placement = Arc::new(Placement::new(self.placement.layout.clone(), capacity));
        }
        self.group.count(rows);
        Ok(Batch::new(bytes, Arc::clone(&self.placement), rows, origin))
    }

    /// Leaves the job owed, with the sample that killed its worker to be avoided.
    fn retry_without_culprit(&mut self, report: DeathReport, origin: Origin, input: &[u8]) -> Result<()> {
        let place = match report.death.item {
            Some(item) => name_of(Setup::noun(self.len), item, report.label.clone()),
            None => format!("batch {}", origin.number),
        };
        let (blame, story) = judge_deaths(&report, &format!(" on {place}"));
        let culprit = match (blame, report.death.item) {
            (Blame::Item, Some(culprit)) => culprit,
            (Blame::System, _) => return Err(Error::new(ErrorKind::Io, story)),
            _ => return Err(Error::new(ErrorKind::Process, story)),
        };
        self.state.charge(Error::in_sample(culprit, story), self.budget)?;
        let (mut request, items) = decode_prefix::<Request>(input)?;
        request.avoid.push(culprit);
        let mut input = Vec::new();
        encode(&request, &mut input)?;
        input.extend_from_slice(items);
        self.owed = Some((request.key, input));
        Ok(())
    }
}
