//! What loaders and streams share: keeping the workers busy, delivering in order, and the policy
//! for bad samples.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Delivery, LoaderBuilder, LoaderState};
use crate::dispatch::{DeathReport, Outcome, Taken, WorkerGroup};
use crate::error::{Error, ErrorKind, ReadError, Result};
use crate::formats::Mixing;
use crate::process::{BoardKind, Cause, RestartDecision, Stage, during, warn};
use crate::shm::{Lease, decode, decode_prefix, encode};
use crate::tensor::{Batch, Origin, Placement};

const NOT_SKIPPED: &str = "that is the system's failure, so nothing is skipped; go on once it is put right";

/// The start of a job's input. A stream's items follow it.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// `epoch × batches an epoch + number`.
    pub key: u64,
    /// Samples that are known to kill their worker.
    pub avoid: Vec<u64>,
    /// How the job's epoch is shuffled.
    pub mixing: Mixing,
}

/// What a worker says about the batch that it built.
#[derive(Serialize, Deserialize)]
pub(crate) struct BatchReport {
    pub rows: usize,
    pub capacity: usize,
    /// The samples that it left out. The batch counts only if the skip budget covers them.
    pub failures: Vec<Error>,
    /// The rows in which another sample stands in for a bad one, in rising order.
    pub substitutes: Vec<usize>,
}

/// The error of the bad sample `index`, which is called `name`. Fails if the system is to blame instead.
pub(super) fn blame(index: u64, name: &str, failure: ReadError) -> Result<Error> {
    let errno = failure.errno();
    match failure.damage() {
        Ok(problem) => Ok(Error::in_sample(index, format_args!("{name} {problem}")).with_errno(errno)),
        Err(failure) => {
            Err(failure.reworded(|problem| format!("{name} {problem}; {NOT_SKIPPED}")).into_error())
        }
    }
}

pub(super) fn name_of(noun: &str, index: u64, label: Option<String>) -> String {
    format!("{noun} {index}{}", label.map(|label| format!(" ({label})")).unwrap_or_default())
}

/// Appends the rest of the job with this key to its input. Returns false if there is no such job.
pub(super) type InputSource<'a> = dyn FnMut(u64, &mut Vec<u8>) -> Result<bool> + 'a;

/// The parts of a feed that depend on what it feeds from.
pub(super) struct Setup {
    pub state: LoaderState,
    pub placement: Placement,
    /// `u64::MAX` for a stream.
    pub batches: u64,
    pub noun: &'static str,
}

pub(super) struct PrefetchQueue {
    group: WorkerGroup,
    placement: Arc<Placement>,
    pub state: LoaderState,
    pub batches: u64,
    noun: &'static str,
    delivery: Delivery,
    budget: usize,
    /// No job with this key or a higher one has been submitted.
    submitted: u64,
    /// The input of the next job, if submitting it has failed.
    input: Vec<u8>,
    /// How the source ended. It is not asked again after that.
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
    pub fn new(options: &LoaderBuilder, setup: Setup, group: WorkerGroup) -> Self {
        let Setup { state, placement, batches, noun } = setup;
        group.describe(BoardKind::Loader);
        Self {
            group,
            placement: Arc::new(placement),
            submitted: state.epoch * batches,
            state,
            batches,
            noun,
            delivery: options.delivery,
            budget: options.skip_budget(),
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
            let mut state = LoaderState::new(self.state.batching);
            (state.epoch, state.skipped, state.checks) =
                (epoch, self.state.skipped.clone(), self.state.checks);
            state.check(&state.batching, self.batches)?;
            self.group.clear();
            self.input.clear();
            self.owed = None;
            (self.state, self.submitted) = (state, epoch * self.batches);
        }
        Ok(())
    }

    /// The next batch, or `None` after the source's last job.
    ///
    /// The inner error takes a batch's place, and the feed moves on. The outer one says that no
    /// batch can be had, and leaves the feed where it was.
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
                Err(error) if self.group.dispatcher.is_empty() => return Err(error),
                _ => self.group.wait(None)?,
            }
        }
    }

    /// Submits the next job if there is room. Returns whether it did.
    fn submit(&mut self, source: &mut InputSource<'_>) -> Result<bool> {
        if let Some(end) = &self.end {
            return end.clone().map(|()| false);
        }
        if !self.group.dispatcher.has_room() {
            return Ok(false);
        }
        let start = self.state.epoch * self.batches;
        let key = start + self.state.first_due(self.submitted.saturating_sub(start));
        if self.input.is_empty() {
            let mut input = Vec::new();
            let mixing = self.state.mixing_in(key / self.batches);
            encode(&Request { key, avoid: Vec::new(), mixing }, &mut input)?;
            let mut read = || source(key, &mut input);
            let is_stream = self.batches == u64::MAX;
            match if is_stream {
                self.group.dispatcher.process().with_timer(|| during(Stage::Reading, read))
            } else {
                read()
            } {
                Ok(true) => self.input = input,
                ended => {
                    self.end = Some(ended.clone().map(drop));
                    return ended;
                }
            }
        }
        self.group.submit(None, key, &mut self.input)?;
        self.submitted = key + 1;
        Ok(true)
    }

    fn submit_owed(&mut self) -> Result<()> {
        if let Some((key, input)) = &mut self.owed {
            self.group.submit(None, *key, input)?;
            self.owed = None;
        }
        Ok(())
    }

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
                return self.submit_owed().map(|()| None);
            }
            Outcome::Failed(error) => Err(error),
            Outcome::Fatal(report) => match self.retry_without_culprit(report, origin, &input) {
                Ok(()) => return self.submit_owed().map(|()| None),
                Err(error) => Err(error),
            },
        };
        if let Some(error) = batch.as_ref().err().filter(|error| error.sample().is_none()) {
            // No sample is to blame, so the batch is still owed.
            (self.owed, self.overtaken) = (Some((key, input)), self.group.keys().collect());
            return Err(error.clone());
        }
        self.state.mark_delivered(origin.number, self.batches);
        self.last_input = input;
        Ok(Some(batch))
    }

    fn unpack(&mut self, bytes: Lease, note: usize, origin: Origin) -> Result<Batch> {
        let BatchReport { rows, capacity, failures, substitutes } = decode(&bytes[note..])?;
        self.substitutes = substitutes;
        failures.into_iter().try_for_each(|failure| self.state.charge(failure, self.budget))?;
        if capacity != self.placement.capacity {
            self.placement = Arc::new(Placement::new(self.placement.layout.clone(), capacity));
        }
        self.group.count(rows);
        Ok(Batch::new(bytes, Arc::clone(&self.placement), rows, origin))
    }

    /// Leaves the job owed, with the sample that killed its worker to be avoided.
    fn retry_without_culprit(&mut self, report: DeathReport, origin: Origin, input: &[u8]) -> Result<()> {
        let DeathReport { worker, decision, death, label } = report;
        let place =
            death.item.map_or(format!("batch {}", origin.number), |item| name_of(self.noun, item, label));
        let story = decision.explain(&format!("prefetch-{worker}"), &death, &format!(" on {place}"));
        let (RestartDecision::BadItem(_), Some(culprit)) = (decision, death.item) else {
            return Err(Error::new(ErrorKind::Process, story));
        };
        // This is how the system reports that a mapped file cannot be read, or that memory is short.
        if death.cause == Cause::Signal(libc::SIGBUS) {
            let problem = format_args!("{story}, as when a mapped file cannot be read; {NOT_SKIPPED}");
            return Err(Error::new(ErrorKind::Io, problem));
        }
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
