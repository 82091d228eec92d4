//! The members of one shard. The cache keeps them, so that no shard is read through twice, whichever others it is
//! opened with.

use serde::{Deserialize, Serialize};

use super::VERSION;
use super::archive::{self, TarEntry};
use crate::error::{Error, Result};
use crate::storage::{Access, ByteSource, Cache, Claim, Compression, Entry, EntryKind, IndexedFile};

#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    pub entries: Vec<TarEntry>,
    /// The length of the archive in the shard, if that is compressed.
    pub unpacked: Option<u64>,
}

fn starts_packed(file: &IndexedFile, open: &ByteSource) -> Result<bool> {
    let mut start = [0; 512];
    let len = open.read_at(&mut start, 0).map_err(|cause| Error::reading(&file.location.path, cause))?;
    // A member's name may start like a compressed file.
    Ok(Compression::of(&start[..len]).is_some() && !start[257..].starts_with(b"ustar"))
}

pub(super) fn is_packed(file: &IndexedFile) -> Result<bool> {
    file.inspect(Access::Exact, |open| starts_packed(file, open))
}

pub(super) fn list(file: &IndexedFile, cache: &Cache) -> Result<Listing> {
    let claim = cache.claim(file.key(EntryKind::Index, VERSION)).map_err(|failure| file.error(failure))?;
    let mut entry = match claim {
        Claim::Present(stored) => match Entry::of(stored) {
            Ok(Some(entry)) => return Ok(entry.footer),
            _ => return read(file, cache),
        },
        Claim::Granted(entry) => entry,
    };
    if !entry.reserve(1).map_err(|failure| file.error(failure))? {
        return read(file, cache);
    }
    file.stamp.settle();
    let listing = read(file, cache)?;
    entry.write_footer(&listing)?;
    entry.finish().map_err(|failure| file.error(failure))?;
    Ok(listing)
}

fn read(file: &IndexedFile, cache: &Cache) -> Result<Listing> {
    let (path, len) = (&file.location.path, file.stamp.len());
    let plain = |open: &ByteSource| {
        open.expect_reads_up_to(len);
        (!starts_packed(file, open)?).then(|| archive::entries(path, open, len)).transpose()
    };
    // The blocks of a compressed shard are never needed, so only one whose name says that it is plain is fetched unseen.
    if (path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("tar")) || !is_packed(file)?)
        && let Some(entries) = file.inspect(Access::Blocks, plain)?
    {
        return Ok(Listing { entries, unpacked: None });
    }
    let unpacked = file.unpacked(cache).map_err(|failure| file.error(failure))?;
    let len = unpacked.len().map_err(|cause| Error::reading(path, cause))?;
    Ok(Listing { entries: archive::entries(path, &unpacked, len)?, unpacked: Some(len) })
}
