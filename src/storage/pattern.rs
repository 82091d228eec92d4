//! Paths with braces and wildcards.
//!
//! The glob crate only matches the names here. Its own walk takes some folders that it cannot look into
//! for empty, and leaves out names that are not UTF-8.

use std::ffi::OsStr;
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
    let mut found = Vec::new();
    for pattern in expand_braces(pattern, path)? {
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

/// What the braces in `pattern` stand for. An error names the pattern as `shown`.
pub(super) fn expand_braces(pattern: &str, shown: &Path) -> Result<Vec<String>> {
    let range = |braces: &str| {
        let (first, last) = braces.split('}').next()?.split_once("..")?;
        Some((last.split("..").next()?.parse::<f64>().ok()? - first.parse::<f64>().ok()?).abs() + 1.0)
    };
    if pattern.split('{').skip(1).filter_map(range).product::<f64>() > MAX_EXPANSION {
        return Err(Error::in_file(shown, format_args!("the pattern stands for over {MAX_EXPANSION} files")));
    }
    Ok(bracoxide::explode(pattern).unwrap_or_else(|_| vec![pattern.to_owned()]))
}

pub(super) fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// Whether one `part` of a pattern matches a file or folder. A wildcard passes over what is no part of the data.
pub(super) fn name_matches(part: &str, name: &OsStr, suffixes: FileSuffixes) -> bool {
    let matches = |pattern: Pattern| pattern.matches(&name.to_string_lossy());
    name == part || (part.starts_with('_') || !suffixes.skips(name)) && Pattern::new(part).is_ok_and(matches)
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
    if !has_wildcard(part) || Pattern::new(part).is_err() {
        let path = folder.join(part);
        return Ok(Vec::from_iter(unless_missing(path.symlink_metadata().map_err(unread))?.map(|_| path)));
    }
    let mut found = Vec::new();
    for entry in folder.read_dir().map_err(unread)? {
        let name = entry.map_err(unread)?.file_name();
        if name_matches(part, &name, suffixes) {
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
