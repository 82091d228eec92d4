//! The folder in which ringfeed keeps what it has fetched or computed from a user's files.
//!
//! Any number of threads and processes share it. [`draft`] makes each entry whole or absent, and [`bounded`] keeps
//! the blocks, indices and unpacked shards within a limit.

mod bounded;
mod draft;
mod entry;
mod held;
mod holder;
mod ledger;
mod seal;
#[cfg(feature = "cli")]
mod usage;
mod writer;

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

pub use self::bounded::{Cache, Claim, EntryKind, Key};
pub use self::draft::{Draft, DraftWait, Poll, open_or_write};
pub use self::entry::{Entry, MappedNumbers, map_numbers, write_footer};
pub use self::held::{Held, make_room_beside};
#[cfg(feature = "cli")]
pub use self::usage::{Usage, check_is_cache, clear_cache};
pub use self::writer::{EntryWriter, IfFull};
use crate::error::{Attempt, Error, Result};

const REMEDY: &str = "set RINGFEED_CACHE to another folder";

/// The folder of this user's part of the cache at `root`.
fn own_part(root: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    Ok(std::path::absolute(root).cannot("find the cache")?.join(format!("user-{user}")))
}

/// Makes the folder `name` in this user's part of the cache at `root`, or else of the default cache.
pub fn cache_folder(root: Option<&Path>, name: &str) -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = || std::env::home_dir().map(|home| home.join(".cache"));
    let default = || variable("XDG_CACHE_HOME").filter(|path| path.is_absolute()).or_else(home);
    let root = root.map(Path::to_owned).or_else(|| variable("RINGFEED_CACHE"));
    let root = root.or_else(|| Some(default()?.join("ringfeed")));
    let root = root.ok_or_else(|| Error::invalid(format_args!("there is no home folder; {REMEDY}")))?;
    let own = own_part(&root)?;
    let folder = own.join(name);
    let made = std::fs::create_dir_all(&root)
        .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&folder))
        .and_then(|()| Ok((own.symlink_metadata()?, tempfile::tempfile_in(&folder)?.metadata()?)));
    let (found, new) = made.cannot(format_args!("write to {} ({REMEDY})", root.display()))?;
    // Some file systems give every file the same owner and mode, so a new file shows what this user's look like.
    if found.uid() != new.uid() || found.mode() & !new.mode() & 0o022 != 0 {
        return Err(Error::in_file(
            &own,
            format_args!("other users can write to it; remove it, or {REMEDY}"),
        ));
    }
    Ok(folder)
}
