//! The shared memory between a dispatcher and its workers, and the messages in it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use super::GroupSpec;
use super::progress::OrderProgress;
use crate::error::{Error, Result};
use crate::process::{Death, ProcessIndex, clock};
use crate::shm::{Address, Ring, Segment, SlotAddress};

const ORDER_BYTES: usize = 16 << 10;
const REPORT_BYTES: usize = 16 << 10;
const QUEUE_BYTES: usize = Ring::<Order>::footprint(ORDER_BYTES) + Ring::<Report>::footprint(REPORT_BYTES);
/// Words that different processes write are a cache line apart.
const LINE_BYTES: usize = 64;
/// The descriptors that starting a supervisor and passing the first job need, with a few to spare.
const DESCRIPTORS: usize = 16;
/// The results that a consumer can hold, and later give back, without new memory being mapped.
pub(super) const SPARE_SLOTS: usize = 16;
/// Up to this many workers, looking at every ring costs less than a flag that all of them write.
const FEW_WORKERS: usize = 8;

/// The words in the line of one slot.
#[derive(Clone, Copy)]
enum SlotWord {
    /// `2 × ticket` while the slot's order waits, one more once a worker has started it, and 0 when it is
    /// withdrawn. Starting and withdrawing race on this word, so an order is never worked on twice at once.
    Claim,
    /// When the order was started, by [`clock`], or 0.
    Started,
    /// 1 + the worker whose result waits in the slot, or 0. Only observers read it.
    FilledBy,
    /// The id of the slot that has this number now, or 0.
    Id,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Job(JobOrder),
    /// Ends the worker once the orders before it are done.
    Pill,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct JobOrder {
    pub ticket: u64,
    pub slot: usize,
    pub address: SlotAddress,
    /// The length of the input, which is at the start of the slot.
    pub input: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub ticket: u64,
    pub slot: usize,
    pub status: ReportStatus,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ReportStatus {
    /// The slot holds `body` bytes of output, followed by `note` bytes about it.
    Done { body: usize, note: usize },
    /// The worker died during the job. Its replacement reports this, with the item's name.
    /// The slot holds the `saved` bytes of output that the job wanted to survive it.
    Died { death: Death, label: Option<String>, saved: usize },
    /// The worker could not use the slot.
    Broken(Error),
}

/// What a worker finds when it goes to start an order.
pub(super) enum Claim {
    Won,
    /// The worker's predecessor claimed the order, and died.
    Abandoned,
    Withdrawn,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct QueuesLayout {
    /// Worker `n` is process `first + n` on the board.
    first: ProcessIndex,
    consumer: ProcessIndex,
    workers: usize,
    slots: usize,
}

/// What [`WorkerQueues::attach`] needs.
#[derive(Serialize, Deserialize)]
pub struct QueuesAddress(Address, QueuesLayout);

/// The queues of all workers of a group. They outlive any worker, and the dispatcher too.
///
/// After the rings come cache lines: one for the last ticket, one for the count of retired slots, one for each
/// slot, one for each worker's progress, and one for every 64 workers' flags.
#[derive(Clone)]
pub struct WorkerQueues {
    segment: Arc<Segment>,
    layout: QueuesLayout,
}

impl WorkerQueues {
    /// Makes the queues from the workers of `spec`, the first of which is process `first`, to `consumer`.
    pub(crate) fn create(spec: &GroupSpec, first: ProcessIndex, consumer: ProcessIndex) -> Result<Self> {
        spec.check()?;
        let (workers, slots) =
            (spec.workers, spec.window.max(spec.largest_window).saturating_add(SPARE_SLOTS));
        let lines = slots.saturating_add(2 + workers + workers.div_ceil(64));
        let len = lines.saturating_mul(LINE_BYTES).saturating_add(workers * QUEUE_BYTES);
        let segment = Segment::create("queues", len.min(isize::MAX as usize))?;
        segment.require_descriptors(DESCRIPTORS, "start workers")?;
        Ok(Self { segment: Arc::new(segment), layout: QueuesLayout { first, consumer, workers, slots } })
    }

    /// The address of the queues, for a process that does not inherit the mapping.
    pub(crate) fn address(&self) -> QueuesAddress {
        QueuesAddress(self.segment.address(), self.layout)
    }

    /// Maps another process's queues.
    pub(crate) fn attach(QueuesAddress(address, layout): QueuesAddress) -> Result<Self> {
        Ok(Self { segment: Arc::new(Segment::attach(address)?), layout })
    }

    pub(super) fn processes(&self) -> Range<ProcessIndex> {
        self.layout.first..self.layout.first + self.layout.workers
    }

    pub(super) fn process_of(&self, worker: usize) -> ProcessIndex {
        self.layout.first + worker
    }

    pub(super) fn consumer(&self) -> ProcessIndex {
        self.layout.consumer
    }

    pub(super) fn slots(&self) -> usize {
        self.layout.slots
    }

    /// The most jobs that can be under way.
    pub(super) fn most_jobs(&self) -> usize {
        self.layout.slots - SPARE_SLOTS
    }

    pub(super) fn orders(&self, worker: usize) -> Ring<Order> {
        Ring::at(&self.segment, worker * QUEUE_BYTES, ORDER_BYTES)
    }

    pub(super) fn reports(&self, worker: usize) -> Ring<Report> {
        Ring::at(&self.segment, worker * QUEUE_BYTES + Ring::<Order>::footprint(ORDER_BYTES), REPORT_BYTES)
    }

    fn line(&self, line: usize) -> &[AtomicU64] {
        self.segment
            .slice(self.layout.workers * QUEUE_BYTES + line * LINE_BYTES, LINE_BYTES / size_of::<u64>())
    }

    fn slot_word(&self, slot: usize, word: SlotWord) -> &AtomicU64 {
        &self.line(2 + slot)[word as usize]
    }

    /// Where `worker` records how far it has got.
    pub(super) fn progress(&self, worker: usize) -> OrderProgress<'_> {
        OrderProgress::new(self.line(2 + self.layout.slots + worker))
    }

    /// One bit for each of 64 workers, which is set if the worker may have reports. A few workers have none.
    fn flags(&self, word: usize) -> Option<&AtomicU64> {
        let QueuesLayout { workers, slots, .. } = self.layout;
        (workers > FEW_WORKERS).then(|| &self.line(2 + slots + workers + word)[0])
    }

    /// The number of words that [`take_flags`](Self::take_flags) reads.
    pub(super) fn flag_words(&self) -> usize {
        self.layout.workers.div_ceil(64)
    }

    /// Tells the dispatcher to read the reports of `worker`. Call it after publishing one.
    pub(super) fn flag_reports(&self, worker: usize) {
        if let Some(flags) = self.flags(worker / 64) {
            // Pairs with the swap in `take_flags`.
            flags.fetch_or(1 << (worker % 64), Release);
        }
    }

    /// Lowers the flags in one word, and returns the workers that may have reports.
    pub(super) fn take_flags(&self, word: usize) -> impl Iterator<Item = usize> + use<> {
        let mut bits = match self.flags(word) {
            None => (1 << self.layout.workers) - 1,
            Some(flags) if flags.load(Relaxed) == 0 => 0,
            Some(flags) => flags.swap(0, Acquire),
        };
        std::iter::from_fn(move || {
            let lowest = bits.trailing_zeros() as usize;
            bits &= bits.checked_sub(1)?;
            Some(64 * word + lowest)
        })
    }

    /// Whether the dispatcher may have a report to read. `has_own` says that of one worker.
    pub(super) fn has_reports(&self, has_own: impl FnMut(usize) -> bool) -> bool {
        if self.layout.workers <= FEW_WORKERS {
            return (0..self.layout.workers).any(has_own);
        }
        (0..self.flag_words()).filter_map(|word| self.flags(word)).any(|flags| flags.load(Relaxed) != 0)
    }

    /// Whether the dispatcher may have a report to read, for a thread that does not hold the dispatcher.
    pub(crate) fn has_unread_reports(&self) -> bool {
        self.has_reports(|worker| !self.reports(worker).span().is_empty())
    }

    /// Says which slot has the number `slot` from now on, so that workers unmap the one before it.
    pub(super) fn set_slot(&self, slot: usize, address: Option<SlotAddress>) {
        if self.slot_word(slot, SlotWord::Id).swap(address.map_or(0, SlotAddress::id), Relaxed) != 0 {
            // Pairs with the load in `retirements`.
            self.line(1)[0].fetch_add(1, Release);
        }
    }

    /// The id of the slot that has the number `slot`, or 0.
    pub(super) fn slot_id(&self, slot: usize) -> u64 {
        self.slot_word(slot, SlotWord::Id).load(Relaxed)
    }

    /// How many slots the dispatchers have given up so far.
    pub(super) fn retirements(&self) -> u64 {
        self.line(1)[0].load(Acquire)
    }

    /// Says whose result waits in `slot`.
    pub(super) fn mark_filled(&self, slot: usize, worker: Option<usize>) {
        self.slot_word(slot, SlotWord::FilledBy).store(worker.map_or(0, |worker| 1 + worker as u64), Relaxed);
    }

    /// The number of results that wait for the consumer, for each worker.
    pub(crate) fn filled(&self) -> Vec<u64> {
        let mut counts = vec![0; self.layout.workers];
        for slot in 0..self.layout.slots {
            let worker = self.slot_word(slot, SlotWord::FilledBy).load(Relaxed).checked_sub(1);
            if let Some(count) = worker.and_then(|worker| counts.get_mut(worker as usize)) {
                *count += 1;
            }
        }
        counts
    }

    /// When a worker started the order for `slot`, by [`clock`].
    pub(super) fn started(&self, slot: usize) -> Option<u64> {
        Some(self.slot_word(slot, SlotWord::Started).load(Relaxed)).filter(|&time| time != 0)
    }

    /// Opens a claim on `slot` and returns its ticket, which no earlier dispatcher has used.
    pub(super) fn offer(&self, slot: usize) -> u64 {
        let last = &self.line(0)[0];
        let ticket = last.load(Relaxed) + 1;
        last.store(ticket, Relaxed);
        self.slot_word(slot, SlotWord::Started).store(0, Relaxed);
        self.mark_filled(slot, None);
        self.slot_word(slot, SlotWord::Claim).store(2 * ticket, Release);
        ticket
    }

    pub(super) fn claim(&self, slot: usize, ticket: u64) -> Claim {
        match self.slot_word(slot, SlotWord::Claim).compare_exchange(
            2 * ticket,
            2 * ticket + 1,
            AcqRel,
            Acquire,
        ) {
            Ok(_) => {
                self.slot_word(slot, SlotWord::Started).store(clock(), Relaxed);
                Claim::Won
            }
            Err(found) if found == 2 * ticket + 1 => Claim::Abandoned,
            Err(_) => Claim::Withdrawn,
        }
    }

    /// Takes an order back. Fails if a worker has started it.
    pub(super) fn withdraw(&self, slot: usize, ticket: u64) -> bool {
        self.slot_word(slot, SlotWord::Claim).compare_exchange(2 * ticket, 0, AcqRel, Acquire).is_ok()
    }

    /// Voids every order and gives up every slot. Workers finish the orders that they have started, to no effect.
    pub(super) fn withdraw_all(&self) {
        for slot in 0..self.layout.slots {
            self.slot_word(slot, SlotWord::Claim).store(0, Release);
            self.set_slot(slot, None);
            self.mark_filled(slot, None);
        }
    }
}
