//! One file as it was when it was indexed.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::Xxh3;

use super::cache::{Cache, Claim, EntryKind, IfFull, Key};
use super::digest::read_pieces;
use super::stamp::FileStamp;
use super::unpack::unpack;
use super::{Access, Ahead, ByteSource, Cursor, Location, Stamp};
use crate::error::{Error, ReadError, Result};

/// The hash of the pieces that the digest of a data set of so many `files` covers.
pub(super) struct Pieces {
    pub hash: u64,
    pub files: usize,
}

/// A file that is read only while it is the version that was indexed.
pub struct IndexedFile {
    pub location: Location,
    pub stamp: Stamp,
    pub(super) pieces: OnceLock<Pieces>,
    /// The last [`FileStamp::version`] that was found to have the indexed contents.
    sound_version: AtomicU64,
}

/// The failure of a file that `what`, such as "has changed". It is the system's, so no row is skipped for it.
pub(super) fn stale(what: &str) -> ReadError {
    let problem = format!("the file {what} since the data set was opened; open the data set again");
    ReadError::Unavailable { problem, errno: libc::ESTALE }
}

impl IndexedFile {
    pub fn new(location: Location, stamp: Stamp) -> Self {
        let sound_version = if let Stamp::Local(stamp) = &stamp { stamp.version() } else { 0 };
        Self { location, stamp, pieces: OnceLock::new(), sound_version: sound_version.into() }
    }

    /// The error for a failure to read the file.
    pub fn error(&self, failure: ReadError) -> Error {
        failure.about(self.location.path.display())
    }

    /// Opens the file. If it is gone, that is no fault of its samples.
    pub fn open(&self, access: Access) -> Result<ByteSource, ReadError> {
        self.location.try_open(access).map_err(|cause| match ReadError::from(cause) {
            ReadError::Corrupt { .. } => stale("has been removed"),
            failure => failure,
        })
    }

    /// Fails unless `open` still has the contents that were indexed. A remote file is checked with each request.
    pub(super) fn check(&self, open: &ByteSource) -> Result<(), ReadError> {
        let (Stamp::Local(then), ByteSource::Local(file)) = (&self.stamp, open) else { return Ok(()) };
        let now = FileStamp::of(file)?;
        if (now.len, now.modified) != (then.len, then.modified) {
            return Err(stale("has changed"));
        }
        if now.version() == self.sound_version.load(Relaxed) {
            return Ok(());
        }
        // Some file systems number their files afresh, so another inode alone proves nothing.
        if now.changed != then.changed && (now.inode, now.born) != (then.inode, then.born) {
            return Err(stale("has been replaced"));
        }
        // Only the contents tell a new link, name or mode from a write whose time was set back.
        if let Some(&Pieces { hash, files }) = self.pieces.get() {
            let mut hasher = Xxh3::new();
            read_pieces(open, files, |piece| hasher.update(piece)).map_err(|cause| match cause.kind() {
                io::ErrorKind::UnexpectedEof => stale("has changed"),
                _ => cause.into(),
            })?;
            if hasher.digest() != hash {
                return Err(stale("has changed"));
            }
            self.sound_version.store(now.version(), Relaxed);
        }
        Ok(())
    }

    /// Lets `read` read the file through a descriptor that is not kept.
    pub fn inspect<T>(&self, access: Access, read: impl FnOnce(&ByteSource) -> Result<T>) -> Result<T> {
        let open = self.open(access).map_err(|failure| self.error(failure))?;
        let outcome = read(&open);
        self.check(&open).map_err(|failure| self.error(failure))?;
        outcome
    }

    /// Adds the file's path and stamp, once any further write would change the stamp.
    pub fn hash_version(&self, hasher: &mut Xxh3) {
        self.stamp.settle();
        self.hash_name_and_stamp(hasher);
    }

    fn hash_name_and_stamp(&self, hasher: &mut Xxh3) {
        hasher.update(self.location.path.as_os_str().as_encoded_bytes());
        self.stamp.hash_into(hasher);
    }

    /// The name of an entry of the cache that is made from this version of the file, for a `purpose`.
    /// Whoever writes the entry lets the stamp [settle](Stamp::settle) before reading the file.
    pub fn key(&self, kind: EntryKind, purpose: &str) -> Key {
        let mut hasher = Xxh3::new();
        hasher.update(purpose.as_bytes());
        self.hash_name_and_stamp(&mut hasher);
        Key(kind, hasher.digest128())
    }

    /// The contents of the file, which is compressed. They are unpacked if the cache does not have them.
    pub fn unpacked(&self, cache: &Cache) -> Result<ByteSource, ReadError> {
        match self.unpack(cache, IfFull::Fail) {
            // Others that are being unpacked may have the room. Only one at a time waits, so none waits for ever.
            Err(failure) if failure.errno() == Some(libc::ENOSPC) => {
                let _turn = cache.claim(Key(EntryKind::Unpacked, 0))?;
                self.unpack(cache, IfFull::Wait)
            }
            unpacked => unpacked,
        }
    }

    fn unpack(&self, cache: &Cache, if_full: IfFull) -> Result<ByteSource, ReadError> {
        let mut entry = match cache.claim(self.key(EntryKind::Unpacked, ""))? {
            Claim::Present(file) => return Ok(ByteSource::Local(file)),
            Claim::Granted(entry) => entry,
        };
        entry.if_full = if_full;
        self.stamp.settle();
        if let Stamp::Remote(object) = &self.stamp {
            unpack(object.download(0..object.len()), &mut entry)?;
        } else {
            let open = self.open(Access::Blocks)?;
            let outcome = unpack(Cursor::new(&open, 0), &mut entry);
            self.check(&open).and(outcome)?;
        }
        entry.finish().map(ByteSource::Local)
    }

    /// Has the file, whose contents take `len` bytes, unpacked ahead of its use.
    pub fn unpack_ahead(self: &Arc<Self>, cache: &Arc<Cache>, len: u64, ahead: &mut Ahead) {
        ahead.add(cache, self.key(EntryKind::Unpacked, ""), len, || {
            let (file, cache) = (Arc::clone(self), Arc::clone(cache));
            move || drop(file.unpacked(&cache))
        });
    }
}
