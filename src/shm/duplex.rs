//! A ring each way between two processes, used as a worker's queue is. The round-trip benchmark measures it.

use std::sync::Arc;
use std::time::Duration;

use super::{Bell, Consumer, Producer, Ring, Segment, Waiter};
use crate::error::Result;

const RING_BYTES: usize = 4096;

/// One end of the two rings. Each send rings a bell, and a receiver sleeps if it has to wait.
pub struct Duplex {
    segment: Arc<Segment>,
    /// 0 or 1.
    side: usize,
    outgoing: Producer<[u8; 8]>,
    incoming: Consumer<[u8; 8]>,
    waiter: Waiter,
}

impl Duplex {
    /// Makes both ends, for two processes that have a core each. Fork afterwards.
    pub fn pair() -> Result<[Self; 2]> {
        let segment = Arc::new(Segment::create("duplex", 1 << 16)?);
        let ring = |side: usize| Ring::at(&segment, (1 + side) << 14, RING_BYTES);
        Ok([0, 1].map(|side| Self {
            segment: Arc::clone(&segment),
            side,
            outgoing: ring(side).producer(),
            incoming: ring(1 - side).consumer(),
            waiter: Waiter::new(2, 2),
        }))
    }

    #[inline]
    fn bell(&self, side: usize) -> &Bell {
        self.segment.get(side * size_of::<Bell>())
    }

    /// Sends `value`, or returns false if the ring is full.
    #[inline]
    pub fn try_send(&mut self, value: u64) -> Result<bool> {
        let is_sent = self.outgoing.try_push(&value.to_ne_bytes())?;
        self.bell(1 - self.side).ring();
        Ok(is_sent)
    }

    /// Waits for the next value.
    #[inline]
    pub fn receive(&mut self) -> Result<u64> {
        loop {
            self.waiter.wait(self.bell(self.side), Duration::from_millis(250), || self.incoming.is_ready());
            if let Some(bytes) = self.incoming.try_pop()? {
                return Ok(u64::from_ne_bytes(bytes));
            }
        }
    }
}
