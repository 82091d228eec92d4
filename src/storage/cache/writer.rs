//! Writes one entry of the bounded part of the cache.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use super::REMEDY;
use super::bounded::{Cache, EntryKind, Key};
use super::draft::Draft;
use super::entry::footer_bytes;
use super::holder::is_holder_stuck;
use super::ledger::{Ledger, Stored, room_for};
use super::seal::{SEAL_BYTES, seal};
use crate::error::{Attempt, Error, ReadError, Result};
use crate::storage::wait::{TICK, keep_waiting, sleep};

enum Target {
    Draft(Draft),
    Memory(File),
}

/// What a writer does if other writers have all the room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfFull {
    Fail,
    Wait,
}

/// Writes an entry. If the cache turns out to have no room, the entry moves to memory.
pub struct EntryWriter<'a> {
    cache: &'a Cache,
    key: Key,
    target: Target,
    /// The checksum of a block. Other entries are synced instead.
    checksum: Option<Box<Xxh3>>,
    len: u64,
    /// The bytes that the ledger has counted for it.
    reserved: u64,
    pub if_full: IfFull,
}

impl<'a> EntryWriter<'a> {
    /// Writes to `draft` or, if there is none, to memory.
    pub(super) fn new(cache: &'a Cache, key: Key, draft: Result<Draft>) -> Result<Self, ReadError> {
        let target = match draft {
            Ok(draft) => Target::Draft(draft),
            Err(error) => Target::Memory(cache.memory_instead(key, Some(error))?),
        };
        let checksum = (key.0 == EntryKind::Block).then(Box::default);
        Ok(Self { cache, key, target, checksum, len: 0, reserved: 0, if_full: IfFull::Fail })
    }

    /// The file, whose first [`EntryWriter::written`] bytes can be read.
    pub fn file(&self) -> &File {
        match &self.target {
            Target::Draft(draft) => draft.file.get_ref(),
            Target::Memory(file) => file,
        }
    }

    pub fn written(&self) -> u64 {
        self.len
    }

    /// Makes room for `len` bytes in all. Returns whether the entry is still going to the cache.
    pub fn reserve(&mut self, len: u64) -> Result<bool, ReadError> {
        let room = room_for(len + SEAL_BYTES);
        while matches!(self.target, Target::Draft(_)) && room > self.reserved {
            let may_wait = self.if_full == IfFull::Wait && room <= self.cache.limit() && self.is_crowded();
            match self.cache.reserve(self.file(), self.reserved, room) {
                Ok(true) => self.reserved = room,
                Ok(false) if may_wait => sleep(TICK)?,
                outcome => self.move_to_memory(outcome.err())?,
            }
        }
        Ok(matches!(self.target, Target::Draft(_)))
    }

    /// Whether other writers hold room that they will give up. An index is written until all its shards are listed.
    fn is_crowded(&self) -> bool {
        let (Ok(folder), own) = (&self.cache.folder, format!("{:032x}", self.key.1)) else { return false };
        let is_others = |name: &str| !name.starts_with(&own) && !name.contains(".index");
        let mut drafts =
            Stored::all(folder).into_iter().flatten().filter(|one| one.kind.is_none() && one.room > 0);
        drafts.any(|one| {
            is_others(&one.path.file_name().unwrap_or_default().to_string_lossy())
                && !is_holder_stuck(&one.path)
        })
    }

    fn move_to_memory(&mut self, cause: Option<io::Error>) -> Result<(), ReadError> {
        // A wait that was ended is no fault of the disk.
        keep_waiting()?;
        let fault = cause.and_then(|cause| self.failure(cause).err());
        let (mut memory, mut written) = (self.cache.memory_instead(self.key, fault)?, self.file());
        written.rewind()?;
        io::copy(&mut written.take(self.len), &mut memory)?;
        self.target = Target::Memory(memory);
        Ok(())
    }

    fn failure(&self, cause: io::Error) -> Result<()> {
        let folder = self.cache.folder.as_ref().map_err(Error::clone)?;
        Err(cause).cannot(format_args!("write to {} (make room, or {REMEDY})", folder.display()))
    }

    /// Ends an index with `footer`, whose checksum also covers all that has been written.
    pub fn write_footer(&mut self, footer: &impl Serialize) -> Result<()> {
        let bytes = footer_bytes(self.file(), 0..self.len, footer);
        bytes.and_then(|bytes| self.write_all(&bytes)).cannot("write an index")
    }

    /// Publishes the entry, and returns it open.
    pub fn finish(self) -> Result<File, ReadError> {
        let file = self.file().try_clone()?;
        if let (Target::Draft(draft), Ok(folder), Ok(path)) =
            (self.target, &self.cache.folder, self.cache.path(self.key))
        {
            let completed = match self.checksum {
                Some(checksum) => {
                    let sealed = file.write_all_at(&seal(checksum.digest()), self.len);
                    sealed.and_then(|()| file.set_len(self.len + SEAL_BYTES))
                }
                None => file.set_len(self.len).and_then(|()| file.sync_data()),
            };
            // If any of this fails, the entry is just not kept.
            if let Ok(_ledger) = completed.and_then(|()| Ledger::lock(folder)) {
                let _ = draft.rename(&path);
            }
        }
        Ok(file)
    }
}

impl Write for EntryWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let end = self.len + bytes.len() as u64;
        if end + SEAL_BYTES > self.reserved {
            self.reserve(end.max((self.len + self.len / 8).min(self.cache.limit() / 2)))?;
        }
        match self.file().write_all_at(bytes, self.len) {
            Err(cause) if matches!(self.target, Target::Draft(_)) => {
                self.move_to_memory(Some(cause))?;
                self.file().write_all_at(bytes, self.len)?;
            }
            written => written?,
        }
        self.len = end;
        if let Some(checksum) = &mut self.checksum {
            checksum.update(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
