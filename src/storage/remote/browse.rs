//! Looks at URLs one by one, as the command does to tell what they hold.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::retry::missing;
use super::{Depth, Object, Scheme, Url, is_url, without_secrets};
use crate::error::{Error, ReadError, Result, lock};
use crate::storage::pattern::has_wildcard;
use crate::storage::{Finder, Location};

/// What is at a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PathKind {
    File,
    Folder,
    /// A pipe or a device.
    Other,
}

impl Finder {
    /// The finder of the command, whose settings come from the environment.
    pub fn of_command() -> &'static Self {
        static FINDER: LazyLock<Finder> = LazyLock::new(Finder::default);
        &FINDER
    }

    /// Takes the secrets out of the URLs among `paths`, so that they may be shown and stored. This finder still reaches
    /// the files by them. A URL that it has been given before keeps its first signature.
    pub fn hide_secrets<'a>(&self, paths: impl IntoIterator<Item = &'a mut PathBuf>) -> Result<()> {
        let (mut hidden, mut given) = (lock(&self.hidden), HashMap::new());
        for path in paths.into_iter().filter(|path| is_url(path)) {
            let (shown, whole) = (without_secrets(path), path.to_string_lossy().into_owned());
            let differs =
                |other: &String| Scheme::Http.unsigned_key(other) != Scheme::Http.unsigned_key(&whole);
            let has_secret = shown.as_os_str() != path.as_os_str();
            if given.insert(shown.clone(), whole.clone()).is_some_and(|other| differs(&other))
                || (has_secret && differs(hidden.entry(shown.clone()).or_insert_with(|| whole.clone())))
            {
                let why =
                    "two URLs differ only in their queries, which a run does not store; download one of them";
                return Err(Error::in_file(&shown, why));
            }
            *path = shown;
        }
        Ok(())
    }

    pub fn kind(&self, path: &Path) -> Result<Option<PathKind>> {
        if !is_url(path) {
            return Ok(crate::storage::look_up(path)?.map(|found| match found {
                found if found.is_dir() => PathKind::Folder,
                found if found.is_file() => PathKind::File,
                _ => PathKind::Other,
            }));
        }
        let file = self.object(path)?;
        if file.as_ref().is_none_or(|file| file.len() == 0) && !self.listed(path, Depth::Top)?.is_empty() {
            return Ok(Some(PathKind::Folder));
        }
        Ok(file.map(|_| PathKind::File))
    }

    /// The one file at `path`.
    pub fn file(&self, path: &Path) -> Result<Location> {
        if !is_url(path) {
            return Ok(Location::local(path));
        }
        self.object(path)?.map(Location::of).ok_or_else(|| missing().about(path.display()))
    }

    /// The files and folders that are directly in the remote `folder`.
    pub fn entries(&self, folder: &Path) -> Result<Vec<(PathBuf, PathKind)>> {
        self.listed(folder, Depth::Top)
    }

    /// All files below the remote `folder`.
    pub fn files_below(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        Ok(self.listed(folder, Depth::All)?.into_iter().map(|(path, _)| path).collect())
    }

    fn object(&self, url: &Path) -> Result<Option<Object>> {
        let text = self.with_secrets(url);
        let parts = Url::parse(&text)?;
        if url.to_string_lossy().contains(['{', '*']) || parts.key.is_empty() || parts.key.ends_with('/') {
            return Ok(None);
        }
        self.remote(&parts)?.find_file(&parts.key).map_err(|failure| failure.about(url.display()))
    }

    fn listed(&self, url: &Path, depth: Depth) -> Result<Vec<(PathBuf, PathKind)>> {
        let text = self.with_secrets(url);
        if text.contains('{') || has_wildcard(&text) {
            return Ok(Vec::new());
        }
        let parts = Url::parse(&text)?;
        let (remote, folder) = (self.remote(&parts)?, super::folder_key(&parts.key));
        let listed =
            if remote.can_list() { remote.list(&folder, depth) } else { Ok::<_, ReadError>(Vec::new()) };
        let listed = listed.map_err(|failure| failure.about(url.display()))?.into_iter();
        let kind = |is_file| if is_file { PathKind::File } else { PathKind::Folder };
        Ok(listed.map(|one| (remote.path(&one.key), kind(one.version.is_some()))).collect())
    }
}
