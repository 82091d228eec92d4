//! The shared memory between a dispatcher and its workers, and the messages in it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use super::progress::Progress;
use crate::error::{Error, Result};
use crate::process::{Death, clock};
use crate::shm::{Address, Ring, Segment, SlotAddress};

const ORDER_BYTES: usize = 16 << 10;
const REPORT_BYTES: usize = 16 << 10;
const LANE_BYTES: usize = Ring::<Order>::footprint(ORDER_BYTES) + Ring::<Report>::footprint(REPORT_BYTES);
/// Each shared word has its own cache line.
const WORD_BYTES: usize = 64;
/// The descriptors that starting a supervisor and passing the first job need, with a few to spare.
const DESCRIPTORS: usize = 16;

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Job {
        ticket: u64,
        slot: usize,
        address: SlotAddress,
        input: usize,
    },
    /// Ends the worker once the orders before it are done.
    Pill,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub ticket: u64,
    pub status: Status,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Status {
    /// The slot holds `body` bytes of output, followed by `note` bytes about it.
    Done { body: usize, note: usize },
    /// The worker died during the job. Its replacement reports this, with the item's name.
    /// The slot holds the `saved` bytes of output that the job wanted to survive it.
    Died { death: Death, label: Option<String>, saved: usize },
    /// The worker could not use the slot.
    Broken(Error),
}

/// What a worker finds when it goes to start an order.
pub(crate) enum Claim {
    Won,
    /// An earlier occupant of the lane claimed it, and died.
    Abandoned,
    Withdrawn,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Shape {
    /// Lane `n` is served by the worker in seat `first + n`.
    pub first: usize,
    pub workers: usize,
    pub slots: usize,
    /// The dispatcher's seat.
    pub consumer: usize,
}

/// What [`WorkerQueues::attach`] needs.
#[derive(Serialize, Deserialize)]
pub struct QueuesAddress(Address, Shape);

/// The rings of all workers. It outlives any of them, and the dispatcher too.
///
/// Each slot has a *claim word*: `2 × ticket` while its order waits, one more once a worker has
/// started it, and 0 when it is withdrawn. Starting and withdrawing race on that word, so an order
/// is never worked on twice at once. The word after it holds the time of the start, and the next
/// tells observers that the slot holds a result. The last tells workers which slot has that number now.
#[derive(Clone)]
pub struct WorkerQueues {
    segment: Arc<Segment>,
    pub(crate) shape: Shape,
}

impl WorkerQueues {
    /// Makes lanes for `workers` workers, which share at most `slots` slots.
    pub fn create(workers: usize, slots: usize, consumer: usize) -> Result<Self> {
        let segment = Segment::create("lanes", workers * LANE_BYTES + (2 + slots + workers) * WORD_BYTES)?;
        segment.require_descriptors(DESCRIPTORS, "start workers")?;
        Ok(Self { segment: Arc::new(segment), shape: Shape { first: 1, workers, slots, consumer } })
    }

    /// The same lanes, for workers whose seats start at `first` instead of 1.
    pub fn starting_at(self, first: usize) -> Self {
        Self { shape: Shape { first, ..self.shape }, ..self }
    }

    /// For a supervisor that does not inherit the mapping.
    pub fn address(&self) -> QueuesAddress {
        QueuesAddress(self.segment.address(), self.shape)
    }

    /// Maps another process's lanes.
    pub fn attach(QueuesAddress(address, shape): QueuesAddress) -> Result<Self> {
        Ok(Self { segment: Arc::new(Segment::attach(address)?), shape })
    }

    pub(crate) fn orders(&self, lane: usize) -> Ring<Order> {
        Ring::at(&self.segment, lane * LANE_BYTES, ORDER_BYTES)
    }

    pub(crate) fn reports(&self, lane: usize) -> Ring<Report> {
        Ring::at(&self.segment, lane * LANE_BYTES + Ring::<Order>::footprint(ORDER_BYTES), REPORT_BYTES)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.segment.get(self.shape.workers * LANE_BYTES + index * WORD_BYTES)
    }

    fn beside_claim(&self, slot: usize, word: usize) -> &AtomicU64 {
        self.segment.get(self.shape.workers * LANE_BYTES + (1 + slot) * WORD_BYTES + word * size_of::<u64>())
    }

    fn start(&self, slot: usize) -> &AtomicU64 {
        self.beside_claim(slot, 1)
    }

    /// Where the worker of `lane` records how far it has got.
    pub(crate) fn progress(&self, lane: usize) -> Progress<'_> {
        let offset = self.shape.workers * LANE_BYTES + (2 + self.shape.slots + lane) * WORD_BYTES;
        Progress::new(self.segment.slice(offset, Progress::WORDS))
    }

    /// Says which slot has the number `slot` from now on, so that workers unmap the one before it.
    pub(crate) fn set_slot(&self, slot: usize, address: Option<SlotAddress>) {
        if self.beside_claim(slot, 3).swap(address.map_or(0, SlotAddress::id), Relaxed) != 0 {
            // Pairs with the load in `retirements`.
            self.word(1 + self.shape.slots).fetch_add(1, Release);
        }
    }

    /// The id of the slot that has the number `slot`, or 0.
    pub(crate) fn slot_id(&self, slot: usize) -> u64 {
        self.beside_claim(slot, 3).load(Relaxed)
    }

    /// How many slots the dispatchers have given up so far.
    pub(crate) fn retirements(&self) -> u64 {
        self.word(1 + self.shape.slots).load(Acquire)
    }

    /// Says whose result waits in `slot`.
    pub(crate) fn mark_filled(&self, slot: usize, lane: Option<usize>) {
        self.beside_claim(slot, 2).store(lane.map_or(0, |lane| 1 + lane as u64), Relaxed);
    }

    /// The results that wait for the consumer, by lane.
    pub(crate) fn filled(&self) -> Vec<u64> {
        let mut counts = vec![0; self.shape.workers];
        let lanes =
            (0..self.shape.slots).filter_map(|slot| self.beside_claim(slot, 2).load(Relaxed).checked_sub(1));
        lanes.for_each(|lane| counts.get_mut(lane as usize).into_iter().for_each(|count| *count += 1));
        counts
    }

    /// When a worker started the order for `slot`, by [`clock`].
    pub(crate) fn started(&self, slot: usize) -> Option<u64> {
        Some(self.start(slot).load(Relaxed)).filter(|&time| time != 0)
    }

    /// Whether the dispatcher has a report to read.
    pub(crate) fn has_reports(&self) -> bool {
        (0..self.shape.workers).any(|lane| !self.reports(lane).span().is_empty())
    }

    /// Opens a claim on `slot` and returns its ticket, which no earlier dispatcher has used.
    pub(crate) fn offer(&self, slot: usize) -> u64 {
        let ticket = self.word(0).load(Relaxed) + 1;
        self.word(0).store(ticket, Relaxed);
        self.start(slot).store(0, Relaxed);
        self.mark_filled(slot, None);
        self.word(1 + slot).store(2 * ticket, Release);
        ticket
    }

    pub(crate) fn claim(&self, slot: usize, ticket: u64) -> Claim {
        match self.word(1 + slot).compare_exchange(2 * ticket, 2 * ticket + 1, AcqRel, Acquire) {
            Ok(_) => {
                self.start(slot).store(clock(), Relaxed);
                Claim::Won
            }
            Err(found) if found == 2 * ticket + 1 => Claim::Abandoned,
            Err(_) => Claim::Withdrawn,
        }
    }

    /// Takes an order back. Fails if a worker has started it.
    pub(crate) fn withdraw(&self, slot: usize, ticket: u64) -> bool {
        self.word(1 + slot).compare_exchange(2 * ticket, 0, AcqRel, Acquire).is_ok()
    }

    /// Voids every order and gives up every slot. Workers finish the orders that they have started, to no effect.
    pub(crate) fn withdraw_all(&self) {
        for slot in 0..self.shape.slots {
            self.word(1 + slot).store(0, Release);
            self.set_slot(slot, None);
            self.mark_filled(slot, None);
        }
    }
}
