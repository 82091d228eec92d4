//! What tells a store's data from other data, without reading all of it.
//!
//! Loader states and checkpoints store these numbers, so what is hashed must never change.

use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::location::REQUESTS;
use super::paths::unless_missing;
use super::{Access, ByteSource, Location, map_in_order};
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
pub fn hash_some_files(
    count: usize,
    are_remote: bool,
    find: impl Fn(usize) -> Result<Location> + Sync,
    hasher: &mut Xxh3,
) -> Result<()> {
    let some = count.min(PIECES);
    let rows = Vec::from_iter((0..some).map(|number| number * (count - 1) / (some - 1).max(1)));
    let read = |&row: &usize| {
        let mut bytes = Vec::new();
        let read_into = |file: Location| {
            let read = |open| read_pieces(&open, some, |piece| bytes.extend(piece));
            file.try_open(Access::Blocks).and_then(read).map_err(|cause| Error::reading(&file.path, cause))
        };
        // A missing image fails when it is read.
        unless_missing(find(row).and_then(read_into)).map(|_| bytes)
    };
    map_in_order(&rows, if are_remote { REQUESTS } else { 0 }, read, |read| {
        if let Some((_, bytes)) = read {
            hasher.update(&bytes);
        }
        Ok(())
    })
}

/// The share of the pieces that a file of `len` bytes has as one of `files`, evenly spread.
/// A file that is no longer than those pieces is covered whole.
pub(super) fn pieces(len: u64, files: usize) -> impl Iterator<Item = Range<u64>> {
    let count = ((PIECES / files).max(PIECES_PER_FILE) as u64).min(len.div_ceil(PIECE));
    let last_start = u128::from(len.saturating_sub(PIECE));
    let starts = (0..count).map(move |number| last_start * u128::from(number) / u128::from(count - 1).max(1));
    starts.map(move |start| start as u64..start as u64 + len.min(PIECE))
}

/// Shows `take` the length of a file that is one of `files`, and then each of its [`pieces`].
pub(super) fn read_pieces(file: &ByteSource, files: usize, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let len = file.len()?;
    take(&len.to_le_bytes());
    let mut piece = vec![0; len.min(PIECE) as usize];
    for bytes in pieces(len, files) {
        file.read_exact_at(&mut piece, bytes.start)?;
        take(&piece);
    }
    Ok(())
}

/// Brings some `parts` of each remote file into the cache, many at a time.
pub(super) fn fetch_pieces<'a, P: Iterator<Item = Range<u64>>>(
    files: impl Iterator<Item = &'a Location>,
    parts: impl Fn(u64) -> P,
) -> Result<()> {
    let objects = files.filter_map(|file| file.object.as_ref());
    let all = Vec::from_iter(objects.flat_map(|object| parts(object.len()).map(move |part| (object, part))));
    let fetch = |(object, part): &(&std::sync::Arc<super::remote::Object>, Range<u64>)| {
        let read = object
            .open(Access::Exact)
            .read_exact_at(&mut vec![0; (part.end - part.start) as usize], part.start);
        read.map_err(|cause| Error::reading(&object.path(), cause))
    };
    map_in_order(&all, REQUESTS, fetch, |_| Ok(()))
}
