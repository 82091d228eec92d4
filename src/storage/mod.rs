//! Where bytes are: finding the files that a user named, here or in a store, and reading them while they stay
//! unchanged.

mod ahead;
mod cache;
mod cell;
mod digest;
mod files;
mod indexed;
mod location;
mod need;
mod opened;
mod options;
mod paths;
mod pattern;
mod per_process;
mod remote;
mod source;
mod splits;
mod stamp;
mod unpack;
mod wait;

pub use ahead::Ahead;
pub use cache::{
    Cache, Claim, Draft, DraftWait, Entry, EntryKind, EntryWriter, Held, Key, MappedNumbers, Poll,
    cache_folder, make_room_beside, map_numbers, open_or_write, write_footer,
};
#[cfg(feature = "cli")]
pub use cache::{Usage, check_is_cache, clear_cache};
pub use cell::Cell;
pub use digest::{hash_names, hash_some_files};
pub use files::Files;
pub use indexed::IndexedFile;
pub use location::{Finder, Location, REQUESTS};
pub use need::CacheNeed;
#[cfg(feature = "internals")]
pub use opened::{open_for_sample, record_opened_files};
pub use options::Storage;
pub use paths::{FileSuffixes, broken_link, is_junk, is_sample_index, look_up, unless_missing};
#[cfg(feature = "cli")]
pub use remote::PathKind;
#[cfg(feature = "internals")]
pub use remote::{OUTAGE, impatiently};
pub use remote::{RemoteFiles, RemoteFolder, is_url, without_secrets};
pub use source::{Access, ByteSource, Cursor};
pub use splits::Split;
#[cfg(feature = "cli")]
pub use splits::divide;
pub use stamp::Stamp;
pub use unpack::Compression;
pub use wait::{interruptible, keep_waiting, map_in_order};

/// The value of an environment variable, unless it is empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
