//! A group's slots: which are reserved for a job, which are held, and which are free.
//!
//! A slot grows when a job needs more. One that is far larger than recent jobs have needed is discarded.

use std::collections::BTreeSet;

use super::WorkerQueues;
use super::queues::SPARE_SLOTS;
use super::sizes::RecentSizes;
use crate::error::Result;
use crate::process::LocalRanks;
use crate::shm::{Lease, ReturnedLeases, Slot, SlotFiles, are_mappings_scarce, check_memory};

/// While the consumer hoards, results up to this size are copied out. Each retired slot would
/// cost a page and one of the 65,530 mappings that a process gets.
const SMALL: usize = 64 << 10;
/// Memory is checked once for this many bytes of copies.
const COPY_CREDIT: usize = 8 << 20;
/// A slot is oversized if it has more than `ALWAYS_KEPT` bytes, and `SLACK` times the usual size.
const ALWAYS_KEPT: usize = 1 << 20;
const SLACK: usize = 4;
const REMEDY: &str = "hold fewer batches at once, or lower the batch size";

#[derive(Clone, Copy, PartialEq)]
enum SlotUse {
    Free,
    Reserved,
    /// The consumer holds the slot's bytes, or has given them back since the last look.
    Leased,
}

struct SlotRecord {
    slot: Slot,
    usage: SlotUse,
    /// When the slot was last leased, counted in leases.
    leased_at: u64,
    /// The worker that last filled the slot, and so has its pages mapped.
    worker: usize,
    /// The bytes that the slot's current job has used.
    used: usize,
    /// The most bytes that any job has used.
    most_used: usize,
}

#[derive(Default)]
pub(crate) struct Slots {
    /// A record is `None` once its slot has been discarded.
    records: Vec<Option<SlotRecord>>,
    /// The `worker`, `leased_at` and number of each free slot.
    free: BTreeSet<(usize, u64, usize)>,
    /// The number of slots that are leased.
    leased: usize,
    returned: ReturnedLeases,
    files: SlotFiles,
    /// Where workers learn which slots are gone. Without queues, there is no limit on slots.
    queues: Option<WorkerQueues>,
    /// The number of slots at which one that the consumer holds is retired to make room for a new one.
    limit: usize,
    /// The size that every job needs.
    least_size: usize,
    sizes: RecentSizes,
    leases: u64,
    copy_credit: usize,
}

impl Slots {
    /// The slots that the orders in `queues` name. At most `window` are reserved, each with `size` bytes or more.
    ///
    /// The default value instead has any number of slots, which the consumer writes and never leases.
    pub(super) fn new(queues: &WorkerQueues, window: usize, size: usize) -> Self {
        let mut slots = Self { queues: Some(queues.clone()), least_size: size, ..Self::default() };
        slots.set_window(window);
        slots
    }

    /// Sets how many slots may be reserved. If that is fewer than before, the free ones beyond it are discarded.
    pub(super) fn set_window(&mut self, window: usize) {
        assert!(self.queues.as_ref().is_some_and(|queues| window <= queues.most_jobs()));
        if std::mem::replace(&mut self.limit, window + SPARE_SLOTS) <= self.limit {
            return;
        }
        self.take_back();
        let surplus = self.records().count().saturating_sub(window);
        for index in Vec::from_iter(self.free.iter().map(|&(.., index)| index).take(surplus)) {
            self.discard(index);
        }
    }

    fn records(&self) -> impl Iterator<Item = (usize, &SlotRecord)> {
        self.records.iter().enumerate().filter_map(|(index, record)| Some((index, record.as_ref()?)))
    }

    fn record(&mut self, index: usize) -> &mut SlotRecord {
        self.records[index].as_mut().expect("a slot that is in use is not discarded")
    }

    /// Changes a slot's use, and with it `free` and `leased`.
    fn set_usage(&mut self, index: usize, usage: SlotUse) {
        let record = self.record(index);
        let (before, rank) =
            (std::mem::replace(&mut record.usage, usage), (record.worker, record.leased_at, index));
        if before == SlotUse::Free {
            self.free.remove(&rank);
        }
        if usage == SlotUse::Free {
            self.free.insert(rank);
        }
        self.leased =
            self.leased + usize::from(usage == SlotUse::Leased) - usize::from(before == SlotUse::Leased);
    }

    /// Frees the slots whose leases have been dropped. One that a fork has detached cannot be filled again.
    fn take_back(&mut self) {
        while let Some(index) = self.returned.pop() {
            // A slot that was retired while it was held has left its number to another.
            let Some(Some(record)) = self.records.get(index) else { continue };
            if record.usage != SlotUse::Leased || record.slot.is_leased() {
                continue;
            }
            if record.slot.is_idle() {
                self.set_usage(index, SlotUse::Free);
            } else {
                self.discard(index);
            }
        }
    }

    /// Reserves a slot for a job of `worker`. It succeeds while memory lasts and no more than the window are reserved.
    pub fn reserve(&mut self, worker: usize) -> Result<usize> {
        self.take_back();
        let index = loop {
            // The most recently read slot is the likeliest to be in a cache.
            let own = self.free.range((worker, 0, 0)..(worker + 1, 0, 0)).next_back();
            let Some(&(.., index)) = own.or(self.free.last()) else { break self.renew(self.vacancy())? };
            let most_used = self.record(index).most_used;
            let is_surplus = self.queues.is_some() && self.free.len() > self.limit;
            if !is_surplus && (most_used <= ALWAYS_KEPT || most_used <= self.largest_kept()) {
                break index;
            }
            self.discard(index);
        };
        self.set_usage(index, SlotUse::Reserved);
        let record = self.record(index);
        (record.worker, record.used) = (worker, 0);
        Ok(index)
    }

    /// The number for a new slot: an unused one or else, at the limit, that of the slot held longest.
    fn vacancy(&self) -> usize {
        let leased = self.records().filter(|(_, record)| record.usage == SlotUse::Leased);
        if self.queues.is_some()
            && self.records().count() >= self.limit
            && let Some((index, _)) = leased.min_by_key(|(_, record)| record.leased_at)
        {
            return index;
        }
        self.records.iter().position(Option::is_none).unwrap_or(self.records.len())
    }

    fn renew(&mut self, index: usize) -> Result<usize> {
        for (_, record) in self.records() {
            record.slot.trim();
        }
        // The usual size is only a guess, so it is no reason to fail. A slot that must grow is checked then.
        let usual = self.sizes.usual();
        let guessed = if usual > self.least_size { self.create(usual).ok() } else { None };
        let slot = guessed.map_or_else(|| self.create(self.least_size), Ok)?;
        if index == self.records.len() {
            self.records.push(None);
        }
        let record =
            SlotRecord { slot, usage: SlotUse::Reserved, leased_at: 0, worker: 0, used: 0, most_used: 0 };
        self.replace(index, Some(record));
        Ok(index)
    }

    fn create(&mut self, size: usize) -> Result<Slot> {
        if LocalRanks::find().is_some() {
            // The other ranks check the same free memory, and see this slot only once it has its pages.
            check_memory(size, "another batch", REMEDY)?;
            return Slot::create_in(&mut self.files, size).inspect(Slot::allocate);
        }
        // Slots that are being filled for the first time may have no pages yet.
        let is_unfilled = |record: &SlotRecord| record.usage == SlotUse::Reserved && record.most_used == 0;
        let unfilled = self.records().filter(|(_, record)| is_unfilled(record)).count();
        check_memory(size.saturating_mul(1 + unfilled), "another batch", REMEDY)?;
        Slot::create_in(&mut self.files, size)
    }

    /// Puts a reserved slot, or none, in the place of slot `index`.
    fn replace(&mut self, index: usize, record: Option<SlotRecord>) -> Option<SlotRecord> {
        if self.records[index].is_some() {
            self.set_usage(index, SlotUse::Reserved);
        }
        if let Some(queues) = &self.queues {
            queues.set_slot(index, record.as_ref().map(|record| record.slot.address()));
        }
        std::mem::replace(&mut self.records[index], record)
    }

    pub fn get(&mut self, index: usize) -> &mut Slot {
        &mut self.record(index).slot
    }

    /// The first `len` bytes of a reserved slot, for its job's input.
    pub fn input(&mut self, index: usize, len: usize) -> Result<&mut [u8]> {
        let record = self.record(index);
        record.used = len;
        record.slot.bytes_mut(len)
    }

    /// Ends a reservation whose slot holds nothing of value.
    pub fn free(&mut self, index: usize) {
        self.end_reservation(index, SlotUse::Free);
    }

    fn end_reservation(&mut self, index: usize, usage: SlotUse) {
        let record = self.record(index);
        let used = record.used;
        record.most_used = record.most_used.max(used);
        self.sizes.add(used);
        self.set_usage(index, usage);
        // A free slot that is never chosen again would otherwise keep its size.
        if self.sizes.is_renewed() {
            self.discard_oversized();
        }
    }

    /// Counts a job that needed no slot among the recent sizes.
    pub fn count_small_job(&mut self) {
        self.sizes.add(0);
    }

    /// Ends a reservation by handing the first `len` bytes to the consumer.
    pub(super) fn lease(&mut self, index: usize, len: usize) -> Result<Lease> {
        self.take_back();
        let is_copy_better = len <= SMALL && self.leased >= SPARE_SLOTS || are_mappings_scarce();
        self.leases += 1;
        let record = self.records[index].as_mut().expect("a reserved slot is not discarded");
        (record.used, record.leased_at) = (record.used.max(len), self.leases);
        if !is_copy_better && record.slot.can_be_leased() {
            let lease = record.slot.lease(len).map(|lease| lease.announced_to(&self.returned, index));
            self.end_reservation(index, if lease.is_ok() { SlotUse::Leased } else { SlotUse::Free });
            return lease;
        }
        let copy = self.copy(index, len);
        self.free(index);
        copy
    }

    fn copy(&mut self, index: usize, len: usize) -> Result<Lease> {
        if self.copy_credit < len {
            check_memory(len.max(COPY_CREDIT), "more batches", REMEDY)?;
            self.copy_credit = len.max(COPY_CREDIT);
        }
        self.copy_credit -= len;
        Ok(Lease::copy_of(self.get(index).written(len)?))
    }

    /// Frees the memory of a slot that no worker has an order for, and ends any reservation.
    pub(super) fn discard(&mut self, index: usize) {
        if let Some(record) = self.replace(index, None) {
            record.slot.discard();
        }
    }

    /// The size above which a slot is oversized.
    fn largest_kept(&self) -> usize {
        ALWAYS_KEPT.max(SLACK * self.sizes.usual().max(self.least_size))
    }

    /// Discards the free slots that are far larger than recent jobs have needed.
    pub fn discard_oversized(&mut self) {
        self.discard_larger_than(self.largest_kept());
    }

    /// Discards the free slots of which a job has used more than `size` bytes.
    pub fn discard_larger_than(&mut self, size: usize) {
        self.take_back();
        let free = self.free.iter().map(|&(.., index)| index);
        let is_larger =
            |&index: &usize| self.records[index].as_ref().is_some_and(|record| record.most_used > size);
        for index in Vec::from_iter(free.filter(is_larger)) {
            self.discard(index);
        }
    }

    /// Forgets every slot, so that workers with void orders write to memory that nobody reads.
    pub(super) fn retire_all(&mut self) {
        (self.records, self.free, self.leased, self.files) = Default::default();
    }
}
