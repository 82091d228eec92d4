//! From URLs with braces and wildcards to files. They are the files, in the order, that the same paths give on a disk.

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::retry::missing;
use super::{Depth, Listed, Object, Remote, Url, without_secrets};
use crate::error::{Error, ReadError, Result};
use crate::storage::location::REQUESTS;
use crate::storage::paths::is_packed_twin;
use crate::storage::pattern::{expand_braces, has_wildcard, name_matches};
use crate::storage::splits::ListedFile;
use crate::storage::{FileSuffixes, Finder, Location, map_in_order};

/// One of the URLs that a pattern's braces stand for.
struct Search {
    /// The number of the pattern.
    pattern: usize,
    remote: Arc<Remote>,
    key: String,
    suffixes: FileSuffixes,
}

/// Why a file is among those that a URL stands for.
#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Named,
    InFolder,
}

/// The files that each of `patterns` stands for.
pub(in crate::storage) fn find(
    patterns: &[&Path],
    suffixes: FileSuffixes,
    finder: &Finder,
) -> Result<Vec<Vec<ListedFile>>> {
    let mut searches = Vec::new();
    for (pattern, text) in patterns.iter().enumerate() {
        for text in expand_braces(&finder.with_secrets(text), &without_secrets(text))? {
            let url = Url::parse(&text)?;
            searches.push(Search { pattern, remote: finder.remote(&url)?, key: url.key, suffixes });
        }
    }
    let mut found = Vec::from_iter(patterns.iter().map(|_| Vec::new()));
    let run = |search: &Search| search.run().map_err(|failure| failure.about(search.path().display()));
    let mut seen = HashSet::new();
    map_in_order(&searches, if searches.len() > 1 { REQUESTS } else { 0 }, run, |done| {
        let Some((search, objects)) = done else { return Ok(()) };
        let typed = typed_folder(&without_secrets(patterns[search.pattern]), &objects);
        // A pattern may match both a folder and what is in it.
        let objects = objects.into_iter().filter(|object| seen.insert((search.pattern, object.id())));
        let listed =
            |object| ListedFile { location: Location::of(object), typed: typed.clone(), split: None };
        found[search.pattern].extend(objects.map(listed));
        Ok::<_, Error>(())
    })?;
    Ok(found)
}

/// The deepest folder that the user spelled out in `pattern` on the way to its `files`.
fn typed_folder(pattern: &Path, files: &[Object]) -> PathBuf {
    let first = files.first().map(Object::path).unwrap_or_default();
    let holds_it = |folder: &&Path| first.starts_with(folder) && first != *folder;
    pattern.ancestors().find(holds_it).unwrap_or(pattern).to_owned()
}

impl Search {
    fn path(&self) -> PathBuf {
        self.remote.path(&self.key)
    }

    fn run(&self) -> Result<Vec<Object>, ReadError> {
        if !self.remote.can_list() {
            let path = self.remote.scheme.shown_key(&self.key);
            if path.contains('*') || self.key.ends_with('/') || self.key.is_empty() {
                return Err(
                    "a web server cannot list files; name them, or use braces such as {000..127}".into()
                );
            }
            return Ok(vec![self.remote.find_file(&self.key)?.ok_or_else(missing)?]);
        }
        let may_be_file = !self.key.is_empty() && !self.key.ends_with('/') && !self.key.contains(['*', '?']);
        let file = match may_be_file.then(|| self.remote.find_file(&self.key)) {
            // A policy that allows a folder need not allow a file of its name.
            Some(Err(refusal)) if refusal.errno() == Some(libc::EACCES) => {
                return self
                    .matches()
                    .ok()
                    .map(|(files, _)| files)
                    .filter(|files| !files.is_empty())
                    .ok_or(refusal);
            }
            found => found.transpose()?.flatten(),
        };
        // Some stores show a folder as an empty file.
        if file.as_ref().is_some_and(|file| file.len() > 0) {
            return Ok(Vec::from_iter(file));
        }
        let (files, has_any) = self.matches()?;
        match file {
            _ if !files.is_empty() => Ok(files),
            Some(file) => Ok(vec![file]),
            None if has_any && !has_wildcard(&self.key) => Err(self.suffixes.empty_folder().into()),
            // Megatron names its files by what comes before `.bin` and `.idx`.
            None if may_be_file && self.suffixes == FileSuffixes::TOKENS => {
                Ok(vec![self.remote.find_file(&format!("{}.bin", self.key))?.ok_or_else(missing)?])
            }
            None => Err(missing()),
        }
    }

    /// The files that the key matches or holds, and whether its folder holds anything.
    fn matches(&self) -> Result<(Vec<Object>, bool), ReadError> {
        let parts = Vec::from_iter(self.key.split('/').filter(|part| !part.is_empty()));
        let (fixed, parts) =
            parts.split_at(parts.iter().position(|part| has_wildcard(part)).unwrap_or(parts.len()));
        let folder = super::folder_key(&fixed.join("/"));
        let listed = self.candidates(&folder, parts)?;
        let (has_any, mut files) = (!listed.is_empty(), Vec::<Object>::new());
        let of_folders = [parts, if parts.last() == Some(&"**") { &["*"] } else { &[] }].concat();
        // Whether each folder that a wildcard matches holds a file of the format.
        let mut matched = BTreeMap::<String, bool>::new();
        for Listed { key, version } in listed {
            let names = Vec::from_iter(key[folder.len()..].split('/'));
            for (above, below) in (1..names.len()).map(|depth| names.split_at(depth)) {
                if self.reason(&of_folders, above) == Some(Reason::Named) {
                    *matched.entry(above.join("/")).or_default() |= self.reason(&[], below).is_some();
                }
            }
            let (Some(reason), Some(version)) = (self.reason(parts, &names), version) else { continue };
            let is_twin = |last: &Object| is_packed_twin(Path::new(&key), Path::new(&last.key));
            if reason == Reason::Named || !files.last().is_some_and(is_twin) {
                files.push(Object::new(Arc::clone(&self.remote), key, version));
            }
        }
        if let Some((name, _)) = matched.iter().find(|(_, has_files)| !**has_files) {
            return Err(format!("{name}: {}", self.suffixes.empty_folder()).into());
        }
        Ok((files, has_any))
    }

    /// What `parts` could match in `folder`. Folders that the first part rules out are not looked into.
    fn candidates(&self, folder: &str, parts: &[&str]) -> Result<Vec<Listed>, ReadError> {
        let Some(first) = parts.first().filter(|first| **first != "**") else {
            return self.remote.list(folder, Depth::All);
        };
        let mut found = self.remote.list(folder, Depth::Top)?;
        found.retain(|listed| name_matches(first, OsStr::new(&listed.key[folder.len()..]), self.suffixes));
        let mut all = Vec::new();
        let below = |listed: &Listed| match listed.version {
            Some(version) => Ok(vec![Listed { key: listed.key.clone(), version: Some(version) }]),
            None => self.remote.list(&format!("{}/", listed.key), Depth::All).map_err(ReadError::into_error),
        };
        let threads = found.iter().filter(|listed| listed.version.is_none()).count().min(REQUESTS);
        let add = |done: Option<(&Listed, Vec<Listed>)>| {
            all.extend(done.into_iter().flat_map(|(_, files)| files));
            Ok(())
        };
        map_in_order(&found, threads, below, add).map_err(|error| ReadError::caused_by(&error, &error))?;
        Ok(all)
    }

    /// Why the file with these `names` on its path is one that `parts` stand for, if it is.
    fn reason(&self, parts: &[&str], names: &[&str]) -> Option<Reason> {
        let skips = |name: &&str| self.suffixes.skips(OsStr::new(name));
        match (parts, names) {
            ([], []) => Some(Reason::Named),
            ([], [.., last]) => (!names.iter().any(skips) && self.suffixes.matches(OsStr::new(last)))
                .then_some(Reason::InFolder),
            (_, []) => None,
            (["**", after @ ..], [name, rest @ ..]) => {
                let deeper = || self.reason(parts, rest).filter(|_| !skips(name));
                self.reason(after, names).or_else(deeper)
            }
            ([part, after @ ..], [name, rest @ ..]) => {
                self.reason(after, rest).filter(|_| name_matches(part, OsStr::new(name), self.suffixes))
            }
        }
    }
}
