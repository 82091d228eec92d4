//! The loop of a worker in a pool.

use super::WorkerQueues;
use super::progress::{Progress, Reached};
use super::queues::{Claim, Order, Report, Status};
use crate::error::Result;
use crate::process::{Death, Heartbeat, ProcessHandle};
use crate::shm::{Slot, SlotAddress, SlotWriter};

/// In characters. Even at four bytes each, a label fits in a report.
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
    progress: Progress<'a>,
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

/// What a pool's workers do. The same input must give the same output, however often it is run.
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

struct Worker<'a> {
    lanes: &'a WorkerQueues,
    lane: usize,
    progress: Progress<'a>,
    process: &'a ProcessHandle,
    work: &'a mut dyn Work,
    slots: Vec<Option<SlotWriter>>,
    /// What [`WorkerQueues::retirements`] was when `slots` was last checked.
    retirements: u64,
    input: Vec<u8>,
    note: Vec<u8>,
}

/// Serves the seat's lane until a poison pill or the stop event.
///
/// An order is released only after its report is published. So a replacement finds the order that
/// its predecessor died on at the head of the ring, and reports that death. If the work had not
/// begun, it does the work instead, and if the work was done, it reports the result.
pub fn serve(lanes: &WorkerQueues, process: &ProcessHandle, work: &mut dyn Work) -> Result<()> {
    let lane = process.index() - lanes.shape.first;
    let (mut orders, mut reports) = (lanes.orders(lane).consumer(), lanes.reports(lane).producer());
    let mut worker = Worker::new(lanes, process, work);
    while !process.should_stop() {
        worker.unmap_retired();
        let (ticket, status) = match orders.try_read()? {
            None => {
                process.progress();
                process.wait(|| orders.is_ready());
                continue;
            }
            Some(Order::Pill) => break,
            Some(Order::Job { ticket, slot, address, input }) => match lanes.claim(slot, ticket) {
                Claim::Won => (ticket, worker.run(ticket, slot, address, input)),
                Claim::Abandoned => match worker.progress.reached(ticket) {
                    Reached::Nothing => (ticket, worker.run(ticket, slot, address, input)),
                    Reached::Part { saved } => (ticket, worker.death_report(saved)),
                    Reached::End { body, note } => (ticket, Status::Done { body, note }),
                },
                Claim::Withdrawn => {
                    orders.release();
                    continue;
                }
            },
        };
        process.begin(None);
        let report = Report { ticket, status };
        // A job that the stop event cut short must not be reported as done.
        while !process.should_stop() && !reports.try_push(&report)? {
            process.wait(|| false);
        }
        process.board().ring(lanes.shape.consumer);
        orders.release();
        process.progress();
    }
    Ok(())
}

impl<'a> Worker<'a> {
    fn new(lanes: &'a WorkerQueues, process: &'a ProcessHandle, work: &'a mut dyn Work) -> Self {
        let lane = process.index() - lanes.shape.first;
        let slots = (0..lanes.shape.slots).map(|_| None).collect();
        let (progress, input, note) = (lanes.progress(lane), Vec::new(), Vec::new());
        Self { lanes, lane, progress, process, work, slots, retirements: 0, input, note }
    }

    /// Lets go of the slots that the dispatcher has given up, whose memory would otherwise stay in use.
    fn unmap_retired(&mut self) {
        let retirements = self.lanes.retirements();
        if std::mem::replace(&mut self.retirements, retirements) == retirements {
            return;
        }
        for (slot, known) in self.slots.iter_mut().enumerate() {
            known.take_if(|writer| writer.id() != self.lanes.slot_id(slot));
        }
    }

    fn run(&mut self, ticket: u64, slot: usize, address: SlotAddress, input: usize) -> Status {
        let status = self.try_run(ticket, slot, address, input).unwrap_or_else(Status::Broken);
        self.lanes.mark_filled(slot, Some(self.lane));
        free_if_large(&mut self.input);
        free_if_large(&mut self.note);
        status
    }

    fn try_run(&mut self, ticket: u64, slot: usize, address: SlotAddress, input: usize) -> Result<Status> {
        let Self { process, progress, .. } = *self;
        let writer = SlotWriter::reuse(&mut self.slots[slot], address)?;
        self.input.clear();
        self.input.extend_from_slice(writer.bytes_mut(input)?);
        progress.begin(ticket);
        let mut output = OrderOutput { writer, progress, process };
        let (body, note) = perform(self.work, &self.input, &mut output, &mut self.note, process.heartbeat())?;
        if !process.should_stop() {
            progress.finish(ticket, body, note);
        }
        Ok(Status::Done { body, note })
    }

    fn death_report(&self, saved: usize) -> Status {
        let death = self.process.predecessor().unwrap_or_else(Death::unexplained);
        let label = self.work.describe(death.item);
        Status::Died { death, label: label.map(|label| label.chars().take(MAX_LABEL).collect()), saved }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::{Dispatcher, Outcome};
    use crate::process::{Board, OWNER};

    /// Doubles its input, and counts its runs.
    struct Doubling(usize);

    impl Work for Doubling {
        fn run(
            &mut self,
            input: &[u8],
            output: &mut dyn Output,
            _: &mut Vec<u8>,
            _: Heartbeat<'_>,
        ) -> Result<usize> {
            self.0 += 1;
            output.bytes_mut(2 * input.len())?.copy_from_slice(&input.repeat(2));
            Ok(2 * input.len())
        }
    }

    /// No signal can be aimed between two instructions, so the first worker here just stops at that point.
    #[test]
    fn a_job_runs_once_if_its_worker_dies_just_before_the_work_or_just_before_the_report() {
        for has_finished in [false, true] {
            let (board, lanes) =
                (Board::create_in(None, 1, 2).unwrap(), WorkerQueues::create(1, 2, OWNER).unwrap());
            let mut dispatcher = Dispatcher::new(&lanes, ProcessHandle::new(&board, OWNER), 1, 0);
            dispatcher.retries = false;
            dispatcher.submit(0, &mut b"ab".to_vec()).unwrap();
            let mut work = Doubling(0);
            let Ok(Some(Order::Job { ticket, slot, address, input })) = lanes.orders(0).consumer().try_read()
            else {
                panic!("there is no order");
            };
            assert!(matches!(lanes.claim(slot, ticket), Claim::Won));
            if has_finished {
                Worker::new(&lanes, &ProcessHandle::new(&board, 1), &mut work)
                    .run(ticket, slot, address, input);
            }
            let outcome = std::thread::scope(|scope| {
                scope.spawn(|| serve(&lanes, &ProcessHandle::new(&board, 1), &mut work).unwrap());
                while !dispatcher.wait() {}
                board.stop(1);
                dispatcher.take(0..1).unwrap().unwrap().2
            });
            assert!(matches!(outcome, Outcome::Done { bytes, .. } if *bytes == *b"abab"));
            assert_eq!(work.0, 1);
        }
    }
}
