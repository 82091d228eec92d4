//! Where bytes are: finding the files that a user named, and reading them while they stay unchanged.

mod cell;
pub(crate) mod digest;
pub(crate) mod files;
pub(crate) mod paths;
mod pattern;
pub(crate) mod splits;

pub use cell::Cell;
pub use paths::{Ending, is_folder, is_litter, look_up, unless_missing};
pub use splits::Split;
#[cfg(feature = "cli")]
pub use splits::divide;
