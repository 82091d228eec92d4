//! Tar shards in the WebDataset convention: neighbouring members whose names agree up to the first
//! dot of the file name are one sample, and the rest of each name says which column it is.
//!
//! Opening has two steps, and the cache keeps the result of each. [`listing`] finds each shard's members, on many
//! threads. [`indexer`] makes one [`index`] of the listings, which all processes of a machine map.

mod archive;
mod index;
mod indexer;
mod listing;
mod members;

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use self::index::{Contents, Member, Samples, Stored};
use self::indexer::Indexer;
pub(super) use self::members::column_name;
use self::members::{KEY, class};
use super::npy::NpyArray;
use super::open::Digests;
use super::progress::ProgressThrottle;
use super::store::{Column, ColumnKind, Store};
use crate::error::{Attempt, Error, ReadError, Result};
use crate::storage::{
    Access, Ahead, Cache, Cell, Claim, Entry, EntryKind, EntryWriter, Files, Finder, IndexedFile, Key,
    Location, MappedNumbers, map_in_order, map_numbers,
};

/// It changes whenever the same shards could give another listing or index.
const VERSION: &str = "shards 1";
/// Plain local shards of fewer bytes in all are indexed faster than an index is stored.
const WORTH_STORING: u64 = 4 << 20;
/// The number of remote shards that are listed at a time.
const DOWNLOADS: usize = 16;

pub(super) struct Shards {
    files: Files,
    cache: Arc<Cache>,
    body: MappedNumbers,
    contents: Contents,
}

impl Shards {
    /// Opens the shards with their stored index, which is made if there is none. A member that cannot be read is an
    /// error at once, unless the user chose `wanted` columns. `named` is as for [`Digests::of`].
    pub fn open(
        locations: &[Location],
        (wanted, named): (Option<&[String]>, &[Location]),
        finder: &Finder,
        progress: &mut ProgressThrottle<'_, '_>,
    ) -> Result<(Self, Digests)> {
        let stamped = |location: &Location| {
            location
                .open(Access::Blocks)
                .map(|(_, stamp)| Arc::new(IndexedFile::new(location.clone(), stamp)))
        };
        let files = locations.iter().map(stamped).collect::<Result<Vec<_>>>()?;
        let is_small = files.iter().map(|file| file.stamp.len()).sum::<u64>() < WORTH_STORING
            && files.iter().all(|file| !file.location.is_remote() && listing::is_packed(file) == Ok(false));
        let cache = if is_small { Arc::new(Cache::none()) } else { finder.cache()? };
        let mut hasher = Xxh3::new();
        hasher.update(format!("{VERSION} {} {}", wanted.is_some(), named.len()).as_bytes());
        files.iter().for_each(|file| hasher.update(&file.key(EntryKind::Index, "").1.to_le_bytes()));
        let key = Key(EntryKind::Index, hasher.digest128());
        loop {
            let poll = || progress.found(0).map_err(|error| ReadError::caused_by(&error, &error));
            let file = match cache.claim_polling(key, poll).map_err(ReadError::into_error)? {
                Claim::Present(file) => file,
                Claim::Granted(mut entry) => {
                    let threads = if is_small { 0 } else { threads_for(locations) };
                    let indexer = Indexer::new(&mut entry, wanted.is_some());
                    let contents = index_all(&files, (&cache, threads), indexer, progress)?;
                    Self::complete(entry, (&files, &cache), contents, named)?
                }
            };
            let Some(entry) = Entry::<Stored>::of(file).cannot("read an index")? else {
                cache.remove(key).cannot("remove a damaged index from the cache")?;
                continue;
            };
            let (body, Stored { contents, digests, piece_hashes }) = (entry.map()?, entry.footer);
            let shards = Self::new((&files, &cache), body, contents);
            shards.files.set_piece_hashes(&piece_hashes);
            return Ok((shards, digests));
        }
    }

    fn new(
        (indexed, cache): (&[Arc<IndexedFile>], &Arc<Cache>),
        body: MappedNumbers,
        contents: Contents,
    ) -> Self {
        let mut files = Files::default();
        for (file, shard) in indexed.iter().zip(&contents.shards) {
            files.push_indexed(Arc::clone(file), shard.rows, shard.unpacked.map(|len| (&**cache, len)));
        }
        Self { files, cache: Arc::clone(cache), body, contents }
    }

    /// Does all that needs a pass over the samples, so that a later opening needs none, and publishes the index.
    fn complete(
        mut entry: EntryWriter<'_>,
        files: (&[Arc<IndexedFile>], &Arc<Cache>),
        (contents, may_lie_apart): (Contents, bool),
        named: &[Location],
    ) -> Result<File> {
        let shards = Self::new(files, map_numbers(entry.file(), entry.written())?, contents);
        if may_lie_apart {
            shards.check_together()?;
        }
        let digests = Digests::of(&shards, named)?;
        let stored = Stored { piece_hashes: shards.files.piece_hashes(), digests, contents: shards.contents };
        entry.write_footer(&stored)?;
        entry.finish().map_err(ReadError::into_error)
    }

    /// Fails if a sample's members lie apart, so that it looks like several with no column in common.
    fn check_together(&self) -> Result<()> {
        let mut seen = HashMap::new();
        for row in 0..self.rows() {
            let (_, samples, place) = self.find(row);
            if place == 0 {
                seen.clear();
            }
            let Some(earlier) = seen.insert(samples.key(place), row) else { continue };
            if samples
                .members(place)
                .iter()
                .all(|member| self.member(earlier, self.column_of(member)).is_none())
            {
                let remedy = "pack each sample's files together, as `tar --sort=name` does";
                let sample = self.describe(row);
                return Err(Error::invalid(format_args!("{sample}: its members lie apart; {remedy}")));
            }
        }
        Ok(())
    }

    /// The shard that holds `row`, its samples, and the row's place among them.
    fn find(&self, row: usize) -> (usize, Samples<'_>, usize) {
        let (shard, place) = self.files.find(row);
        (shard, self.contents.shards[shard].samples(&self.body), place)
    }

    fn column_of(&self, member: &Member) -> usize {
        self.contents.column_of_extension[member.extension as usize] as usize
    }

    /// A row's member for a column, and the number of its shard.
    fn member(&self, row: usize, column: usize) -> Option<(usize, &Member)> {
        let (shard, samples, place) = self.find(row);
        Some((shard, samples.members(place).iter().find(|member| self.column_of(member) == column)?))
    }
}

/// One process indexes the shards while the machine's other ranks wait, so it takes all cores.
fn threads_for(locations: &[Location]) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if locations.iter().any(Location::is_remote) { DOWNLOADS } else { cores.clamp(4, 32) }
}

fn index_all(
    files: &[Arc<IndexedFile>],
    (cache, threads): (&Cache, usize),
    mut indexer: Indexer<'_, '_>,
    progress: &mut ProgressThrottle<'_, '_>,
) -> Result<(Contents, bool)> {
    let list = |file: &Arc<IndexedFile>| listing::list(file, cache);
    map_in_order(files, threads, list, |listed| {
        if let Some((file, listing)) = listed {
            indexer.add_shard(file, cache, listing)?;
        }
        progress.found(indexer.rows())
    })?;
    indexer.finish()
}

impl Store for Shards {
    fn rows(&self) -> usize {
        self.files.rows()
    }

    fn columns(&self) -> &[Column] {
        &self.contents.columns
    }

    fn read(&self, row: usize, column: usize, cell: &mut Cell) -> Result<(), ReadError> {
        if column == KEY {
            let (_, samples, place) = self.find(row);
            cell.set(samples.key(place));
            return Ok(());
        }
        let Column { name, kind, .. } = &self.contents.columns[column];
        let (shard, member) =
            self.member(row, column).ok_or_else(|| format!("it has no member for `{name}`"))?;
        if self.contents.shards[shard].unpacked.is_some() {
            // The shard was whole when it was listed, so no failure to unpack it is this sample's.
            let unpacked =
                self.files.indexed(shard).unpacked(&self.cache).map_err(ReadError::never_skipped)?;
            cell.fill(&unpacked, member.start, member.len.into()).map_err(ReadError::never_skipped)?;
        } else {
            self.files.read(shard, member.start, member.len.into(), cell)?;
        }
        if self.contents.is_npy[column] {
            let npy = NpyArray::read(&cell.bytes).map_err(|problem| format!("its `{name}` is {problem}"))?;
            if npy.kind != *kind || cell.bytes.len() != npy.header.len + npy.len {
                return Err(format!(
                    "its `{name}` is cut short, or has another type than the first sample's"
                )
                .into());
            }
            npy.unpack(cell)?;
        } else if let ColumnKind::Numbers(_) = kind {
            let class = class(&cell.bytes).ok_or_else(|| format!("its `{name}` is not a whole number"))?;
            cell.set(&class.to_ne_bytes());
        } else if *kind == ColumnKind::Text && archive::has_empty_block(&cell.bytes) {
            return Err(format!("its `{name}` has a hole: a block of it is all zeros").into());
        }
        Ok(())
    }

    fn has(&self, row: usize, column: usize) -> Result<bool, ReadError> {
        Ok(column == KEY || self.member(row, column).is_some())
    }

    fn describe(&self, row: usize) -> String {
        let (shard, samples, place) = self.find(row);
        format!("{} in {}", String::from_utf8_lossy(samples.key(place)), self.files.path(shard).display())
    }

    fn indexed(&self) -> Option<&Files> {
        Some(&self.files)
    }

    fn fetch_ahead(&self, row: usize, column: usize, ahead: &mut Ahead) {
        let Some((shard, &Member { start, len, .. })) = self.member(row, column) else { return };
        match self.contents.shards[shard].unpacked {
            Some(len) => self.files.indexed(shard).unpack_ahead(&self.cache, len, ahead),
            None => self.files.fetch_ahead(shard, start..start + u64::from(len), ahead),
        }
    }

    fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        let shards = || self.contents.shards.iter().map(|shard| shard.samples(&self.body));
        shards().for_each(|samples| hasher.update(samples.keys));
        for samples in shards() {
            let with_column =
                |member: &Member| Member { extension: self.column_of(member) as u32, ..*member };
            hasher.update(bytemuck::cast_slice(&Vec::from_iter(samples.members.iter().map(with_column))));
        }
        Ok(())
    }

    fn shards(&self, _: &[usize], _: u64) -> Option<super::ShardTable> {
        // A compressed shard is unpacked whole, so it must not be cut into parts that are read at different times.
        let sizes = self.files.sizes().zip(&self.contents.shards);
        let size = |((rows, bytes), shard): (_, &index::Shard)| {
            (rows, if shard.unpacked.is_some() { 0 } else { bytes })
        };
        Some(super::ShardTable::of_files(sizes.map(size)))
    }

    fn hash_contents(&self, hasher: &mut Xxh3) -> Result<()> {
        self.files.hash_contents(hasher)
    }
}
