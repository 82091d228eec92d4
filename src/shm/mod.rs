//! Shared memory: segments, rings, slots, bells and snapshots. All the pointer code is here.
//!
//! Nothing in this module takes a lock that another process could need, so any process may die
//! at any instruction without blocking the rest.
#![allow(unsafe_code)]

#[cfg(feature = "images")]
mod arena;
mod at_fork;
mod budget;
mod channel;
mod claim;
mod codec;
mod descriptors;
#[cfg(feature = "internals")]
mod duplex;
mod mappings;
mod named;
mod page_lock;
mod protocol;
mod published;
mod ring;
mod segment;
mod slot;
mod slot_file;
mod snapshot;
mod sync;
mod waiter;

#[cfg(feature = "images")]
pub use arena::Arena;
pub use at_fork::{Descriptor, ForkGuard};
#[cfg(feature = "internals")]
pub use budget::spare_memory;
pub use budget::{cgroup_dirs, check_memory};
pub use channel::{Channel, Reader as ChannelReader, Writer as ChannelWriter};
pub use codec::{decode, decode_prefix, encode};
#[cfg(feature = "internals")]
pub use duplex::Duplex;
pub use mappings::are_mappings_scarce;
pub use named::{Lookup, NamedSegment, Published, Unpublished, names, sweep};
#[cfg(feature = "internals")]
pub use page_lock::PageLocker;
pub use protocol::Bell;
pub use ring::{Consumer, Producer, Ring};
pub use segment::{Address, Segment, Shared};
pub use slot::{Lease, ReturnedLeases, Slot, SlotWriter};
pub use slot_file::{SlotAddress, SlotFiles};
pub use snapshot::{Snapshot, SnapshotAddress, SnapshotWriter};
pub use waiter::Waiter;
