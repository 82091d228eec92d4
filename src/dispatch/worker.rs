//! The loop of a worker in a group.

use super::WorkerQueues;
use super::progress::{OrderProgress, Reached};
use super::queues::{Claim, JobOrder, Order, Report, ReportStatus};
use crate::error::Result;
use crate::process::{Board, DUMP_STACK_SIGNAL, Death, Heartbeat, ProcessHandle, ProcessIndex, UNNAMED};
use crate::shm::{Consumer, Producer, Slot, SlotWriter};

/// The most characters in a label. Even at four bytes each, a label fits in a report.
const MAX_LABEL: usize = 3000;
/// A buffer that a job has made larger than this is not kept for the next.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// Memory that a job writes its output to.
pub trait Output {
    /// The first `len` bytes. Asking for more later keeps what was written.
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]>;

    /// Says that the first `len` bytes are final, and should reach the consumer even if the worker dies.
    /// It starts the deadline anew.
    fn save(&mut self, _len: usize) {}
}

/// The slot of the order that a worker is on.
struct OrderOutput<'a> {
    writer: &'a mut SlotWriter,
    progress: OrderProgress<'a>,
    process: &'a ProcessHandle,
}

impl Output for OrderOutput<'_> {
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        self.writer.bytes_mut(len)
    }

    fn save(&mut self, len: usize) {
        self.progress.save(len);
        self.process.part_heartbeat().begin(None);
    }
}

impl Output for Slot {
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        self.bytes_mut(len)
    }
}

/// What a group's workers do. The same input must give the same output, however often it is run.
pub trait Work {
    /// Does one job: writes its output, puts anything to be said about it in `note`, and returns
    /// the output's length. It calls `heartbeat.begin` before each item, and may give up, returning any
    /// length, once that returns false.
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        heartbeat: Heartbeat<'_>,
    ) -> Result<usize>;

    /// What to add to a message about a death on `item`, such as the name of its file.
    fn describe(&self, _item: Option<u64>) -> Option<String> {
        None
    }
}

/// Runs one job, and leaves the note behind the output. Returns the lengths of the two.
pub(crate) fn perform(
    work: &mut dyn Work,
    input: &[u8],
    output: &mut dyn Output,
    note: &mut Vec<u8>,
    heartbeat: Heartbeat<'_>,
) -> Result<(usize, usize)> {
    note.clear();
    let body = work.run(input, output, note, heartbeat)?;
    output.bytes_mut(body + note.len())?[body..].copy_from_slice(note);
    Ok((body, note.len()))
}

/// Frees a buffer that is used for job after job, if the last made it very large.
pub(crate) fn free_if_large(buffer: &mut Vec<u8>) {
    if buffer.capacity() > MAX_KEPT_BYTES {
        *buffer = Vec::new();
    }
}

/// A worker's own handle on its group. Unlike a [`ProcessHandle`], threads can share it.
#[derive(Clone)]
pub struct WorkerHandle {
    board: Board,
    queues: WorkerQueues,
    process: ProcessIndex,
}

impl WorkerHandle {
    /// The signal that a worker gets when it has passed its deadline, a moment before it is killed.
    pub const DUMP_STACK_SIGNAL: i32 = DUMP_STACK_SIGNAL;
    /// Items from this number up are shown in no notice.
    pub const UNNAMED: u64 = UNNAMED;

    pub(super) fn new(board: &Board, queues: &WorkerQueues, process: ProcessIndex) -> Self {
        Self { board: board.clone(), queues: queues.clone(), process }
    }

    /// The worker's number in its group, from 0.
    pub fn number(&self) -> usize {
        self.process - self.queues.process_of(0)
    }

    /// Where the worker says which item it is on.
    #[inline]
    pub fn heartbeat(&self) -> Heartbeat<'_> {
        Heartbeat::of(&self.board, self.process)
    }

    /// How the worker that this one replaces died.
    pub fn predecessor(&self) -> Option<Death> {
        ProcessHandle::new(&self.board, self.process).predecessor()
    }

    /// Does `work` for each order, until the group stops or dismisses the worker.
    pub fn serve(&self, work: &mut dyn Work) -> Result<()> {
        serve(&self.queues, &ProcessHandle::new(&self.board, self.process), work)
    }
}

pub(super) struct Worker<'a> {
    pub orders: Consumer<Order>,
    pub reports: Producer<Report>,
    queues: &'a WorkerQueues,
    number: usize,
    progress: OrderProgress<'a>,
    process: &'a ProcessHandle,
    work: &'a mut dyn Work,
    slots: Vec<Option<SlotWriter>>,
    /// What [`WorkerQueues::retirements`] was when `slots` was last checked.
    retirements: u64,
    input: Vec<u8>,
    note: Vec<u8>,
}

/// Serves the queue of `process` until a poison pill or the stop event.
///
/// An order is released only after its report is published. So a replacement finds the order that
/// its predecessor died on at the head of the ring, and reports that death. If the work had not
/// begun, it does the work instead, and if the work was done, it reports the result.
pub fn serve(queues: &WorkerQueues, process: &ProcessHandle, work: &mut dyn Work) -> Result<()> {
    let mut worker = Worker::new(queues, process, work);
    while !process.should_stop() {
        worker.unmap_retired();
        match worker.orders.try_read()? {
            None => {
                process.progress();
                process.wait(|| worker.orders.is_ready());
            }
            Some(Order::Pill) => break,
            Some(Order::Job(order)) => {
                let report = worker.obey(order);
                worker.finish(report)?;
            }
        }
    }
    Ok(())
}

impl<'a> Worker<'a> {
    pub fn new(queues: &'a WorkerQueues, process: &'a ProcessHandle, work: &'a mut dyn Work) -> Self {
        let number = process.index() - queues.process_of(0);
        let (orders, reports) = (queues.orders(number).consumer(), queues.reports(number).producer());
        let slots = (0..queues.slots()).map(|_| None).collect();
        let (progress, input, note) = (queues.progress(number), Vec::new(), Vec::new());
        Self { orders, reports, queues, number, progress, process, work, slots, retirements: 0, input, note }
    }

    /// Lets go of the slots that the dispatcher has given up, whose memory would otherwise stay in use.
    fn unmap_retired(&mut self) {
        let retirements = self.queues.retirements();
        if std::mem::replace(&mut self.retirements, retirements) == retirements {
            return;
        }
        for (slot, known) in self.slots.iter_mut().enumerate() {
            known.take_if(|writer| writer.id() != self.queues.slot_id(slot));
        }
    }

    /// Does an order, or finds out how far its predecessor got with it. Returns `None` if it was withdrawn.
    pub fn obey(&mut self, order: JobOrder) -> Option<Report> {
        let JobOrder { ticket, slot, .. } = order;
        let reached = match self.queues.claim(slot, ticket) {
            Claim::Won => Reached::Nothing,
            Claim::Abandoned => self.progress.reached(ticket),
            Claim::Withdrawn => return None,
        };
        let status = match reached {
            Reached::Nothing => self.run(order),
            Reached::Part { saved } => self.death_report(saved),
            Reached::End { body, note } => ReportStatus::Done { body, note },
        };
        Some(Report { ticket, slot, status })
    }

    /// Publishes the report of the order that was read last, and then releases that order.
    pub fn finish(&mut self, report: Option<Report>) -> Result<()> {
        if let Some(report) = report {
            self.process.begin(None);
            // A job that the stop event cut short must not be reported as done.
            while !self.process.should_stop() && !self.reports.try_push(&report)? {
                self.process.wait(|| false);
            }
            self.queues.flag_reports(self.number);
            self.process.board().ring(self.queues.consumer());
        }
        self.orders.release();
        self.process.progress();
        Ok(())
    }

    fn run(&mut self, order: JobOrder) -> ReportStatus {
        let status = self.try_run(order).unwrap_or_else(ReportStatus::Broken);
        self.queues.mark_filled(order.slot, Some(self.number));
        free_if_large(&mut self.input);
        free_if_large(&mut self.note);
        status
    }

    fn try_run(&mut self, JobOrder { ticket, slot, address, input }: JobOrder) -> Result<ReportStatus> {
        let Self { process, progress, .. } = *self;
        #[allow(unsafe_code)]
        // SAFETY: this worker has the order's claim, so nobody else touches the slot until its report.
        let writer = unsafe { SlotWriter::reuse(&mut self.slots[slot], address) }?;
        self.input.clear();
        self.input.extend_from_slice(writer.bytes_mut(input)?);
        progress.begin(ticket);
        let mut output = OrderOutput { writer, progress, process };
        let (body, note) = perform(self.work, &self.input, &mut output, &mut self.note, process.heartbeat())?;
        if !process.should_stop() {
            progress.finish(ticket, body, note);
        }
        Ok(ReportStatus::Done { body, note })
    }

    fn death_report(&self, saved: usize) -> ReportStatus {
        let death = self.process.predecessor().unwrap_or_else(Death::unexplained);
        let label = self.work.describe(death.item);
        ReportStatus::Died { death, label: label.map(|label| label.chars().take(MAX_LABEL).collect()), saved }
    }
}
