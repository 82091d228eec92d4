//! A pool's slots: which are reserved for a job, which are held, and which are free.
//!
//! A slot grows when a job needs more. One that is far larger than recent jobs have needed is discarded.

use super::WorkerQueues;
use super::sizes::RecentSizes;
use crate::error::Result;
use crate::shm::{Lease, Slot, SlotFiles, are_mappings_scarce, check_memory};

/// While the consumer hoards, results up to this size are copied out. Each retired slot would
/// cost a page and one of the 65,530 mappings that a process gets.
const SMALL: usize = 64 << 10;
/// Memory is checked once for this many bytes of copies.
const COPY_CREDIT: usize = 8 << 20;
/// A slot is oversized if it has more than `ALWAYS_KEPT` bytes, and `SLACK` times the usual size.
const ALWAYS_KEPT: usize = 1 << 20;
const SLACK: usize = 4;
const REMEDY: &str = "hold fewer batches at once, or lower the batch size";

struct Place {
    slot: Slot,
    reserved: bool,
    /// When it was last leased, counted in leases.
    leased_at: u64,
    /// The lane that last filled it, whose worker has its pages mapped.
    lane: Option<usize>,
    /// The bytes that its current job has used.
    used: usize,
    /// The most bytes that any job has used.
    most_used: usize,
}

impl Place {
    fn is_free(&self) -> bool {
        !self.reserved && self.slot.is_idle()
    }
}

pub(crate) struct Slots {
    /// A place is empty once its slot has been discarded.
    places: Vec<Option<Place>>,
    files: SlotFiles,
    /// Where workers learn which slots are gone.
    lanes: Option<WorkerQueues>,
    limit: usize,
    /// How many results the consumer can hold before a slot has to be retired.
    spare: usize,
    /// The size that every job needs.
    least_size: usize,
    sizes: RecentSizes,
    /// False only if no slot is large enough to be oversized.
    has_large: bool,
    leases: u64,
    copy_credit: usize,
}

impl Slots {
    /// The slots that the orders in `lanes` name. At most `window` are reserved, each with `size` bytes or more.
    pub fn new(lanes: &WorkerQueues, window: usize, size: usize) -> Self {
        let limit = lanes.shape.slots;
        assert!(window < limit);
        Self {
            lanes: Some(lanes.clone()),
            limit,
            spare: limit - window,
            least_size: size,
            ..Self::for_inputs()
        }
    }

    /// Any number of slots that are written by the consumer, and never leased.
    pub fn for_inputs() -> Self {
        Self {
            places: Vec::new(),
            files: SlotFiles::default(),
            lanes: None,
            limit: usize::MAX,
            spare: 0,
            least_size: 0,
            sizes: RecentSizes::new(),
            has_large: false,
            leases: 0,
            copy_credit: 0,
        }
    }

    fn places(&self) -> impl Iterator<Item = (usize, &Place)> {
        self.places.iter().enumerate().filter_map(|(index, place)| Some((index, place.as_ref()?)))
    }

    fn place(&mut self, index: usize) -> &mut Place {
        self.places[index].as_mut().expect("a reserved slot is not discarded")
    }

    /// Reserves a slot, which always succeeds while memory lasts and fewer than `limit` are reserved.
    pub fn reserve(&mut self, lane: usize) -> Result<usize> {
        self.discard_oversized();
        // The most recently read slot is the likeliest to be in a cache.
        let free = self.places().filter(|(_, place)| place.is_free());
        let index = match free.max_by_key(|(_, place)| (place.lane == Some(lane), place.leased_at)) {
            Some((index, _)) => index,
            None => self.renew(self.vacancy())?,
        };
        let place = self.place(index);
        (place.reserved, place.lane, place.used) = (true, Some(lane), 0);
        Ok(index)
    }

    /// Where a new slot goes: in an empty place, in that of a slot that a fork has spent or else, at the
    /// limit, in that of the one held longest.
    fn vacancy(&self) -> usize {
        if let Some(index) = self.places.iter().position(Option::is_none) {
            return index;
        }
        let unreserved = self.places().filter(|(_, place)| !place.reserved);
        match unreserved.min_by_key(|(_, place)| (place.slot.is_leased(), place.leased_at)) {
            Some((index, place)) if !place.slot.is_leased() || self.places.len() == self.limit => index,
            _ => self.places.len(),
        }
    }

    fn renew(&mut self, index: usize) -> Result<usize> {
        self.places().for_each(|(_, place)| place.slot.trim());
        // The usual size is only a guess, so it is no reason to fail. A slot that must grow is checked then.
        let usual = self.sizes.usual();
        let guessed = if usual > self.least_size { self.create(usual).ok() } else { None };
        let slot = guessed.map_or_else(|| self.create(self.least_size), Ok)?;
        if index == self.places.len() {
            self.places.push(None);
        }
        self.replace(
            index,
            Some(Place { slot, reserved: false, leased_at: 0, lane: None, used: 0, most_used: 0 }),
        );
        Ok(index)
    }

    fn create(&mut self, size: usize) -> Result<Slot> {
        // Slots that are being filled for the first time may have no pages yet.
        let unfilled = self.places().filter(|(_, place)| place.reserved && place.most_used == 0).count();
        check_memory(size.saturating_mul(1 + unfilled), "another batch", REMEDY)?;
        Slot::create_in(&mut self.files, size)
    }

    fn replace(&mut self, index: usize, place: Option<Place>) -> Option<Place> {
        if let Some(lanes) = &self.lanes {
            lanes.set_slot(index, place.as_ref().map(|place| place.slot.address()));
        }
        std::mem::replace(&mut self.places[index], place)
    }

    pub fn get(&mut self, index: usize) -> &mut Slot {
        &mut self.place(index).slot
    }

    /// The first `len` bytes of a reserved slot, for its job's input.
    pub fn input(&mut self, index: usize, len: usize) -> Result<&mut [u8]> {
        let place = self.place(index);
        place.used = len;
        place.slot.bytes_mut(len)
    }

    /// Ends a reservation whose slot holds nothing of value.
    pub fn free(&mut self, index: usize) {
        let place = self.place(index);
        let used = place.used;
        (place.reserved, place.most_used) = (false, place.most_used.max(used));
        self.has_large |= used > ALWAYS_KEPT;
        self.sizes.add(used);
    }

    /// Counts a job that needed no slot among the recent sizes.
    pub fn count_small_job(&mut self) {
        self.sizes.add(0);
    }

    /// Ends a reservation by handing the first `len` bytes to the consumer.
    pub fn lease(&mut self, index: usize, len: usize) -> Result<Lease> {
        let is_hoarding = || self.places().filter(|(_, place)| place.slot.is_leased()).count() >= self.spare;
        let is_copy_better = len <= SMALL && is_hoarding() || are_mappings_scarce();
        self.leases += 1;
        let leases = self.leases;
        let place = self.place(index);
        (place.used, place.leased_at) = (place.used.max(len), leases);
        self.free(index);
        if !is_copy_better && self.get(index).can_be_leased() {
            return self.get(index).lease(len);
        }
        if self.copy_credit < len {
            check_memory(len.max(COPY_CREDIT), "more batches", REMEDY)?;
            self.copy_credit = len.max(COPY_CREDIT);
        }
        self.copy_credit -= len;
        Ok(Lease::copy_of(self.get(index).written(len)?))
    }

    /// Frees the memory of a slot that no worker has an order for, and ends any reservation.
    pub fn discard(&mut self, index: usize) {
        if let Some(place) = self.replace(index, None) {
            place.slot.discard();
        }
    }

    /// Discards the free slots that are far larger than recent jobs have needed.
    pub fn discard_oversized(&mut self) {
        if self.has_large {
            self.discard_larger_than(ALWAYS_KEPT.max(SLACK * self.sizes.usual().max(self.least_size)));
            let has_large = self.places().any(|(_, place)| place.most_used > ALWAYS_KEPT);
            self.has_large = has_large;
        }
    }

    /// Discards the free slots of which a job has used more than `size` bytes.
    pub fn discard_larger_than(&mut self, size: usize) {
        for index in 0..self.places.len() {
            if self.places[index].as_ref().is_some_and(|place| place.most_used > size && place.is_free()) {
                self.discard(index);
            }
        }
    }

    /// Forgets every slot, so that workers with void orders write to memory that nobody reads.
    pub fn retire_all(&mut self) {
        self.places.clear();
        self.files = SlotFiles::default();
    }
}
