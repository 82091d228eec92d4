//! The dispatcher's slots: which are reserved for a job, which are held, and which are free.

use crate::error::Result;
use crate::shm::{Lease, Slot, check_memory};

/// While the consumer hoards, results up to this size are copied out. Each retired slot would
/// cost a page and one of the 65,530 mappings that a process gets.
const SMALL: usize = 64 << 10;
/// Memory is checked once for this many bytes of such copies.
const COPY_CREDIT: usize = 8 << 20;
const REMEDY: &str = "hold fewer batches at once, or lower the batch size";

struct Place {
    slot: Slot,
    reserved: bool,
    /// When it was last leased, counted in leases.
    leased_at: u64,
    /// The lane that last filled it, whose worker has its pages mapped.
    lane: Option<usize>,
}

pub(super) struct Slots {
    places: Vec<Place>,
    limit: usize,
    /// How many results the consumer can hold before a slot has to be retired.
    spare: usize,
    /// The size of new slots: the largest that any has needed.
    size: usize,
    leases: u64,
    copy_credit: usize,
}

impl Slots {
    pub fn new(limit: usize, window: usize, size: usize) -> Self {
        assert!(window < limit);
        Self { places: Vec::new(), limit, spare: limit - window, size, leases: 0, copy_credit: 0 }
    }

    /// Reserves a slot, which always succeeds while memory lasts and fewer than `limit` are reserved.
    pub fn reserve(&mut self, lane: usize) -> Result<usize> {
        let unreserved = || self.places.iter().enumerate().filter(|(_, place)| !place.reserved);
        // The most recently read slot is the likeliest to be in a cache.
        let idle = unreserved().filter(|(_, place)| place.slot.is_idle());
        let index = match idle.max_by_key(|(_, place)| (place.lane == Some(lane), place.leased_at)) {
            Some((index, _)) => index,
            None => {
                // Retire a slot that a fork has spent or else, at the limit, the one held longest.
                let retired = unreserved()
                    .min_by_key(|(_, place)| (place.slot.is_leased(), place.leased_at))
                    .filter(|(_, place)| !place.slot.is_leased() || self.places.len() == self.limit);
                self.renew(retired.map_or(self.places.len(), |(index, _)| index))?
            }
        };
        (self.places[index].reserved, self.places[index].lane) = (true, Some(lane));
        Ok(index)
    }

    fn renew(&mut self, index: usize) -> Result<usize> {
        self.places.iter().for_each(|place| place.slot.trim());
        // Slots that are being filled for the first time may have no pages yet.
        let unfilled = self.places.iter().filter(|place| place.reserved && place.leased_at == 0).count();
        check_memory(self.size * (1 + unfilled), "another batch", REMEDY)?;
        let place = Place { slot: Slot::create(self.size)?, reserved: false, leased_at: 0, lane: None };
        match self.places.get_mut(index) {
            Some(old) => *old = place,
            None => self.places.push(place),
        }
        Ok(index)
    }

    pub fn get(&mut self, index: usize) -> &mut Slot {
        &mut self.places[index].slot
    }

    /// Ends a reservation whose slot holds nothing of value.
    pub fn free(&mut self, index: usize) {
        self.places[index].reserved = false;
    }

    /// Ends a reservation by handing the first `len` bytes to the consumer.
    pub fn lease(&mut self, index: usize, len: usize) -> Result<Lease> {
        let is_hoarding = || self.places.iter().filter(|place| place.slot.is_leased()).count() >= self.spare;
        let should_copy = len <= SMALL && is_hoarding();
        if should_copy {
            if self.copy_credit < len {
                check_memory(COPY_CREDIT, "more batches", REMEDY)?;
                self.copy_credit = COPY_CREDIT;
            }
            self.copy_credit -= len;
        }
        self.leases += 1;
        self.size = self.size.max(len);
        let place = &mut self.places[index];
        (place.reserved, place.leased_at) = (false, self.leases);
        if should_copy { Ok(Lease::copy_of(place.slot.bytes_mut(len)?)) } else { place.slot.lease(len) }
    }

    /// Forgets every slot, so that workers with void orders write to memory that nobody reads.
    pub fn retire_all(&mut self) {
        self.places.clear();
    }
}
