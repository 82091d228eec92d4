//! Where bytes are: finding the files that a user named, and reading them while they stay unchanged.

mod cache;
mod cell;
mod digest;
mod entry;
mod files;
mod opened;
mod paths;
mod pattern;
mod splits;

pub use cache::{Draft, DraftWait, Poll, cache_folder, open_or_write};
pub use cell::Cell;
pub use digest::{hash_names, hash_some_files};
pub use entry::{Entry, MappedNumbers, write_footer};
pub use files::{Files, Stamp};
#[cfg(feature = "internals")]
pub use opened::{open_for_sample, record_opened_files};
pub use paths::{FileSuffixes, broken_link, is_folder, is_junk, is_sample_index, look_up, unless_missing};
pub use splits::Split;
#[cfg(feature = "cli")]
pub use splits::divide;
