//! The folders of tokens. Their files are opened by name throughout a run, so a folder is removed only whole, and
//! only while no program holds it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::WalkDir;

use super::bounded::FOLDER;
use super::ledger::room_for;

/// Keeps a folder from being removed, and notes that it was used. A forked process holds it too.
pub struct Held {
    _lock: Option<File>,
}

impl Held {
    pub fn folder(path: &Path) -> Self {
        let lock = File::open(path).ok().filter(|folder| folder.lock_shared().is_ok());
        if let Some(folder) = &lock {
            let _ = folder.set_modified(SystemTime::now());
        }
        Self { _lock: lock }
    }
}

/// A folder of tokens.
pub(super) struct TokenFolder {
    path: PathBuf,
    pub room: u64,
}

impl TokenFolder {
    /// The folders of the cache that has the folder `beside`, the one that was used longest ago first.
    pub fn all(beside: &Path) -> Vec<Self> {
        let entries = beside.with_file_name("").read_dir().into_iter().flatten().flatten();
        let mut entries = Vec::from_iter(entries.filter(|entry| entry.file_name() != FOLDER));
        entries.sort_by_cached_key(|entry| entry.metadata().and_then(|found| found.modified()).ok());
        let measure = |path: PathBuf| {
            let files = WalkDir::new(&path).into_iter().flatten().filter_map(|entry| entry.metadata().ok());
            Self {
                room: files.filter(|found| found.is_file()).map(|found| room_for(found.len())).sum(),
                path,
            }
        };
        entries.iter().map(|entry| measure(entry.path())).collect()
    }

    pub fn remove_unless_held(&self) -> bool {
        File::open(&self.path)
            .is_ok_and(|folder| folder.try_lock().is_ok() && std::fs::remove_dir_all(&self.path).is_ok())
    }
}

/// Removes folders of tokens beside `folder` while they take more of the disk than is free.
pub fn make_room_beside(folder: &Path) {
    let Ok(disk) = rustix::fs::statvfs(folder) else { return };
    trim(folder, disk.f_bavail * disk.f_frsize);
}

fn trim(folder: &Path, free: u64) {
    let all = TokenFolder::all(folder);
    let mut used: u64 = all.iter().map(|one| one.room).sum();
    let limit = (used + free) / 2;
    for one in all {
        if used > limit && one.remove_unless_held() {
            used -= one.room;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_oldest_folders_go_first_and_a_held_one_stays() {
        let cache = tempfile::tempdir().unwrap();
        let folders = ["held", "old", "new", FOLDER].map(|name| cache.path().join(name));
        for folder in &folders {
            std::fs::create_dir(folder).unwrap();
            std::fs::write(folder.join("piece"), [0; 4096]).unwrap();
        }
        let _held = Held::folder(&folders[0]);
        for (folder, seconds) in folders.iter().zip([1, 2, 3, 0]) {
            File::open(folder)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
                .unwrap();
        }
        trim(&folders[0], 3 * 4096);
        assert_eq!(folders.each_ref().map(|folder| folder.exists()), [true; 4]);
        trim(&folders[0], 4096);
        assert_eq!(folders.each_ref().map(|folder| folder.exists()), [true, false, true, true]);
    }
}
