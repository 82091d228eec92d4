//! Segments that unrelated programs find by name, in `/dev/shm`.
//!
//! Every holder keeps a shared `flock`, which the kernel drops on death. A name is removed only
//! under the exclusive lock, so only when nobody holds it: by the last holder as it leaves or,
//! after `kill -9`, by the next [`sweep`].
//!
//! Anybody can make a file in `/dev/shm`. One that another user could write is never mapped, since they
//! could change or truncate it under its reader.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use shared_memory::{Shmem, ShmemConf, ShmemError};

use super::descriptors::{opening, refusal};
use super::{Descriptor, Segment};
use crate::error::{Attempt, Error, ErrorKind, Result};

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "ringfeed.";
/// The start of the names that belong to [`Unpublished`] and [`Published`]. Nothing else may map them.
const TENSOR_PREFIX: &str = "tensor.";
/// How long a creator may take between making a name and locking it.
const MAX_TIME_TO_LOCK: Duration = Duration::from_secs(5);
/// How many milliseconds a holder waits for a sweep to release the exclusive lock.
const LOCK_ATTEMPTS: usize = 5000;

/// The offset of a word that is 0 until the contents are published, and then [`VERSION`].
const VERSION_OFFSET: usize = 0;
const VERSION: u32 = 1;
/// The offset of the creator's process id.
const CREATOR_OFFSET: usize = 4;
const CONTENTS_OFFSET: usize = 64;

/// A hold on a named segment, which keeps the name alive.
pub struct NamedSegment {
    memory: Shmem,
    path: PathBuf,
    lock: Descriptor,
}

// SAFETY: `Shmem` is a mapping and a descriptor, neither of which is tied to a thread.
unsafe impl Send for NamedSegment {}
// SAFETY: shared references give only reads, or a separate mapping.
unsafe impl Sync for NamedSegment {}

impl NamedSegment {
    /// Creates `len` zeroed bytes under `name`, or returns `None` if a live program has the name.
    pub fn create(name: &str, len: usize) -> Result<Option<Self>> {
        assert!(!name.starts_with(TENSOR_PREFIX));
        Self::create_any(name, len)
    }

    fn create_any(name: &str, len: usize) -> Result<Option<Self>> {
        let path = path_of(name);
        remove_if_unheld(&path);
        let mut memory = match ShmemConf::new().size(len).os_id(format!("/{PREFIX}{name}")).create() {
            Err(ShmemError::MappingIdExists) => return Ok(None),
            created => created.cannot(format_args!("create {}", path.display()))?,
        };
        let lock = hold(&path).cannot(format_args!("lock {}", path.display()))?;
        // Without this, a full /dev/shm would show up later as a SIGBUS.
        fallocate(&lock, FallocateFlags::empty(), 0, len as u64).map_err(|cause| {
            let problem = format_args!("cannot reserve {len} bytes in {FOLDER}: {cause}");
            Error::new(ErrorKind::Memory, format_args!("{problem}; enlarge it (in Docker, --shm-size)"))
        })?;
        // Left as the owner, any forked child would remove the name when it dropped its copy.
        memory.set_owner(false);
        Ok(Some(Self { memory, path, lock: Descriptor::new(lock) }))
    }

    /// Opens `name`, or returns `None` if no live program has finished creating it.
    fn open(name: &str) -> Result<Option<Self>> {
        let path = path_of(name);
        remove_if_unheld(&path);
        let action = format!("open {}", path.display());
        let lock = match hold(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            locked => locked.cannot(&action)?,
        };
        let found = lock.metadata().cannot(&action)?;
        if found.nlink() == 0 || found.blocks() == 0 {
            return Ok(None);
        }
        let memory = ShmemConf::new().os_id(format!("/{PREFIX}{name}")).open().cannot(&action)?;
        Ok(Some(Self { memory, path, lock: Descriptor::new(lock) }))
    }

    /// Maps the memory as a segment, for access through atomics.
    pub fn segment(&self) -> Result<Segment> {
        let file = opening(|| File::options().read(true).write(true).open(&self.path));
        Segment::map(file.map_err(|cause| refusal(format_args!("open {}", self.path.display()), &cause))?)
    }

    fn contents(&self) -> *mut [u8] {
        let len = self.memory.len().checked_sub(CONTENTS_OFFSET).expect("the segment has its header");
        std::ptr::slice_from_raw_parts_mut(self.memory.as_ptr().wrapping_add(CONTENTS_OFFSET), len)
    }
}

impl Drop for NamedSegment {
    fn drop(&mut self) {
        self.lock.close();
        remove_if_unheld(&self.path);
    }
}

/// A shared tensor's memory while its creator fills it. No other program reads it yet.
pub struct Unpublished(NamedSegment);

impl Unpublished {
    /// Creates `len` zeroed bytes under `name`, or returns `None` if a live program has the name.
    pub fn create(name: &str, len: usize) -> Result<Option<Self>> {
        let name = format!("{TENSOR_PREFIX}{name}");
        let Some(named) = NamedSegment::create_any(&name, CONTENTS_OFFSET + len)? else { return Ok(None) };
        named.segment()?.get::<AtomicU32>(CREATOR_OFFSET).store(std::process::id(), Relaxed);
        Ok(Some(Self(named)))
    }

    /// The contents, aligned to 64.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lives as long as `self`. Only the creator has an `Unpublished`, and the others
        // read nothing but the header until it is consumed.
        unsafe { &mut *self.0.contents() }
    }

    /// Lets other programs read the contents, which never change again.
    pub fn publish(self) -> Result<Published> {
        // Pairs with the load in `Published::look_up`.
        self.0.segment()?.get::<AtomicU32>(VERSION_OFFSET).store(VERSION, Release);
        Ok(Published(self.0))
    }
}

/// A shared tensor's memory once it is filled.
pub struct Published(NamedSegment);

/// What there is under a shared tensor's name.
pub enum Lookup {
    /// No live program holds the name.
    Missing,
    /// The creator is filling the memory. Its process id is 0 for the first instant.
    Unpublished {
        creator: u32,
    },
    Published(Published),
    /// The memory was not made by this version of ringfeed.
    OtherVersion,
}

impl Published {
    /// Looks for `name`, without waiting for its creator.
    pub fn look_up(name: &str) -> Result<Lookup> {
        let Some(named) = NamedSegment::open(&format!("{TENSOR_PREFIX}{name}"))? else {
            return Ok(Lookup::Missing);
        };
        let segment = named.segment()?;
        if segment.size() < CONTENTS_OFFSET {
            return Ok(Lookup::OtherVersion);
        }
        Ok(match segment.get::<AtomicU32>(VERSION_OFFSET).load(Acquire) {
            VERSION => Lookup::Published(Self(named)),
            0 => Lookup::Unpublished { creator: segment.get::<AtomicU32>(CREATOR_OFFSET).load(Relaxed) },
            _ => Lookup::OtherVersion,
        })
    }

    /// The contents, aligned to 64.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. The only writer was consumed by `publish`, and no
        // other user may open the file for writing.
        unsafe { &*self.0.contents() }
    }
}

fn path_of(name: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{PREFIX}{name}"))
}

/// Opens a file that is this user's, and that nobody else can write.
///
/// `/dev/shm` is sticky, so no other user can put another file under the name afterwards.
fn open_own(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    let found = file.metadata()?;
    let problem = if found.uid() != rustix::process::geteuid().as_raw() {
        format!("it belongs to user {}; use another name", found.uid())
    } else if found.mode() & 0o022 != 0 {
        "other users can write it; remove it, or use another name".to_owned()
    } else {
        return Ok(file);
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, problem))
}

/// Opens a segment's file, and takes the shared lock.
fn hold(path: &Path) -> io::Result<File> {
    let file = open_own(path)?;
    // A sweep has the exclusive lock for an instant, unless its program is suspended just then.
    for _ in 0..LOCK_ATTEMPTS {
        match file.try_lock_shared() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, "another program keeps it locked; `lslocks` shows which"))
}

fn remove_if_unheld(path: &Path) {
    let Ok(file) = open_own(path) else { return };
    if file.try_lock().is_err() {
        return;
    }
    let Ok(found) = file.metadata() else { return };
    let is_young = found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MAX_TIME_TO_LOCK));
    // With no link left, the path may already be somebody's new segment.
    if found.nlink() > 0 && !(found.blocks() == 0 && is_young) {
        let _ = std::fs::remove_file(path);
    }
}

/// The names of all segments in `/dev/shm`, whoever they belong to.
pub fn names() -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(FOLDER).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    files.filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()))
}

/// Maps a segment of this user's, without holding its name.
pub fn visit(name: &str) -> Option<Segment> {
    let file = open_own(&path_of(name)).ok()?;
    if name.starts_with(TENSOR_PREFIX) || file.metadata().ok()?.blocks() == 0 {
        return None;
    }
    Segment::map(file).ok()
}

/// Removes the names that this user's killed programs left behind.
pub fn sweep() {
    for name in names() {
        remove_if_unheld(&path_of(&name));
    }
}
