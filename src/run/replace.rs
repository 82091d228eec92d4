//! Writing a file so that a reader, a crash and any other writer find the old one or the new one.
//!
//! Each write has a temporary file of its own, which it keeps locked. A later write into the same folder
//! deletes those whose writers were killed.

use std::fs::{self, DirEntry, File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, AtFlags, CWD, PROC_SUPER_MAGIC, StatxAttributes, StatxFlags};
use tempfile::NamedTempFile;

use crate::error::{Attempt, Result};

const PREFIX: &str = ".ringfeed-partial";
/// Another machine's locks may not be seen here, so its temporary files are left alone until this age.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);
/// The kernel follows no more symbolic links than this.
const MAX_LINKS: usize = 40;

/// Lets `write` fill a temporary file, and gives it `path` once it is on the disk.
///
/// A file that is replaced passes on its mode and, where that is allowed, its owner and group. A symbolic
/// link is replaced itself, since it may lead to another run's file.
pub(crate) fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    replace(path, write).writing(path)
}

/// Writes a file that the user has named, as [`write_atomically`] does, but follows symbolic links.
/// What cannot be replaced, such as a pipe or `/dev/stdout`, is written in place.
pub(crate) fn write_output(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let attempt = || match follow_links(path)? {
        // The shell has truncated the file already, unless it is meant to grow.
        None => fill(&File::options().append(true).open(path)?, write),
        Some(target) if is_replaceable(&target) => replace(&target, write),
        Some(target) => fill(&File::create(target)?, write),
    };
    attempt().writing(path)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// Where `path` leads, which need not exist. It is `None` for a link to an open descriptor.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(Some(path)) };
        if rustix::fs::statfs(folder_of(&path))?.f_type == PROC_SUPER_MAGIC {
            return Ok(None);
        }
        path = folder_of(&path).join(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// A device or a pipe must stay what it is. A file cannot be renamed over if its folder is read-only, or if it
/// is mounted by itself, as into a container.
fn is_replaceable(path: &Path) -> bool {
    let Ok(found) = fs::metadata(path) else { return true };
    let is_mounted = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    found.is_file() && !is_mounted && rustix::fs::access(folder_of(path), Access::WRITE_OK).is_ok()
}

fn fill(file: &File, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    buffered.flush()
}

fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let (folder, prefix) = (folder_of(path), own_prefix());
    delete_leftovers(folder, &prefix);
    let old = fs::symlink_metadata(path).ok().filter(Metadata::is_file);
    // The umask applies to this. Nobody else may open a replacement before it has the old file's mode.
    let partial = create_locked(folder, &prefix, if old.is_some() { 0o600 } else { 0o666 })?;
    if let Some(old) = &old {
        inherit(partial.as_file(), old);
    }
    fill(partial.as_file(), write)?;
    partial.as_file().sync_all()?;
    partial.persist(path)?;
    File::open(folder)?.sync_all()
}

/// How the names of this machine's temporary files start.
fn own_prefix() -> String {
    let host = nix::sys::utsname::uname().map(|system| crc32c::crc32c(system.nodename().as_encoded_bytes()));
    format!("{PREFIX}-{:08x}-", host.unwrap_or_default())
}

fn create_locked(folder: &Path, prefix: &str, mode: u32) -> io::Result<NamedTempFile> {
    // `tempfile_in` would put the temporary name into the error, and hide the error's number.
    let create = |path: &Path| File::options().write(true).create_new(true).mode(mode).open(path);
    loop {
        let partial = tempfile::Builder::new().prefix(prefix).make_in(folder, create)?;
        // Where there are no locks, nobody takes it for a leftover either.
        let _ = partial.as_file().lock();
        // Until it was locked, another writer could take it for one.
        if partial.path().try_exists()? {
            return Ok(partial);
        }
    }
}

/// Failures are passed over: only root can give a file away, and some file systems have no modes.
fn inherit(file: &File, old: &Metadata) {
    let _ = fchown(file, None, Some(old.gid()));
    let _ = file.set_permissions(Permissions::from_mode(old.mode() & 0o777));
    let _ = fchown(file, Some(old.uid()), None);
}

fn delete_leftovers(folder: &Path, own_prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if may_be_left_over(&entry, own_prefix)
            && let Ok(file) = File::open(entry.path())
            && file.try_lock_shared().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn may_be_left_over(entry: &DirEntry, own_prefix: &str) -> bool {
    let name = entry.file_name();
    let starts_with = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
    if !starts_with(PREFIX) {
        return false;
    }
    let Ok(found) = entry.metadata() else { return false };
    let age = found.modified().ok().and_then(|time| time.elapsed().ok());
    found.is_file() && (starts_with(own_prefix) || age > Some(ABANDONED))
}
