//! What tells a store's data from other data, without reading all of it.
//!
//! Loader states and checkpoints store these numbers, so what is hashed must never change.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::paths::unless_missing;
use crate::error::{Error, Result};

/// The bytes that are read at one place in a file.
const PIECE: u64 = 8 << 10;
/// The pieces that a store's files share between them.
const PIECES: usize = 256;
/// The fewest pieces that a file gives, however many files there are: its start, its middle and its end.
const PIECES_PER_FILE: usize = 3;

/// Adds each file's path from the deepest folder that holds them all.
pub fn hash_names(files: &[impl AsRef<Path>], hasher: &mut Xxh3) {
    let files = files.iter().map(AsRef::as_ref);
    let Some(first) = files.clone().next() else { return };
    let holds_all = |folder: &&Path| files.clone().all(|file| file.starts_with(folder));
    let folder = first.ancestors().skip(1).find(holds_all).unwrap_or(Path::new(""));
    for file in files {
        hasher.update(file.strip_prefix(folder).unwrap_or(file).as_os_str().as_bytes());
        hasher.update(b"\0");
    }
}

/// Adds pieces of some of many image files, since asking for every one's size would take longer than their listing.
pub fn hash_some_files(count: usize, path: impl Fn(usize) -> PathBuf, hasher: &mut Xxh3) -> Result<()> {
    let some = count.min(PIECES);
    for number in 0..some {
        // A missing image fails when it is read.
        unless_missing(hash_pieces(&path(number * (count - 1) / (some - 1).max(1)), some, hasher))?;
    }
    Ok(())
}

/// Adds the length of a file that is one of `files`, and its share of the pieces, evenly spread.
/// A file that is no longer than those pieces is read whole.
fn hash_pieces(path: &Path, files: usize, hasher: &mut Xxh3) -> Result<()> {
    let read = File::open(path).and_then(|file| read_pieces(&file, files, |piece| hasher.update(piece)));
    read.map_err(|cause| Error::reading(path, cause))
}

/// Shows `take` what [`hash_pieces`] hashes of an open file.
pub(super) fn read_pieces(file: &File, files: usize, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let len = file.metadata()?.len();
    take(&len.to_le_bytes());
    let pieces = ((PIECES / files).max(PIECES_PER_FILE) as u64).min(len.div_ceil(PIECE));
    let mut piece = vec![0; len.min(PIECE) as usize];
    let last_start = u128::from(len.saturating_sub(PIECE));
    for number in 0..pieces {
        let start = last_start * u128::from(number) / u128::from(pieces - 1).max(1);
        file.read_exact_at(&mut piece, start as u64)?;
        take(&piece);
    }
    Ok(())
}
