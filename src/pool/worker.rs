//! The loop of a worker in a pool.

use super::Lanes;
use super::lanes::{Claim, Order, Report, Status};
use crate::error::Result;
use crate::process::{Beacon, Death, Seat};
use crate::shm::{Address, Slot, SlotWriter};

/// In characters. Even at four bytes each, a label fits in a report.
const MAX_LABEL: usize = 3000;

/// Memory that a job writes its output to.
pub trait Output {
    /// The first `len` bytes. Asking for more later keeps what was written.
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]>;
}

impl Output for SlotWriter {
    fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        self.bytes_mut(len)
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
    /// the output's length. It calls `beacon.begin` before each item, and may give up, returning any
    /// length, once that returns false.
    fn run(
        &mut self,
        input: &[u8],
        output: &mut dyn Output,
        note: &mut Vec<u8>,
        beacon: Beacon<'_>,
    ) -> Result<usize>;

    /// What to add to a message about a death on `item`, such as the name of its file.
    fn describe(&self, _item: Option<u64>) -> Option<String> {
        None
    }
}

/// Runs one job, and leaves the note behind the output. Returns the lengths of the two.
pub(super) fn perform(
    work: &mut dyn Work,
    input: &[u8],
    output: &mut dyn Output,
    note: &mut Vec<u8>,
    beacon: Beacon<'_>,
) -> Result<(usize, usize)> {
    note.clear();
    let body = work.run(input, output, note, beacon)?;
    output.bytes_mut(body + note.len())?[body..].copy_from_slice(note);
    Ok((body, note.len()))
}

struct Worker<'a> {
    seat: &'a Seat,
    work: &'a mut dyn Work,
    slots: Vec<Option<SlotWriter>>,
    input: Vec<u8>,
    note: Vec<u8>,
}

/// Serves the seat's lane until a poison pill or the stop event.
///
/// An order is released only after its report is published. So a replacement finds the order that
/// its predecessor died on at the head of the ring, and reports that death.
pub fn serve(lanes: &Lanes, seat: &Seat, work: &mut dyn Work) -> Result<()> {
    let lane = seat.index() - lanes.shape.first;
    let (mut orders, mut reports) = (lanes.orders(lane).consumer(), lanes.reports(lane).producer());
    let slots = (0..lanes.shape.slots).map(|_| None).collect();
    let mut worker = Worker { seat, work, slots, input: Vec::new(), note: Vec::new() };
    while !seat.should_stop() {
        let (ticket, status) = match orders.try_read()? {
            None => {
                seat.progress();
                seat.wait(|| orders.is_ready());
                continue;
            }
            Some(Order::Pill) => break,
            Some(Order::Job { ticket, slot, address, input }) => match lanes.claim(slot, ticket) {
                Claim::Won => {
                    let status = worker.run(slot, address, input).unwrap_or_else(Status::Broken);
                    lanes.mark_filled(slot, Some(lane));
                    (ticket, status)
                }
                Claim::Abandoned => (ticket, worker.obituary()),
                Claim::Withdrawn => {
                    orders.release();
                    continue;
                }
            },
        };
        seat.begin(None);
        let report = Report { ticket, status };
        // A job that the stop event cut short must not be reported as done.
        while !seat.should_stop() && !reports.try_push(&report)? {
            seat.wait(|| false);
        }
        seat.board().ring(lanes.shape.consumer);
        orders.release();
        seat.progress();
    }
    Ok(())
}

impl Worker<'_> {
    fn run(&mut self, slot: usize, address: Address, input: usize) -> Result<Status> {
        let writer = match &mut self.slots[slot] {
            Some(writer) if writer.origin() == address => writer,
            stale => stale.insert(SlotWriter::open(address)?),
        };
        self.input.clear();
        self.input.extend_from_slice(writer.bytes_mut(input)?);
        let (body, note) = perform(self.work, &self.input, writer, &mut self.note, self.seat.beacon())?;
        Ok(Status::Done { body, note })
    }

    fn obituary(&self) -> Status {
        let death = self.seat.predecessor().unwrap_or_else(Death::unexplained);
        let label = self.work.describe(death.item);
        Status::Died { death, label: label.map(|label| label.chars().take(MAX_LABEL).collect()) }
    }
}
