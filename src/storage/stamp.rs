//! What tells one version of a file from another.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::remote::Object;

/// One version of a file.
#[derive(Clone)]
pub enum Stamp {
    Local(FileStamp),
    Remote(Arc<Object>),
}

impl Stamp {
    pub fn len(&self) -> u64 {
        match self {
            Self::Local(stamp) => stamp.len,
            Self::Remote(object) => object.len(),
        }
    }

    /// Whether nothing at all has happened to the file between the two stamps.
    pub fn is_same(&self, other: &Self) -> bool {
        self.words() == other.words()
    }

    /// Adds all that [`Stamp::is_same`] compares.
    pub fn hash_into(&self, hasher: &mut Xxh3) {
        hasher.update(bytemuck::cast_slice(&self.words()));
    }

    fn words(&self) -> [u64; 4] {
        match self {
            Self::Local(stamp) => {
                [stamp.len, stamp.modified.0 as u64, stamp.modified.1 as u64, stamp.version()]
            }
            Self::Remote(object) => [object.len(), object.id() as u64, (object.id() >> 64) as u64, 0],
        }
    }

    /// Waits until the file system's clock has moved on from the last change, so that a later one gets another stamp.
    pub fn settle(&self) {
        let &Self::Local(FileStamp { changed: (seconds, nanoseconds), .. }) = self else { return };
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if let Some(age) = now.checked_sub(Duration::new(seconds.max(0) as u64, nanoseconds as u32)) {
            std::thread::sleep(tick.saturating_sub(age));
        }
    }
}

/// What the file system says about a file that changes when the file is written to or replaced.
#[derive(Clone, Copy)]
pub struct FileStamp {
    pub(super) len: u64,
    /// The time of the last write, in seconds and nanoseconds. Programs can set it.
    pub(super) modified: (i64, i64),
    /// The time of the last change of any kind, such as a new mode. No program can set it.
    pub(super) changed: (i64, i64),
    pub(super) inode: u64,
    /// The time of the file's creation, which tells it from a later file that was given its inode.
    pub(super) born: Option<SystemTime>,
}

impl FileStamp {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self {
            len: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
            inode: found.ino(),
            born: found.created().ok(),
        })
    }

    /// One number for the inode and the time of the last change.
    pub(super) fn version(&self) -> u64 {
        xxh3_64(bytemuck::cast_slice(&[self.changed.0 as u64, self.changed.1 as u64, self.inode]))
    }
}
