//! Segments that unrelated programs find by name, in `/dev/shm`.
//!
//! Every holder keeps a shared `flock`, which the kernel drops on death. A name is removed only
//! under the exclusive lock, so only when nobody holds it: by the last holder as it leaves or,
//! after `kill -9`, by the next [`sweep`].

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use shared_memory::{Shmem, ShmemConf, ShmemError};

use super::descriptors::{opening, refusal};
use super::{Descriptor, Segment};
use crate::error::{Attempt, Error, ErrorKind, Result};

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "ringfeed.";
/// How long a creator may take between making a name and locking it.
const BIRTH: Duration = Duration::from_secs(5);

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
    pub fn open(name: &str) -> Result<Option<Self>> {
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

    /// The bytes from `offset` on, which nobody may be writing.
    pub fn bytes(&self, offset: usize) -> &[u8] {
        let len = self.memory.len().checked_sub(offset).expect("the offset is inside the segment");
        // SAFETY: in bounds, and the mapping lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(offset), len) }
    }

    /// The bytes from `offset` on, which nobody else may be using.
    pub fn bytes_mut(&mut self, offset: usize) -> &mut [u8] {
        let len = self.bytes(offset).len();
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().add(offset), len) }
    }
}

impl Drop for NamedSegment {
    fn drop(&mut self) {
        self.lock.close();
        remove_if_unheld(&self.path);
    }
}

fn path_of(name: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{PREFIX}{name}"))
}

fn hold(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(path)?;
    file.lock_shared()?;
    Ok(file)
}

fn remove_if_unheld(path: &Path) {
    let Ok(file) = File::options().read(true).write(true).open(path) else { return };
    let Ok(found) = file.try_lock().map_err(io::Error::from).and_then(|()| file.metadata()) else { return };
    let is_young = found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age < BIRTH));
    // With no link left, the path may already be somebody's new segment.
    if found.nlink() > 0 && !(found.blocks() == 0 && is_young) {
        let _ = std::fs::remove_file(path);
    }
}

/// The names that there are.
pub fn names() -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(FOLDER).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    files.filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()))
}

/// Maps a segment of this user's, without holding its name.
pub fn visit(name: &str) -> Option<Segment> {
    let file = File::options().read(true).write(true).open(path_of(name)).ok()?;
    let found = file.metadata().ok()?;
    (found.uid() == rustix::process::geteuid().as_raw() && found.blocks() > 0)
        .then(|| Segment::map(file).ok())?
}

/// Removes the names that killed programs left behind.
pub fn sweep() {
    names().for_each(|name| remove_if_unheld(&path_of(&name)));
}
