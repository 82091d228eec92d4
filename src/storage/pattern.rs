//! Paths with braces and wildcards.
//!
//! The glob crate only matches the names here. Its own walk takes some folders that it cannot look into
//! for empty, and leaves out names that are not UTF-8.

use std::path::{Path, PathBuf};

use glob::Pattern;
use walkdir::WalkDir;

use super::paths::{FileSuffixes, broken_link, is_folder, look_up, unless_missing};
use crate::error::{Error, Result};

/// The most paths that a pattern's braces can stand for.
const MAX_EXPANSION: f64 = 1e6;

/// Expands `shard-{000..127}.tar` and `*.parquet` below `folder`, unless a file has that very name.
pub(super) fn matches(path: &Path, folder: &Path, suffixes: FileSuffixes) -> Result<Vec<PathBuf>> {
    let exists = look_up(path)?.is_some();
    let rest = path.strip_prefix(folder).ok().and_then(Path::to_str).filter(|_| !exists);
    let Some(pattern) = rest else { return Ok(vec![path.to_owned()]) };
    let range = |braces: &str| {
        let (first, last) = braces.split('}').next()?.split_once("..")?;
        Some((last.split("..").next()?.parse::<f64>().ok()? - first.parse::<f64>().ok()?).abs() + 1.0)
    };
    if pattern.split('{').skip(1).filter_map(range).product::<f64>() > MAX_EXPANSION {
        return Err(Error::in_file(path, format_args!("the pattern stands for over {MAX_EXPANSION} files")));
    }
    let mut found = Vec::new();
    for pattern in bracoxide::explode(pattern).unwrap_or_else(|_| vec![pattern.to_owned()]) {
        let (before, plain) = (found.len(), folder.join(&pattern));
        if look_up(&plain)?.is_none() {
            found.extend(wildcard_matches(folder, &pattern, suffixes)?);
        }
        // A pattern that matches nothing is passed on as a path, which the caller reports as missing.
        if found.len() == before {
            found.push(plain);
        }
    }
    Ok(found)
}

/// What `pattern` matches below `folder`, in order.
fn wildcard_matches(folder: &Path, pattern: &str, suffixes: FileSuffixes) -> Result<Vec<PathBuf>> {
    let mut found = vec![folder.to_owned()];
    for part in pattern.split('/') {
        let mut next = Vec::new();
        for path in &found {
            if is_folder(path)? {
                next.extend(matches_in(path, part, suffixes)?);
            }
        }
        found = next;
    }
    found.sort();
    Ok(found)
}

/// What one part of a pattern matches in `folder`.
fn matches_in(folder: &Path, part: &str, suffixes: FileSuffixes) -> Result<Vec<PathBuf>> {
    if part == "**" {
        return folders_below(folder, suffixes);
    }
    let unread = |cause| Error::reading(folder, cause);
    let Some(pattern) = Pattern::new(part).ok().filter(|_| part.contains(['*', '?', '['])) else {
        let path = folder.join(part);
        return Ok(Vec::from_iter(unless_missing(path.symlink_metadata().map_err(unread))?.map(|_| path)));
    };
    let mut found = Vec::new();
    for entry in folder.read_dir().map_err(unread)? {
        let name = entry.map_err(unread)?.file_name();
        let is_wanted = part.starts_with('_') || !suffixes.skips(&name);
        if is_wanted && pattern.matches(&name.to_string_lossy()) {
            found.push(folder.join(name));
        }
    }
    Ok(found)
}

/// `folder` and the folders in it, to any depth.
fn folders_below(folder: &Path, suffixes: FileSuffixes) -> Result<Vec<PathBuf>> {
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).into_iter();
    let mut found = vec![folder.to_owned()];
    for entry in walk.filter_entry(|entry| !suffixes.skips(entry.file_name())) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => found.push(entry.into_path()),
            Err(cause) if broken_link(&cause).is_none() => return Err(Error::reading(folder, cause)),
            _ => {}
        }
    }
    Ok(found)
}
