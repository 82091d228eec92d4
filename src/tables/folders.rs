//! What a folder holds, on this machine or in a store.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, Result};
use crate::storage::{FileSuffixes, Finder, PathKind, is_junk, is_url, unless_missing};

/// The entries of a folder that are looked at to tell what it holds.
pub(super) const INSPECTED_ENTRIES: usize = 10_000;

pub(super) fn is_folder(path: &Path) -> Result<bool> {
    Ok(Finder::of_command().kind(path)? == Some(PathKind::Folder))
}

/// Enough of the files below `folder` to tell what it holds.
pub(super) fn some_files(folder: &Path, has_tables: bool) -> Result<Vec<PathBuf>> {
    let below = |path: &Path, test: fn(&OsStr) -> bool| {
        path.strip_prefix(folder).is_ok_and(|below| below.iter().any(test))
    };
    if is_url(folder) {
        let files = Finder::of_command().files_below(folder)?.into_iter();
        return Ok(files.filter(|path| !below(path, is_junk)).take(INSPECTED_ENTRIES).collect());
    }
    let (walk, mut files) = (WalkDir::new(folder).min_depth(1).follow_links(true).into_iter(), Vec::new());
    for entry in walk.filter_entry(|entry| !is_junk(entry.file_name())).take(INSPECTED_ENTRIES) {
        let path = entry.as_ref().map_or_else(walkdir::Error::path, |entry| Some(entry.path()));
        let is_scratch = path.is_some_and(|path| below(path, |name| FileSuffixes::PARQUET.skips(name)));
        let entry = match entry.map_err(|cause| Error::reading(folder, cause)) {
            // Somebody else's folder beside the tables is no part of the data.
            Err(error) if (has_tables || is_scratch) && error.raw_os_error() == Some(libc::EACCES) => None,
            entry => unless_missing(entry)?,
        };
        files.extend(entry.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path));
    }
    Ok(files)
}

/// What `folder` holds, which is nothing if it is missing or is a file.
pub(super) fn entries(folder: &Path) -> Result<Box<dyn Iterator<Item = Result<PathBuf>> + '_>> {
    if is_url(folder) {
        return Ok(Box::new(Finder::of_command().entries(folder)?.into_iter().map(|(path, _)| Ok(path))));
    }
    let unread = move |cause: io::Error| Error::reading(folder, cause);
    let entries = unless_missing(folder.read_dir().map_err(unread))?.into_iter().flatten();
    Ok(Box::new(entries.map(move |entry| Ok(entry.map_err(unread)?.path()))))
}

/// Up to `most` of the folders in `folder`.
pub(super) fn folders(folder: &Path, most: usize) -> Result<Vec<PathBuf>> {
    let is_data = |path: &Path| !is_junk(path.file_name().unwrap_or_default());
    if is_url(folder) {
        let entries = Finder::of_command().entries(folder)?.into_iter();
        let folders = entries.filter(|(path, kind)| *kind == PathKind::Folder && is_data(path));
        return Ok(folders.map(|(path, _)| path).take(most).collect());
    }
    let mut found = Vec::new();
    for path in entries(folder)? {
        let path = path?;
        if is_data(&path) && is_folder(&path)? {
            found.push(path);
        }
        if found.len() == most {
            break;
        }
    }
    Ok(found)
}
