//! What the cache holds, for `ringfeed cache`.

use std::path::{Path, PathBuf};

use super::bounded::{Cache, EntryKind};
use super::held::TokenFolder;
use super::ledger::{Ledger, Stored};
use crate::error::{Attempt, Error, Result};

/// The bytes that each part of one user's cache takes.
#[derive(serde::Serialize)]
pub struct Usage {
    pub folder: PathBuf,
    /// The most that the blocks, the unpacked shards and the indices may take together.
    pub limit: u64,
    pub blocks: u64,
    pub unpacked: u64,
    pub indices: u64,
    /// Tokenised text, and the tables that pack it.
    pub tokens: u64,
}

impl Usage {
    pub fn of(cache: &Cache) -> Result<Self> {
        let folder = cache.folder.as_ref().map_err(Error::clone)?;
        let stored = Stored::all(folder).cannot(format_args!("list {}", folder.display()))?;
        let room = |kind| {
            let of_kind = stored.iter().filter(|one| one.kind.unwrap_or(EntryKind::Block) == kind);
            of_kind.map(|one| one.room).sum()
        };
        Ok(Self {
            folder: folder.parent().unwrap_or(folder).to_owned(),
            limit: cache.limit(),
            blocks: room(EntryKind::Block),
            unpacked: room(EntryKind::Unpacked),
            indices: room(EntryKind::Index),
            tokens: TokenFolder::all(folder).iter().map(|tokens| tokens.room).sum(),
        })
    }
}

/// Fails unless this user has a cache at `root`. Opening one would make it, and the folder may hold data.
pub fn check_is_cache(root: &Path) -> Result<()> {
    root.metadata().map_err(|cause| Error::reading(root, cause))?;
    if !super::own_part(root)?.exists() {
        return Err(Error::in_file(root, "it holds no cache of yours; give the cache's own folder, or none"));
    }
    Ok(())
}

/// Removes all that no running program needs to stay.
pub fn clear_cache(cache: &Cache) -> Result<()> {
    let folder = cache.folder.as_ref().map_err(Error::clone)?;
    let cleared = Ledger::lock(folder).and_then(|ledger| ledger.shrink(|_| 0));
    cleared.cannot(format_args!("clear {}", folder.display()))?;
    for tokens in TokenFolder::all(folder) {
        tokens.remove_unless_held();
    }
    Ok(())
}
